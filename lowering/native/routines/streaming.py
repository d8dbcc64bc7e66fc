"""A few vectors times a large matrix, which threads read once, each a stretch of its rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import jax

from lowering.native.llvm import Reg
from lowering.native.routines import writing
from lowering.native.routines.writing import Strided, Task

_ELEMENTS_WORTH_A_TASK = 1 << 17
_MOST_TASKS = 16
_MOST_STREAMS = 8  # rows that are read side by side, and times the vectors must fit in registers


def times_matrix(vectors: jax.Array, matrix: jax.Array, sums_rows: bool) -> jax.Array:
    """`vectors @ matrix` if it `sums_rows`, and else `vectors @ matrix.T`."""
    rows, columns = matrix.shape
    tasks = max(1, min(writing.THREADS, _MOST_TASKS, matrix.size // _ELEMENTS_WORTH_A_TASK))
    shape = (tasks, len(vectors), columns) if sums_rows else (len(vectors), rows)
    kind = jax.ShapeDtypeStruct(shape, matrix.dtype)
    write = _adding_rows if sums_rows else _along_rows
    (result,) = writing.run(write, (tasks,), [vectors, matrix], [kind])
    return functools.reduce(operator.add, result) if sums_rows else result


def _row_groups(task: Task, tasks: int) -> Iterator[tuple[Reg | int, int]]:
    """The first row and the count of each group that falls to this task, in loops."""
    vectors, matrix, _ = task.buffers
    streams = max(2, _MOST_STREAMS // vectors.shape[0])
    groups, left = divmod(matrix.shape[0], streams)
    with task.share(groups, task.number, tasks) as group:
        yield group * streams, streams
    if left:
        with task.code.provided(task.number.compare("eq", 0)):
            yield groups * streams, left


def _pieces(task: Task, row: Strided) -> Iterator[tuple[Reg | int, int]]:
    """The start and the lanes of each vector of a row, in a loop and then for what is left."""
    lanes = task.lanes(row.dtype)
    count, left = divmod(row.shape[-1], lanes)
    if count:
        with task.code.loop(count, lanes) as start:
            yield start, lanes
    if left:
        yield count * lanes, left


def _adding_rows(task: Task, tasks: int) -> int:
    vectors, matrix, parts = task.buffers
    totals, count = parts.at(0, task.number), vectors.shape[0]
    task.clear(totals)
    for first, height in _row_groups(task, tasks):
        rows = [matrix.at(0, first + row) for row in range(height)]
        weights = [
            [vectors.at(0, each).read(first + row) for row in range(height)]
            for each in range(count)
        ]
        for start, lanes in _pieces(task, matrix):
            elements = [row.read(start, lanes) for row in rows]
            for each in range(count):
                total = totals.at(0, each)
                terms = functools.reduce(operator.add, map(operator.mul, elements, weights[each]))
                total.write(start, total.read(start, lanes) + terms)
    return tasks


def _along_rows(task: Task, tasks: int) -> int:
    vectors, matrix, results = task.buffers
    code, width = task.code, task.lanes(matrix.dtype)
    zero = code.constant(0, matrix.dtype)
    for first, height in _row_groups(task, tasks):
        pairs = [(each, row) for each in range(vectors.shape[0]) for row in range(height)]
        totals = {pair: code.variable(matrix.dtype, width, zero) for pair in pairs}
        for start, lanes in _pieces(task, matrix):
            elements = [matrix.at(0, first + row).read(start, lanes) for row in range(height)]
            for (each, row), total in totals.items():
                terms = elements[row] * vectors.at(0, each).read(start, lanes)
                total.set(total.get() + _widened(terms, width))
        for (each, row), total in totals.items():
            results.at(0, each).write(first + row, _sum_of_lanes(total.get()))
    return tasks


def _widened(terms: Reg, width: int) -> Reg:
    """With zeros in the lanes that it lacks."""
    if terms.lanes == width:
        return terms
    zeros = terms.like(0).spread(width)
    places = [lane if lane < terms.lanes else width for lane in range(width)]
    return terms.pick([min(lane, terms.lanes - 1) for lane in range(width)]).pick(places, zeros)


def _sum_of_lanes(total: Reg) -> Reg:
    while half := total.lanes // 2:
        total = total.pick(range(half)) + total.pick(range(half, 2 * half))
    return total
