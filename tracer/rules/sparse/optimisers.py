"""Sparse optimisers: whatever is done to the gradient of a lookup, done on the used rows alone."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracer.ir import compat
from tracer.ir.axes import bind_within, operand_axes, resized
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.jaxprs import bind_node, typed_like
from tracer.ir.ops import ELEMENTWISE, MATERIALISED, SUMS
from tracer.ir.sources import user_line
from tracer.rewrites.costs import doubt
from tracer.rewrites.editor import Arrays, Editor, graph_rule
from tracer.rewrites.rule import Decline
from tracer.rewrites.site import Site
from tracer.rules.sparse import sparsity
from tracer.rules.sparse.analysis import Family, find_families
from tracer.rules.sparse.rows import Rows, distinct, place_among

_LEAST_ROWS_PER_ID = 8
_LEAST_ELEMENTS = 2**17
_MAX_DEPTH = 16  # of the dense operations that are redone on rows


@graph_rule
def sparse_optimiser(editor: Editor) -> None:
    """Where f(0) = 0, f of a gradient is zero in its idle rows, and a table plus that is itself."""
    if all(node.op != "scatter-add" or _row_axis(node) is None for node in editor.graph.nodes):
        return
    for family in find_families(editor.graph, editor.site, _row_axis):
        if family.patched and not _is_plain_descent(family, editor.site):
            editor.attempt(family.writes[0], partial(_update_rows, family, editor))


def _row_axis(write: Node) -> int | None:
    (table,) = write.outputs
    if not has_fixed_sizes((*write.inputs, table)) or table.size < _LEAST_ELEMENTS:
        return None
    cut = [axis for axis, n in enumerate(sparsity.block_shape(write)) if n != table.shape[axis]]
    return cut[0] if len(cut) == 1 and table.is_inexact and table.shape[cut[0]] < 2**31 else None


def _is_plain_descent(family: Family, site: Site) -> bool:
    """Whether the gradient is only scaled and added up, which is `sparse_update`'s to judge."""
    return all(node.op in SUMS for node in family.patched) and all(
        sparsity.is_sparse(node.outputs[0], site)
        and site.uses(node.outputs[0]) == 1
        and all(family.is_sparse(x) for x in node.inputs if x in family.members)
        for node in family.nodes
        if family.is_sparse(node.outputs[0])
    )


def _update_rows(family: Family, editor: Editor) -> None:
    _require_gain(family, editor)
    results, feeders = [*family.patched, *family.totals], _cheap_feeders(family, editor.site)
    reads = [value for node in (*family.nodes, *feeders.values()) for value in node.inputs]
    reads += map(family.base, family.patched)

    def build(arrays: Arrays) -> list[Array]:
        used = _UsedRows(family, feeders, arrays)
        made = [*(used.whole[node] for node in family.patched), *map(used.total, family.totals)]
        return [typed_like(x, node.outputs[0]) for x, node in zip(made, results, strict=True)]

    made = editor.emit(family.writes[0], build, reads)
    editor.replace([node.outputs[0] for node in results], made)


