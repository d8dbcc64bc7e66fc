"""Convolutions whose groups are too thin for a matrix product, as elementwise work."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering.cpu.canonical import Convolution
from lowering.cpu.windows import Position, fold_taps, strided_view, unravel

_USUAL_SLABS = 32


def sum_over_taps(conv: Convolution, skips_padding: bool = False) -> jax.Array:
    """Add up one shifted copy of the image per kernel element. Suits a small kernel.

    `skips_padding` keeps a NaN or Inf in the kernel from the results where it meets only padding.
    """
    image, kernel = conv.padded(conv.image), conv.kernel
    view_shape = (*conv.result_shape[:-1], 1)
    strides = (1, *conv.params["window_strides"], 1, 1)
    weight_shape = (*[1] * len(conv.window), 1, conv.groups, conv.outputs)
    pads = zip(conv.params["padding"], conv.params["lhs_dilation"], strict=True)
    is_padded = any(max(ends) > 0 or gap > 1 for ends, gap in pads)
    inside = conv.padded(jnp.ones_like(conv.image)) != 0 if skips_padding and is_padded else None

    def product(position: Position) -> jax.Array:
        *tap, channel = position
        offset = [at * gap for at, gap in zip(tap, conv.params["rhs_dilation"], strict=True)]
        place = (0, *offset, 0, channel), view_shape, strides
        weight = strided_view(kernel, (*position, 0, 0), weight_shape, [1] * kernel.ndim)
        term = _multiply(strided_view(image, *place), weight, conv)
        return term if inside is None else jnp.where(strided_view(inside, *place), term, 0)

    return fold_taps((*conv.window, conv.inputs), product, lax.add)


def sum_per_position(conv: Convolution) -> jax.Array:
    """Loop over the result's positions. Suits a kernel gradient, which has few.

    XLA:CPU adds whole arrays several times faster than it reduces one. So the loop adds up slabs
    of the product, and a single reduction finishes all positions at once.
    """
    # Inputs lead, because in a kernel gradient they are the batch. The transposes then cancel,
    # and XLA shares the padded image with the forward pass.
    image = conv.padded(jnp.swapaxes(conv.image, 0, -1))
    kernel = jnp.moveaxis(conv.kernel, -3, 0)
    gaps = (1, *conv.params["rhs_dilation"], 1, 1)
    bands = _bands(conv)
    slab = (1, conv.window[0] // bands, *conv.window[1:], conv.groups)

    def partial_sum(flat: jax.Array) -> jax.Array:
        position = unravel(flat, conv.positions)
        top, *rest = (a * b for a, b in zip(position, conv.params["window_strides"], strict=True))

        def product(which: Position) -> jax.Array:
            channel, row = which[0], which[1] * slab[1]
            start = (channel, top + row * gaps[1], *rest, 0, 0)
            view = strided_view(image, start, (*slab, conv.batch), gaps)
            start = (channel, row, *[0] * (kernel.ndim - 2))
            weights = strided_view(kernel, start, (*slab, conv.outputs), [1] * kernel.ndim)
            return _multiply(view[..., None], weights[..., None, :], conv)

        return fold_taps((conv.inputs, bands), product, lax.add)

    partial_sums = lax.map(partial_sum, lax.iota(np.int32, math.prod(conv.positions)))
    totals = partial_sums.sum(tuple(range(1, len(slab))), dtype=partial_sums.dtype)
    return jnp.moveaxis(totals, 2, 0).reshape(conv.result_shape)


def dilation_fits(conv: Convolution) -> bool:
    """Whether the image, with its holes filled in, is at most four times all the other arrays."""
    growth = math.prod(conv.params["lhs_dilation"])
    others = conv.image.size + conv.kernel.size + math.prod(conv.result_shape)
    return bool(growth <= 4 or growth * conv.image.size <= 4 * others)


def partial_sums_fit(conv: Convolution) -> bool:
    """Whether `sum_per_position` can hold its partial sums in twice the kernel's memory."""
    return bool(conv.window) and _fewest_bands(conv) <= conv.window[0]


def _fewest_bands(conv: Convolution) -> int:
    return -(-math.prod(conv.positions) * conv.batch // (2 * conv.inputs))


def _bands(conv: Convolution) -> int:
    """Into how many equal parts the window's first axis is cut."""
    rows, fewest = conv.window[0], _fewest_bands(conv)
    divisors = [count for count in range(fewest, rows + 1) if rows % count == 0]
    return max(n for n in divisors if n == divisors[0] or n * conv.inputs <= _USUAL_SLABS)


def _multiply(a: jax.Array, b: jax.Array, conv: Convolution) -> jax.Array:
    """Multiply in the type that XLA accumulates in: never a float narrower than 32 bits."""
    dtype: Any = max(conv.dtype, a.dtype, np.dtype(np.float32), key=lambda each: each.itemsize)
    return a.astype(dtype) * b.astype(dtype)
