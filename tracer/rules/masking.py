"""XLA turns `x * mask`, for a boolean mask, into a select, so a NaN behind the mask vanishes.

Programs rely on that unawares. XLA does it only while it can see the cast, which a rule that slices
or moves the product would hide. So we do it first.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util

from tracer.ir.cleanup import remove_dead_code
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import splice
from tracer.ir.jaxprs import bind_node, typed_like
from tracer.rewrites.scope import Scope

_MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
_SUMS = frozenset({"reduce_sum", "dot_general"})


def masks_as_selects(graph: Graph, scope: Scope, keep_one_hots: bool) -> Graph:
    """`keep_one_hots` spares the sums over a comparison, for the rules that skip their zeros."""
    may_be_moved = scope.target.numerics != "strict" and not scope.partitioned
    if not (may_be_moved and any(map(_casts_booleans, graph.nodes))):
        return graph
    casts: dict[Value, list[Node]] = {}  # for each mask, the operations from its cast onwards
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}
    summed = {x for node in graph.nodes if node.op in _SUMS for x in node.inputs}
    compared = {node.outputs[0] for node in graph.nodes if node.op == "eq" and keep_one_hots}
    for original in graph.nodes:
        node = original.with_inputs([renamed.get(each, each) for each in original.inputs])
        if _casts_booleans(node):
            casts[node.outputs[0]] = [node]
        elif node.op in _MOVES and node.inputs[0] in casts and _keeps_size(node):
            casts[node.outputs[0]] = [*casts[node.inputs[0]], node]
        elif node.op == "mul" and (side := _masked_side(node, casts)) is not None:
            cast, *moves = casts[node.inputs[side]]
            if not (node.outputs[0] in summed and cast.inputs[0] in compared):
                operands = [cast.inputs[0], node.inputs[1 - side]]
                body = _select(node, operands, moves, scope)
                if body.outputs[0].can_replace(node.outputs[0]):
                    added, (renamed[node.outputs[0]],) = splice(body, operands, node)
                    nodes += added
                    continue
        nodes.append(node)
    outputs = [renamed.get(each, each) for each in graph.outputs]
    return remove_dead_code(graph.with_body(nodes, outputs)) if renamed else graph


def _casts_booleans(node: Node) -> bool:
    is_cast = node.op == "convert_element_type"
    return is_cast and node.inputs[0].dtype == bool and node.outputs[0].is_inexact


def _keeps_size(node: Node) -> bool:
    return len(node.inputs) == 1 and node.inputs[0].type.size == node.outputs[0].type.size


def _masked_side(node: Node, casts: dict[Value, list[Node]]) -> int | None:
    """A mask that is stretched stays a product in XLA too."""
    (result,) = node.outputs
    if any(x.dtype != result.dtype for x in node.inputs):
        return None
    masks = (side for side, x in enumerate(node.inputs) if x in casts and x.shape == result.shape)
    return next(masks, None)


def _select(product: Node, operands: Sequence[Value], moves: Sequence[Node], scope: Scope) -> Graph:
    def select(mask: Array, x: Array) -> list[Array]:
        for move in moves:
            (mask,) = bind_node(move, [mask])
        x = jnp.broadcast_to(x, mask.shape)
        return [typed_like(lax.select(mask, x, jnp.zeros_like(x)), product.outputs[0])]

    with product.context.manager, source_info_util.reset_name_stack():
        return scope.trace(select, operands)
