"""Gathering before the product that a gather would mostly throw away."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracer.ir.axes import Window, resized
from tracer.ir.graph import Node, has_fixed_sizes
from tracer.ir.ops import Dot, Gather
from tracer.rewrites.costs import Estimate, Gain, Memory, Work
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import require_same_digits
from tracer.rules.linalg.regions import Region


@dataclass(frozen=True)
class _Lookup:
    """A gather that picks single places along `axes`, and takes every other axis whole."""

    gather: Gather
    axes: tuple[int, ...]

    @staticmethod
    def of(node: Node) -> "_Lookup | None":
        gather = Gather(node)
        if not has_fixed_sizes((*node.inputs, *node.outputs)) or gather.operand.size >= 2**31:
            return None
        shape, spanned = gather.operand.shape, gather.window_axes.values()
        if any(node.params["slice_sizes"][axis] != shape[axis] for axis in spanned):
            return None
        picked = (axis for axis, length in enumerate(shape) if axis not in spanned and length != 1)
        return _Lookup(gather, tuple(picked))

    @property
    def count(self) -> int:
        return math.prod(self.gather.batch_shape)

    @property
    def lengths(self) -> list[int]:
        return [self.gather.operand.shape[axis] for axis in self.axes]

    def places(self, arrays: Arrays) -> Array:
        """Where each slice lies, counted in row-major order along `axes`. -1 if it is filled."""
        gather, shape = self.gather, self.gather.operand.shape
        thin = [length if axis in self.axes else 1 for axis, length in enumerate(shape)]
        every = lax.iota(np.int32, math.prod(thin)).reshape(thin)
        indices, mode = arrays[gather.indices], gather.node.params["mode"]
        return lax.gather(
            every, indices, gather.numbers, (1,) * len(shape), mode=mode, fill_value=-1
        )

    def coordinates(self, places: Array) -> tuple[Array, ...]:
        return jnp.unravel_index(jnp.maximum(places.ravel(), 0), self.lengths)

    def finished(self, slices: Array, places: Array) -> Array:
        """The result, from its slices along a first axis."""
        gather = self.gather
        (result,), offsets = gather.node.outputs, list(gather.window_axes)
        slices = slices.reshape(*gather.batch_shape, *(result.shape[axis] for axis in offsets))
        slices = jnp.moveaxis(slices, range(-len(offsets), 0), offsets)
        if not gather.fills:
            return slices
        fill = np.asarray(gather.node.params["fill_value"], result.dtype)
        return jnp.where(places < 0, fill, slices)


class _GatheredRegion(NamedTuple):
    lookup: _Lookup
    region: Region


def _gathered_product(site: Site) -> _GatheredRegion | None:
    lookup = _Lookup.of(site.node)
    if lookup is None or not lookup.axes or 2 * lookup.count > math.prod(lookup.lengths):
        return None
    # The first of the axes takes all the slices, and the others keep a length of one.
    axes = range(len(lookup.gather.operand.shape))
    window = tuple(axis if axis in lookup.axes else None for axis in axes)
    lengths = [lookup.count if axis == lookup.axes[0] else 1 for axis in axes]
    region = Region.before(site, window, lengths, together=True)
    return None if region is None else _GatheredRegion(lookup, region)


def _gathering_costs(found: _GatheredRegion, node: Node, machine: Machine) -> Iterator[Estimate]:
    yield found.region.gain(machine.gathered_run)


@node_rule("gather", _gathered_product, _gathering_costs)
def gather_first(found: _GatheredRegion, node: Node, arrays: Arrays) -> Array:
    """Each row of a product, and of work along rows, needs only that row of its inputs."""
    lookup, region = found
    places = lookup.places(arrays)
    coordinates = lookup.coordinates(places)

    def cut(array: Array, window: Window) -> Array:
        own = [window.index(axis) for axis in lookup.axes if axis in window]
        if not own:
            return array
        rows = jnp.moveaxis(array, own, range(len(own)))[coordinates]
        return jnp.moveaxis(jnp.expand_dims(rows, range(1, len(own))), range(len(own)), own)

    slices = jnp.moveaxis(region.narrowed(arrays, cut), lookup.axes[0], 0)
    return lookup.finished(slices, places)


class _Sampled(NamedTuple):
    lookup: _Lookup
    product: Dot


def _sampled(site: Site) -> _Sampled | None:
    matrix = site.node.inputs[0]
    lookup, node = _Lookup.of(site.node), site.producer(matrix)
    if not (lookup and node and node.op == "dot_general" and site.uses(matrix) == 1):
        return None
    product = Dot(node)
    of_matrices = all(len(each.shape) == 2 for each in node.inputs) and not product.batch_rank
    is_plain = of_matrices and product.contracted_rank == 1 and has_fixed_sizes(node.inputs)
    if not is_plain or lookup.axes != (0, 1) or site.is_hoisted(node):
        return None
    vectors = [resized((1, 1), axis, product.depth) for (axis,) in product.contracted]
    require_same_digits(product, vectors, site.target.platform)
    return _Sampled(lookup, product)


def _sampling_costs(found: _Sampled, node: Node, machine: Machine) -> Iterator[Estimate]:
    before = Work.of_dot(found.product.node)
    terms = found.lookup.count * found.product.depth
    itemsize = node.outputs[0].dtype.itemsize
    yield Memory(
        2 * terms * itemsize,
        max(before.elements * itemsize, machine.spare_bytes),
        "a row and a column for each entry would take more memory than the product",
    )
    per_factor = machine.gathered_element * terms + machine.gathered_run * found.lookup.count
    yield Gain(before, Work(terms, 2 * per_factor))


@node_rule("gather", _sampled, _sampling_costs)
def sampled_product(found: _Sampled, node: Node, arrays: Arrays) -> Array:
    """(a @ b)[i, j] = a[i] @ b[:, j], which is all that a diagonal of a product needs."""
    lookup, product = found
    places = lookup.places(arrays)
    sides = zip(product.node.inputs, product.contracted, lookup.coordinates(places), strict=True)
    rows = [jnp.moveaxis(arrays[factor], axis, 1)[wanted] for factor, (axis,), wanted in sides]
    entries = product.apply(rows, contracted=((1,), (1,)), batch=((0,), (0,)))
    return lookup.finished(entries, places)
