"""Which values of a graph have a tangent, as JAX would find while it differentiates."""

import functools
from collections.abc import Iterable

from tracer.ir.graph import Graph, Value
from tracer.ir.inlining import CUSTOM_CALLS, is_call
from tracer.ir.ops import STEPS


def with_tangents(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    """`sources`, and the values that move with them. A loop or a branch is taken to mix all."""

    def spread(body: Graph, moving: set[Value]) -> set[Value]:
        for node in body.nodes:
            given = frozenset(at for at, value in enumerate(node.inputs) if value in moving)
            if not given or node.op in STEPS or node.op == "stop_gradient":
                continue
            if is_call(node) and node.op not in CUSTOM_CALLS:
                moving.update(node.outputs[at] for at in returned(node.graphs()[0], given))
            else:
                moving.update(value for value in node.outputs if value.is_inexact)
        return moving

    @functools.cache
    def returned(body: Graph, given: frozenset[int]) -> list[int]:
        moving = spread(body, {body.inputs[at] for at in given})
        return [at for at, value in enumerate(body.outputs) if value in moving]

    return spread(graph, set(sources))
