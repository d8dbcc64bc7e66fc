"""The gradient through a Cholesky factor `L`, as in the log-density of a Gaussian.

JAX computes `inv(L).T @ M @ inv(L)`, where `M` is the lower triangle of `L.T @ cotangent` with
its diagonal halved. It computes the whole product, and its solves go through LAPACK with
transposed copies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lowering.native.routines.triangles import pull_back
from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import bind_node
from tracer.ir.ops import Dot
from tracer.ir.routines import routine
from tracer.rewrites.costs import Estimate, Loss, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import WIDE_FLOATS
from tracer.rules.linalg.triangles import under_halved_diagonal, under_lower_triangle
from tracer.rules.machine_code import NATIVE_TRAITS, may_run_natively, require_machine_code


class _PullBack(NamedTuple):
    first_solve: Node
    factor: Value  # its lower triangle is L
    operand: Value  # the cotangent if there is a `product`, and else what M is the triangle of
    product: Node | None
    is_shared: bool


def _is_solve(node: Node, from_left: bool) -> bool:
    """Whether it multiplies by `inv(L).T` from the left, or by `inv(L)` from the right."""
    if node.op != "triangular_solve" or node.params["unit_diagonal"] or not node.params["lower"]:
        return False
    return bool(node.params["left_side"] == node.params["transpose_a"] == from_left)


def _solves_around_triangle(site: Site) -> _PullBack | None:
    if not _is_solve(site.node, from_left=False) or not may_run_natively(site):
        return None
    lower, halfway = site.node.inputs
    first = site.producer(halfway)
    if not (first and _is_solve(first, from_left=True) and first.inputs[0] is lower):
        return None
    if (middle := under_lower_triangle(first.inputs[1], site)) is None:
        return None
    if lower.dtype.name not in WIDE_FLOATS:
        raise Decline(f"it is for float32 and float64, not for {lower.dtype}")
    whole, is_shared = under_lower_triangle(lower, site), site.uses(halfway) > 1
    if whole and (product := _product_with(lower, middle, site)):
        return _PullBack(first, whole, product.inputs[0], product, is_shared)
    return _PullBack(first, lower, middle, None, is_shared)


def _product_with(lower: Value, middle: Value, site: Site) -> Node | None:
    """The product for which `middle` is `(cotangent.T @ lower).T / (1 + eye)`."""
    transposed, rank = under_halved_diagonal(middle, site), len(lower.shape)
    batch, rows, columns = tuple(range(rank - 2)), rank - 2, rank - 1
    swap = transposed and site.producer(transposed)
    if not swap or swap.op != "transpose":
        return None
    node = site.producer(swap.inputs[0])
    if not node or node.op != "dot_general" or node.inputs[1] is not lower:
        return None
    product, cotangent = Dot(node), node.inputs[0]
    is_plain = product.batch == (batch, batch) and product.contracted == ((rows,), (rows,))
    is_swapped = tuple(swap.params["permutation"]) == (*batch, columns, rows)
    is_alike = (cotangent.shape, cotangent.dtype) == (lower.shape, lower.dtype)
    return node if is_plain and is_swapped and is_alike and not product.names_an_algorithm else None


def _costs(found: _PullBack, node: Node, machine: Machine) -> Iterator[Estimate]:
    yield Range("the matrix has {} rows", found.factor.shape[-1], least=machine.least_cholesky_side)
    if found.is_shared:
        yield Loss("the result of the first solve is needed elsewhere too")


@node_rule("triangular_solve", _solves_around_triangle, _costs, **NATIVE_TRAITS)
def cholesky_gradient(found: _PullBack, node: Node, arrays: Arrays) -> list[Array]:
    """Compute only a triangle of the product, and solve for a few columns at a time."""
    require_machine_code()

    def triangles(factor: Array, operand: Array) -> list[Array]:
        return [pull_back(factor, operand, multiplies=found.product is not None)]

    def as_written(factor: Array, operand: Array) -> list[Array]:
        lower = jnp.tril(factor)
        if found.product:
            (product,) = bind_node(found.product, [operand, lower])
            operand = product.mT / (1 + jnp.eye(lower.shape[-1], dtype=lower.dtype))
        (halfway,) = bind_node(found.first_solve, [lower, jnp.tril(operand)])
        return bind_node(node, [lower, halfway])

    return routine(triangles, as_written, arrays[found.factor], arrays[found.operand])
