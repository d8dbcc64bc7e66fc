"""The ways in which a scatter combines an update with what the table holds."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

SCATTERS: dict[str, Any] = {
    "set": lax.scatter,
    "add": lax.scatter_add,
    "mul": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}
ELEMENTWISE: dict[str, Any] = {"add": lax.add, "mul": lax.mul, "min": lax.min, "max": lax.max}


def identity(combiner: str, shape: Sequence[int], dtype: Any) -> Array:
    """An array of the update that changes nothing."""
    return jnp.full(shape, np.array(_neutral_value(combiner, dtype)).astype(dtype))


def applied(combiner: str, table: Array, update: Array) -> Array:
    """Elements whose update is the identity skip the arithmetic, which flushes subnormals."""
    result = ELEMENTWISE[combiner](table, update)
    if not jnp.issubdtype(table.dtype, jnp.inexact):
        return result
    neutral = identity(combiner, (), table.dtype)
    if jnp.iscomplexobj(table):
        is_idle = _same_bits(update.real, neutral.real) & _same_bits(update.imag, neutral.imag)
    else:
        is_idle = _same_bits(update, neutral)
    return jnp.where(is_idle, table, result)


def as_bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))


def _same_bits(left: Array, right: Array) -> Array:
    return as_bits(left) == as_bits(right)


def _neutral_value(combiner: str, dtype: Any) -> Any:
    if combiner == "mul":
        return 1
    if combiner in ("add", "set"):  # -0.0 + 0.0 is 0.0, so only a negative zero changes nothing
        return complex(-0.0, -0.0) if jnp.issubdtype(dtype, jnp.complexfloating) else -0.0
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.iinfo(dtype).max if combiner == "min" else jnp.iinfo(dtype).min
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    if combiner == "min":
        return np.inf if has_infinity else jnp.finfo(dtype).max
    return -np.inf if has_infinity else jnp.finfo(dtype).min
