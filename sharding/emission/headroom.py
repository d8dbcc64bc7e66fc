"""Keeps a sum of floats from overflowing merely because its terms come in another order.

If the updates are large enough for that to happen, they and the table are divided by a power of
two before the sum, and the table is multiplied by it afterwards.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def headroom(updates: Array, batch_rank: int, axes: tuple[str, ...]) -> Array:
    """A power of two that makes any partial sum of all devices' rows fit. Nearly always 1."""
    if jnp.iscomplexobj(updates):
        updates = jnp.stack([updates.real, updates.imag], axis=-1)
    limits = jnp.finfo(updates.dtype)
    sizes = jnp.where(jnp.isfinite(updates), jnp.abs(updates), jnp.zeros_like(updates))
    peaks = sizes.max(axis=tuple(range(batch_rank, sizes.ndim)))
    # The bound is counted in a unit so large that it cannot overflow itself.
    unit = 2.0 ** (limits.maxexp - 64)
    peaks = (peaks * np.array(1 / unit, peaks.dtype)).astype(np.float32)
    bound = lax.psum(peaks.sum(), axes) * np.float32(2.0**-64)  # as a share of the largest float
    is_rounded_away = bound < np.float32(float(limits.eps) / 8)
    exponent = jnp.where(is_rounded_away, 0, jnp.frexp(1 + bound)[1] + 1)
    return jnp.left_shift(np.uint32(1), exponent.astype(np.uint32)).astype(limits.dtype)


def scaled(array: Array, factor: Array) -> Array:
    if jnp.iscomplexobj(array):  # a complex product would make a NaN of an infinity
        return lax.complex(scaled(array.real, factor), scaled(array.imag, factor))
    return jnp.where(factor == 1, array, array * factor)  # the product would flush subnormals


def scaled_in_place(table: Array, factor: Array) -> Array:
    """A loop of one trip or none, so that a factor of 1 costs neither a pass nor a copy."""
    trips = (factor != 1).astype(np.int32)
    return lax.fori_loop(np.int32(0), trips, lambda _, each: scaled(each, factor), table)
