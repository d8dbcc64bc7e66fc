"""A user's rule for a function that was called under `vmap`, inside the function to differentiate.

The call keeps its name, but its operands have gained an axis, and nothing records which.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from tracer.gradients.adapter import with_rule
from tracer.gradients.splicing import traced_before
from tracer.ir import compat, ops
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import inline_calls
from tracer.ir.jaxprs import as_function
from tracer.ir.sources import function_name, user_line

Axes = tuple[int, ...]  # for each axis of an operand, the axis of the result along which it runs

_KEEP_AXES = ops.ELEMENTWISE | ops.SPECIAL_FUNCTIONS | {"pvary", "copy"}


def is_under_vmap(node: Node) -> bool:
    return "vmap" in compat.names_in(node.source)[1]


def with_rule_under_vmap(
    node: Node, op: str, backward: Callable[..., Any], debug_info: Any
) -> list[Node]:
    """Like `with_rule`, for a call. Operands that meet element by element are lined up first."""
    body = node.graphs()[0]
    places = _places(body) if len(body.inputs) == len(node.inputs) else None
    if places and all(_is_trailing(axes, node.outputs[0]) for axes in places):
        return [with_rule(node, op, backward, debug_info)]
    if places and _is_elementwise_in_jax(body):
        *before, call = _on_lined_up_operands(node, op, places)
        return [*before, with_rule(call, op, backward, debug_info)]
    warnings.warn(
        f"At {user_line([node.source])}, {op!r} is called under vmap, so the gradient rule "
        f"{function_name(backward)} gets whole batches, and is wrong unless it allows for that. "
        "To give it one example at a time, write jax.vmap(tracer.differentiable(fn, ...)).",
        stacklevel=2,
    )
    return [with_rule(node, op, backward, debug_info)]


def _is_elementwise_in_jax(body: Graph) -> bool:
    """For a body that has `_places`: whether it was `vmap` that moved the axes."""
    # Of JAX's functions, only `outer` pairs its operands' axes otherwise than by broadcasting.
    if compat.name_in_jax(body.debug_info) in (None, "outer"):
        return False
    if len(body.inputs) > 1:
        return True
    computes = any(node.op in ops.ELEMENTWISE for node in inline_calls(body).nodes)
    return computes and body.inputs[0].size == body.outputs[0].size


def _places(body: Graph) -> list[Axes] | None:
    """The axes of each operand, if the one result follows from them element by element."""
    body = inline_calls(body)
    if len(body.outputs) != 1:
        return None
    found = [_place_of(each, body) for each in body.inputs]
    return None if None in found else [each for each in found if each is not None]


def _place_of(operand: Value, body: Graph) -> Axes | None:
    (result,) = body.outputs
    places: dict[Value, Axes] = {operand: tuple(range(len(operand.shape)))}
    for node in body.nodes:
        arriving = {places[each] for each in node.inputs if each in places}
        if not arriving:
            continue
        axes = _moved(arriving.pop(), node)
        if axes is None or arriving:
            return None
        places[node.outputs[0]] = axes
    # Only the rule reads an operand that the result ignores, so nothing shows where its axes go.
    return places.get(result, None if operand.shape else ())


def _moved(axes: Axes, node: Node) -> Axes | None:
    if node.op == "broadcast_in_dim":
        return tuple(node.params["broadcast_dimensions"][axis] for axis in axes)
    if node.op == "transpose":
        return tuple(list(node.params["permutation"]).index(axis) for axis in axes)
    return axes if node.op in _KEEP_AXES else None


def _is_trailing(axes: Axes, result: Value) -> bool:
    rank = len(result.shape)
    return axes == tuple(range(rank - len(axes), rank))


def _on_lined_up_operands(node: Node, op: str, places: Sequence[Axes]) -> list[Node]:
    """Nodes that line up the operands, and last a call on those that computes what `node` does."""
    rank = len(node.outputs[0].shape)
    missing = [[axis for axis in range(rank) if axis not in axes] for axes in places]
    orders = [np.argsort(axes).tolist() for axes in places]
    inputs = tuple(Value(each.type) for each in node.inputs)
    alone = Graph(inputs, (node.with_inputs(inputs),), node.outputs, node.graphs()[0].debug_info)

    def line_up(*operands: Array) -> list[Array]:
        steps = zip(operands, orders, missing, strict=True)
        return [lax.expand_dims(lax.transpose(x, order), new) for x, order, new in steps]

    def restore_and_call(*operands: Array) -> list[Array]:
        steps = zip(operands, map(np.argsort, orders), missing, strict=True)
        restored = [lax.transpose(lax.squeeze(x, new), back.tolist()) for x, back, new in steps]
        return list(as_function(alone)(*restored))

    restore_and_call.__name__ = op
    before, operands = traced_before(node, line_up, node.inputs)
    with jax.disable_jit(False):
        (call,), _ = traced_before(node, compat.jit(restore_and_call), operands)
    return [*before, replace(call, outputs=node.outputs)]
