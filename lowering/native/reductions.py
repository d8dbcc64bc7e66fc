"""The code of reductions, which include products.

The lanes can run along the results or along the terms. Each sensible way is written out, and the
one with the fewest instructions is kept.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lowering.native import elementwise
from lowering.native.arithmetic import monoid, neutral
from lowering.native.evaluation import Evaluator, Stored
from lowering.native.indices import Index, Position, Tile, index_of, lanes_of, sweep, tile_for
from lowering.native.llvm import Function, Reg
from lowering.native.nests import lanes_for, order_of, store_at, whole
from lowering.native.program import Op, uniform

_ROWS = 5
_MOST_SUMS = 6.25  # of the widest kind, that fit in the registers
_MOST_UNROLLED = 4
_LONGEST_RUN = 256
"""The most floats that are added one after another. Longer sums are sums of such runs."""
_LIGHT_STEP = 8


class Scheme(NamedTuple):
    """How a reduction is laid over the registers. Its axes are those of the operand."""

    results: Tile
    terms: Tile
    rows: Tile
    """The axes along which several tiles are worked on together, so that they share loads."""


def _kept_axes(op: Op) -> list[int]:
    return [axis for axis in range(op.inputs[0].rank) if axis not in op.detail]


def schemes(code: Function, op: Op, strides: Sequence[int], step_size: int) -> Iterator[Scheme]:
    shape, kept = op.inputs[0].shape, _kept_axes(op)
    order = [kept[axis] for axis in order_of(strides)]
    lanes = lanes_for(code, op.inputs)
    is_light = step_size <= _LIGHT_STEP and len(op.outputs) == 1
    # With 16 registers, as most machines have, half of them can hold sums.
    widest = lanes * (4 if code.vector_bytes == 64 else 2) if is_light else lanes

    def with_rows(results: Tile, terms: Tile) -> Iterator[Scheme]:
        free = [axis for axis in order if results.get(axis, 1) == 1 < shape[axis]]
        rows = {axis: _even_part(shape[axis]) for axis in free[-2:] if is_light}
        for axis, count in rows.items():
            yield Scheme(results, terms, {axis: count})
        if len(rows) == 2 and lanes_of(results) * lanes_of(rows) <= _MOST_SUMS * widest:
            yield Scheme(results, terms, rows)
        if not (free and is_light):
            yield Scheme(results, terms, {})

    quickest = shape[order[-1]] if order else 1
    width = max(lanes, min(widest, 1 << quickest.bit_length() - 1))
    yield from with_rows(tile_for(shape, order, width, 4 * lanes), {})
    if monoid(op.blocks[0]):
        for axis in [axis for axis in op.detail if shape[axis] >= 4][-2:]:
            width = widest if shape[axis] >= 4 * widest and not order else lanes
            yield from with_rows({}, {axis: min(width, shape[axis])})
        if len(op.detail) > 1:
            yield from with_rows({}, tile_for(shape, op.detail, lanes, 4 * lanes))


def _even_part(size: int) -> int:
    """How many rows to take at once, so that the last group overlaps the others little."""
    return math.ceil(size / math.ceil(size / _ROWS))


def waiting_cost(op: Op, scheme: Scheme) -> float:
    """The instructions that could run while each sum waits for the one before it."""
    at_once = lanes_of(scheme.results) * lanes_of(scheme.terms) * lanes_of(scheme.rows)
    return 6 * op.inputs[0].size / at_once


def reduce_nest(evaluator: Evaluator, op: Op, targets: Sequence[Stored], scheme: Scheme) -> None:
    shape, kept = op.inputs[0].shape, _kept_axes(op)
    order = [kept[axis] for axis in order_of(targets[0].strides)]
    tile = {**scheme.rows, **scheme.results}
    for corner, _ in sweep(evaluator.code, shape, order, tile, may_overlap=True):
        corners = [corner]
        for axis, count in scheme.rows.items():
            corners = [_shifted(each, axis, row) for each in corners for row in range(count)]
        totals = _Reduction(evaluator, op, scheme, _MOST_UNROLLED).totals(corners)
        for row, results in zip(corners, totals, strict=True):
            positions = index_of(row, scheme.results).positions
            for target, result in zip(targets, results, strict=True):
                store_at(target, result, Index(positions[axis] for axis in kept))


def reduce_in_registers(evaluator: Evaluator, op: Op, strides: Sequence[int]) -> list[Reg]:
    operand, result, kept = op.inputs[0], op.outputs[0], _kept_axes(op)
    results = {kept[axis]: size for axis, size in whole(result.shape, strides).items()}
    terms: Tile = {}
    if monoid(op.blocks[0]) and operand.size > 4 * result.size:
        terms = {axis: operand.shape[axis] for axis in op.detail} if result.size <= 4 else {}
    reduction = _Reduction(evaluator, op, Scheme(results, terms, {}), operand.size)
    return reduction.totals([[Position()] * operand.rank])[0]


def _shifted(corner: Sequence[Position], axis: int, by: int) -> list[Position]:
    moved = Position(corner[axis].fixed + by, corner[axis].moving)
    return [*corner[:axis], moved, *corner[axis + 1 :]]


Totals = list[list[Reg]]
"""For each row, a register for each result."""


class _Run(NamedTuple):
    """`trips` steps of `step` elements along `axis`."""

    axis: int
    trips: int
    step: int


class _Reduction:
    def __init__(self, evaluator: Evaluator, op: Op, scheme: Scheme, most_unrolled: int) -> None:
        self._evaluator, self._code = evaluator, evaluator.code
        self._op, self._scheme, self._most_unrolled = op, scheme, most_unrolled
        self._kind = monoid(op.blocks[0])
        self._operands, self._starts = op.inputs[: len(op.outputs)], op.inputs[len(op.outputs) :]

    def totals(self, corners: Sequence[Sequence[Position]]) -> Totals:
        starts = [self._evaluator.at(start, Index([])) for start in self._starts]
        shape, terms = self._operands[0].shape, self._scheme.terms
        runs = [_Run(a, shape[a] // terms.get(a, 1), terms.get(a, 1)) for a in self._op.detail]
        if self._kind is None:
            return self._over(runs, corners, terms, [starts] * len(corners))
        totals = self._across_lanes(self._over(runs, corners, terms, None), terms)
        for place, (axis, count, step) in enumerate(runs):
            if left := shape[axis] - count * step:
                short = {**terms, axis: left}
                ends = [_shifted(corner, axis, count * step) for corner in corners]
                rest = self._over(runs[:place] + runs[place + 1 :], ends, short, None)
                totals = self._combined(totals, self._across_lanes(rest, short))
        if uniform(self._starts[0]) == neutral(self._kind, starts[0].dtype) and self._kind != "add":
            return totals
        # Even a start of zero is added, since it turns a sum of negative zeros positive.
        return self._combined([starts] * len(corners), totals)

    def _combined(self, totals: Totals | None, more: Totals) -> Totals:
        if totals is None:
            return more
        pairs = zip(totals, more, strict=True)
        return [elementwise.combine(self._code, self._op.blocks[0], [*a, *b]) for a, b in pairs]

    def _over(
        self,
        runs: Sequence[_Run],
        corners: Sequence[Sequence[Position]],
        terms: Tile,
        totals: Totals | None,
    ) -> Totals:
        """`totals`, combined with the terms that `runs` reach from each corner."""
        if not runs:
            indices = [index_of(corner, {**terms, **self._scheme.results}) for corner in corners]
            found = [[self._evaluator.at(x, index) for x in self._operands] for index in indices]
            return self._combined(totals, found)
        (axis, count, step), *inner = runs
        length = math.prod(run.trips for run in runs)
        if count == 1 or length <= self._most_unrolled:
            for trip in range(count):
                moved = [_shifted(corner, axis, trip * step) for corner in corners]
                totals = self._over(inner, moved, terms, totals)
            assert totals is not None
            return totals
        rounds_off = self._kind == "add" and self._operands[0].dtype.kind == "f"
        if rounds_off and count > _LONGEST_RUN:
            blocks, left = divmod(count, _LONGEST_RUN)
            blocked = [_Run(axis, blocks, step * _LONGEST_RUN), _Run(axis, _LONGEST_RUN, step)]
            totals = self._over([*blocked, *inner], corners, terms, totals)
            if not left:
                return totals
            ends = [_shifted(corner, axis, (count - left) * step) for corner in corners]
            rest = self._over([_Run(axis, left, step), *inner], ends, terms, None)
            return self._combined(totals, rest)
        return self._loop(runs, corners, terms, totals, rounds_off and length > _LONGEST_RUN)

    def _loop(
        self,
        runs: Sequence[_Run],
        corners: Sequence[Sequence[Position]],
        terms: Tile,
        totals: Totals | None,
        sums_apart: bool,
    ) -> Totals:
        code, ((axis, count, step), *inner) = self._code, runs
        if totals is None:
            assert self._kind is not None
            dtype = self._operands[0].dtype
            totals = [[code.constant(neutral(self._kind, dtype), dtype)]] * len(corners)
        lanes = lanes_of(terms) * lanes_of(self._scheme.results)
        variables = [[code.variable(x.dtype, lanes, x) for x in row] for row in totals]
        with code.loop(count, step) as trip:
            moved = [list(corner) for corner in corners]
            for corner in moved:
                corner[axis] = Position(corner[axis].fixed, (*corner[axis].moving, (trip, 1)))
            before = [[variable.get() for variable in row] for row in variables]
            if sums_apart:
                after = self._combined(before, self._over(inner, moved, terms, None))
            else:
                after = self._over(inner, moved, terms, before)
            pairs = zip(itertools.chain(*variables), itertools.chain(*after), strict=True)
            for variable, value in pairs:
                variable.set(value)
        return [[variable.get() for variable in row] for row in variables]

    def _across_lanes(self, totals: Totals, terms: Tile) -> Totals:
        """Folds the lanes that hold terms of one result, half on to half."""
        count, width = lanes_of(terms), lanes_of(self._scheme.results)
        if count == 1:
            return totals
        totals = [[total.spread(count * width)] for (total,) in totals]

        def part(first: int, last: int) -> Totals:
            return [[total.pick(range(first * width, last * width))] for (total,) in totals]

        odd_ones = []
        while count > 1:
            half = count // 2
            if count % 2:
                odd_ones.append(part(count - 1, count))
            totals, count = self._combined(part(0, half), part(half, 2 * half)), half
        for odd in odd_ones:
            totals = self._combined(totals, odd)
        return totals
