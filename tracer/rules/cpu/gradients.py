"""Operations that `jax.grad` leaves in a form that XLA:CPU runs poorly."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.axes import resized
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.rewrites.costs import WIDE_FLOATS
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import rewrite
from tracer.rewrites.site import Site

_LEAST_ELEMENTS = 2**15
_MOST_OVERLAPS = 2


def _leading_sums(site: Site) -> int | None:
    (left, right), batch = site.node.params["dimension_numbers"]
    is_leading = len(left) > 1 and tuple(left) == tuple(right) == tuple(range(len(left)))
    if batch[0] or not (is_leading and has_fixed_sizes(site.node.inputs)):
        return None
    is_large = all(x.size >= _LEAST_ELEMENTS and len(x.shape) > len(left) for x in site.node.inputs)
    return len(left) if is_large else None


@rewrite(op("dot_general").seen_as("count", _leading_sums), partitionable=False, cpu_only=True)
def flatten_weight_gradient(count: int, operands: Sequence[Array], site: Site) -> Array:
    """Summing over batch and position is summing over tokens.

    For two summed axes XLA transposes an operand, and computes all that feeds it in that order.
    """
    flat = [x.reshape(math.prod(x.shape[:count]), -1) for x in operands]
    numbers = (((0,), (0,)), ((), ()))
    params = {**site.node.params, "dimension_numbers": numbers, "out_sharding": None}
    return lax.dot_general_p.bind(*flat, **params).reshape(site.node.outputs[0].shape)


def _spread_out(site: Site) -> tuple[Node, Value] | None:
    params, pad = site.node.params, site.producer(site.node.inputs[0])
    if not (pad and pad.op == "pad" and has_fixed_sizes((*pad.inputs, *site.node.outputs))):
        return None
    steps = (*params["window_strides"], *params["base_dilation"], *params["window_dilation"])
    gaps = [gap for _, _, gap in pad.params["padding_config"]]
    pairs = zip(params["window_dimensions"], gaps, strict=True)
    if (
        set(steps) != {1}
        or not any(gaps)
        or any(n > _MOST_OVERLAPS * (gap + 1) for n, gap in pairs)
    ):
        return None
    (result,), is_plain = site.node.outputs, not any(map(any, params["padding"]))
    is_large = result.size >= _LEAST_ELEMENTS and result.dtype.name in WIDE_FLOATS
    return (
        (pad, pad.inputs[0])
        if is_plain and is_large and site.constant(pad.inputs[1]) == 0
        else None
    )


@rewrite(op("reduce_window_sum").seen_as("found", _spread_out), partitionable=False, cpu_only=True)
def average_pool_gradient(found: tuple[Node, Array], site: Site) -> Array:
    """Summing windows of an array with zeros between its elements only repeats each element."""
    (pad, array), (result,) = found, site.node.outputs
    windows = zip(site.node.params["window_dimensions"], pad.params["padding_config"], strict=True)
    for axis, (window, (low, _, gap)) in enumerate(windows):
        stride, length = gap + 1, result.shape[axis]
        terms = (
            _repeated(array, axis, min(stride, window - at), stride, low - window + 1 + at, length)
            for at in range(0, window, stride)
        )
        array = functools.reduce(lax.add, terms)
    return array


def _repeated(x: Array, axis: int, times: int, stride: int, first: int, length: int) -> Array:
    """Along `axis`, element i lies `times` times from `first + i * stride`, and the rest is 0."""
    count = x.shape[axis]
    wide = jnp.expand_dims(x, axis + 1)
    wide = _padded(
        jnp.broadcast_to(wide, resized(wide.shape, axis + 1, times)), axis + 1, 0, stride
    )
    return _padded(wide.reshape(resized(x.shape, axis, count * stride)), axis, first, length)


def _padded(x: Array, axis: int, low: int, length: int) -> Array:
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (low, length - low - x.shape[axis], 0)
    return lax.pad(x, jnp.zeros((), x.dtype), edges) if any(edges[axis]) else x
