"""Factorisations and solves of a matrix that is zero off its diagonal."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from tracer.ir import ops
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.rewrites.costs import Estimate, Gain, Work
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import WIDE_FLOATS
from tracer.rules.linalg.identities import identity_axes

_MAX_DEPTH = 16
_KEEP_ZEROS = ops.SUMS | {"neg", "abs", "sqrt", "square", "stop_gradient", "convert_element_type"}


def _is_diagonal(value: Value, site: Site, depth: int = 0) -> bool:
    """Whether each matrix in the last two axes is known to be."""
    if len(value.shape) < 2 or not has_fixed_sizes([value]) or value.shape[-1] != value.shape[-2]:
        return False
    known, node = site.memo.setdefault(__name__, {}), site.producer(value)
    if value not in known:
        known[value] = _is_identity(value, site) or bool(
            node and depth < _MAX_DEPTH and _makes_diagonal(node, site, depth + 1)
        )
    return bool(known[value])


def _is_identity(value: Value, site: Site) -> bool:
    rank = len(value.shape)
    return set(identity_axes(value, site) or ()) == {rank - 2, rank - 1}


def _makes_diagonal(node: Node, site: Site, depth: int) -> bool:
    shape = node.outputs[0].shape
    last = {len(shape) - 2, len(shape) - 1}

    def is_so(value: Value) -> bool:
        is_whole = value.shape[-2:] == shape[-2:]
        return site.constant(value) == 0 or (is_whole and _is_diagonal(value, site, depth))

    if node.op == "select_n":
        choice, *cases = node.inputs
        return all(map(is_so, cases[:1] if _is_identity(choice, site) else cases))
    if node.op == "mul":
        return any(map(is_so, node.inputs))
    if node.op == "div":
        return is_so(node.inputs[0]) and site.constant(node.inputs[1]) not in (None, 0)
    if node.op in ("transpose", "broadcast_in_dim"):
        axes = node.params.get("permutation") or node.params["broadcast_dimensions"]
        return set(axes[-2:]) == last and is_so(node.inputs[0])
    return node.op in _KEEP_ZEROS and all(map(is_so, node.inputs))


class _Diagonal(NamedTuple):
    matrix: Value


def _diagonal_operand(site: Site) -> _Diagonal | None:
    node = site.node
    matrices = node.inputs[:-1] if node.op == "custom_linear_solve" else node.inputs[:1]
    for value in matrices:
        if value.is_array and value.dtype.name in WIDE_FLOATS and _is_diagonal(value, site):
            return _Diagonal(value) if has_fixed_sizes(node.outputs) else None
    return None


def _costs(found: _Diagonal, node: Node, machine: Machine) -> Iterator[Estimate]:
    matrix, result = found.matrix, node.outputs[0]
    length = matrix.shape[-1]
    before = Work(result.size * length / 3, 2 * (matrix.size + result.size))
    yield Gain(before, Work(result.size, result.size))


@node_rule(("lu", "cholesky", "triangular_solve", "custom_linear_solve"), _diagonal_operand, _costs)
def diagonal_matrix(found: _Diagonal, node: Node, arrays: Arrays) -> list[Array]:
    """A diagonal matrix is its own LU factorisation, and to solve with it is to divide."""
    operands = arrays.of(node.inputs)
    if node.op == "custom_linear_solve":
        return _opened(node, operands)
    matrix, params = operands[0], node.params
    places = lax.iota(np.int32, matrix.shape[-1])
    diagonal = matrix.at[..., places, places].get(mode="promise_in_bounds")
    if node.op == "lu":
        return [matrix, *[jnp.broadcast_to(places, diagonal.shape)] * 2]
    if node.op == "cholesky":  # the factor of a matrix that is not positive definite is all NaN
        is_definite = (diagonal > 0).all(-1)[..., None, None]
        is_on_diagonal = jnp.eye(len(places), dtype=bool)
        roots = jnp.where(is_on_diagonal, jnp.sqrt(diagonal)[..., None], 0)
        return [roots * jnp.where(is_definite, 1, np.nan).astype(matrix.dtype)]
    if params["unit_diagonal"]:
        return [operands[1]]
    return [operands[1] / jnp.expand_dims(diagonal, -1 if params["left_side"] else -2)]


def _opened(solve: Node, operands: list[Array]) -> list[Array]:
    """The steps of a solve, which the operation holds only so that it can be differentiated."""
    counts = solve.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    constants, right_sides = operands[first : first + counts.solve], operands[sum(counts) :]
    return list(core.jaxpr_as_fun(solve.params["jaxprs"].solve)(*constants, *right_sides))
