"""Loads and stores the lanes of a vector, wherever in a buffer they lie.

A load may read elements that lie between those it needs, but none before or after them all.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.native.indices import Position
from lowering.native.llvm import POINTER, Reg, type_name, type_suffix
from lowering.native.program import BOOL, BYTE, INT32, INT64

_MOST_WINDOWS = 8


def advanced(pointer: Reg, dtype: np.dtype, count: Reg | int) -> Reg:
    """`pointer`, `count` elements further on."""
    if not isinstance(count, Reg):
        if count == 0:
            return pointer
        count = pointer.code.constant(count, INT64)
    text = f"getelementptr {type_name(dtype)}, {pointer}, {count}"
    return pointer.code.pure(text, POINTER, count.lanes, pointer, count, cost=0)


def _split(pointer: Reg, dtype: np.dtype, position: Position) -> tuple[Reg, Reg | None]:
    """`pointer` after the moves that all lanes share, and the moves that they do not."""
    per_lane = None
    for register, factor in sorted(position.moving, key=lambda term: term[0].depth):
        move = register if factor == 1 else register * factor
        if register.lanes == 1:
            pointer = advanced(pointer, dtype, move)
        else:
            per_lane = move if per_lane is None else per_lane + move
    return pointer, per_lane


def read(pointer: Reg, dtype: np.dtype, lanes: int = 1, is_unchanging: bool = False) -> Reg:
    text = f"load {type_name(dtype, lanes)}, {pointer}, align {dtype.itemsize}"
    if is_unchanging:
        return pointer.code.pure(text, dtype, lanes, pointer)
    return pointer.code.ordered(text, dtype, lanes)


def write(pointer: Reg, value: Reg) -> None:
    pointer.code.write(f"store {value}, {pointer}, align {value.dtype.itemsize}", cost=1)


def joined(parts: Sequence[Reg]) -> Reg:
    """Vectors end to end. Only the last may be shorter than the others, and it may be a scalar."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    first, second = joined(parts[:half]), joined(parts[half:])
    widened = second.pick([*range(second.lanes), *[-1] * (first.lanes - second.lanes)])
    return first.pick(range(first.lanes + second.lanes), widened)


def load(pointer: Reg, dtype: np.dtype, position: Position, is_unchanging: bool) -> Reg:
    """The elements at `position`: a scalar if every lane has the same one."""
    if dtype == BOOL:
        return load(pointer, BYTE, position, is_unchanging).compare("ne", 0)
    pointer, per_lane = _split(pointer, dtype, position)
    offsets = np.atleast_1d(position.fixed).tolist()
    if per_lane is not None:
        return _gather(pointer, dtype, per_lane + pointer.code.constants(offsets), is_unchanging)
    first = offsets[0]
    if offsets.count(first) == len(offsets):
        return read(advanced(pointer, dtype, first), dtype, 1, is_unchanging)
    if offsets == list(range(first, first + len(offsets))):
        return read(advanced(pointer, dtype, first), dtype, len(offsets), is_unchanging)
    width = pointer.code.vector_bytes // max(4, dtype.itemsize)
    parts = [offsets[start : start + width] for start in range(0, len(offsets), width)]
    return joined([_load_apart(pointer, dtype, part, width, is_unchanging) for part in parts])


def _load_apart(
    pointer: Reg, dtype: np.dtype, offsets: list[int], width: int, is_unchanging: bool
) -> Reg:
    """Loads whole vectors and shuffles them, unless that takes too many."""
    distinct = sorted(set(offsets))
    width = min(width, distinct[-1] - distinct[0] + 1)
    starts: list[int] = []
    for offset in distinct:
        if not starts or offset >= starts[-1] + width:
            starts.append(min(offset, distinct[-1] - width + 1))
    if len(starts) > _MOST_WINDOWS:
        return _gather(pointer, dtype, pointer.code.constants(offsets), is_unchanging)
    if len(starts) == len(distinct):
        starts, width = distinct, 1
    result, lanes = None, range(len(offsets))
    for start in starts:
        window = read(advanced(pointer, dtype, start), dtype, width, is_unchanging)
        picks = [offset - start if 0 <= offset - start < width else -1 for offset in offsets]
        placed = window.pick(picks)
        blend = [lane if picks[lane] < 0 else len(offsets) + lane for lane in lanes]
        result = placed if result is None else result.pick(blend, placed)
    assert result is not None
    return result


def _masked(name: str, pointers: Reg, dtype: np.dtype) -> tuple[str, list[Reg]]:
    """The name of a gather or a scatter, and its arguments from the pointers to the mask."""
    code, lanes = pointers.code, pointers.lanes
    alignment, everywhere = code.constant(dtype.itemsize, INT32), code.constant(True, BOOL)
    full_name = f"llvm.masked.{name}.{type_suffix(dtype, lanes)}.v{lanes}p0"
    return full_name, [pointers, alignment, everywhere.spread(lanes)]


def _gather(pointer: Reg, dtype: np.dtype, offsets: Reg, is_unchanging: bool) -> Reg:
    code, lanes = pointer.code, offsets.lanes
    name, arguments = _masked("gather", advanced(pointer, dtype, offsets), dtype)
    arguments.append(code.undefined(dtype, lanes))
    text = code.declared(name, arguments, type_name(dtype, lanes))
    cost = 2 * code.vector_bytes / dtype.itemsize
    if is_unchanging:
        return code.pure(text, dtype, lanes, *arguments, cost=cost)
    return code.ordered(text, dtype, lanes, cost=cost)


def store(pointer: Reg, value: Reg, position: Position) -> None:
    """Stores `value` at `position`, whose lanes are all at different places."""
    value = value.resized(BYTE) if value.dtype == BOOL else value
    code, dtype = pointer.code, value.dtype
    pointer, per_lane = _split(pointer, dtype, position)
    offsets = np.atleast_1d(position.fixed)
    lanes = np.argsort(offsets, kind="stable")
    runs = np.split(lanes, np.flatnonzero(np.diff(offsets[lanes]) != 1) + 1)
    if per_lane is None and (len(runs) <= _MOST_WINDOWS or 2 * len(runs) <= len(lanes)):
        for run in runs:
            write(advanced(pointer, dtype, int(offsets[run[0]])), value.pick(run.tolist()))
        return
    places = code.constants(offsets) if per_lane is None else per_lane + code.constants(offsets)
    name, arguments = _masked("scatter", advanced(pointer, dtype, places), dtype)
    text = code.declared(name, [value.spread(places.lanes), *arguments], "void")
    code.write(text, cost=2 * places.lanes)
