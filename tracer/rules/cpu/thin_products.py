"""A large array times a vector, as in decoding, where XLA would first transpose the array."""

from collections.abc import Iterator
from typing import NamedTuple

from jax import Array

from tracer.ir import compat
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.jaxprs import replay
from tracer.ir.ops import Dot
from tracer.ir.routines import routine
from tracer.rewrites.costs import NEAR, Estimate, Loss, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.scope import Scope
from tracer.rewrites.site import Site
from tracer.rules.accuracy import WIDE_FLOATS
from tracer.rules.machine_code import (
    NATIVE_TRAITS,
    in_one_kernel,
    may_run_natively,
    require_machine_code,
)


class _Thin(NamedTuple):
    nodes: list[Node]  # the product, after the transposition of its large operand if there is one
    operands: list[Value]
    side: int  # of the large operand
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
    if maker and maker.op == "transpose":
        nodes.insert(0, maker)
        operands[side] = maker.inputs[0]
    elif _lies_in_order(product, side):
        return None
    if site.producer(operands[side]) and not _is_stored(operands[side], site):
        return None
    dtypes = {each.dtype.name for each in (*node.inputs, *node.outputs)}
    if len(dtypes) > 1 or dtypes.isdisjoint(WIDE_FLOATS) or product.names_an_algorithm:
        raise Decline("it is for one type, float32 or float64, with no algorithm named")
    return _Thin(nodes, operands, side, site.scope)


def _lies_in_order(product: Dot, side: int) -> bool:
    """Whether an operand is a batch of matrices, or of their transposes, as it lies."""
    shape = product.node.inputs[side].shape
    batch, summed, free = product.batch[side], product.contracted[side], product.free(side)
    orders = [*batch, *summed, *free], [*batch, *free, *summed]
    long = [[axis for axis in order if shape[axis] > 1] for order in orders]
    return any(order == sorted(order) for order in long)


def _is_stored(value: Value, site: Site) -> bool:
    """Otherwise XLA may compute it in the order that it wants, at no cost."""
    return site.uses(value) > 1 or site.producers[value].op in ("dynamic_update_slice", "scatter")


def _sizes(found: _Thin, node: Node, machine: Machine) -> Iterator[Estimate]:
    rows, large = Dot(node).rows(1 - found.side), node.inputs[found.side]
    is_row_by_matrix = found.side == 1 and rows == 1 and len(large.shape) == 2
    if is_row_by_matrix and compat.FOLDS_TRANSPOSED_MATRICES:
        yield Loss("this XLA reads such a matrix where it lies")
    yield Range("the small operand has {} rows", rows, most=machine.most_thin_rows)
    yield Range("the large one has {} elements", large.size, least=machine.least_thin_elements)
    yield Range("each sum has {} terms", Dot(node).depth, least=machine.least_thin_depth)
    yield Range("a matrix has {} rows", Dot(node).rows(found.side), least=machine.least_thin_depth)


@node_rule("dot_general", _thin_product, _sizes, **NATIVE_TRAITS)
def thin_product(found: _Thin, node: Node, arrays: Arrays) -> list[Array]:
    """Read a large operand where it lies, since transposing it takes longer than using it."""
    require_machine_code()

    def product(*given: Array) -> list[Array]:
        return [replay(found.nodes, dict(zip(found.operands, given, strict=True)))[node.outputs[0]]]

    def in_place(*given: Array) -> list[Array]:
        return in_one_kernel(product, given, found.scope)

    return routine(in_place, product, *arrays.of(found.operands))
