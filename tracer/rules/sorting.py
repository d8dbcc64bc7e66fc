"""Selecting the few smallest or largest elements without sorting them all."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracer.ir.graph import has_fixed_sizes
from tracer.rewrites.costs import doubt
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Decline, rewrite
from tracer.rewrites.site import Site

_FIT_IN_FLOAT32 = ("float32", "bfloat16", "float16", "int16", "uint16", "int8", "uint8")
_MOST_KEPT = 1 / 4  # of the sorted axis
_LEAST_ELEMENTS = 2048
_MARGIN = 2  # by this factor past either limit, it may still pay on another machine
_SIGN_BIT, _NAN_BITS = np.uint32(2**31), np.uint32(0x7FC00000)


class Sorted(NamedTuple):
    """`carried`, in the order that sorts `key` along `axis`, and then reversed if `flipped`."""

    key: Any  # a value of the graph, which the rule receives as an array
    carried: Any
    axis: int
    flipped: bool
    stable: bool
    shared: bool  # whether anything but the slice reads the sort


def _sliced_sort(site: Site) -> Sorted | None:
    value = site.node.inputs[0]
    node, flips, shared = site.producer(value), (), site.uses(value) > 1
    if node and node.op == "rev":
        value, flips = node.inputs[0], tuple(node.params["dimensions"])
        node = site.producer(value)
    if node is None or node.op != "sort" or node.params["num_keys"] != 1:
        return None
    axis = node.params["dimension"]
    if flips not in ((), (axis,)) or not has_fixed_sizes((value, *site.node.outputs)):
        return None
    if 2 * site.node.outputs[0].shape[axis] >= value.shape[axis]:
        return None
    shared |= sum(map(site.uses, node.outputs)) > 1
    carried = node.inputs[node.outputs.index(value)]
    return Sorted(node.inputs[0], carried, axis, bool(flips), node.params["is_stable"], shared)


@rewrite(op("slice").seen_as("sort", _sliced_sort), exact=True, partitionable=False, cpu_only=True)
def top_of_sort(sort: Sorted, site: Site) -> Array:
    """One end of a stable sort is a `top_k`, on keys that tie wherever the sort's do."""
    params = site.node.params
    axis, length = sort.axis, sort.key.shape[sort.axis]
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    from_start = limits[axis] <= length - starts[axis]
    count = limits[axis] if from_start else length - starts[axis]
    _require_gain(sort, count, site)

    largest = from_start == sort.flipped
    keys = jnp.moveaxis(_ranked(sort.key, largest), axis, -1)
    # `top_k` prefers the first of equal keys, but a stable sort ends with the last.
    rows = (keys[..., ::-1] if largest else keys).reshape(-1, length)
    places = lax.top_k(rows, count)[1].reshape(*keys.shape[:-1], count)
    places = length - 1 - places if largest else places
    places = jnp.moveaxis(places if from_start else places[..., ::-1], -1, axis)
    kept = jnp.take_along_axis(sort.carried, places, axis, mode="promise_in_bounds")
    if not from_start:
        starts[axis], limits[axis] = 0, limits[axis] - starts[axis]
    return lax.slice(kept, starts, limits, params["strides"])


def _ranked(key: Array, largest: bool) -> Array:
    """`top_k` orders by bits, whereas to `sort` both zeros are equal, and every NaN is last."""
    if key.dtype in (jnp.bfloat16, np.float16):  # widening would let XLA skip a rounding to them
        bits = lax.bitcast_convert_type(key, np.uint16).astype(np.uint32) << 16
    else:
        bits = lax.bitcast_convert_type(key.astype(np.float32), np.uint32)
    is_zero = (key == 0) | (bits == _SIGN_BIT)
    bits = jnp.where(key != key, _NAN_BITS, jnp.where(is_zero, np.uint32(0), bits))
    return lax.bitcast_convert_type(bits if largest else bits ^ _SIGN_BIT, np.float32)


def _require_gain(sort: Sorted, count: int, site: Site) -> None:
    length = sort.key.shape[sort.axis]
    if sort.shared:
        raise Decline("the sorted array is needed elsewhere too")
    if not sort.stable:
        raise Decline("an unstable sort leaves the order of ties to XLA")
    if sort.key.dtype.name not in _FIT_IN_FLOAT32:
        raise Decline(f"XLA's top_k sorts too, for keys of {sort.key.dtype.name}")
    limits = {
        f"it needs {count} of {length} elements in order": count / (_MOST_KEPT * length),
        "it would save too little to measure": _LEAST_ELEMENTS / site.node.inputs[0].size,
    }
    reason, excess = max(limits.items(), key=lambda each: each[1])
    if excess > _MARGIN:
        raise Decline(reason)
    if excess > 1:
        doubt(site, reason)
