"""Gathering before the product that a gather would mostly throw away."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracer.ir.axes import Window, resized
from tracer.ir.graph import Node, has_fixed_sizes
from tracer.rewrites.costs import Work, require_gain, work_of_dot
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Decline, Reads, rewrite
from tracer.rewrites.site import Site
from tracer.rules.linalg.regions import Region, require_same_digits

_COST_PER_GATHERED = 4  # in elements of a plain pass
_SPARE_ELEMENTS = 2**23  # of memory, that a rule may take for any product


@dataclass(frozen=True)
class _Lookup:
    """A gather that picks single places along `axes`, and takes every other axis whole."""

    node: Node
    axes: tuple[int, ...]

    @staticmethod
    def at(site: Site) -> "_Lookup | None":
        node, shape = site.node, site.node.inputs[0].shape
        if not has_fixed_sizes((*node.inputs, *node.outputs)) or node.inputs[0].size >= 2**31:
            return None
        numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
        axes = sorted({*numbers.collapsed_slice_dims, *numbers.operand_batching_dims})
        if any(sizes[a] != n for a, n in enumerate(shape) if a not in axes):
            return None
        return _Lookup(node, tuple(axis for axis in axes if shape[axis] != 1))

    @property
    def count(self) -> int:
        return math.prod(self.node.inputs[1].shape[:-1])

    def places(self, indices: Array) -> Array:
        """Where each slice lies, counted in row-major order along `axes`. -1 if it is filled."""
        shape, params = self.node.inputs[0].shape, self.node.params
        thin = [n if axis in self.axes else 1 for axis, n in enumerate(shape)]
        numbers, sizes = params["dimension_numbers"], (1,) * len(shape)
        every = lax.iota(np.int32, math.prod(thin)).reshape(thin)
        return lax.gather(every, indices, numbers, sizes, mode=params["mode"], fill_value=-1)

    def coordinates(self, places: Array) -> dict[int, Array]:
        lengths = [self.node.inputs[0].shape[axis] for axis in self.axes]
        found = jnp.unravel_index(jnp.maximum(places.ravel(), 0), lengths)
        return dict(zip(self.axes, found, strict=True))

    def finished(self, slices: Array, places: Array) -> Array:
        """The result, from its slices along a first axis."""
        (result,), params = self.node.outputs, self.node.params
        offsets = params["dimension_numbers"].offset_dims
        slices = slices.reshape(
            *self.node.inputs[1].shape[:-1], *(result.shape[a] for a in offsets)
        )
        slices = jnp.moveaxis(slices, range(-len(offsets), 0), offsets)
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return slices
        return jnp.where(places < 0, np.asarray(params["fill_value"], result.dtype), slices)


def _gathered_product(site: Site) -> tuple[_Lookup, Region, Reads] | None:
    if (lookup := _Lookup.at(site)) is None or not lookup.axes:
        return None
    shape = site.node.inputs[0].shape
    if 2 * lookup.count > math.prod(shape[axis] for axis in lookup.axes):
        return None
    # The first of the axes takes all the slices, and the others keep a length of one.
    window = tuple(axis if axis in lookup.axes else None for axis in range(len(shape)))
    lengths = [lookup.count if axis == lookup.axes[0] else 1 for axis in range(len(shape))]
    found = Region.before(site, window, lengths, together=True)
    return found and (lookup, *found)


@rewrite(op("gather").seen_as("found", _gathered_product), partitionable=False)
def gather_first(
    found: tuple[_Lookup, Region, Reads], operands: Sequence[Array], site: Site
) -> Array:
    """Each row of a product, and of work along rows, needs only that row of its inputs."""
    lookup, region, arrays = found
    places = lookup.places(operands[1])
    coordinates = tuple(lookup.coordinates(places).values())

    def cut(array: Array, window: Window) -> Array:
        if not (own := [window.index(axis) for axis in lookup.axes if axis in window]):
            return array
        rows = jnp.moveaxis(array, own, range(len(own)))[coordinates]
        return jnp.moveaxis(jnp.expand_dims(rows, range(1, len(own))), range(len(own)), own)

    return lookup.finished(
        jnp.moveaxis(region.narrowed(arrays, cut, site), lookup.axes[0], 0), places
    )


def _sampled(site: Site) -> tuple[_Lookup, Node, tuple[Any, ...]] | None:
    value = site.node.inputs[0]
    lookup, node = _Lookup.at(site), site.producer(value)
    if not (lookup and node and node.op == "dot_general" and site.uses(value) == 1):
        return None
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    is_plain = len(summed) == 1 and not batch and all(len(x.shape) == 2 for x in node.inputs)
    if not (is_plain and lookup.axes == (0, 1) and has_fixed_sizes(node.inputs)):
        return None
    return None if site.is_hoisted(node) else (lookup, node, node.inputs)


@rewrite(op("gather").seen_as("found", _sampled), partitionable=False)
def sampled_product(
    found: tuple[_Lookup, Node, tuple[Array, ...]], operands: Sequence[Array], site: Site
) -> Array:
    """(a @ b)[i, j] = a[i] @ b[:, j], which is all that a diagonal of a product needs."""
    lookup, product, factors = found
    summed = [axes[0] for axes in product.params["dimension_numbers"][0]]
    depth = factors[0].shape[summed[0]]
    require_same_digits(product, [resized((1, 1), axis, depth) for axis in summed], site)
    terms = lookup.count * depth
    if 2 * terms > max(work_of_dot(product).elements, _SPARE_ELEMENTS):
        raise Decline("a row and a column for each entry would take more memory than the product")
    require_gain(work_of_dot(product), Work(terms, 2 * _COST_PER_GATHERED * terms), site)
    places = lookup.places(operands[1])
    triples = zip(factors, summed, lookup.coordinates(places).values(), strict=True)
    rows = [jnp.moveaxis(factor, axis, 1)[at] for factor, axis, at in triples]
    numbers = (((1,), (1,)), ((0,), (0,)))
    params = {**product.params, "dimension_numbers": numbers, "out_sharding": None}
    return lookup.finished(lax.dot_general_p.bind(*rows, **params), places)
