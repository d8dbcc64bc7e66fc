"""A large array times a vector, as in decoding, where reading the array takes all the time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import Array

from lowering.native.routines.streaming import times_matrix
from tracer.ir import compat
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.jaxprs import replay
from tracer.ir.ops import Dot
from tracer.ir.routines import routine
from tracer.rewrites.costs import NEAR, Estimate, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.scope import Scope
from tracer.rewrites.site import Site
from tracer.rules.accuracy import MOST_SUMMED, WIDE_FLOATS
from tracer.rules.machine_code import (
    NATIVE_TRAITS,
    in_one_kernel,
    may_run_natively,
    require_machine_code,
)


class _Matrix(NamedTuple):
    """How the large operand lies in memory, if that is as one matrix."""

    sums_rows: bool
    small_order: tuple[int, ...]  # the other operand's free axes, and then those that match it


class _Thin(NamedTuple):
    nodes: list[Node]  # the product, after the transposition of its large operand if there is one
    operands: list[Value]
    side: int  # of the large operand
    matrix: _Matrix | None
    is_one_of_many: bool
    scope: Scope


def is_thin(node: Node, machine: Machine) -> bool:
    """A quick test."""
    if node.op != "dot_general" or not has_fixed_sizes(node.inputs):
        return False
    least = 1 if machine.ignores_costs else machine.least_thin_elements / NEAR
    rows = min(Dot(node).rows(side) for side in (0, 1))
    return rows <= NEAR * machine.most_thin_rows and max(x.size for x in node.inputs) >= least


def _thin_product(site: Site) -> _Thin | None:
    node, product = site.node, Dot(site.node)
    if not may_run_natively(site) or not is_thin(node, site.machine):
        return None
    side = max((0, 1), key=product.rows)
    nodes, operands = [node], list(node.inputs)
    maker = site.producer(operands[side])
    places: Sequence[int] = range(len(operands[side].shape))
    if maker and maker.op == "transpose":
        nodes.insert(0, maker)
        operands[side], places = maker.inputs[0], maker.params["permutation"]
    matrix = _as_matrix(product, side, places)
    if matrix is None and len(nodes) == 1 and _lies_in_order(product, side):
        return None
    if not _is_stored(operands[side], site):
        return None
    dtypes = {each.dtype.name for each in (*node.inputs, *node.outputs)}
    if len(dtypes) > 1 or dtypes.isdisjoint(WIDE_FLOATS) or product.names_an_algorithm:
        raise Decline("it is for one type, float32 or float64, with no algorithm named")
    return _Thin(nodes, operands, side, matrix, _is_one_of_many(site), site.scope)


def _as_matrix(product: Dot, side: int, places: Sequence[int]) -> _Matrix | None:
    """`places` says where each axis of the large operand lies in memory."""
    if product.batch_rank or not product.contracted_rank or product.depth > MOST_SUMMED:
        return None
    pairs = zip(product.contracted[side], product.contracted[1 - side], strict=True)
    summed, partners = zip(*sorted((places[own], other) for own, other in pairs), strict=True)
    free = tuple(places[axis] for axis in product.free(side))
    in_order = tuple(range(len(places)))
    if in_order not in (summed + free, free + summed):
        return None
    return _Matrix(summed + free == in_order, product.free(1 - side) + partners)


def _lies_in_order(product: Dot, side: int) -> bool:
    """Whether an operand is a batch of matrices, or of their transposes, as it lies."""
    shape = product.node.inputs[side].shape
    batch, summed, free = product.batch[side], product.contracted[side], product.free(side)
    orders = [*batch, *summed, *free], [*batch, *free, *summed]
    long = [[axis for axis in order if shape[axis] > 1] for order in orders]
    return any(order == sorted(order) for order in long)


def _is_stored(value: Value, site: Site) -> bool:
    """Otherwise XLA may compute it in the order that it wants, at no cost."""
    maker = site.producer(value)
    return not maker or site.uses(value) > 1 or maker.op in ("dynamic_update_slice", "scatter")


def _is_one_of_many(site: Site) -> bool:
    """Whether XLA's threads are likely to be awake when the product starts."""
    if __name__ not in site.memo:
        site.memo[__name__] = sum(is_thin(node, site.machine) for node in site.graph.nodes)
    is_in_a_loop = site.scope.invariant is not None
    return is_in_a_loop or site.memo[__name__] >= site.machine.least_thin_products


def _sizes(found: _Thin, node: Node, machine: Machine) -> Iterator[Estimate]:
    product, large = Dot(node), node.inputs[found.side]
    rows = product.rows(1 - found.side)
    is_row_by_matrix = found.side == 1 and rows == 1 and len(large.shape) == 2
    is_folded = is_row_by_matrix and compat.FOLDS_TRANSPOSED_MATRICES
    least: float = machine.least_thin_elements
    shortest = machine.least_thin_depth
    if found.matrix and (is_folded or len(found.nodes) == 1):
        # XLA transposes nothing here, so the gain is in threads, and in reading rows side by side.
        least, shortest = machine.least_streamed_elements, machine.least_streamed_side
        if found.matrix.sums_rows and rows > 1:
            least = machine.least_streamed_for_rows
        elif not found.matrix.sums_rows:
            order = list(found.matrix.small_order)
            pays = found.is_one_of_many and (rows == 1 or order == sorted(order))
            least = least if pays else math.inf
    yield Range("the small operand has {} rows", rows, most=machine.most_thin_rows)
    yield Range("the large one has {} elements", large.size, least=least)
    yield Range("each sum has {} terms", product.depth, least=shortest)
    yield Range("a matrix has {} rows", product.rows(found.side), least=shortest)


@node_rule("dot_general", _thin_product, _sizes, **NATIVE_TRAITS)
def thin_product(found: _Thin, node: Node, arrays: Arrays) -> list[Array]:
    """Read a large operand once and where it lies, since that takes longer than using it."""
    require_machine_code()

    def product(*given: Array) -> list[Array]:
        return [replay(found.nodes, dict(zip(found.operands, given, strict=True)))[node.outputs[0]]]

    def in_place(*given: Array) -> list[Array]:
        if found.matrix is None:
            return in_one_kernel(product, given, found.scope)
        return [_streamed(Dot(node), found.side, found.matrix, given)]

    return routine(in_place, product, *arrays.of(found.operands))


def _streamed(product: Dot, side: int, matrix: _Matrix, operands: Sequence[Array]) -> Array:
    vectors = operands[1 - side].transpose(matrix.small_order).reshape(-1, product.depth)
    shape = (product.depth, -1) if matrix.sums_rows else (-1, product.depth)
    result = times_matrix(vectors, operands[side].reshape(shape), matrix.sums_rows)
    return (result if side else result.T).reshape(product.node.outputs[0].shape)
