"""Drops what loses a maximum, a minimum or a clip, as `where` drops the side not chosen.

An element loses only if another is strictly better, so neither a tie nor a NaN drops anything.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tracer.gradients.hazards import Hazards, function_of_jax
from tracer.gradients.markers import Reach, marked_unless_beaten
from tracer.gradients.ruled import Ruled
from tracer.gradients.splicing import traced_before
from tracer.ir.graph import Node
from tracer.ir.jaxprs import bind_node

# From a node and its operands, where each of them loses.
Contest = Callable[..., Sequence[Array]]


def _beaten_in_reduction(node: Node, x: Array) -> list[Array]:
    best = lax.expand_dims(bind_node(node, [x])[0], node.params["axes"])
    return [x < best if node.op == "reduce_max" else x > best]


def _beaten_in_clamp(_: Node, low: Array, x: Array, high: Array) -> list[Array]:
    return [(low < x) | (low > high), (x < low) | (x > high), (high > low) & (high > x)]


def _given_nothing_by_rule(node: Node, *operands: Array) -> list[Array]:
    """Under `ties=` the rule knows who loses, also once `vmap` has moved the axes."""
    (result,) = bind_node(node, operands)
    probe = jnp.where(jnp.isnan(result), result, jnp.ones_like(result))
    return [each == 0 for each in node.params["derivative"].backward([probe], [result], operands)]


def _gets_nothing(node: Node, x: Array) -> Array:
    """A user may have given JAX's function another derivative, such as a straight-through one."""
    result, pullback = jax.vjp(lambda x: bind_node(node, [x])[0], x)
    return pullback(jnp.ones_like(result))[0] == 0


_OF_PRIMITIVES: dict[str, Contest] = {
    "max": lambda _, a, b: [a < b, b < a],
    "min": lambda _, a, b: [a > b, b > a],
    "clamp": _beaten_in_clamp,
    "reduce_max": _beaten_in_reduction,
    "reduce_min": _beaten_in_reduction,
}
# JAX's derivatives of these select, so an infinite cotangent never gets to a loser.
_OF_FUNCTIONS: dict[str | None, Contest] = {
    "relu": lambda node, x: [(x < 0) & _gets_nothing(node, x)],
    "relu6": lambda node, x: [((x < 0) | (x > 6)) & _gets_nothing(node, x)],
}


def with_losers_dropped(node: Node, hazards: Hazards, is_cotangent_finite: bool) -> list[Node]:
    """Nodes that compute what `node` does."""
    contest = _contest(node)
    if contest is None or not jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        return [node]
    multiplies_by_zero = node.op in _OF_PRIMITIVES and not is_cotangent_finite
    reaches = {
        at: hazards.reach_needed(value)
        for at, value in enumerate(node.inputs)
        if hazards.moves(value)
    }
    if not multiplies_by_zero:
        reaches = {at: reach for at, reach in reaches.items() if reach is not Reach.NONE}
    if not reaches:
        return [node]

    def marked(*operands: Any) -> list[Array]:
        beaten = contest(node, *map(lax.stop_gradient, operands))
        return [marked_unless_beaten(operands[at], beaten[at], reaches[at]) for at in reaches]

    nodes, results = traced_before(node, marked, node.inputs)
    changed = dict(zip(reaches, results, strict=True))
    return [*nodes, node.with_inputs([changed.get(at, x) for at, x in enumerate(node.inputs)])]


def _contest(node: Node) -> Contest | None:
    if node.op == "custom_jvp_call" and len(node.inputs) == 1:
        return _OF_FUNCTIONS.get(function_of_jax(node))
    rule = node.params.get("derivative")
    if isinstance(rule, Ruled) and rule.settles_ties:
        return _given_nothing_by_rule
    return _OF_PRIMITIVES.get(node.op)
