"""Picking one class out of each row, as a cross-entropy does, and the gradient of that."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from tracer.ir.axes import resized
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Reads, rewrite
from tracer.rewrites.site import Site
from tracer.rules.chains import Chain
from tracer.rules.nn.one_hot import OneHot, one_hot_operand
from tracer.rules.sparse.rows import scatter_windows
from tracer.rules.sparse.sparsity import block_shape

_LEAST_ELEMENTS = 2**16
_LEAST_CLASSES = 64


def _has_many_classes(value: Value, axis: int) -> bool:
    is_large = has_fixed_sizes([value]) and value.size >= _LEAST_ELEMENTS
    return is_large and value.is_inexact and _LEAST_CLASSES <= value.shape[axis] < 2**31


def _class_axis(node: Node | None, site: Site) -> int | None:
    """If `node` scatters one element into each row of zeros, the axis along the rows."""
    if node is None or node.op != "scatter-add" or site.constant(node.inputs[0]) != 0:
        return None
    numbers, (table, indices, _) = node.params["dimension_numbers"], node.inputs
    if len(numbers.scatter_dims_to_operand_dims) != 1 or not has_fixed_sizes(node.inputs):
        return None
    (axis,) = numbers.scatter_dims_to_operand_dims
    others = tuple(a for a, n in enumerate(table.shape) if a != axis and n != 1)
    # The batching axes keep their order, so that a reshape lines the indices up with the rows.
    paired = sorted(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    is_one_each = tuple(a for _, a in paired if table.shape[a] != 1) == others
    is_one_each &= indices.size * table.shape[axis] == table.size and set(block_shape(node)) == {1}
    return axis if is_one_each and _has_many_classes(table, axis) else None


class _Scattered(NamedTuple):
    node: Node
    indices: Any
    updates: Any
    axis: int


def _summed_scatter(site: Site) -> tuple[_Scattered, bool] | None:
    node, negated = site.producer(site.node.inputs[0]), False
    if node and node.op == "neg":
        node, negated = site.producer(node.inputs[0]), True
    axis = _class_axis(node, site)
    if node is None or axis is None or axis not in site.node.params["axes"]:
        return None
    return _Scattered(node, node.inputs[1], node.inputs[2], axis), negated


@rewrite(op("reduce_sum").seen_as("found", _summed_scatter), partitionable=False)
def sum_of_scatter(found: tuple[_Scattered, bool], site: Site) -> Array:
    """The sum of a row that holds one scattered element is that element."""
    # On every platform: it reads and adds one element a row, in place of all.
    (node, indices, updates, axis), negated = found
    shape, params = node.outputs[0].shape, node.params
    windows = scatter_windows(shape, indices, updates, params["dimension_numbers"], params["mode"])
    kept = jnp.where(windows.valid, windows.blocks.reshape(indices.shape[:-1]), 0)
    total = kept.reshape(resized(shape, axis, 1)).sum(site.node.params["axes"])
    return -total if negated else total


def _picked(site: Site) -> tuple[OneHot, Chain, Reads, bool] | None:
    node, negated = site.producer(site.node.inputs[0]), False
    if node and node.op == "neg":
        node, negated = site.producer(node.inputs[0]), True
    if node is None or node.op != "mul" or (hot := one_hot_operand(node, site)) is None:
        return None
    (product,), other = node.outputs, node.inputs[1 - hot.side]
    is_whole = node.inputs[hot.side].shape == product.shape and other.dtype == product.dtype
    if not (
        is_whole and hot.axis in site.node.params["axes"] and _has_many_classes(product, hot.axis)
    ):
        return None
    chain = Chain.behind(other, hot.axis, site)
    return hot, chain, Reads.of(chain.sources), negated


@rewrite(op("reduce_sum").seen_as("found", _picked), partitionable=False)
def pick_class(found: tuple[OneHot, Chain, Reads, bool], site: Site) -> Array:
    """Summed over the classes, one_hot(ids) * x is x at the ids, and only those need computing."""
    # On every platform: it reads and computes one element a row, in place of all.
    hot, chain, arrays, negated = found
    shape = site.node.inputs[0].shape
    ids = hot.classes_in(shape)
    picked = chain.taken(arrays, lambda x: jnp.take_along_axis(x, ids, hot.axis, mode="clip"))
    total = jnp.where(ids < shape[hot.axis], picked, 0).sum(site.node.params["axes"])
    return -total if negated else total
