"""The program for one block of a group, and the call that runs it on every block."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lowering.native import Draft
from lowering.native.calling import kernel_p
from lowering.native.tiling import Tiling
from tracer.ir import compat
from tracer.ir.axes import resized
from tracer.ir.cleanup import params_key
from tracer.ir.graph import Constant, Node, Value
from tracer.ir.isolated import stablehlo_of
from tracer.ir.jaxprs import bind_node, replay
from tracer.ir.routines import Body, traced_routine
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.scope import Scope
from tracer.rewrites.site import Site
from tracer.rules.blocks.columns import STRIP_COLUMNS
from tracer.rules.blocks.cuts import POSITIONS
from tracer.rules.blocks.groups import Group, Operand
from tracer.rules.machine_code import in_one_kernel
from tracer.rules.parts import bind_block, plain_data

_LANES = 16
_REDUCE = {
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_or": lax.reduce_or,
    "reduce_and": lax.reduce_and,
}


def rows_per_block(group: Group, machine: Machine) -> int:
    """As many as stay in the nearest caches. If it can, it divides the number of rows."""
    rows, pairs = group.rows, group.cuts.items()
    arrays = [node.outputs[0] for node, cut in pairs if cut.result is not None]
    arrays += [value for value, axis in group.operands if axis is not None]
    wanted = machine.block_elements * rows // max(value.size for value in arrays)
    for node, cut in pairs:
        if cut.result is None:  # the results of all blocks should be far smaller than their terms
            wanted = max(wanted, _LANES * rows * node.outputs[0].size // node.inputs[0].size)
        elif node.op in POSITIONS:  # each row is searched in order, so the lanes go across rows
            wanted = max(wanted, _LANES)
    if any(len(x.shape) > 1 and axis == len(x.shape) - 1 for x, axis in group.operands):
        wanted = max(wanted, STRIP_COLUMNS)
    wanted = max(1, min(wanted, rows // 2))
    step = _LANES if wanted >= 2 * _LANES else 1
    sizes = range(wanted - wanted % step, wanted // 2, -step)
    return min(sizes, key=lambda size: rows % size > 0)


def run_in_blocks(group: Group, site: Site, arrays: Arrays) -> list[Array]:
    """The results of `group`. The like groups of repeated layers share one routine."""
    operands = [(value, axis) for value, axis in group.operands if not _is_literal(value)]
    given = arrays.of(value for value, _ in operands)
    known, outline = site.memo.setdefault(__name__, {}), _outline(group)
    if outline not in known:
        known[outline] = _routine(group, operands, given, site.scope)
    return known[outline](*given)


def _outline(group: Group) -> Hashable:
    """Equal for two groups only if they compute the same from their operands."""
    numbers: dict[Value, int] = {}

    def named(value: Value) -> Hashable:
        if isinstance(value, Constant) and _is_literal(value):
            return (value.type, np.asarray(value.data).tobytes())
        return (value.type, numbers.setdefault(value, len(numbers)))

    operands = [(named(value), axis) for value, axis in group.operands if not _is_literal(value)]
    steps = [
        (x.primitive, params_key(x), x.context, cut, *map(named, (*x.inputs, *x.outputs)))
        for x, cut in group.cuts.items()
    ]
    results = [named(node.outputs[0]) for node in group.results]
    return (tuple(operands), tuple(steps), tuple(results))


def _routine(
    group: Group, operands: Sequence[Operand], examples: Sequence[Array], scope: Scope
) -> Body:
    values = [value for value, _ in operands]
    length = rows_per_block(group, scope.target.machine)
    axes = [axis for _, axis in operands] + [group.cuts[node].result for node in group.results]
    folded = tuple(slot for slot in range(len(operands), len(axes)) if axes[slot] is None)
    tiling = Tiling(group.rows, length, axes, stacked=folded)
    draft = Draft.of(_module(group, operands, length, scope), compat.CANCELS_EXPONENTIALS, tiling)

    def blocks(*given: Array) -> list[Array]:
        types = tuple(_type_of_all_blocks(node, group, tiling) for node in group.results)
        results = kernel_p.bind(*map(plain_data, given), draft=draft, types=types)
        by_node = dict(zip(group.results, results, strict=True))
        if folds := [node for node in group.results if group.cuts[node].result is None]:
            totals = _across_blocks(folds, [by_node[node] for node in folds], scope)
            by_node.update(zip(folds, totals, strict=True))
        return list(by_node.values())

    def whole(*given: Array) -> list[Array]:
        made = replay(group.cuts, dict(zip(values, given, strict=True)))
        return [made[node.outputs[0]] for node in group.results]

    return traced_routine(blocks, whole, *examples)


def _across_blocks(folds: Sequence[Node], parts: Sequence[Array], scope: Scope) -> list[Array]:
    """In a kernel too, since XLA takes longer to start a reduction than one so small takes."""

    def totals(*parts: Array) -> list[Array]:
        return [_REDUCE[node.op](part, [0]) for node, part in zip(folds, parts, strict=True)]

    return in_one_kernel(totals, parts, scope)


def _is_literal(value: Value) -> bool:
    return isinstance(value, Constant) and not value.shape and isinstance(value.dtype, np.dtype)


def _type_of_all_blocks(node: Node, group: Group, tiling: Tiling) -> jax.ShapeDtypeStruct:
    (result,), is_fold = node.outputs, group.cuts[node].result is None
    return jax.ShapeDtypeStruct((tiling.tiles,) * is_fold + result.shape, result.dtype)


def _module(group: Group, operands: Sequence[Operand], length: int, scope: Scope) -> Any:
    """It takes a block of each operand, and then the first row of that block."""

    def type_of_block(value: Value, axis: int | None) -> Any:
        if not isinstance(value.dtype, np.dtype):
            return value.type.update(shape=(2,), dtype=np.dtype(np.uint32), sharding=None)
        return value.type if axis is None else value.type.update(resized(value.shape, axis, length))

    def block(*given: Array) -> list[Array]:
        writer = _BlockWriter(group, length, dict(zip(operands, given, strict=False)), given[-1])
        return writer.results()

    types = [*(type_of_block(*each) for each in operands), jax.core.ShapedArray((), np.int32)]
    return stablehlo_of(scope.trace(block, list(map(Value, types))))


class _BlockWriter:
    def __init__(self, group: Group, length: int, given: dict[Operand, Any], start: Array) -> None:
        self._group, self._length, self._start = group, length, start
        literals: dict[Operand, Any] = {
            each: each[0].data for each in group.operands if isinstance(each[0], Constant)
        }
        self._arrays = literals | given

    def results(self) -> list[Array]:
        cuts = self._group.cuts
        for node, cut in cuts.items():
            operands = [self._arrays[each] for each in zip(node.inputs, cut.operands, strict=True)]
            (result,) = node.outputs
            if cut.result is None:
                array = self._fold(node, operands[0])
            else:
                shape = resized(result.shape, cut.result, self._length)
                array = bind_block(node, operands, shape, {cut.result: self._start})
            self._arrays[result, cut.result] = array
        return [self._arrays[node.outputs[0], cuts[node].result] for node in self._group.results]

    def _fold(self, node: Node, terms: Array) -> Array:
        if node.op == "reduce_sum" and (left := self._group.rows % self._length):
            # The last block overlaps the one before it.
            (axis,) = self._group.cuts[node].operands
            assert axis is not None
            is_last = self._start == self._group.rows - self._length
            first = jnp.where(is_last, np.int32(self._length - left), np.int32(0))
            is_new = lax.broadcasted_iota(np.int32, terms.shape, axis) >= first
            terms = lax.select(is_new, terms, jnp.zeros_like(terms))
        return bind_node(node, [terms])[0][None]
