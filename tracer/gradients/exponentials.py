"""Reads values as sums of exponentials, which are zero only where they are flat."""

from collections import Counter
from collections.abc import Set

import jax.numpy as jnp

from tracer.gradients.hazards import literal_in
from tracer.ir import compat, ops
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import CUSTOM_CALLS

_MAX_DEPTH = 24
_KEEP_TERMS = ops.KEEP_CONSTANTS | ops.ADDITIONS | ops.JOINS | ops.CUTS
_KEEP_TERMS |= {"transpose", "rev", "reduce_sum", "cumsum", "abs", "pad", "scatter-add"}


def sums_passed_in(graph: Graph) -> set[Value]:
    """The inputs of nested bodies that always get a sum without weights, such as a softmax."""
    uses = Counter(body for each in graph.walk() for node in each.nodes for body in node.graphs())
    found: set[Value] = set()

    def visit(outer: Graph) -> None:
        terms = Terms(outer, found)
        for node in outer.nodes:
            for body in node.graphs() if node.op not in CUSTOM_CALLS else ():
                if uses[body] == 1:
                    given = _unchanging_inputs(node, body)
                    found.update(x for x, operand in given if terms.weights(operand) == [])
                    visit(body)

    visit(graph)
    return found


def _unchanging_inputs(node: Node, body: Graph) -> list[tuple[Value, Value]]:
    """Inputs of `body`, each with the operand that it is, or is a part of."""
    if node.op not in ("scan", "cond", "remat2", "jit", "shard_map"):
        return []
    operands = node.inputs[1:] if node.op == "cond" else node.inputs
    carries = ops.Scan(node).split(body.inputs)[1] if node.op == "scan" else ()
    return [pair for pair in zip(body.inputs, operands, strict=True) if pair[0] not in carries]


class Terms:
    def __init__(self, graph: Graph, sums: Set[Value] = frozenset()) -> None:
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self._known: dict[Value, list[Value] | None] = {x: [] for x in graph.inputs if x in sums}

    def weights(self, value: Value, depth: int = 0) -> list[Value] | None:
        """The other factors in the terms of `value`; None if it is no such sum."""
        if value not in self._known:
            node = self.producers.get(value)
            is_real = jnp.issubdtype(value.dtype, jnp.floating)
            fits = is_real and depth < _MAX_DEPTH
            found = self._read(node, value, depth + 1) if node and fits else None
            self._known[value] = found and list(dict.fromkeys(found))
        return self._known[value]

    def _read(self, node: Node, value: Value, depth: int) -> list[Value] | None:
        if self._is_exponential(node):
            return []
        if node.op == "cond":
            at = node.outputs.index(value)
            is_sum = all(self._is_plain_sum_in_branch(node, each, at) for each in node.graphs())
            return [] if is_sum else None
        if node.op == "select_n" or node.op in _KEEP_TERMS:
            floats = (x for x in node.inputs if x.is_inexact)
            terms = [x for x in floats if literal_in(x, self.producers) != 0]
        elif node.op in ("gather", "dynamic_slice") and not _fills_with_negative(node):
            terms = [node.inputs[0]]
        elif node.op in ("mul", "div", "dot_general"):
            terms = list(node.inputs)
        else:
            return None
        parts = [self.weights(each, depth) for each in terms]
        others = [x for x, part in zip(terms, parts, strict=True) if part is None]
        is_scaled = node.op in ("mul", "dot_general") or (node.op == "div" and parts[0] is not None)
        if not terms or len(others) > is_scaled or any(map(_is_complex, others)):
            return None
        return others + [weight for part in parts for weight in part or ()]

    def _is_exponential(self, node: Node) -> bool:
        if node.op == "pow":
            return (literal_in(node.inputs[0], self.producers) or 0) > 0
        if node.op == "custom_jvp_call":
            return compat.name_in_jax(node.graphs()[0].debug_info) == "_softmax"
        return node.op in ("exp", "exp2")

    def _is_plain_sum_in_branch(self, cond: Node, branch: Graph, at: int) -> bool:
        result = branch.outputs[at]
        if result in branch.inputs:
            return self.weights(cond.inputs[1 + branch.inputs.index(result)]) == []
        return Terms(branch).weights(result) == []


def _fills_with_negative(node: Node) -> bool:
    return bool((node.params.get("fill_value") or 0) < 0)


def _is_complex(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.complexfloating)
