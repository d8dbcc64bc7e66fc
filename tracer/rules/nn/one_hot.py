"""Products with a one-hot array, as lookups and scatters."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.ops import Dot
from tracer.rewrites.costs import Estimate, Gain, Limit, Work
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import MOST_SUMMED


class OneHot(NamedTuple):
    side: int  # which operand of the product it is
    ids: Value  # transposed by `order`, it broadcasts to that operand
    order: tuple[int, ...]
    axis: int  # of the classes in that operand

    def classes_in(self, shape: Sequence[int], arrays: Arrays) -> Array:
        """The class of each row of that operand; for a row of zeros, the number of classes."""
        ids = arrays[self.ids]
        ids = ids.transpose(self.order) if ids.ndim else ids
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


class _Product(NamedTuple):
    hot: OneHot
    looks_up: bool  # whether it sums over the classes, or else over the ids
    id_count: int


def _one_hot_product(site: Site) -> _Product | None:
    if (hot := one_hot_operand(site.node, site)) is None:
        return None
    product, (result,) = Dot(site.node), site.node.outputs
    shape, other = site.node.inputs[hot.side].shape, site.node.inputs[1 - hot.side]
    summed = set(product.contracted[hot.side])
    looks_up, adds_up = summed == {hot.axis}, summed == set(range(len(shape))) - {hot.axis}
    if product.batch_rank or not (looks_up or adds_up):
        raise Decline("the product sums neither over the classes alone nor over all the ids")
    if result.dtype == bool or not np.can_cast(other.dtype, result.dtype):
        raise Decline(f"the product turns {other.dtype} into {result.dtype}")
    count = math.prod(shape) // shape[hot.axis]
    if not looks_up and result.is_inexact and count > MOST_SUMMED:
        raise Decline(f"adding {count} rows in sequence would be less accurate")
    return _Product(hot, looks_up, count)


def _costs(found: _Product, node: Node, machine: Machine) -> Iterator[Estimate]:
    (result,) = node.outputs
    rows = result if found.looks_up else node.inputs[1 - found.hot.side]
    moved = machine.one_hot_element * rows.size + machine.one_hot_id * found.id_count
    yield Gain(Work.of_dot(node), Work(0, moved + result.size))
    yield from where_gathers_pay(machine)
    is_unordered = not (found.looks_up or machine.scatters_in_order) and result.is_inexact
    yield Limit(is_unordered, 0, "a scatter would add in an order that differs from run to run")


def where_gathers_pay(machine: Machine) -> Iterator[Estimate]:
    yield Limit(not machine.gathers_quickly, 0, "this device multiplies far faster than it gathers")


@node_rule("dot_general", _one_hot_product, _costs)
def one_hot_product(found: _Product, node: Node, arrays: Arrays) -> Array:
    """Summed over its classes, a one-hot array picks rows. Summed over its ids, it adds them up.

    An id that is out of range, or negative, equals no class: its row is zero, or is dropped.
    """
    hot, (result,) = found.hot, node.outputs
    shape, contracted = node.inputs[hot.side].shape, Dot(node).contracted
    own, theirs = contracted[hot.side], contracted[1 - hot.side]
    ids = hot.classes_in(shape, arrays)
    other = jnp.moveaxis(arrays[node.inputs[1 - hot.side]], theirs, range(len(theirs)))
    if found.looks_up:
        rows = other.at[ids.squeeze(hot.axis)].get(mode="fill", fill_value=0)
    else:
        is_narrow = result.is_inexact and result.dtype.itemsize < 4
        terms = other.astype(np.float32 if is_narrow else result.dtype)
        zeros = lax.full((shape[hot.axis], *terms.shape[len(own) :]), 0, terms.dtype)
        rows = zeros.at[ids.transpose(*own, hot.axis)[..., 0]].add(terms, mode="drop")
    leading = len(shape) - len(own)
    rows = jnp.moveaxis(rows, range(leading), range(-leading, 0)) if hot.side else rows
    return rows.astype(result.dtype)
