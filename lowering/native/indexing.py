"""Gathers, scatters and dynamic slices, as `take` and `scatter` with indices that are clamped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowering.native import shapes
from lowering.native.arithmetic import apply, inline, monoid, neutral
from lowering.native.builder import Builder
from lowering.native.program import (
    BOOL,
    INT32,
    Affine,
    AxisMap,
    Block,
    Placement,
    Shape,
    Value,
    along,
    axes_used,
    bounds,
    identity,
    known,
    simplify,
    uniform,
    viewed,
)

_FEW_PLACES = 8
"""Up to here, a select for each place is quicker than an address for each lane."""
_FEW_ELEMENTS = 64


def _last_start(array: Value, axis: int, axis_map: AxisMap, shape: Shape) -> int:
    """The furthest that a window of `shape` can be moved along `axis` and still fit."""
    return array.shape[axis] - 1 - bounds(axis_map[axis], shape)[1]


def _clamped(builder: Builder, start: Value, last: int) -> Value:
    last = min(last, np.iinfo(start.dtype).max)
    if last == 0:
        return builder.full(start.shape, 0, INT32)
    clamped = apply(builder, "minimum", apply(builder, "maximum", start, 0), last)
    return apply(builder, "convert", clamped, dtype=INT32)


def _as_affine(move: Value) -> Affine | None:
    """A constant move as a function of the indices, if it counts evenly along one axis at most."""
    source, _ = viewed(move)
    if source.kind not in ("constant", "iota"):
        return None
    axes = axes_used(viewed(move)[1])
    data = known(move) if len(axes) <= 1 else None
    if data is None:
        return None
    line = data[tuple(slice(None) if axis in axes else 0 for axis in range(move.rank))].ravel()
    steps = set(np.diff(line).tolist())
    if len(steps) > 1:
        return None
    return Affine(int(line[0]), tuple(zip(axes, steps, strict=True)))


def _moved(axis_map: AxisMap, axis: int, move: Affine) -> AxisMap:
    offset, terms = axis_map[axis]
    moved = Affine(offset + move.offset, tuple(sorted(terms + move.terms)))
    return (*axis_map[:axis], moved, *axis_map[axis + 1 :])


def _settle(
    builder: Builder, array: Value, shape: Shape, axis_map: AxisMap, starts: Mapping[int, Value]
) -> tuple[AxisMap, dict[int, Value]]:
    """Clamps `starts`, and puts into the map those that are simple constants."""
    axis_map, moves = simplify(axis_map, shape), {}
    for axis, start in starts.items():
        move = _clamped(builder, start, _last_start(array, axis, axis_map, shape))
        move = builder.broadcast(move, shape, range(move.rank))
        affine = _as_affine(move)
        # Two terms on one axis could name a place twice, which a scatter must know of.
        if affine is None or (affine.terms and axis_map[axis].terms):
            moves[axis] = move
        else:
            axis_map = simplify(_moved(axis_map, axis, affine), shape)
    return axis_map, moves


def _varies(move: Value) -> bool:
    source, _ = viewed(move)
    return source.size > 1 and source.kind not in ("constant", "iota")


def take(
    builder: Builder, array: Value, shape: Shape, axis_map: AxisMap, starts: Mapping[int, Value]
) -> Value:
    """Reads `array` at `axis_map`, moved along each axis of `starts` as far as stays inside."""
    if uniform(array) is not None:
        return builder.full(shape, uniform(array), array.dtype)
    axis_map, moves = _settle(builder, array, shape, axis_map, starts)
    if not moves:
        return builder.view(array, shape, axis_map)
    if len(moves) == 1:
        ((axis, move),) = moves.items()
        places = _last_start(array, axis, axis_map, shape) + 1
        if places <= _FEW_PLACES and _varies(move):
            result = builder.view(array, shape, axis_map)
            for place in range(1, places):
                there = builder.view(array, shape, _moved(axis_map, axis, Affine(place)))
                is_there = apply(builder, "compare", move, place, detail="eq")
                result = apply(builder, "select", is_there, there, result)
            return result
    placement = Placement(axis_map, tuple(moves))
    return builder.add("take", [array, *moves.values()], [(shape, array.dtype)], placement)[0]


def put(
    builder: Builder,
    array: Value,
    updates: Value,
    axis_map: AxisMap,
    starts: Mapping[int, Value],
    mask: Value,
    combiner: Block | None,
) -> Value:
    """Writes `updates` where `take` would read them, if `mask` is true there."""
    if updates.size == 0:
        return array
    mask = builder.broadcast(mask, updates.shape, range(mask.rank))
    axis_map, moves = _settle(builder, array, updates.shape, axis_map, starts)
    long_axes = {axis for axis, size in enumerate(updates.shape) if size > 1}
    is_one_to_one = axes_used(axis_map) == long_axes
    is_whole = array.size == updates.size
    if is_one_to_one and not moves and (is_whole or array.size <= _FEW_ELEMENTS):
        old = builder.view(array, updates.shape, axis_map)
        new = _combined(builder, old, updates, mask, combiner)
        pieces = [(array, identity(array.rank)), (new, axis_map)]
        return shapes.assemble(builder, array.shape, pieces)
    has_few_places = array.size <= _FEW_PLACES * updates.size and any(map(_varies, moves.values()))
    if is_one_to_one and (has_few_places or array.size <= _FEW_ELEMENTS):
        selected = _by_selects(builder, array, updates, axis_map, moves, mask, combiner)
        if selected is not None:
            return selected
    kind = monoid(combiner) if combiner else None
    if kind is not None:
        # An update that changes nothing is quicker than a test for each. Only -0 keeps every sum.
        nothing = -0.0 if (kind, array.dtype.kind) == ("add", "f") else neutral(kind, array.dtype)
        updates = apply(builder, "select", mask, updates, nothing)
        mask = builder.full(updates.shape, True, BOOL)
    inputs = [array, updates, mask, *moves.values()]
    blocks = (combiner,) if combiner else ()
    placement = Placement(axis_map, tuple(moves))
    return builder.add("scatter", inputs, [(array.shape, array.dtype)], placement, blocks)[0]


def _combined(
    builder: Builder, old: Value, updates: Value, mask: Value, combiner: Block | None
) -> Value:
    new = inline(builder, combiner, [old, updates])[0] if combiner else updates
    return apply(builder, "select", mask, new, old)


def _by_selects(
    builder: Builder,
    array: Value,
    updates: Value,
    axis_map: AxisMap,
    moves: Mapping[int, Value],
    mask: Value,
    combiner: Block | None,
) -> Value | None:
    """The scatter as elementwise work, if it covers each axis either whole or at one place."""
    inverse, places = [Affine()] * updates.rank, {}
    for axis, (offset, terms) in enumerate(axis_map):
        if not terms:
            places[axis] = offset
        elif terms[0][1] == 1 and updates.shape[terms[0][0]] == array.shape[axis]:
            inverse[terms[0][0]] = along(axis)
        else:
            return None
    if sum(bool(index.terms) for index in inverse) != array.rank - len(places):
        return None

    def spread(value: Value) -> Value:
        return builder.view(value, array.shape, tuple(inverse))

    mask = spread(mask)
    for axis, offset in places.items():
        place = apply(builder, "add", spread(moves[axis]), offset) if axis in moves else offset
        counting = builder.iota(array.shape, axis, INT32)
        mask = apply(builder, "and", mask, apply(builder, "compare", counting, place, detail="eq"))
    return _combined(builder, array, spread(updates), mask, combiner)


def dynamic_slice(builder: Builder, array: Value, starts: Sequence[Value], shape: Shape) -> Value:
    return take(builder, array, shape, identity(array.rank), dict(enumerate(starts)))


def dynamic_update_slice(
    builder: Builder, array: Value, update: Value, starts: Sequence[Value]
) -> Value:
    always = builder.constant(True, BOOL)
    return put(builder, array, update, identity(array.rank), dict(enumerate(starts)), always, None)


def _windows(
    builder: Builder,
    array: Value,
    indices: Value,
    shape: Shape,
    *,
    window_axes: Sequence[int],
    dropped_axes: Sequence[int],
    batch_pairs: Mapping[int, int],
    indexed_axes: Sequence[int],
    vector_axis: int,
) -> tuple[AxisMap, dict[int, Value]]:
    """The map from gathered elements or updates into `array`, and where each window starts."""
    listing_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    index_axes = [axis for axis in range(indices.rank) if axis != vector_axis]
    listed_at = dict(zip(index_axes, listing_axes, strict=True))
    windows, axis_map = iter(window_axes), []
    for axis in range(array.rank):
        if axis in batch_pairs:
            axis_map.append(along(listed_at[batch_pairs[axis]]))
        else:
            axis_map.append(Affine() if axis in dropped_axes else along(next(windows)))
    starts = {}
    for component, axis in enumerate(indexed_axes):
        reading = [
            along(listed_at[a]) if a in listed_at else Affine(component)
            for a in range(indices.rank)
        ]
        starts[axis] = builder.view(indices, shape, tuple(reading))
    return tuple(axis_map), starts


def gather(builder: Builder, array: Value, indices: Value, shape: Shape, numbers: Any) -> Value:
    batches = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    axis_map, starts = _windows(
        builder,
        array,
        indices,
        shape,
        window_axes=numbers.offset_dims,
        dropped_axes=numbers.collapsed_slice_dims,
        batch_pairs=dict(batches),
        indexed_axes=numbers.start_index_map,
        vector_axis=numbers.index_vector_dim,
    )
    return take(builder, array, shape, axis_map, starts)


def scatter(
    builder: Builder, array: Value, indices: Value, updates: Value, numbers: Any, combiner: Block
) -> Value:
    """A window that does not lie wholly inside `array` is skipped."""
    if updates.size == 0:
        return array
    batches = zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    axis_map, starts = _windows(
        builder,
        array,
        indices,
        updates.shape,
        window_axes=numbers.update_window_dims,
        dropped_axes=numbers.inserted_window_dims,
        batch_pairs=dict(batches),
        indexed_axes=numbers.scattered_dims_to_operand_dims,
        vector_axis=numbers.index_vector_dim,
    )
    fits = builder.constant(True, BOOL)
    for axis, start in starts.items():
        last = min(_last_start(array, axis, axis_map, updates.shape), np.iinfo(start.dtype).max)
        fits = apply(builder, "and", fits, apply(builder, "compare", start, 0, detail="ge"))
        fits = apply(builder, "and", fits, apply(builder, "compare", start, last, detail="le"))
    replaces = combiner.results == combiner.parameters[1:]
    return put(builder, array, updates, axis_map, starts, fits, None if replaces else combiner)
