"""Products with a one-hot array, as lookups and scatters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.rewrites.costs import MOST_SUMMED, Work, require_gain, work_of_dot
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Decline, rewrite
from tracer.rewrites.site import Site

_COST_PER_ELEMENT = 8  # of a row that is gathered or scattered, in elements of a plain pass
_COST_PER_ID = 32


class OneHot(NamedTuple):
    side: int  # which operand of the product it is
    ids: Any  # transposed by `order`, it broadcasts to that operand
    order: tuple[int, ...]
    axis: int  # of the classes in that operand

    def classes_in(self, shape: Sequence[int]) -> Array:
        """The class of each row of that operand; for a row of zeros, the number of classes."""
        ids = self.ids.transpose(self.order) if self.ids.ndim else self.ids
        ids = jnp.broadcast_to(ids, (*shape[: self.axis], 1, *shape[self.axis + 1 :]))
        inside = (ids >= 0) & (ids <= np.asarray(shape[self.axis] - 1, ids.dtype))
        return jnp.where(inside, ids.astype(np.int32), shape[self.axis])


def _counting_axis(value: Value, site: Site) -> int | None:
    """The axis along which `value` counts 0, 1, 2 and so on."""
    node = site.producer(value)
    if node and node.op == "broadcast_in_dim":
        source = site.producer(node.inputs[0])
        if source and source.op == "iota":
            axis = node.params["broadcast_dimensions"][inner := source.params["dimension"]]
            return axis if node.inputs[0].shape[inner] == value.shape[axis] else None
    return node.params["dimension"] if node and node.op == "iota" else None


def one_hot_operand(node: Node, site: Site) -> OneHot | None:
    for side, hot in enumerate(node.inputs if has_fixed_sizes(node.inputs) else ()):
        maker, order = site.producer(hot), tuple(range(len(hot.shape)))
        for link in ("convert_element_type", "transpose", "convert_element_type"):
            if maker and maker.op == link:
                order = tuple(maker.params.get("permutation", order))
                maker = site.producer(maker.inputs[0])
        if not (maker and maker.op == "eq" and jnp.issubdtype(maker.inputs[0].dtype, np.integer)):
            continue
        for ids, classes in (maker.inputs, maker.inputs[::-1]):
            axis = _counting_axis(classes, site)
            if axis is None or (ids.shape and ids.shape[axis] != 1):
                continue
            wraps = classes.shape[axis] - 1 > min(jnp.iinfo(ids.dtype).max, 2**31 - 2)
            if not wraps:
                return OneHot(side, ids, order, order.index(axis))
    return None


_PRODUCT = op("dot_general").seen_as("hot", lambda site: one_hot_operand(site.node, site))


@rewrite(_PRODUCT, partitionable=False)
def one_hot_product(hot: OneHot, operands: Sequence[Array], site: Site) -> Array:
    """Summed over its classes, a one-hot array picks rows. Summed over its ids, it adds them up.

    An id that is out of range, or negative, equals no class: its row is zero, or is dropped.
    """
    contracted, batch = site.node.params["dimension_numbers"]
    (result,), shape, other = site.node.outputs, operands[hot.side].shape, operands[1 - hot.side]
    own, theirs = list(contracted[hot.side]), list(contracted[1 - hot.side])
    classes, looks_up = shape[hot.axis], own == [hot.axis]
    if batch[0] or not (looks_up or {*own} == set(range(len(shape))) - {hot.axis}):
        raise Decline("the product sums neither over the classes alone nor over all the ids")
    if result.dtype == bool or not np.can_cast(other.dtype, result.dtype):
        raise Decline(f"the product turns {other.dtype} into {result.dtype}")
    count = math.prod(shape) // classes
    if not looks_up and result.is_inexact and count > MOST_SUMMED:
        raise Decline(f"adding {count} rows in sequence would be less accurate")
    moved = _COST_PER_ELEMENT * (result.size if looks_up else other.size) + _COST_PER_ID * count
    require_gain(work_of_dot(site.node), Work(0, moved + result.size), site)

    ids = hot.classes_in(shape)
    other = jnp.moveaxis(other, theirs, range(len(theirs)))
    if looks_up:
        found = other.at[ids.squeeze(hot.axis)].get(mode="fill", fill_value=0)
    else:
        is_narrow = result.is_inexact and result.dtype.itemsize < 4
        rows = other.astype(np.float32 if is_narrow else result.dtype)
        zeros = lax.full((classes, *rows.shape[len(own) :]), 0, rows.dtype)
        found = zeros.at[ids.transpose(*own, hot.axis)[..., 0]].add(rows, mode="drop")
    leading = len(shape) - len(own)
    found = jnp.moveaxis(found, range(leading), range(-leading, 0)) if hot.side else found
    return found.astype(result.dtype)
