"""Sparse updates: a table plus or minus the gradient of its lookups."""

import math
from collections.abc import Sequence

import jax

from sharding.access import add_rows_p
from sharding.config import View
from sharding.strategies import Strategy
from tracer.ir.graph import Value
from tracer.ir.ops import MATERIALISED, SUMS, changes_only_weak_type
from tracer.ir.sources import user_line
from tracer.rewrites.patterns import op, var
from tracer.rewrites.rule import Decline, rewrite, split_reason
from tracer.rewrites.site import Site
from tracer.rules.sparse import sparsity
from tracer.rules.sparse.sparsity import Step

# Costs on CPU, in units of one element of a dense update.
_COST_PER_WRITTEN_ELEMENT = 2
_COST_PER_ID_AND_SORT_LEVEL = 16
_COST_IN_A_LOOP = 2**16  # of the extra steps, where no dispatch from Python dwarfs them

_SCALINGS = ("mul", "div")
# Of a scatter-add. Only newer JAX has the last, and needs it on an Explicit mesh.
_KEPT_PARAMS = ("dimension_numbers", "mode", "unique_indices", "out_sharding")


def _table(value: Value, site: Site) -> Value | None:
    whole = value.shape == site.node.outputs[0].shape
    return value if whole and not sparsity.is_sparse(value, site) else None


def _update(value: Value, site: Site) -> list[Step] | None:
    if value.shape != site.node.outputs[0].shape or not sparsity.is_sparse(value, site):
        return None
    steps = sparsity.expression(value, site) or []
    # Without a scatter XLA fuses the whole update, so only writing in place can beat it.
    scatters = any(step.node.op == "scatter-add" for step in steps)
    return steps if scatters or any(map(site.is_input, site.node.inputs)) else None


@rewrite(op(SUMS, var("table", _table), var("update", _update)))
def sparse_update(table: jax.Array, update: list[Step], site: Site) -> jax.Array:
    """table ± f(scatter(zeros, ids, rows)) = scatter(table, ids, ±f(rows)), where f(0) = 0.

    Rows that no id names only gain a zero, so they are neither read nor written.
    """
    if site.scope.partitioned and not _may_partition(site):
        raise Decline(
            split_reason(site) + ("; give it an SpmdConfig" if site.target.outermost else "")
        )
    for step in update:
        if site.uses(step.node.outputs[0]) > 1:
            line = user_line([step.node.source])
            raise Decline(f"the dense array made at {line} is needed elsewhere too")
    blocks = [sparsity.block_shape(step.node) for step in update if step.is_write]
    axes = tuple(a for a, size in enumerate(table.shape) if any(b[a] != size for b in blocks))
    _require_gain(table.shape, axes, update, site)
    if site.scope.partitioned:
        return _added_where_they_lie(table, update, negated=site.node.op == "sub")

    rows = sparsity.evaluate(update, table.shape, axes)
    return (sparsity.negated(rows) if site.node.op == "sub" else rows).added_to(table)


def _may_partition(site: Site) -> bool:
    planned = site.target.mesh is not None and not site.scope.manual_axes
    return planned and View(site.target.spmd).preferred(writes=True)[:1] != (Strategy.XLA,)


def _added_where_they_lie(table: jax.Array, steps: Sequence[Step], negated: bool) -> jax.Array:
    """On a mesh, sorting all ids would gather them. So each lookup's rows are scaled where they
    are, and the partitioner sums duplicates once they reach their owner."""
    stack: list[list[tuple[Step, jax.Array]]] = []
    for step in steps:
        node, operands = step
        dense = [each for each in operands if each is not None]
        if not node.outputs[0].is_inexact or (step.is_write and node.op != "scatter-add"):
            raise Decline("on a mesh, only the scattered gradients of floats are followed")
        if step.is_write:
            stack += [] if operands[0] is None else [[]]
            stack[-1].append((step, operands[2]))
        elif node.op in SUMS:
            right = stack.pop()
            stack[-1] += [(write, -rows if node.op == "sub" else rows) for write, rows in right]
        elif node.op in _SCALINGS and dense[0].size != 1:
            raise Decline("on a mesh, the gradient may be scaled only by a scalar")
        else:
            factors = [each.reshape(()) for each in dense]
            stack[-1] = [(w, sparsity.elementwise(node, rows, *factors)) for w, rows in stack[-1]]
    for (node, operands), rows in stack.pop():
        params = {name: each for name, each in node.params.items() if name in _KEPT_PARAMS}
        table = add_rows_p.bind(table, operands[1], -rows if negated else rows, **params)
    return table


def _require_gain(
    shape: tuple[int, ...], axes: tuple[int, ...], steps: Sequence[Step], site: Site
) -> None:
    writes = [step for step in steps if step.is_write]
    size, rows = math.prod(shape), math.prod(shape[axis] for axis in axes)
    if not axes or size == 0 or any(sparsity.elements_written(step.node) == 0 for step in writes):
        raise Decline("the update is empty or covers the whole table")
    if rows >= 2**31:
        raise Decline("the table has too many rows for 32-bit ids")
    written = sum(sparsity.elements_written(step.node) for step in writes)
    ids = written // (size // rows)
    if jax.export.is_symbolic_dim(ids) or jax.export.is_symbolic_dim(size):
        raise Decline("whether it pays depends on a symbolic dimension")
    per_element = _COST_PER_WRITTEN_ELEMENT
    if len(shape) - 1 in axes:  # a row is strided, so each of its elements costs a cache line
        per_element *= 8
    if not any(step.node.op == "scatter-add" for step in writes):  # the dense form is one fusion
        per_element *= 8
    sorting = _COST_PER_ID_AND_SORT_LEVEL * ids * math.log2(ids)
    cost = (per_element * written + sorting) * sparsity.merges(steps)
    if cost + (_COST_IN_A_LOOP if site.scope.maybe_in_control_flow else 0) > size:
        raise Decline(f"{ids} ids into {rows} rows cost more than one pass over the table")
    (table,) = (each for each in site.node.inputs if not sparsity.is_sparse(each, site))
    _require_own_buffer(table, site)


def _require_own_buffer(table: Value, site: Site) -> None:
    """If the result needs a new buffer, XLA builds the dense gradient in it, at no extra cost."""
    node = site.producer(table)
    for _ in range(3):  # weight decay and momentum scale the table in place
        if node is not None and (node.op in _SCALINGS or changes_only_weak_type(node)):
            table = max(node.inputs, key=lambda each: math.prod(each.shape))
            node = site.producer(table)
    if node is not None and node.op not in MATERIALISED:
        raise Decline(f"the other term comes from {node.op}, which passes over all of it anyway")
    if not site.scope.owns(table):
        raise Decline(sparsity.copy_reason(site))
