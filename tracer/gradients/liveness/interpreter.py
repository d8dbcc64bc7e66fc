"""Replays a transposed graph, tracking liveness by a rule per operation."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax.numpy as jnp
import numpy as np

from tracer.gradients.liveness.layouts import among_masks
from tracer.gradients.liveness.masks import CLEANING_SCOPE, Fact, Mask, State, Tracked, is_cotangent
from tracer.gradients.markers import marker_p, without_markers
from tracer.gradients.opaque import is_unknown_with_body, warn_of
from tracer.ir import compat, ops
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.jaxprs import as_if_at, bind_node, from_jaxpr, to_jaxpr, trace_graph

Rule = Callable[..., Sequence[Tracked]]

_RULES: dict[str, Rule] = {}


def clean_dead_products(graph: Graph, residual_count: int) -> tuple[Graph | None, list[bool]]:
    """`graph` with dead elements kept at zero, or None if it needs no change.

    Also, for each of its results, whether any element can be live.
    """
    live: list[bool] = []

    def replay(*arrays: Any) -> list[Any]:
        states = [Fact.COEFFICIENT] * residual_count + [Fact.LIVE] * (len(arrays) - residual_count)
        results = run(graph, list(map(Tracked, arrays, states)))
        live.extend(each.state not in (Fact.DEAD, Fact.ZEROS) for each in results)
        return [each.array for each in results]

    traced = without_markers(trace_graph(replay, (value.type for value in graph.inputs)))
    if _cleans(traced):
        traced = from_jaxpr(compat.prune_jaxpr(to_jaxpr(traced)))
    return (traced if _cleans(traced) else None), live


def run(graph: Graph, operands: Sequence[Tracked]) -> list[Tracked]:
    tracked = dict(zip(graph.inputs, operands, strict=True))

    def read(value: Value) -> Tracked:
        if not isinstance(value, Constant):
            return tracked[value]
        return Tracked(value.data, Fact.ZEROS if _is_zero(value) else Fact.COEFFICIENT)

    for node in graph.nodes:
        tracked.update(zip(node.outputs, _step(node, list(map(read, node.inputs))), strict=True))
    return list(map(read, graph.outputs))


def handles(*names: str) -> Callable[[Rule], Rule]:
    """Register `rule(node, *operands) -> results`, for nodes that read a cotangent."""

    def register(rule: Rule) -> Rule:
        assert _RULES.keys().isdisjoint(names), names
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def carries(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The same for operations that multiply by nothing. The rule returns only states."""

    def register(states_of: Callable[..., State | list[State]]) -> Callable[..., Any]:
        @handles(*names)
        def rule(node: Node, *operands: Tracked) -> list[Tracked]:
            states = states_of(node, *operands)
            listed = states if isinstance(states, list) else [states] * len(node.outputs)
            return list(map(Tracked, apply(node, *operands), listed))

        return states_of

    return register


def apply(node: Node, *operands: Tracked) -> list[Any]:
    return bind_node(node, [each.array for each in operands])


def _step(node: Node, operands: list[Tracked]) -> Sequence[Tracked]:
    if any(is_cotangent(each.state) for each in operands):
        if node.op in _RULES and (node.graphs() or all(v.is_inexact for v in node.outputs)):
            arrays = (each.array for each in operands)
            with as_if_at(node), nullcontext() if node.graphs() else among_masks(*arrays):
                return _RULES[node.op](node, *operands)
        if any(isinstance(each.state, Mask) for each in operands) and is_unknown_with_body(node):
            warn_of(node)
        state = Fact.LIVE
    elif node.primitive is marker_p:
        return operands[1:]
    else:
        keeps_zeros = node.op in ops.KEEP_CONSTANTS and operands[0].state is Fact.ZEROS
        state = Fact.ZEROS if keeps_zeros else Fact.COEFFICIENT
    return [Tracked(each, state) for each in apply(node, *operands)]


def _is_zero(constant: Constant) -> bool:
    """Integers count too, as in a rule's `jnp.where(condition, cotangent, 0)`."""
    is_number = jnp.issubdtype(constant.dtype, np.number) or constant.dtype == bool
    return constant.literal and is_number and not np.any(np.asarray(constant.data))


def _cleans(graph: Graph) -> bool:
    scopes = (node.source.name_stack.stack for each in graph.walk() for node in each.nodes)
    return any(scope.name == CLEANING_SCOPE for stack in scopes for scope in stack)