def _require_gain(family: Family, editor: Editor) -> None:
    site, position = editor.site, editor.position
    if family.dense:
        line = user_line([family.dense[-1].source])
        raise Decline(f"the dense array made at {line} is needed whole")
    if position[family.writes[-1]] > min(position[x] for x in (*family.patched, *family.totals)):
        raise Decline("the table is updated before all of its gradient is known")
    (table,) = family.writes[0].outputs
    count = table.shape[family.members[table].axis]
    ids = sum(sparsity.elements_written(x) * count // x.outputs[0].size for x in family.writes)
    too_many = f"{ids} ids into {count} rows cost more than passes over the table"
    if ids >= count:  # and the totals take for granted that some row is idle
        raise Decline(too_many)
    for node in family.patched:
        base = family.base(node)
        maker = site.producer(base)
        if not site.scope.owns(base):
            raise Decline(sparsity.copy_reason(site))
        is_stored = maker is None or maker in family.patched or maker.op in MATERIALISED
        if not (is_stored or node.outputs[0] in editor.graph.outputs):
            raise Decline(f"the sum at {user_line([node.source])} would have to be stored")
    if ids * _LEAST_ROWS_PER_ID > count:
        doubt(site, too_many)


def _cheap_feeders(family: Family, site: Site) -> dict[Value, Node]:
    """The dense work that feeds the family and is cheaper to redo on rows than to store."""
    found: dict[Value, Node] = {}
    fringe = [node for node in family.nodes if node.op != "scatter-add"]
    for _ in range(_MAX_DEPTH):
        read = (x for node in fringe for x in node.inputs if x.shape and x not in family.members)
        makers = {x: site.producer(x) for x in read if x not in found}
        cheap = {x: node for x, node in makers.items() if node and _is_cheap(node)}
        found.update(cheap)
        fringe = list(cheap.values())
    return found


def _is_cheap(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op == "broadcast_in_dim"


class _UsedRows:
    """Runs a family on the rows that its ids name, each row once."""

    def __init__(self, family: Family, feeders: dict[Value, Node], arrays: Arrays) -> None:
        self.family, self.feeders, self.arrays = family, feeders, arrays
        self.rows: dict[tuple[Value, int], Array] = {}
        self.whole: dict[Node, Array] = {}
        written = {node: self._written(node) for node in family.writes}
        self.count = written[family.writes[0]].count
        # One id is always out of range, so that an idle row takes part in each total.
        parts = [*(each.ids for each in written.values()), jnp.full(1, self.count, np.int32)]
        ordered, self.ids = distinct(parts, self.count)
        for node in family.nodes:
            (value,), axis = node.outputs, family.members[node.outputs[0]].axis
            if node in written:
                start = jnp.moveaxis(self._rows_of(node.inputs[0], axis), axis, 0)
                total = start.at[place_among(ordered, written[node].ids)].add(written[node].values)
                self.rows[value, axis] = jnp.moveaxis(total, 0, axis)
            else:
                self.rows[value, axis] = self._run(node, axis)
            if node in family.patched:
                self._patch(node, axis)

    def total(self, node: Node) -> Array:
        member = self.family.members[node.inputs[0]]
        rows = self.rows[node.inputs[0], member.axis]
        is_used = lax.broadcast_in_dim(self.ids < self.count, rows.shape, (member.axis,))
        return bind_node(node, [jnp.where(is_used, rows, np.asarray(member.background))])[0]

    def _written(self, write: Node) -> Rows:
        windows = sparsity.windows_of(write, [self.arrays[value] for value in write.inputs])
        (value,) = write.outputs
        return Rows.of(windows, value.shape, (self.family.members[value].axis,))

    def _rows_of(self, value: Value, axis: int | None) -> Array:
        if axis is None:
            return self.arrays[value]
        if (value, axis) not in self.rows:
            node = self.feeders.get(value)
            self.rows[value, axis] = (
                self._run(node, axis) if node else self._take(self.arrays[value], axis)
            )
        return self.rows[value, axis]

    def _take(self, array: Array, axis: int) -> Array:
        return jnp.take(array, self.ids, axis, mode="clip")

    def _run(self, node: Node, axis: int) -> Array:
        operands = list(map(self._rows_of, node.inputs, operand_axes(node, axis) or ()))
        return bind_within(node, operands, resized(node.outputs[0].shape, axis, self.ids.size))

    def _patch(self, node: Node, axis: int) -> None:
        (value,), base = node.outputs, self.arrays[self.family.base(node)]
        place = (*[slice(None)] * axis, self.ids)
        terms = [x for x in node.inputs if self.family.is_sparse(x) and x.shape == value.shape]
        if value.dtype == jnp.bfloat16 and compat.WIDENS_BFLOAT16:
            old, new = (x.view(np.uint16) for x in (base, self.rows[value, axis]))
            self.whole[node] = old.at[place].set(new, mode="drop").view(value.dtype)
        elif node.op in SUMS and terms:
            term = self.rows[terms[0], axis]
            self.whole[node] = base.at[place].add(-term if node.op == "sub" else term, mode="drop")
            # Reading the old array after this would make XLA copy it.
            self.rows[value, axis] = self._take(self.whole[node], axis)
        else:
            self.whole[node] = base.at[place].set(self.rows[value, axis], mode="drop")
