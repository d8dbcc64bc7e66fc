"""Finds the places where a function is locally flat, but JAX's derivative has 0 * inf or 0 / 0."""

import functools
from collections.abc import Callable, Sequence

from tracer.gradients.exponentials import Terms, sums_passed_in
from tracer.gradients.hazards import Hazards
from tracer.gradients.log_sums import opened_logsumexp, with_flat_empty_sum
from tracer.gradients.losers import with_losers_dropped
from tracer.gradients.splicing import with_axes_of
from tracer.ir import ops
from tracer.ir.cleanup import merge_duplicates
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import CUSTOM_CALLS

# An infinite operand makes their result infinite or NaN, unless a mask drops it.
_KEEP_INFINITIES = ops.SUMS | ops.KEEP_CONSTANTS | {"neg", "mul", "select_n", "reduce_sum"}


def with_flat_places(graph: Graph, active: Sequence[Value]) -> Graph:
    """`graph`, with the same values, to be differentiated by its inputs `active`."""
    averaged = _only_summed_into_results(graph)

    def opened(node: Node) -> list[Node]:
        return [node] if averaged.issuperset(node.outputs) else opened_logsumexp(node)

    graph = _expanded(graph, lambda _: opened)
    hazards, sums = Hazards(graph, active), sums_passed_in(graph)
    is_loss = not any(value.shape for value in graph.outputs if hazards.moves(value))
    is_cotangent_finite = is_loss and not hazards.any_steep

    def changes_in(body: Graph) -> Callable[[Node], list[Node]]:
        terms, differentiated = Terms(body, sums), _differentiated(body)

        def change(node: Node) -> list[Node]:
            if differentiated.isdisjoint(node.outputs):
                return [node]
            nodes = with_losers_dropped(node, hazards, is_cotangent_finite)
            if nodes != [node] or averaged.issuperset(node.outputs):
                return nodes
            return with_flat_empty_sum(node, body, terms, hazards)

        return change

    return _expanded(graph, changes_in)


def _expanded(graph: Graph, changes_in: Callable[[Graph], Callable[[Node], list[Node]]]) -> Graph:
    """Each node replaced by several, at any depth but for the bodies of custom derivatives."""

    @functools.cache
    def visit(body: Graph) -> Graph:
        change = changes_in(body)
        nodes = [new for old in body.nodes for new in change(enter(old))]
        changed = body.with_body(nodes, body.outputs)
        return body if changed is body else merge_duplicates(changed)

    def enter(node: Node) -> Node:
        with with_axes_of(node):
            return node if node.op in CUSTOM_CALLS else node.map_graphs(visit)

    return visit(graph)


def _differentiated(graph: Graph) -> set[Value]:
    """The values that can get a cotangent, unlike the maximum that a softmax subtracts."""
    found = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op != "stop_gradient" and any(x in found and x.is_inexact for x in node.outputs):
            found.update(node.inputs)
    return found


def _only_summed_into_results(graph: Graph) -> set[Value]:
    """Values such as the `logsumexp` of a mean cross-entropy, whose -inf no finite loss hides."""
    unsummed, hidden, found = set(graph.outputs), set[Value](), set[Value]()
    for node in reversed(graph.nodes):
        if not any(value.is_inexact for value in node.outputs):
            continue
        is_hidden = not hidden.isdisjoint(node.outputs)
        is_unsummed = not unsummed.isdisjoint(node.outputs)
        if not (is_hidden or is_unsummed):
            found.update(node.outputs)
        if is_hidden or not (node.op in _KEEP_INFINITIES or node.op == "div"):
            hidden.update(node.inputs)
        elif node.op == "div":
            hidden.add(node.inputs[1])
        if is_unsummed and (node.op != "reduce_sum" or node.outputs[0].shape):
            unsummed.update(node.inputs)
    return found
