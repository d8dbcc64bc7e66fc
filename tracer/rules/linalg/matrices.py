"""Products with a matrix that is better never formed: an inverse, or a low-rank update."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.jaxprs import bind_node
from tracer.ir.ops import Dot
from tracer.rewrites.costs import Estimate, Gain, Loss, Work
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import WIDE_NUMBERS, require_same_digits
from tracer.rules.linalg.references import arguments_of, trace_like

_MATMUL = ((1,), (0,))


class _Update(NamedTuple):
    """One operand of a product is `weights + scale * (a @ b)`, or minus that."""

    side: int
    weights: Value
    low_rank: Node  # a @ b
    scale: Value | None
    negated: bool


def _matrix_operands(site: Site) -> list[tuple[int, Node]]:
    """Which operands are matrices with one summed axis, and what computes each."""
    product, values = Dot(site.node), (*site.node.inputs, *site.node.outputs)
    if product.contracted_rank != 1 or not has_fixed_sizes(values):
        return []
    if len({each.dtype for each in values}) > 1 or values[0].dtype.name not in WIDE_NUMBERS:
        return []
    found = []
    for side, value in enumerate(site.node.inputs):
        maker = site.producer(value)
        if maker and len(product.free(side)) == 1 and not site.is_hoisted(maker):
            found.append((side, maker))
    return found


def _low_rank_operand(site: Site) -> _Update | None:
    for side, total in _matrix_operands(site):
        if total.op not in ("add", "sub") or site.uses(total.outputs[0]) > 1:
            continue
        orders = [total.inputs, total.inputs[::-1]] if total.op == "add" else [total.inputs]
        for weights, term in orders:
            node, scale, private = site.producer(term), None, [term]
            if node and node.op == "mul" and not all(each.shape for each in node.inputs):
                scale, term = sorted(node.inputs, key=lambda each: len(each.shape))
                private.append(term)
                node = site.producer(term)
            is_private = all(site.uses(each) == 1 for each in private)
            if node and is_private and _is_low_rank(node, weights):
                update = _Update(side, weights, node, scale, negated=total.op == "sub")
                shapes = [each.shape for each in site.node.inputs]
                shapes[side] = node.inputs[0 if _sums_rows(update, site.node) else 1].shape
                require_same_digits(Dot(site.node), shapes, site.target.platform)
                return update
    return None


def _is_low_rank(node: Node, weights: Value) -> bool:
    if node.op != "dot_general" or not has_fixed_sizes(node.inputs):
        return False
    product, (a, b), (term,) = Dot(node), node.inputs, node.outputs
    is_plain = product.contracted == _MATMUL and not product.batch_rank
    is_alike = weights.shape == term.shape and a.dtype == b.dtype == weights.dtype
    is_thin = len(a.shape) == len(b.shape) == 2 and 4 * (a.size + b.size) <= term.size
    return is_plain and is_alike and is_thin and not product.names_an_algorithm


def _sums_rows(update: _Update, node: Node) -> bool:
    return Dot(node).contracted[update.side] == (0,)


def _update_costs(update: _Update, node: Node, machine: Machine) -> Iterator[Estimate]:
    rank, weights = Dot(update.low_rank).depth, update.weights
    x, (result,) = node.inputs[1 - update.side], node.outputs
    forming = Work(rank * weights.size, 4 * weights.size)
    applying = Work(rank * (x.size + result.size), x.size + 3 * result.size)
    yield Gain(forming, applying)


@node_rule("dot_general", _low_rank_operand, _update_costs)
def low_rank_update(update: _Update, node: Node, arrays: Arrays) -> Array:
    """x @ (w + a @ b) = x @ w + (x @ a) @ b."""
    x, (a, b) = arrays[node.inputs[1 - update.side]], arrays.of(update.low_rank.inputs)
    first, outer = (a, b) if _sums_rows(update, node) else (b, a.T)
    precision = update.low_rank.params["precision"]

    def times(matrix: Array) -> Array:
        return bind_node(node, [x, matrix] if update.side else [matrix, x])[0]

    inner = times(first) if update.scale is None else times(first) * arrays[update.scale]
    if update.side:
        extra = jnp.tensordot(inner, outer, 1, precision=precision)
    else:
        extra = jnp.tensordot(outer.T, inner, 1, precision=precision)
    main = times(arrays[update.weights])
    return main - extra if update.negated else main + extra


class _Inverse(NamedTuple):
    side: int
    matrix: Value  # that is inverted
    is_shared: bool


def _inverse_operand(site: Site) -> _Inverse | None:
    for side, last in _matrix_operands(site):
        solve = site.producer(last.inputs[0]) if last.op == "transpose" else last
        inverse = site.node.inputs[side]
        is_square = inverse.shape[-1] == inverse.shape[-2]
        if not (solve and solve.op == "custom_linear_solve" and is_square):
            continue
        if found := arguments_of(trace_like(jnp.linalg.inv, [inverse], solve, site), inverse, site):
            if Dot(site.node).batch[side] != tuple(range(len(inverse.shape) - 2)):
                raise Decline("the product does not pair its batch with the batch of matrices")
            return _Inverse(side, found[0], is_shared=site.uses(inverse) > 1)
    return None


def _solving_costs(found: _Inverse, node: Node, machine: Machine) -> Iterator[Estimate]:
    if found.is_shared:
        yield Loss("the inverse is needed elsewhere too")
    matrix, other = found.matrix, node.inputs[1 - found.side]
    length = matrix.shape[-1]
    factoring = Work(matrix.size * length / 3, 2 * matrix.size)
    inverting = Work(matrix.size * length, 4 * matrix.size)
    solving = Work(other.size * length, matrix.size + 2 * other.size)
    yield Gain(factoring + inverting + Work.of_dot(node), factoring + solving)


@node_rule("dot_general", _inverse_operand, _solving_costs)
def solve_for_inverse(found: _Inverse, node: Node, arrays: Arrays) -> Array:
    """inv(a) @ b = solve(a, b), which is less work and no less accurate."""
    product, side = Dot(node), found.side
    matrix, rank = arrays[found.matrix], product.batch_rank
    leading = (*product.batch[1 - side], *product.contracted[1 - side])
    other = jnp.moveaxis(arrays[node.inputs[1 - side]], leading, range(rank + 1))
    matrix = matrix if product.contracted[side] == (rank + 1,) else matrix.mT
    columns = other.reshape(*other.shape[: rank + 1], -1)
    solved = jnp.linalg.solve(matrix, columns).reshape(other.shape)
    return jnp.moveaxis(solved, rank, -1) if side else solved
