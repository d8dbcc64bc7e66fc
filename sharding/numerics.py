"""Which plans are safe for a scatter of floats.

One device applies updates to the table one at a time, in the order of the indices. `routed` and
`ring` deliver them in another order. `routed` and `index_passthrough` also combine them with one
another before they meet the table. Integers, minima and maxima come out the same either way.
"""

import jax.numpy as jnp
import numpy as np

from sharding.access import Access
from sharding.strategies import Plan, Strategy

COMBINING = (Strategy.ROUTED, Strategy.INDEX_PASSTHROUGH)
REORDERING = (*COMBINING, Strategy.RING)


def hazard(access: Access, strategy: Strategy) -> str | None:
    """How `strategy` could change this access's result by more than rounding, if it could."""
    is_complex = jnp.issubdtype(access.dtype, jnp.complexfloating)
    if access.combiner == "mul" and is_complex and strategy in COMBINING:
        return "it pads with ones, and multiplying by 1 + 0j changes a complex infinity or zero"
    if access.keeps_every_value or strategy not in REORDERING:
        return None
    if access.combiner == "mul":
        return "ids may repeat, and in another order a product could overflow or underflow"
    if jnp.finfo(access.dtype).maxexp < jnp.finfo(np.float32).maxexp:
        return f"ids may repeat, and in another order a sum could overflow {access.dtype.name}"
    return None


def is_safe(access: Access, plan: Plan) -> bool:
    return not any(hazard(access, use.strategy) for use in plan.uses)


def reordered_sum_axes(access: Access, plan: Plan) -> tuple[str, ...]:
    """The axes along which a sum of floats is reordered, so that it needs headroom."""
    if access.combiner != "add" or access.keeps_every_value:
        return ()
    return plan.axes(*REORDERING)
