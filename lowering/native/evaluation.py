"""Writes the code that works out a value at an index, from the stored values that it rests on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lowering.native import elementwise, memory
from lowering.native.indices import Index, Position, weighted_sum
from lowering.native.llvm import POINTER, Function, Reg
from lowering.native.program import INT32, INT64, Placement, Value, viewed


class Stored(NamedTuple):
    """Where an array is: behind a pointer, or in the lanes of a register."""

    place: Reg
    strides: Sequence[int]


class Evaluator:
    """Evaluates in `code`. A value for which `find` gives None is worked out on the spot."""

    def __init__(self, code: Function, find: Callable[[Value], Stored | None]) -> None:
        self.code = code
        self._find = find

    def stored(self, value: Value) -> Stored:
        stored = self._find(value)
        assert stored is not None
        return stored

    def at(self, value: Value, index: Index) -> Reg:
        """The elements of `value` at `index`: a scalar if every lane has the same one."""
        done, waiting = index.values, [value]
        # A chain of elementwise operations can be too long for recursion.
        while waiting:
            top = waiting[-1]
            if top not in done:
                result = self._constant(top, index) or self._loaded(top, index)
                if result is None and top.op is not None and top.op.is_elementwise:
                    missing = [operand for operand in top.inputs if operand not in done]
                    if missing:
                        waiting += missing
                        continue
                    result = elementwise.apply(top.op, [done[operand] for operand in top.inputs])
                done[top] = result or self._moved(top, index)
            waiting.pop()
        return done[value]

    def _constant(self, value: Value, index: Index) -> Reg | None:
        if value.kind != "constant" or any(position.moving for position in index.positions):
            return None
        elements = value.detail[tuple(position.fixed for position in index.positions)]
        return self.code.constants(np.atleast_1d(elements), value.dtype)

    def _loaded(self, value: Value, index: Index) -> Reg | None:
        stored = self._find(value)
        if stored is None:
            return None
        position = index.flat(stored.strides)
        if stored.place.dtype == POINTER:
            return memory.load(stored.place, value.dtype, position, self.code.is_nest)
        assert not position.moving, "a register cannot be indexed"
        lanes = np.atleast_1d(position.fixed).tolist()
        return stored.place.pick(lanes[:1] if len(set(lanes)) == 1 else lanes)

    def _moved(self, value: Value, index: Index) -> Reg:
        """An operation that does no arithmetic."""
        if value.kind == "iota":
            counts = self._as_register(index.positions[0])
            return counts if value.dtype == INT32 else elementwise.convert(counts, value.dtype)
        source, *moves = value.inputs
        if value.kind == "view":
            return self.at(source, index.through(value.detail))
        if value.kind == "take":
            return self.at(source, self.placed(value.detail, moves, index))
        if value.kind == "merge":
            # The joined axes lie together in memory, so the last can count through them all.
            positions = [Position()] * source.rank
            for axes, position in zip(value.detail, index.positions, strict=True):
                positions[axes[-1]] = position
            return self.at(source, Index(positions))
        assert value.kind == "copy", f"{value.kind} was not stored"
        return self.at(source, index)

    def _as_register(self, position: Position) -> Reg:
        total = self.code.constants(np.atleast_1d(position.fixed))
        for register, factor in position.moving:
            total = total + register.resized(INT32) * factor
        return total

    def placed(self, placement: Placement, moves: Sequence[Value], index: Index) -> Index:
        """The index that a `take` reads, or a `scatter` writes, for `index`."""
        positions = list(index.through(placement.axis_map).positions)
        for axis, move in zip(placement.axes, moves, strict=True):
            positions[axis] = weighted_sum(0, [(positions[axis], 1), (self._move(move, index), 1)])
        return Index(positions)

    def _move(self, move: Value, index: Index) -> Position:
        source, axis_map = viewed(move)
        positions = index.through(axis_map).positions
        if source.kind == "constant" and not any(position.moving for position in positions):
            return Position(source.detail[tuple(p.fixed for p in positions)].astype(np.int64))
        register = self.at(move, index)
        return Position(0, ((register.resized(INT64) if register.lanes == 1 else register, 1),))
