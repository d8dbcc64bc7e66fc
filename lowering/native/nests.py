"""The code of each kind of step but a reduction: loops over buffers, or one value in registers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.native import elementwise, memory, transposing
from lowering.native.evaluation import Evaluator, Stored
from lowering.native.fusion import sequential_axes
from lowering.native.indices import Index, Position, Tile, index_of, lanes_of, sweep, tile_for
from lowering.native.llvm import Function, Reg
from lowering.native.program import BYTE, INT32, AxisMap, Op, Shape, Value, uniform, viewed


def lanes_for(code: Function, values: Sequence[Value]) -> int:
    return code.vector_bytes // max(4, *(value.dtype.itemsize for value in values))


def order_of(strides: Sequence[int]) -> list[int]:
    """The axes from the slowest in memory to the quickest, after those that do not move."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis] or np.inf))


def whole(shape: Shape, strides: Sequence[int]) -> Tile:
    return {axis: shape[axis] for axis in order_of(strides)}


def everywhere(shape: Shape, strides: Sequence[int]) -> Index:
    """The index that has every element in a lane, in the order of memory."""
    return index_of([Position()] * len(shape), whole(shape, strides))


def strides_through(axis_map: AxisMap, strides: Sequence[int], rank: int) -> list[int]:
    """How far in memory a step along each of `rank` axes moves."""
    moved = [0] * rank
    for (_, terms), stride in zip(axis_map, strides, strict=True):
        for axis, step in terms:
            moved[axis] += step * stride
    return moved


def store_at(target: Stored, value: Reg, index: Index) -> None:
    memory.store(target.place, value, index.flat(target.strides))


def map_nest(
    evaluator: Evaluator, values: Sequence[Value], targets: Sequence[Stored], is_in_place: bool
) -> None:
    shape, order = values[0].shape, order_of(targets[0].strides)
    lanes = lanes_for(evaluator.code, values)
    tile = tile_for(shape, order, lanes, 4 * lanes)
    for corner, part in sweep(evaluator.code, shape, order, tile, may_overlap=not is_in_place):
        _store_all(evaluator, values, targets, index_of(corner, part))


def flat_nest(
    evaluator: Evaluator, values: Sequence[Value], targets: Sequence[Stored], is_in_place: bool
) -> None:
    """For arrays that all lie alike: one loop, whose count runs on past the quickest axis's end."""
    quickest, lanes = order_of(targets[0].strides)[-1], lanes_for(evaluator.code, values)
    shape = tuple(values[0].size if axis == quickest else 1 for axis in range(values[0].rank))
    for corner, part in sweep(
        evaluator.code, shape, [quickest], {quickest: lanes}, not is_in_place
    ):
        _store_all(evaluator, values, targets, index_of(corner, part))


def _store_all(
    evaluator: Evaluator, values: Sequence[Value], targets: Sequence[Stored], index: Index
) -> None:
    # All are worked out first, since one may be stored over what another reads.
    results = [evaluator.at(value, index) for value in values]
    for target, result in zip(targets, results, strict=True):
        store_at(target, result, index)


def copy_nest(evaluator: Evaluator, value: Value, source: Stored, target: Stored) -> None:
    """Copies `value`, which is the array at `source` or a view of it."""
    _, axis_map = viewed(value)
    lanes = lanes_for(evaluator.code, [value])
    strides = strides_through(axis_map, source.strides, value.rank)
    runs = transposing.runs_of(value.shape, strides, target.strides)
    block = transposing.block_for(runs, lanes)
    if block is None:
        map_nest(evaluator, [value], [target], is_in_place=False)
        return
    first = Index([Position()] * value.rank).through(axis_map).flat(source.strides).fixed
    start = memory.advanced(source.place, BYTE, first * value.dtype.itemsize)
    transposing.transpose_nest(start, target.place, value.dtype, runs, block, lanes)


def assemble_nest(evaluator: Evaluator, op: Op, target: Stored) -> None:
    lanes = lanes_for(evaluator.code, op.outputs)
    for piece, placing in zip(op.inputs, op.detail, strict=True):
        order = order_of(strides_through(placing, target.strides, piece.rank))
        tile = tile_for(piece.shape, order, lanes, 4 * lanes)
        for corner, part in sweep(evaluator.code, piece.shape, order, tile, may_overlap=True):
            index = index_of(corner, part)
            store_at(target, evaluator.at(piece, index), index.through(placing))


def assemble_in_register(evaluator: Evaluator, op: Op, strides: Sequence[int]) -> Reg:
    size, result = op.outputs[0].size, None
    for piece, placing in zip(op.inputs, op.detail, strict=True):
        index = everywhere(piece.shape, strides_through(placing, strides, piece.rank))
        elements = evaluator.at(piece, index)
        places = np.atleast_1d(index.through(placing).flat(strides).fixed)
        if result is not None and piece.size == 1 < size:
            result = result.with_lane(evaluator.code.constant(places[0], INT32), elements)
            continue
        picks = np.full(size, -1)
        picks[places] = np.arange(piece.size)
        placed = elements.pick(picks.tolist())
        blend = np.where(picks < 0, 0, size) + np.arange(size)
        result = placed if result is None or size == 1 else result.pick(blend.tolist(), placed)
    assert result is not None
    return result


def scatter_nest(evaluator: Evaluator, op: Op, target: Stored, is_inline: bool) -> None:
    """Updates `target` in place. Updates that may meet are made in their order."""
    code, (_, updates, mask, *moves) = evaluator.code, op.inputs
    in_turn = sequential_axes(op)
    strides = strides_through(op.detail.axis_map, target.strides, updates.rank)
    apart = [axis for axis in order_of(strides) if axis not in in_turn]
    lanes = lanes_for(code, op.outputs)
    tile = (
        whole(updates.shape, strides)
        if is_inline
        else tile_for(updates.shape, apart, lanes, 4 * lanes)
    )
    reads_old = bool(op.blocks) or not uniform(mask)
    for corner, part in sweep(code, updates.shape, in_turn + apart, tile, not op.blocks):
        index = index_of(corner, part)
        position = evaluator.placed(op.detail, moves, index).flat(target.strides)
        new = evaluator.at(updates, index)
        if reads_old:
            old = memory.load(target.place, updates.dtype, position, is_unchanging=False)
            if op.blocks:
                (new,) = elementwise.combine(code, op.blocks[0], [old, new])
            # A place that is masked has been clamped into the array, and gets its own value back.
            new = evaluator.at(mask, index).select(new, old)
        memory.store(target.place, new.spread(lanes_of(part)), position)
