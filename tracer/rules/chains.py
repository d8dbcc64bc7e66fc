"""Elementwise work along an axis, redone for only some places on that axis."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import replay
from tracer.ir.ops import ELEMENTWISE
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.site import Site

_MAX_DEPTH = 6


@dataclass(frozen=True)
class Chain:
    """The elementwise `nodes`, which compute `result` from `sources`."""

    nodes: tuple[Node, ...]
    sources: tuple[Value, ...]
    result: Value
    axis: int

    @staticmethod
    def behind(result: Value, axis: int, site: Site) -> "Chain":
        nodes: dict[Node, None] = {}
        sources: dict[Value, None] = {}

        def visit(value: Value, depth: int) -> None:
            node = site.producer(value)
            if value in sources or node in nodes:
                return
            if node and node.op in ELEMENTWISE and _spans(value.shape, axis) and depth < _MAX_DEPTH:
                for each in node.inputs:
                    visit(each, depth + 1)
                nodes[node] = None
            else:
                sources[value] = None

        visit(result, 0)
        return Chain(tuple(nodes), tuple(sources), result, axis)

    def taken(self, arrays: Arrays, take: Callable[[Array], Array]) -> Array:
        """`take(result)`, where `take` keeps one place of the axis."""
        taken = {
            value: take(arrays[value]) if _spans(value.shape, self.axis) else arrays[value]
            for value in self.sources
        }
        # Not every primitive stretches an axis of length one.
        shape = lax.broadcast_shapes(*(each.shape for each in taken.values()))
        stretched = {value: jnp.broadcast_to(array, shape) for value, array in taken.items()}
        return replay(self.nodes, stretched)[self.result]


def _spans(shape: tuple[int, ...], axis: int) -> bool:
    return bool(shape) and shape[axis] != 1
