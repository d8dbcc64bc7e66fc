"""Products with a matrix that is better never formed: an inverse, or a low-rank update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from tracer.ir.graph import Constant, Graph, Node, Value, has_fixed_sizes
from tracer.ir.inlining import inline_calls
from tracer.ir.jaxprs import as_if_at, bind_node
from tracer.rewrites.costs import WIDE_NUMBERS, Work, require_gain, work_of_dot
from tracer.rewrites.patterns import match, op, var
from tracer.rewrites.rule import Decline, rewrite
from tracer.rewrites.site import Site
from tracer.rules.linalg.einsum import names_an_algorithm
from tracer.rules.linalg.regions import require_same_digits

_MATMUL = (((1,), (0,)), ((), ()))
_PRODUCT = op(
    "dot_general", var("a"), var("b"), dimension_numbers=_MATMUL, precision=var("precision")
)


class _Update(NamedTuple):
    """One operand of a product is `weights + scale * (a @ b)`, or minus that."""

    side: int
    weights: Any
    a: Any
    b: Any
    precision: Any
    scale: Any
    negated: bool


def _matrix_operands(site: Site) -> list[tuple[int, Node]]:
    """Which operands are matrices with one summed axis, and what computes each."""
    node, (summed, batch) = site.node, site.node.params["dimension_numbers"]
    values = (*node.inputs, *node.outputs)
    if len(summed[0]) != 1 or not has_fixed_sizes(values) or len({x.dtype for x in values}) > 1:
        return []
    found = [(side, site.producer(value)) for side, value in enumerate(node.inputs)]
    return [
        (side, maker)
        for side, maker in found
        if maker and len(maker.outputs[0].shape) == len(batch[0]) + 2
        if values[0].dtype.name in WIDE_NUMBERS and not site.is_hoisted(maker)
    ]


def _low_rank_operand(site: Site) -> _Update | None:
    for side, total in _matrix_operands(site):
        if total.op not in ("add", "sub") or site.uses(total.outputs[0]) > 1:
            continue
        for weights, term in (total.inputs, total.inputs[::-1])[: 1 + (total.op == "add")]:
            node, scale, private = site.producer(term), None, [term]
            if node and node.op == "mul" and not all(each.shape for each in node.inputs):
                scale, term = sorted(node.inputs, key=lambda each: len(each.shape))
                private.append(term)
            found = match(_PRODUCT, term, site)
            if not found or not has_fixed_sizes((found["a"], found["b"])):
                continue
            a, b = found["a"], found["b"]
            is_alike = weights.shape == term.shape and a.dtype == b.dtype == weights.dtype
            is_thin = len(a.shape) == len(b.shape) == 2 and 4 * (a.size + b.size) <= term.size
            is_private = all(site.uses(each) == 1 for each in private)
            if is_alike and is_thin and is_private and not names_an_algorithm(found["precision"]):
                return _Update(side, weights, a, b, found["precision"], scale, total.op == "sub")
    return None


@rewrite(op("dot_general").seen_as("update", _low_rank_operand), partitionable=False)
def low_rank_update(update: _Update, operands: Sequence[Array], site: Site) -> Array:
    """x @ (w + a @ b) = x @ w + (x @ a) @ b."""
    side, weights, a, b, precision, scale, negated = update
    (result,), rank, x = site.node.outputs, a.shape[1], operands[1 - side]
    sums_rows = site.node.params["dimension_numbers"][0][side] == (0,)
    first, outer = (a, b) if sums_rows else (b, a.T)
    require_same_digits(site.node, [x.shape, first.shape] if side else [first.shape, x.shape], site)
    forming = Work(rank * weights.size, 4 * weights.size)
    applying = Work(rank * (x.size + result.size), x.size + 3 * result.size)
    require_gain(forming, applying, site)

    def times(matrix: Array) -> Array:
        return bind_node(site.node, [x, matrix] if side else [matrix, x])[0]

    inner = times(first) if scale is None else times(first) * scale
    if side:
        extra = jnp.tensordot(inner, outer, 1, precision=precision)
    else:
        extra = jnp.tensordot(outer.T, inner, 1, precision=precision)
    return times(weights) - extra if negated else times(weights) + extra


def _argument_of(reference: Graph, value: Value, site: Site) -> Value | None:
    """The x for which `value` is computed just as `reference(x)` is."""
    makers = {each: node for node in reference.nodes for each in node.outputs}
    same: dict[Value, Value] = {}
    pending = [(reference.outputs[0], value)]
    while pending:
        model, value = pending.pop()
        if isinstance(model, Constant):
            if site.constant(value) != model.data:
                return None
        elif model in same or model not in makers:
            if same.setdefault(model, value) is not value:
                return None
        else:
            same[model], maker, node = value, makers[model], site.producer(value)
            if not (node and node.op == maker.op and len(node.inputs) == len(maker.inputs)):
                return None
            # As text, because jaxprs among the params compare by identity.
            if repr(node.params) != repr(maker.params) or value.shape != model.shape:
                return None
            if node.outputs.index(value) != maker.outputs.index(model):
                return None
            pending += zip(maker.inputs, node.inputs, strict=True)
    return same.get(reference.inputs[0])


def _inverse_operand(site: Site) -> tuple[int, Value] | None:
    for side, last in _matrix_operands(site):
        solve = site.producer(last.inputs[0]) if last.op == "transpose" else last
        inverse = site.node.inputs[side]
        if solve and solve.op == "custom_linear_solve" and inverse.shape[-1] == inverse.shape[-2]:
            with as_if_at(solve):  # for the mesh, inside a shard_map
                reference = site.scope.trace(lambda x: [jnp.linalg.inv(x)], [inverse])
            if matrix := _argument_of(inline_calls(reference), inverse, site):
                return side, matrix
    return None


@rewrite(op("dot_general").seen_as("found", _inverse_operand), partitionable=False)
def solve_for_inverse(found: tuple[int, Array], operands: Sequence[Array], site: Site) -> Array:
    """inv(a) @ b = solve(a, b), which is less work and no less accurate."""
    (side, matrix), (summed, batch) = found, site.node.params["dimension_numbers"]
    other, rank, length = operands[1 - side], matrix.ndim - 2, matrix.shape[-1]
    if site.uses(site.node.inputs[side]) > 1:
        raise Decline("the inverse is needed elsewhere too")
    if tuple(batch[side]) != tuple(range(rank)):
        raise Decline("the product does not pair its batch with the batch of matrices")
    factoring = Work(matrix.size * length / 3, 2 * matrix.size)
    inverting = Work(matrix.size * length, 4 * matrix.size)
    solving = Work(other.size * length, matrix.size + 2 * other.size)
    require_gain(factoring + inverting + work_of_dot(site.node), factoring + solving, site)
    other = jnp.moveaxis(other, (*batch[1 - side], *summed[1 - side]), range(rank + 1))
    matrix = matrix if summed[side] == (rank + 1,) else matrix.mT
    solved = jnp.linalg.solve(matrix, other.reshape(*other.shape[: rank + 1], -1)).reshape(
        other.shape
    )
    return jnp.moveaxis(solved, rank, -1) if side else solved
