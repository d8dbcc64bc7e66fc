"""Any stable `sort`, from the orders that sort unsigned keys."""

from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

KEY_TYPES = frozenset(
    {"bool", "bfloat16", "float16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)


def sort_rows(
    operands: Sequence[Array], axis: int, key_count: int, order_of: Callable[[Array], Array]
) -> list[Array]:
    """Sorts by the least significant key first. Each later sort leaves its ties in that order."""
    moved = [jnp.moveaxis(operand, axis, -1) for operand in operands]
    rows = [each.reshape(-1, each.shape[-1]) for each in moved]
    first, *others = (part for key in reversed(rows[:key_count]) for part in _unsigned_parts(key))
    order = order_of(first)
    for key in others:
        order = _taken(order, order_of(_taken(key, order)))
    return [jnp.moveaxis(_taken(x, order).reshape(moved[0].shape), -1, axis) for x in rows]


def _taken(rows: Array, order: Array) -> Array:
    numbers = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
    return lax.gather(rows, order[..., None], numbers, (1, 1), mode="promise_in_bounds")


def _unsigned_parts(key: Array) -> Iterator[Array]:
    bits = _in_order(key)
    if bits.dtype.itemsize <= 4:
        yield bits
    else:
        yield from (bits.astype(np.uint32), (bits >> 32).astype(np.uint32))


def _in_order(key: Array) -> Array:
    """Unsigned integers that compare as `sort` compares: the zeros tie, and every NaN is last."""
    unsigned = np.dtype(f"u{key.dtype.itemsize}")
    if key.dtype.kind in "bu":
        return key.astype(unsigned)
    bits, ones = lax.bitcast_convert_type(key, unsigned), unsigned.type(np.iinfo(unsigned).max)
    sign = ones - ones // 2
    if key.dtype.kind == "i":
        return bits ^ sign
    ordered = jnp.where(bits < sign, bits ^ sign, ~bits)
    magnitude, info = bits & ~sign, jnp.finfo(key.dtype)
    # XLA's sort takes denormals for zeros, but those of float16 are normal where it compares them.
    least = unsigned.type(1 if key.dtype == np.float16 else 1 << info.nmant)
    is_nan = magnitude > np.array(np.inf, key.dtype).view(unsigned)
    return jnp.where(is_nan, ones, jnp.where(magnitude < least, sign, ordered))
