"""Values of the function that its custom derivative rules close over.

`jax.grad` runs such a rule while those values are alive. We run it after the function has been
captured, when they are tracers of a finished trace. So we compute them again from the operands.
"""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jax.extend import core

from tracer.gradients.tangents import with_tangents
from tracer.ir import compat
from tracer.ir.cleanup import remove_dead_code, without_debug_calls
from tracer.ir.graph import Constant, Graph, Value
from tracer.ir.jaxprs import as_function, trace_graph


class Closures:
    def __init__(
        self, graph: Graph, operands: Mapping[Value, Any], find: Callable[[Any], Value | None]
    ) -> None:
        """`find(tracer)` is the value in `graph` of a tracer that the capture made."""
        self._graph, self._find = graph, find
        self._operands = [(weakref.ref(x), value) for value, x in operands.items() if is_tracer(x)]

    def resolve(self, graph: Graph, active: Collection[int] = ()) -> Graph:
        """`graph`, whose first inputs are the function's operands, without the stale tracers.

        None of them may move with the operands at `active`, for a rule cannot say how.
        """
        stale = {x: value for x in tracers_in(graph) if (value := self._value_of(x.data))}
        if not stale:
            return graph
        moving = with_tangents(self._graph, (self._graph.inputs[at] for at in self._own(active)))
        silent = without_debug_calls(self._graph)
        needed = remove_dead_code(silent.with_body(silent.nodes, list(stale.values())))
        if not moving.isdisjoint(stale.values()) or any(node.effects for node in needed.nodes):
            raise jax.errors.UnexpectedTracerError(
                f"A custom_jvp or custom_vjp rule in {self._graph.name} closes over a value that "
                "is being differentiated, or that comes from a callback. Pass it as an argument."
            )
        lifted = as_function(with_constants_as_inputs(graph, stale))

        def resolved(*inputs: Any) -> list[Any]:
            return lifted(*inputs, *as_function(needed)(*inputs[: len(needed.inputs)]))

        return trace_graph(resolved, [value.type for value in graph.inputs])

    def _own(self, positions: Collection[int]) -> list[int]:
        return [at for at in positions if at < len(self._graph.inputs)]

    def _value_of(self, tracer: Any) -> Value | None:
        given = (value for operand, value in self._operands if operand() is tracer)
        return self._find(tracer) or next(given, None)


def closures_of(graph: Graph, jaxpr: core.ClosedJaxpr, operands: Mapping[Value, Any]) -> Closures:
    """For a graph that was read from `jaxpr`, and has a node for each of its equations."""
    values: dict[Any, Value] = dict(zip(compat.unpack(jaxpr)[0].invars, graph.inputs, strict=False))
    for eqn, node in zip(jaxpr.eqns, graph.nodes, strict=True):
        values.update(zip(eqn.outvars, node.outputs, strict=True))
    return Closures(graph, operands, lambda tracer: values.get(compat.variable_of(tracer)))


def is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def constants_in(graph: Graph) -> list[Constant]:
    """Those that `graph` itself reads, not counting the graphs within it."""
    read = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
    return list(dict.fromkeys(value for value in read if isinstance(value, Constant)))


def tracers_in(graph: Graph) -> list[Constant]:
    return [constant for constant in constants_in(graph) if is_tracer(constant.data)]


def with_values_replaced(graph: Graph, replaced: Mapping[Any, Value]) -> Graph:
    nodes = [node.with_inputs([replaced.get(x, x) for x in node.inputs]) for node in graph.nodes]
    return graph.with_body(nodes, [replaced.get(x, x) for x in graph.outputs])


def with_constants_as_inputs(graph: Graph, constants: Collection[Constant]) -> Graph:
    """`graph`, which takes these after its own inputs."""
    inputs = {constant: Value(constant.type) for constant in constants}
    body = with_values_replaced(graph, inputs)
    return Graph((*graph.inputs, *inputs.values()), body.nodes, body.outputs, graph.debug_info)
