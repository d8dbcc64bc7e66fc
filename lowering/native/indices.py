"""The index that code is being written for: one element of an array in each vector lane."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.native.llvm import Function, Reg
from lowering.native.program import AxisMap, Shape


class Position(NamedTuple):
    """A place along one axis, or in a buffer: `fixed` plus each register times its factor."""

    fixed: Any = 0
    """An integer, or an array with one for each lane."""
    moving: tuple[tuple[Reg, int], ...] = ()
    """Scalars are 64-bit integers, and vectors 32-bit ones."""


def weighted_sum(start: int, terms: Iterable[tuple[Position, int]]) -> Position:
    fixed: Any = start
    moving: dict[Reg, int] = {}
    for position, weight in terms:
        if weight:
            fixed = fixed + position.fixed * weight
            for register, factor in position.moving:
                moving[register] = moving.get(register, 0) + factor * weight
    return Position(fixed, tuple(moving.items()))


class Index:
    """A position on each axis. It remembers the values that have been worked out at it."""

    def __init__(self, positions: Iterable[Position]) -> None:
        self.positions = tuple(positions)
        self.values: dict[Any, Reg] = {}
        self._through: dict[AxisMap, Index] = {}

    def through(self, axis_map: AxisMap) -> Index:
        if axis_map not in self._through:
            self._through[axis_map] = Index(
                weighted_sum(offset, ((self.positions[axis], step) for axis, step in terms))
                for offset, terms in axis_map
            )
        return self._through[axis_map]

    def flat(self, strides: Sequence[int]) -> Position:
        return weighted_sum(0, zip(self.positions, strides, strict=True))


Tile = Mapping[int, int]
"""How many elements along each axis lie in the lanes, from the slowest axis to the quickest."""


def lanes_of(tile: Tile) -> int:
    return math.prod(tile.values())


def index_of(corner: Sequence[Position], tile: Tile) -> Index:
    """The index whose lanes cover `tile` from `corner`."""
    positions = list(corner)
    long = {axis: count for axis, count in tile.items() if count > 1}
    grid = np.indices(tuple(long.values()))
    for axis, counting in zip(long, grid, strict=True):
        positions[axis] = Position(corner[axis].fixed + counting.ravel(), corner[axis].moving)
    return Index(positions)


def tile_for(shape: Shape, order: Sequence[int], lanes: int, most: int) -> Tile:
    """A tile that is contiguous when the axes lie in `order`, with `lanes` to `most` lanes."""
    tile, inner = {}, 1
    for axis in reversed(order):
        if inner >= lanes:
            break
        count = lanes // math.gcd(lanes, inner)
        while count > 1 and count * inner > most:
            count //= 2
        tile[axis] = min(count, shape[axis])
        inner *= tile[axis]
        if tile[axis] < shape[axis]:
            break
    return dict(reversed(tile.items()))


def sweep(
    code: Function,
    shape: Shape,
    axes: Sequence[int],
    tile: Tile,
    may_overlap: bool,
    corner: Sequence[Position] | None = None,
) -> Iterator[tuple[Sequence[Position], Tile]]:
    """Writes loops over `axes`, and yields from inside them a corner and the tile there.

    Where the tile does not divide an axis, the last one is moved back over the one before if
    `may_overlap`. Otherwise the loop is followed by a second copy of its body, with a short tile.
    """
    corner = [Position()] * len(shape) if corner is None else corner
    if not axes:
        yield corner, tile
        return
    axis, *inner = axes
    step = tile.get(axis, 1)
    trips, left = divmod(shape[axis], step)

    def deeper(position: Position, tile: Tile) -> Iterator[tuple[Sequence[Position], Tile]]:
        moved = [*corner[:axis], position, *corner[axis + 1 :]]
        return sweep(code, shape, inner, tile, may_overlap, moved)

    if left and may_overlap:
        with code.loop(trips + 1, step) as count:
            start = count.intrinsic("umin", shape[axis] - step)
            yield from deeper(Position(0, ((start, 1),)), tile)
        return
    if trips == 1:
        yield from deeper(Position(), tile)
    else:
        with code.loop(trips, step) as count:
            yield from deeper(Position(0, ((count, 1),)), tile)
    if left:
        yield from deeper(Position(trips * step), {**tile, axis: left})
