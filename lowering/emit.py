"""From functions on arrays to StableHLO. JAX's own rules emit whatever we do not lower."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import lax

from lowering.registry import Context, Lowering, Params


def emit(
    lowering: Lowering, context: Context, operands: Sequence[jax.Array], params: Params
) -> jax.Array:
    """Stage one operation so that its platform gets `lowering` and every other gets the original.

    The choice waits until StableHLO is emitted, because one trace can be lowered for any platform.
    """
    special = {lowering.platform: partial(lowering.compute, context, **params)}
    original = partial(lowering.primitive.bind, **params)
    return lax.platform_dependent(*operands, default=original, **special)
