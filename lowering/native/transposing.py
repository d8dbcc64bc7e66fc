"""Copies that change which axis is quickest in memory, as blocks that are turned in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowering.native import memory
from lowering.native.indices import Index, Position, sweep
from lowering.native.llvm import Reg
from lowering.native.program import BOOL, BYTE, Shape


class Run(NamedTuple):
    """An axis of a copy, with its strides on both sides."""

    size: int
    source: int
    target: int


def runs_of(shape: Shape, source: Sequence[int], target: Sequence[int]) -> list[Run]:
    """The axes in the target's order, with neighbours joined where both sides allow it."""
    runs: list[Run] = []
    for run in sorted(map(Run, shape, source, target), key=lambda run: -run.target):
        if runs and runs[-1][1:] == (run.size * run.source, run.size * run.target):
            runs[-1] = run._replace(size=runs[-1].size * run.size)
        elif run.size > 1:
            runs.append(run)
    return runs


def block_for(runs: Sequence[Run], lanes: int) -> dict[int, int] | None:
    """The block's length along the target's quickest axis and then the source's, if they differ."""
    across = [axis for axis, run in enumerate(runs[:-1]) if run.source == 1]
    if not across or runs[-1].target != 1:
        return None
    axes = (len(runs) - 1, across[0])
    rows, columns = (min(lanes, 1 << runs[axis].size.bit_length() - 1) for axis in axes)
    return dict(zip(axes, (rows, columns), strict=True)) if rows * columns >= 2 * lanes else None


def transpose_nest(
    source: Reg,
    target: Reg,
    dtype: np.dtype,
    runs: Sequence[Run],
    block: dict[int, int],
    lanes: int,
) -> None:
    dtype = BYTE if dtype == BOOL else dtype
    (down, rows), (across, columns) = block.items()
    shape = tuple(run.size for run in runs)
    for corner, _ in sweep(source.code, shape, range(len(runs)), block, may_overlap=True):
        start = Index(corner).flat([run.source for run in runs])
        loaded = [
            memory.load(source, dtype, _run_from(start, row * runs[down].source, columns), True)
            for row in range(rows)
        ]
        each = lanes // columns
        vectors = [memory.joined(loaded[at : at + each]) for at in range(0, rows, each)]
        vectors = _transposed(vectors, rows, columns)
        start = Index(corner).flat([run.target for run in runs])
        for column in range(columns):
            vector, first = divmod(column * rows, lanes)
            position = _run_from(start, column * runs[across].target, rows)
            memory.store(target, vectors[vector].pick(range(first, first + rows)), position)


def _run_from(start: Position, offset: int, count: int) -> Position:
    return Position(start.fixed + offset + np.arange(count), start.moving)


def _transposed(vectors: list[Reg], rows: int, columns: int) -> list[Reg]:
    """Each shuffle, like one of a pack of cards, rotates the bits of every element's place."""
    lanes, half = vectors[0].lanes, len(vectors) // 2
    if columns <= rows:
        for _ in range(columns.bit_length() - 1):
            pairs = list(zip(vectors[0::2], vectors[1::2], strict=True))
            vectors = [a.pick(range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs]
        return vectors
    woven = np.arange(2 * lanes).reshape(2, lanes).T.reshape(2, lanes).tolist()
    for _ in range(rows.bit_length() - 1):
        pairs = list(zip(vectors[:half], vectors[half:], strict=True))
        vectors = [a.pick(picks, b) for a, b in pairs for picks in woven]
    return vectors
