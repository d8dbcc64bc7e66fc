"""Cumulative sums in one pass."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lowering.registry import Context, Params, Unsuitable, lowers

_LEAST_LANES, _BLOCKS = 8, 16


def _has_fixed_sizes(operands: Sequence[Any], params: Params) -> bool:
    return all(isinstance(length, int) and length > 0 for length in operands[0].shape)


@lowers(lax.cumsum_p, platform="cpu", exact=False, concerns=_has_fixed_sizes)
def compensated_cumsum(context: Context, x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    """Add one slice after another, and carry what each addition rounds off (Kahan's method).

    XLA sums a window of 16 for each element, on several levels. A plain running sum would be as
    fast as this one, but is 1 % off after a million terms.
    """
    if x.dtype.name not in ("float32", "float64"):
        raise Unsuitable(f"it is measured on float32 and float64, not on {x.dtype}")
    x = jnp.moveaxis(x, axis, 0)
    if x[0].size >= _LEAST_LANES:
        return jnp.moveaxis(_running(x, reverse), 0, axis)
    # Too few sums to fill a vector: cut each into blocks, and run those side by side.
    ordered, rest = (x[::-1] if reverse else x), x.shape[1:]
    padded = jnp.pad(ordered, [(0, -len(x) % _BLOCKS)] + [(0, 0)] * len(rest))
    within = _running(padded.reshape(_BLOCKS, -1, *rest).swapaxes(0, 1), reverse=False)
    ends = _running(within[-1], reverse=False)
    sums = within + jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    sums = sums.swapaxes(0, 1).reshape(padded.shape)[: len(x)]
    return jnp.moveaxis(sums[::-1] if reverse else sums, 0, axis)


def _running(x: jax.Array, reverse: bool) -> jax.Array:
    def add(state: tuple[jax.Array, jax.Array], term: jax.Array) -> tuple[Any, jax.Array]:
        total, excess = state
        term = term - excess
        following = total + term
        excess = (following - total) - term
        return (following, jnp.where(jnp.isfinite(excess), excess, 0)), following

    zero = jnp.zeros_like(x[0])
    return lax.scan(add, (zero, zero), x, reverse=reverse)[1]
