"""Doing once, on a joined array, the elementwise work that each of its branches ends with."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.cleanup import params_key
from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import bind_node
from tracer.ir.ops import ELEMENTWISE, JOINS, joined_axis, keeps_order
from tracer.rewrites.costs import (
    Estimate,
)
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import CPU_ONLY, node_rule
from tracer.rewrites.site import Site
from tracer.rules.splits.branches import (
    MAX_RESHAPES,
    are_too_few,
    branch_costs,
    enough_branches,
    filling,
    is_reduced,
    scalar_behind,
)


class _Link(NamedTuple):
    node: Node
    position: int  # of the operand that is no scalar
    scalars: tuple[Value | None, ...]  # None in that place

    @property
    def key(self) -> Hashable:
        types = [each.dtype for each in self.node.inputs]
        return (self.node.op, params_key(self.node), self.node.context, self.scalars, *types)


def _last_link(value: Value, reads: int, site: Site) -> _Link | None:
    """The unary operation that computes `value`, reshapes aside, unless others need it too."""
    for _ in range(MAX_RESHAPES):
        node = site.producer(value)
        if node is None or site.uses(value) > reads or not value.is_static:
            return None
        if node.op in ELEMENTWISE:
            scalars = tuple(scalar_behind(each, site) for each in node.inputs)
            arrays = {x for x, scalar in zip(node.inputs, scalars, strict=True) if scalar is None}
            if len(arrays) != 1 or arrays.pop().shape != value.shape:
                return None
            return _Link(node, scalars.index(None), scalars)
        if not keeps_order(node):
            return None
        value, reads = node.inputs[0], 1
    return None


class _Run(NamedTuple):
    """Neighbouring operands of a join: `links`, last first, applied to each of `sources`."""

    places: Sequence[int]
    links: list[_Link]
    sources: list[Value]


class _Join(NamedTuple):
    runs: list[_Run]
    is_fused: bool


def _alike_branches(site: Site) -> _Join | None:
    inputs = site.node.inputs
    if are_too_few(len(inputs), site.machine) or not site.node.outputs[0].is_static:
        return None
    reads, runs = Counter(inputs), []
    last = {at: _last_link(x, reads[x], site) for at, x in enumerate(inputs) if x.size}
    for _, group in itertools.groupby(last.items(), lambda each: each[1] and each[1].key):
        places, found = zip(*group, strict=True)
        if are_too_few(len(places), site.machine):
            continue
        links, sources = [], []
        while found[0] and len({link and link.key for link in found}) == 1:
            links.append(found[0])
            sources = [link.node.inputs[link.position] for link in found]
            shared = Counter(x for node in {link.node for link in found} for x in node.inputs)
            found = tuple(_last_link(x, shared[x], site) for x in sources)
        if links:
            runs.append(_Run(places, links, sources))
    # A short run must not keep a long one from being hoisted.
    long = [run for run in runs if enough_branches(len(run.places), site.machine).miss <= 1]
    return _Join(long or runs, is_reduced(site.node, site)) if runs else None


def _join_costs(found: _Join, node: Node, machine: Machine) -> Iterator[Estimate]:
    for run in found.runs:
        elements = sum(each.size for each in run.sources)
        yield from branch_costs(len(run.places), elements, found.is_fused, machine)


@node_rule(JOINS, _alike_branches, _join_costs, platforms=CPU_ONLY)
def hoist_over_concatenate(found: _Join, node: Node, arrays: Arrays) -> Array:
    """concatenate([f(x) for x in xs]) = f(concatenate(xs)), where f works on each element alone.

    Each x first takes the shape of its branch's end, which moves no element.
    """
    axis = joined_axis(node)

    def shaped(value: Value, at: int) -> Array:
        array = arrays[value].reshape(node.inputs[at].shape)
        return jnp.expand_dims(array, axis) if node.op == "stack" else array

    hoisted = {at for run in found.runs for at in run.places}
    parts = {at: shaped(x, at) for at, x in enumerate(node.inputs) if at not in hoisted and x.size}
    for places, links, sources in found.runs:
        array = lax.concatenate(list(map(shaped, sources, places)), axis)
        for link in reversed(links):
            operands = [
                array if x is None else filling(arrays[x], array.shape) for x in link.scalars
            ]
            (array,) = bind_node(link.node, operands)
        parts[places[0]] = array
    return lax.concatenate([parts[at] for at in sorted(parts)], axis)
