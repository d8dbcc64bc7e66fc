"""The logarithm of a sum of exponentials that are all `exp(-inf)`, as at an unreachable state.

In a finite loss its cotangent is zero, and JAX divides that by a sum of zero. We pass the zero on.
It is no mask: if a term is `log(p)` at p = 0, the loss does depend on p, whose gradient stays NaN.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from tracer.gradients.adapter import with_rule
from tracer.gradients.exponentials import Terms
from tracer.gradients.hazards import Hazards, function_of_jax, literal_in
from tracer.gradients.splicing import traced_before
from tracer.ir import compat, ops
from tracer.ir.cleanup import merge_duplicates, remove_dead_code
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import inline_calls, splice

_LOG_BASES = {"log": math.e, "log2": 2}
_PAIRS: dict[str | None, tuple[Callable[..., Array], float]] = {
    "logaddexp": (jnp.logaddexp, math.e),
    "logaddexp2": (jnp.logaddexp2, 2),
}


def opened_logsumexp(node: Node) -> list[Node]:
    """Where JAX's `logsumexp` has a custom derivative, the plain operations that it stands for."""
    if node.op != "custom_jvp_call" or not compat.is_logsumexp(node.graphs()[0].debug_info):
        return [node]
    nodes, results = splice(inline_calls(node.graphs()[0]), node.inputs, node)
    renamed = dict(zip(results, node.outputs, strict=True))
    made = {value for each in nodes for value in each.outputs}
    if len(renamed.keys() & made) != len(results):
        return [node]
    return [_renamed(each, renamed) for each in nodes]


def with_flat_empty_sum(node: Node, graph: Graph, terms: Terms, hazards: Hazards) -> list[Node]:
    """Nodes that compute what `node` does."""
    if node.op not in (*_LOG_BASES, "custom_jvp_call") or not any(map(hazards.moves, node.inputs)):
        return [node]
    if not all(jnp.issubdtype(each.dtype, jnp.floating) for each in node.inputs):
        return [node]
    if node.op == "custom_jvp_call":
        return _with_flat_pair(node, graph, terms.producers)
    weights = terms.weights(node.inputs[0])
    if weights is None:
        return [node]
    rule = functools.partial(_log_gradient, base=_LOG_BASES[node.op])
    if not weights:
        return [with_rule(node, node.op, rule, graph.debug_info)]
    nodes, empty = traced_before(node, _is_empty, [node.inputs[0], *weights])
    return [*nodes, with_rule(node, node.op, rule, graph.debug_info, extra=empty)]


def _with_flat_pair(node: Node, graph: Graph, producers: Mapping[Value, Node]) -> list[Node]:
    name = function_of_jax(node)
    literals = [literal_in(each, producers) for each in node.inputs]
    if name not in _PAIRS or any(each not in (None, -math.inf) for each in literals):
        return [node]
    (function, base), alignment = _PAIRS[name], _alignment(node.graphs()[0])
    if alignment is None:
        return [node]
    before, operands = splice(alignment, node.inputs, node)
    with jax.disable_jit(False):
        (call,), (result,) = traced_before(node, lambda *x: [compat.jit(function)(*x)], operands)
    if not result.can_replace(node.outputs[0]):
        return [node]
    rule = functools.partial(_pair_gradients, base=base)
    return [
        *before,
        with_rule(replace(call, outputs=node.outputs), str(name), rule, graph.debug_info),
    ]


def _alignment(body: Graph) -> Graph | None:
    """What makes the operands of a `logaddexp` meet element by element; None if that is unclear.

    Under `vmap` and `shard_map` the call keeps its name, but moves or casts them inside.
    """
    body = merge_duplicates(inline_calls(body))
    maxima = [node for node in body.nodes if node.op == "max"]
    if len(maxima) != 1:
        return None
    alignment = remove_dead_code(body.with_body(body.nodes, maxima[0].inputs))
    after = body.reached_from(maxima[0].outputs)
    later = (node for node in body.nodes if not after.isdisjoint(node.outputs))
    return alignment if all(node.op in ops.ELEMENTWISE for node in later) else None


def _is_empty(total: Array, *weights: Array) -> list[Array]:
    return [functools.reduce(jnp.logical_and, map(_are_harmless, weights), total == 0)]


@jax.custom_jvp
def _are_harmless(weights: Array) -> Array:
    """Negative weights may cancel to a sum of zero whose derivative is not zero."""
    return jnp.all(weights >= 0)


@functools.partial(_are_harmless.defjvp, symbolic_zeros=True)
def _are_harmless_if_they_move(operands: Any, tangents: Any) -> Any:
    """The loss depends on a weight of zero too. Any later derivative may be the one to ask."""
    (weights,), (tangent,) = operands, tangents
    moves = not isinstance(tangent, SymbolicZero)
    harmless = jnp.all(weights > 0) if moves else _are_harmless(weights)
    return harmless, SymbolicZero(jax.typeof(harmless).to_tangent_aval())


def _log_gradient(cotangent: Array, _: Array, total: Array, *given: Array, base: float) -> Array:
    empty = given[0] if given else total == 0
    return _infinite_unless_zero(cotangent, empty) / (jnp.where(empty, 1, total) * math.log(base))


def _pair_gradients(
    cotangent: Array, output: Array, a: Array, b: Array, *, base: float
) -> tuple[Array, ...]:
    empty = (a == -jnp.inf) & (b == -jnp.inf)
    cotangent = _infinite_unless_zero(cotangent, empty)
    gap = jnp.where((a == jnp.inf) & (b == jnp.inf), 0, a - b) * math.log(base)
    return tuple(cotangent * lax.logistic(jnp.where(empty, -jnp.inf, x)) for x in (gap, -gap))


def _infinite_unless_zero(cotangent: Array, where: Array) -> Array:
    """A loss that is infinite keeps its NaN gradient. Unlike a test for zero, this is linear."""
    ones = jnp.ones_like(cotangent)
    gain = jnp.where(where, jnp.finfo(cotangent.dtype).max * ones, ones)
    # The sum keeps XLA from multiplying two constant gains into an infinite one.
    return (cotangent * gain + jnp.where(where, cotangent, 0)) * gain


def _renamed(node: Node, names: Mapping[Value, Value]) -> Node:
    inputs, outputs = (tuple(names.get(x, x) for x in each) for each in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs)
