"""Which piece of a piecewise function a point lies on, read off its graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracer.gradients.capturing import is_float
from tracer.gradients.checkers.stepping import Noted, Stepper, capture_floats, evaluate
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.jaxprs import bind_node
from tracer.ir.ops import STEPS

# Their derivatives are constant on each piece, and so tell the pieces apart.
_PIECEWISE_LINEAR = frozenset(
    {"abs", "max", "min", "clamp", "rem", "sort", "cummax", "cummin", "scatter-max", "scatter-min"}
    | {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"}
)


def decisions(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[bytes]:
    """Equal at two points if no comparison, maximum, rounding or the like comes out otherwise."""
    graph, operands, _, _ = capture_floats(fn, args, kwargs)
    log = _Log()
    log.run(graph, list(map(Noted, operands)))
    return log.entries


class _Log(Stepper):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[bytes] = []
        self._frozen = functools.cache(_frozen_nodes)

    def step(self, node: Node, operands: list[Noted]) -> list[Noted]:
        counts = not any(each in self._frozen(graph) for graph, each in self.enclosing)
        if counts and self.can_enter(node):
            return self.enter(node, operands)
        results = evaluate(node, operands)
        if counts and any(value.is_inexact for value in node.inputs):
            found = _decided(node, [each.array for each in operands], results)
            self.entries += [np.asarray(each).tobytes() for each in found]
        return [Noted(each) for each in results]


def _decided(node: Node, operands: list[Any], results: list[Any]) -> list[Any]:
    discrete = [each for each in results if not is_float(each) and isinstance(each.dtype, np.dtype)]
    if any(map(jnp.iscomplexobj, operands)):
        return discrete
    if node.op in STEPS:
        return results
    if node.op not in _PIECEWISE_LINEAR:
        return discrete
    floats = {at: jnp.asarray(each) for at, each in enumerate(operands) if is_float(each)}
    random = np.random.default_rng(0)
    tangents = {at: jnp.asarray(random.uniform(1, 2, x.shape), x.dtype) for at, x in floats.items()}

    def of_floats(given: dict[int, Any]) -> list[Any]:
        return bind_node(node, [given.get(at, each) for at, each in enumerate(operands)])

    return discrete + [
        each for each in jax.jvp(of_floats, (floats,), (tangents,))[1] if is_float(each)
    ]


def _frozen_nodes(graph: Graph) -> set[Node]:
    """The nodes that feed only `stop_gradient`, such as the maximum that a softmax subtracts."""
    used, held, frozen = set(graph.outputs), set[Value](), set[Node]()
    for node in reversed(graph.nodes):
        only_held = used.isdisjoint(node.outputs) and not held.isdisjoint(node.outputs)
        if node.op == "stop_gradient" or (only_held and _is_continuous(node)):
            frozen.add(node)
            held.update(node.inputs)
        else:
            used.update(node.inputs)
    return frozen


def _is_continuous(node: Node) -> bool:
    return node.op not in STEPS and all(value.is_inexact for value in node.outputs)
