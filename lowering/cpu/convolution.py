"""Which way each convolution is computed on CPU.

`jax.grad` turns a convolution into two more. The input gradient keeps its feature groups. The
kernel gradient has batch groups instead, and swaps the roles of batch and channels.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lowering.cpu.canonical import Convolution, channels_last
from lowering.cpu.depthwise import dilation_fits, partial_sums_fit, sum_over_taps, sum_per_position
from lowering.registry import Context, Params, Unsuitable, lowers

_MAX_THIN_TERMS = 81
_MAX_FILTER_TAPS, _LEAST_SIGNAL_PER_TAP = 32, 32
_MAX_UNROLLED_GROUPS = 8
_MAX_FAST_SPATIAL_RANK = 3


def _is_grouped(operands: Sequence[Any], params: Params) -> bool:
    return bool(params["feature_group_count"] != 1 or params["batch_group_count"] != 1)


def _is_reordered(operands: Sequence[Any], params: Params) -> bool:
    order = params["dimension_numbers"]
    return bool(order != channels_last(len(order.lhs_spec) - 2))


def _is_short_filter(operands: Sequence[Any], params: Params) -> bool:
    """Whether it filters a long signal of one channel with a few taps."""
    (signal, kernel), (image_axes, kernel_axes, _) = operands, params["dimension_numbers"]
    if kernel.ndim != 3 or not all(isinstance(n, int) for n in (*signal.shape, *kernel.shape)):
        return False
    is_short = kernel.size == kernel.shape[kernel_axes[2]] <= _MAX_FILTER_TAPS
    return is_short and signal.shape[image_axes[2]] >= _LEAST_SIGNAL_PER_TAP * kernel.size


def _canonical(lhs: jax.Array, rhs: jax.Array, params: Params) -> Convolution:
    result_dtype = params["preferred_element_type"] or lhs.dtype
    if not all(jnp.issubdtype(each, jnp.floating) for each in (lhs.dtype, result_dtype)):
        raise Unsuitable(f"the operands are {lhs.dtype}, not real floats")
    if lhs.dtype != rhs.dtype or isinstance(params["precision"], lax.DotAlgorithm):
        raise Unsuitable("it asks for mixed types or a particular algorithm")
    if 0 in lhs.shape or 0 in rhs.shape:
        raise Unsuitable("an operand is empty")
    conv = Convolution.of(lhs, rhs, params)
    if 0 in conv.positions:
        raise Unsuitable("the result is empty")
    return conv


@lowers(lax.conv_general_dilated_p, platform="cpu", exact=False, concerns=_is_grouped)
def grouped_convolution(
    context: Context, lhs: jax.Array, rhs: jax.Array, **params: Any
) -> jax.Array:
    """Thin groups (depthwise ones above all) become elementwise work; others run one by one.

    XLA spends a whole matrix product on each thin group, and expands batch groups into a
    convolution with one more dimension that is mostly zeros. The thresholds are where
    the measured gain ends.
    """
    conv = _canonical(lhs, rhs, params)
    batch_groups = params["batch_group_count"] > 1
    width, positions = conv.inputs * conv.outputs, math.prod(conv.positions)
    if not dilation_fits(conv):
        raise Unsuitable("the dilated image would take too much memory")
    # Where channels do not come last, each term reads across the image, so fewer pay.
    widest = 64 if params["dimension_numbers"].lhs_spec[1] == lhs.ndim - 1 else 16
    if conv.inputs <= 8 and width <= widest and conv.terms <= _MAX_THIN_TERMS:
        return conv.restore(sum_over_taps(conv))
    if width <= 2 and conv.terms < positions:
        return conv.restore(sum_over_taps(conv))
    depthwise_gradient = batch_groups and conv.batch * conv.outputs == 1
    if depthwise_gradient and conv.groups < 8 and not context.maybe_in_control_flow:
        raise Unsuitable(f"{conv.groups} channels are too few to vectorise over")
    if (
        conv.batch * conv.outputs in (1, 2)
        and (batch_groups or conv.inputs <= 8)
        and partial_sums_fit(conv)
    ):
        return conv.restore(sum_per_position(conv))
    if depthwise_gradient:
        raise Unsuitable("partial sums for this large a kernel would take too much memory")
    if conv.groups <= _MAX_UNROLLED_GROUPS and (batch_groups or width > 16):
        return conv.restore(_each_group(conv))
    if batch_groups:
        return conv.restore(_all_groups(conv))
    raise Unsuitable(f"XLA does as well on {conv.groups} groups of {conv.outputs} channels")


@lowers(lax.conv_general_dilated_p, platform="cpu", exact=False, concerns=_is_short_filter)
def short_convolution(context: Context, lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """Add up shifted copies of the signal. XLA makes a matrix of its windows first."""
    conv = _canonical(lhs, rhs, params)
    if not dilation_fits(conv):
        raise Unsuitable("the dilated signal would take too much memory")
    return conv.restore(sum_over_taps(conv, skips_padding=True))


@lowers(lax.conv_general_dilated_p, platform="cpu", exact=False, concerns=_is_reordered)
def channels_last_convolution(
    context: Context, lhs: jax.Array, rhs: jax.Array, **params: Any
) -> jax.Array:
    """Transpose the operands to channels-last order, and the result back.

    XLA does this only outside control flow. Inside, it falls back to a scalar loop.
    """
    if not context.maybe_in_control_flow:
        raise Unsuitable("outside loops and branches XLA reorders the dimensions itself")
    conv = _canonical(lhs, rhs, params)
    if lhs.dtype.itemsize > 4 or not 0 < len(conv.window) <= _MAX_FAST_SPATIAL_RANK:
        raise Unsuitable(f"XLA has no fast {len(conv.window)}-D kernel for {lhs.dtype}")
    if conv.inputs * conv.outputs <= 8:
        raise Unsuitable("with so few channels XLA's scalar loop is as fast")
    return conv.restore(_all_groups(conv))


def _each_group(conv: Convolution) -> jax.Array:
    images, kernels = jnp.unstack(conv.image, axis=-2), jnp.unstack(conv.kernel, axis=-2)
    return jnp.stack([conv.convolve(*pair) for pair in zip(images, kernels, strict=True)], -2)


def _all_groups(conv: Convolution) -> jax.Array:
    image = conv.image.reshape(*conv.image.shape[:-2], conv.groups * conv.inputs)
    kernel = conv.kernel.reshape(*conv.kernel.shape[:-2], conv.groups * conv.outputs)
    return conv.convolve(image, kernel, conv.groups)
