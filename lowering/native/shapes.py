"""Reshapes, slices, joins and padding, as views where they can be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.native.builder import Builder
from lowering.native.program import (
    Affine,
    AxisMap,
    Shape,
    Value,
    along,
    identity,
    known,
    simplify,
    viewed,
)

MOST_FOLDED = 4096
"""The most elements of a result that is worked out while compiling."""
_LEAST_FRAMED = 1024


def transpose(builder: Builder, value: Value, order: Sequence[int]) -> Value:
    shape = tuple(value.shape[axis] for axis in order)
    return builder.view(value, shape, tuple(along(order.index(a)) for a in range(value.rank)))


def reverse(builder: Builder, value: Value, axes: Sequence[int]) -> Value:
    axis_map = tuple(
        along(axis, -1, size - 1) if axis in axes else along(axis)
        for axis, size in enumerate(value.shape)
    )
    return builder.view(value, value.shape, axis_map)


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _matching_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements."""
    waiting = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups = []
    while waiting[0]:
        before, after = [waiting[0].pop(0)], [waiting[1].pop(0)]
        while excess := math.prod(old[a] for a in before) - math.prod(new[a] for a in after):
            (after if excess > 0 else before).append(waiting[excess > 0].pop(0))
        groups.append((before, after))
    return groups


def _runs_on(value: Value, axes: Sequence[int]) -> bool:
    """Whether counting through `axes` moves by even steps in what `value` is a view of."""
    strides = row_major_strides([value.shape[axis] for axis in axes])
    for _, terms in viewed(value)[1]:
        steps = [dict(terms).get(axis, 0) for axis in axes]
        if steps != [steps[-1] * stride for stride in strides]:
            return False
    return True


def reshape(builder: Builder, value: Value, shape: Shape) -> Value:
    value = builder.reshaped_from.get(value, value)
    if value.shape == shape:
        return value
    groups = _matching_groups(value.shape, shape)
    splits = []
    for _, after in groups:
        strides = row_major_strides([shape[axis] for axis in after])
        splits.append(Affine(0, tuple(zip(after, strides, strict=True))))
    if all(_runs_on(value, before) for before, _ in groups):
        axis_map = [Affine()] * value.rank
        for (before, _), split in zip(groups, splits, strict=True):
            axis_map[before[-1]] = split
        return builder.view(value, shape, tuple(axis_map))
    if value.size <= MOST_FOLDED and (data := known(value)) is not None:
        return builder.constant(data.reshape(shape))
    joined = tuple(tuple(before) for before, _ in groups)
    sizes = tuple(math.prod(value.shape[axis] for axis in axes) for axes in joined)
    (merged,) = builder.add("merge", [value], [(sizes, value.dtype)], joined)
    result = builder.view(merged, shape, tuple(splits))
    builder.reshaped_from[result] = value
    return result


def assemble(builder: Builder, shape: Shape, pieces: Sequence[tuple[Value, AxisMap]]) -> Value:
    """An array that `pieces` cover. Where they overlap, the later one shows."""
    pieces = [(piece, simplify(placing, piece.shape)) for piece, placing in pieces if piece.size]
    values, placings = zip(*pieces, strict=True)
    if values[-1].shape == shape and placings[-1] == simplify(identity(len(shape)), shape):
        return values[-1]
    dtype = values[0].dtype
    if math.prod(shape) <= MOST_FOLDED and all(known(value) is not None for value in values):
        whole = np.empty(shape, dtype)
        for piece, placing in pieces:
            grid = np.indices(piece.shape)
            zero = np.zeros(piece.shape, int)
            index = [sum((step * grid[a] for a, step in terms), zero + at) for at, terms in placing]
            whole[tuple(index)] = known(piece)
        return builder.constant(whole)
    return builder.add("assemble", values, [(shape, dtype)], placings)[0]


def concatenate(builder: Builder, values: Sequence[Value], axis: int) -> Value:
    pieces, length = [], 0
    for value in values:
        placing = tuple(along(a, offset=length if a == axis else 0) for a in range(value.rank))
        pieces.append((value, placing))
        length += value.shape[axis]
    shape = values[0].shape
    return assemble(builder, (*shape[:axis], length, *shape[axis + 1 :]), pieces)


def pad(
    builder: Builder, value: Value, filler: Value, widths: Sequence[tuple[int, int, int]]
) -> Value:
    """Pads each axis by (before, after, between). A negative width cuts the axis."""
    shape, kept_shape, kept, placing = [], [], [], []
    for axis, (size, (before, after, between)) in enumerate(zip(value.shape, widths, strict=True)):
        step = between + 1
        length = before + after + max(0, (size - 1) * step + 1)
        first = max(0, -(before // step))
        last = min(size - 1, (length - 1 - before) // step)
        shape.append(length)
        kept_shape.append(max(0, last - first + 1))
        kept.append(along(axis, offset=first))
        placing.append(along(axis, step, before + first * step))
    background = builder.broadcast(filler, tuple(shape), ())
    if 0 in kept_shape:
        return background
    inner = builder.view(value, tuple(kept_shape), tuple(kept))
    pieces = [(background, identity(value.rank))]
    if inner.size > max(_LEAST_FRAMED, background.size / 2):
        pieces = _frame(builder, filler, tuple(shape), inner.shape, placing) or pieces
    return assemble(builder, tuple(shape), [*pieces, (inner, tuple(placing))])


def _frame(
    builder: Builder, filler: Value, shape: Shape, inner: Shape, placing: Sequence[Affine]
) -> list[tuple[Value, AxisMap]]:
    """The slabs around a solid block, so that the block's own place is written only once."""
    if any(step != 1 for _, ((_, step),) in placing):
        return []
    slabs = []
    for axis, (before, _) in enumerate(placing):
        for start, stop in ((0, before), (before + inner[axis], shape[axis])):
            slab = builder.broadcast(filler, (*shape[:axis], stop - start, *shape[axis + 1 :]), ())
            moved = tuple(along(a, offset=start * (a == axis)) for a in range(len(shape)))
            slabs.append((slab, moved))
    return slabs
