"""Sums of products of two strided arrays, with a tile of the sums held in registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lowering.native import memory
from lowering.native.indices import Index, Position, Tile, index_of, sweep
from lowering.native.llvm import Function, Reg
from lowering.native.routines.writing import Strided, Task

_MOST_UNROLLED = 4
_MOST_ROWS = 16  # more sums than this hide no more of a multiplication's delay


class Loop(NamedTuple):
    """An index, and how far a step of it moves in each factor and in the result.

    Attributes:
        tile: How many of its values are worked on together. For the loop that lies along the
            lanes, that is a whole number of vectors.
    """

    size: int
    first: int = 0
    second: int = 0
    result: int = 0
    tile: int = 1


def most_rows(vector_bytes: int, vectors: int) -> int:
    """How many rows of `vectors` sums fit in the registers, beside what is multiplied."""
    registers = 32 if vector_bytes == 64 else 16
    return min(_MOST_ROWS, (registers - vectors - 1) // vectors)


def even_part(size: int, most: int) -> int:
    """The length of the fewest equal parts, of at most `most`, that cover `size`."""
    return math.ceil(size / math.ceil(size / most))


def contract(
    task: Task,
    arrays: Sequence[Strided],
    kept: Sequence[Loop],
    summed: Sequence[Loop],
    adds_to_result: bool,
) -> None:
    """`arrays` are the two factors and the result. The last of `kept` lies along the lanes."""
    loops = [*kept, *summed]
    shape = tuple(loop.size for loop in loops)
    tile = {axis: loop.tile for axis, loop in enumerate(kept)}
    with task.nest(*arrays) as inner:
        writer = _TileWriter(inner, loops, len(kept), task.lanes(arrays[0].dtype))
        for corner, part in sweep(writer.code, shape, range(len(kept)), tile, not adds_to_result):
            writer.write(corner, part, adds_to_result)


class _TileWriter:
    def __init__(self, arrays: Sequence[Strided], loops: Sequence[Loop], kept: int, lanes: int):
        self.code: Function = arrays[0].start.code
        self._arrays, self._loops, self._kept, self._lanes = arrays, loops, kept, lanes
        self._strides = [[loop[1 + side] for loop in loops] for side in range(3)]

    def write(self, corner: Sequence[Position], tile: Tile, adds_to_result: bool) -> None:
        steps = [1] * (self._kept - 1) + [self._lanes]
        offsets = itertools.product(*(range(0, tile[a], step) for a, step in enumerate(steps)))
        places = [
            [Position(at.fixed + by, at.moving) for at, by in zip(corner, offset, strict=False)]
            for offset in offsets
        ]
        zero = self.code.constant(0, self._arrays[2].dtype)
        totals = self._summed(places, [], [zero] * len(places))
        for place, total in zip(places, totals, strict=True):
            index = self._index(place, [Position()] * (len(self._loops) - self._kept))
            total = total + self._load(2, index) if adds_to_result else total
            target = index.flat(self._strides[2])
            memory.store(self._arrays[2].start, total.spread(self._lanes), target)

    def _summed(
        self, places: Sequence[list[Position]], term: list[Position], totals: list[Reg]
    ) -> list[Reg]:
        """`totals`, plus the products of every term whose indices begin with `term`."""
        inner = self._loops[self._kept + len(term) :]
        if not inner:
            indices = [self._index(place, term) for place in places]
            pairs = zip(totals, indices, strict=True)
            return [total + self._load(0, at) * self._load(1, at) for total, at in pairs]
        if inner[0].size == 1 or math.prod(loop.size for loop in inner) <= _MOST_UNROLLED:
            for step in range(inner[0].size):
                totals = self._summed(places, [*term, Position(step)], totals)
            return totals
        variables = [self.code.variable(total.dtype, self._lanes, total) for total in totals]
        with self.code.loop(inner[0].size) as count:
            before = [variable.get() for variable in variables]
            after = self._summed(places, [*term, Position(0, ((count, 1),))], before)
            for variable, total in zip(variables, after, strict=True):
                variable.set(total)
        return [variable.get() for variable in variables]

    def _index(self, place: list[Position], term: list[Position]) -> Index:
        return index_of([*place, *term], {self._kept - 1: self._lanes})

    def _load(self, side: int, index: Index) -> Reg:
        array = self._arrays[side]
        return memory.load(array.start, array.dtype, index.flat(self._strides[side]), side < 2)
