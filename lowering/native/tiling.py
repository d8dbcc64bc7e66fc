"""Finds a batch whose members never meet, and shrinks the program to one tile of it.

A tile's arrays stay in the nearest cache, tiles can go to different threads, and a batched loop
stops when its own tile is done, not when the slowest member of the whole batch is. Members may
meet in sums that only leave the program, since each tile can then return its part.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass
from typing import NamedTuple

from lowering.native import elementwise
from lowering.native.arithmetic import monoid
from lowering.native.families import Families
from lowering.native.partial_sums import is_plain_sum, partial_values
from lowering.native.program import (
    INT32,
    AxisMap,
    Block,
    Op,
    Value,
    along,
    axes_used,
    bounds,
    compose,
    new_op,
    uniform,
    viewed,
)

Axis = tuple[Value, int]

_ASSUMED_TRIPS = 30
_ELEMENTS_PER_TILE = 1024
_LONGEST_TILE = 256
WORK_WORTH_A_THREAD = 1 << 20
_MOST_PARTS = 16
_LEAST_SUMMED_TILE = 16  # with fewer members, a tile spends its time on updating its sums
_MOST_ELEMENTS_OF_PARTS = 1 << 22


@dataclass(frozen=True)
class Tiling:
    """`batch_axes` has the batch's axis, or None, for each argument and then each result.

    Attributes:
        stacked: The places in `batch_axes` of the results of which each tile has its own part.
            The parts are stacked along the first axis.
    """

    batch: int
    tile: int
    batch_axes: list[int | None]
    stacked: tuple[int, ...] = ()

    @property
    def tiles(self) -> int:
        return math.ceil(self.batch / self.tile)

    def is_private(self, slot: int) -> bool:
        """Whether no two tiles write the same element of that result."""
        is_cut_evenly = self.batch_axes[slot] is not None and self.batch % self.tile == 0
        return is_cut_evenly or slot in self.stacked


class _Batch(NamedTuple):
    axes: dict[Value, int]
    length: int
    sums: list[Op]  # over it


def work(block: Block, counted: set[Value] | None = None) -> float:
    """Roughly how many operations on single elements it takes to make the `counted` values."""
    total = 0.0
    for op in block.ops:
        if op.bodies:
            trips = _ASSUMED_TRIPS if op.kind == "while" else 1 / len(op.bodies)
            total += trips * sum(work(body, counted) for body in op.bodies)
        elif op.kind not in ("constant", "iota", "view", "merge", "bail"):
            value = op.inputs[1] if op.kind == "scatter" else op.outputs[0]
            if counted is None or value in counted:
                total += value.size * elementwise.cost(op.kind)
    return total


def shrink_to_tile(program: Block, lanes: int) -> Tiling | None:
    """Changes `program` to work on one tile, if it can be.

    Its last argument is then the start, and the caller must add up the parts that are `stacked`.
    """
    if any(op.kind == "bail" for op in program.walk()):
        return None
    for batch in _Links(program).batches():
        if batch.length < 2 * lanes:
            continue
        own = work(program, set(batch.axes))
        tile = _tile_size(program, batch, lanes)
        partial: set[Value] | None = set()
        if batch.sums:
            tile = _even_tile(batch.length, tile)
            partial = _parts(program, batch, tile) if own >= 2 * WORK_WORTH_A_THREAD else None
        repeated_for_each_tile = work(program) - own
        if partial is not None and repeated_for_each_tile < 0.25 * own * tile / batch.length:
            boundary = [*program.parameters, *program.results]
            stacked = tuple(slot for slot, value in enumerate(boundary) if value in partial)
            _shrink(program, batch.axes, tile)
            _add_axis_of_parts(program, partial)
            return Tiling(batch.length, tile, list(map(batch.axes.get, boundary)), stacked)
    return None


def _tile_size(program: Block, batch: _Batch, lanes: int) -> int:
    if any(op.kind == "while" and _ends_with_last_member(op) for op in program.walk()):
        return lanes
    largest = max((x.size for x in batch.axes if x.kind != "view"), default=0) // batch.length
    wanted = min(_ELEMENTS_PER_TILE // max(1, largest), _LONGEST_TILE, batch.length // 2)
    return max(1, wanted // lanes) * lanes


def _even_tile(batch: int, wanted: int) -> int:
    """One that divides the batch, since tiles that overlap would count some members twice."""
    least = max(wanted, min(_LEAST_SUMMED_TILE, batch // 2))
    counts = range(min(_MOST_PARTS, batch // least), 0, -1)
    return batch // next(count for count in counts if batch % count == 0)


def _parts(program: Block, batch: _Batch, tile: int) -> set[Value] | None:
    """The values of which each tile would hold a part, if the batch can be cut in spite of them."""
    partial = partial_values(program, batch.sums)
    if tile == batch.length or partial is None or not partial.isdisjoint(batch.axes):
        return None
    returned = sum(value.size for value in program.results if value in partial)
    return partial if returned * batch.length // tile <= _MOST_ELEMENTS_OF_PARTS else None


def _add_axis_of_parts(program: Block, partial: set[Value]) -> None:
    for place, value in enumerate(program.results):
        if value in partial:
            source, axis_map = viewed(value)
            shape = (1, *value.shape)
            moved = compose(axis_map, tuple(along(axis + 1) for axis in range(value.rank)))
            program.ops.append(new_op("view", [source], [(shape, value.dtype)], moved))
            program.results[place] = program.ops[-1].outputs[0]


def _shrink(program: Block, batch_axes: dict[Value, int], tile: int) -> None:
    for value, axis in batch_axes.items():
        value.shape = (*value.shape[:axis], tile, *value.shape[axis + 1 :])
    start = Value((), INT32)
    program.parameters.append(start)
    ops = []
    for op in program.ops:
        if op.kind == "iota" and op.outputs[0] in batch_axes:
            ops += _counting_from(start, op.outputs[0])
        else:
            ops.append(op)
    program.ops = ops


def _counting_from(start: Value, iota: Value) -> list[Op]:
    kind = [(iota.shape, INT32)]
    within = new_op("iota", [], kind)
    before = new_op("view", [start], kind, ())
    total = new_op("add", [*within.outputs, *before.outputs], kind)
    iota.op = Op("copy" if iota.dtype == INT32 else "convert", total.outputs[:], [iota])
    return [within, before, total, iota.op]


def _ends_with_last_member(loop: Op) -> bool:
    """Whether `loop` is as `vmap` makes one: members that are done keep their values."""
    test, body = loop.blocks
    (goes_on,) = test.results
    if goes_on.op is None or goes_on.kind != "reduce" or monoid(goes_on.op.blocks[0]) != "or":
        return False
    running, start = goes_on.inputs
    if uniform(start) is None or uniform(start) or goes_on.op not in test.ops:
        return False
    if goes_on in body.results or any(goes_on in op.inputs for op in (*test.walk(), *body.walk())):
        return False
    if not _shows_everything(running):
        return False
    return all(
        result.kind == "select"
        and viewed(result.inputs[0])[0] is viewed(running)[0]
        and result.inputs[2] is parameter
        for parameter, result in zip(body.parameters, body.results, strict=True)
    )


def _shows_everything(value: Value) -> bool:
    """Whether `value` has every element of what it may be a view of."""
    source, axis_map = viewed(value)
    long = [(size, index) for size, index in zip(source.shape, axis_map, strict=True) if size > 1]
    is_whole = all(bounds(index, value.shape) == (0, size - 1) for size, index in long)
    steps = [term for _, index in long for term in index.terms]
    is_plain = len(steps) == len(long) == len(dict(steps)) and all(step == 1 for _, step in steps)
    return is_whole and is_plain


class _Links:
    """Which axes of which values are one and the same, and which of those are mixed along."""

    def __init__(self, program: Block) -> None:
        self._same: Families[Axis] = Families()
        self._mixed: list[Axis] = []
        self._summed: list[tuple[Axis, Op]] = []
        self._values = list(program.parameters)
        loops = [op for op in program.walk() if op.kind == "while" and _ends_with_last_member(op)]
        self._tests = {loop.blocks[0].results[0].op for loop in loops}
        self._loops = loops
        for op in program.walk():
            self._values += op.outputs + (op.blocks[0].parameters if op.kind == "while" else [])
            self._link(op)

    def batches(self) -> list[_Batch]:
        """The axes along which nothing is mixed, and then those that are only summed over."""
        members: dict[Axis, list[Axis]] = collections.defaultdict(list)
        for value in self._values:
            for axis in range(value.rank):
                members[self._same.head((value, axis))].append((value, axis))
        mixed = {self._same.head(axis) for axis in self._mixed}
        sums: dict[Axis, list[Op]] = collections.defaultdict(list)
        for summed, op in self._summed:
            sums[self._same.head(summed)].append(op)
        found = [
            _Batch(dict(axes), head[0].shape[head[1]], sums[head])
            for head, axes in members.items()
            if head not in mixed and len(dict(axes)) == len(axes)
        ]
        found = [x for x in found if all(self._may_stop_early(op, x.axes) for op in self._loops)]
        found.sort(key=lambda batch: -sum(value.size for value in batch.axes))
        return [x for x in found if not x.sums][:2] + [x for x in found if x.sums][:2]

    @staticmethod
    def _may_stop_early(loop: Op, axes: dict[Value, int]) -> bool:
        """A tile that stops early must leave nothing undone that the other tiles share."""
        running = loop.blocks[0].results[0].inputs[0]
        return running not in axes or all(value in axes for value in loop.outputs)

    def _alike(self, first: Value, *others: Value) -> None:
        for axis in range(first.rank):
            self._same.join((first, axis), *((other, axis) for other in others))

    def _mapped(self, array: Value, axis_map: AxisMap, over: Value, moved: tuple[int, ...]) -> None:
        """Links what an index into `array`, made from one into `over`, passes on unchanged."""
        for axis, index in enumerate(axis_map):
            used = sorted(axes_used((index,)))
            is_kept = len(used) == 1 and index == along(used[0]) and axis not in moved
            if is_kept and array.shape[axis] == over.shape[used[0]]:
                self._same.join((array, axis), (over, used[0]))
            else:
                self._mixed += [(array, axis), *((over, other) for other in used)]

    def _mix_unmapped(self, value: Value, axis_map: AxisMap) -> None:
        self._mixed += [(value, a) for a in range(value.rank) if a not in axes_used(axis_map)]

    def _link(self, op: Op) -> None:
        if op.kind == "while":
            body = op.blocks[1]
            for carried in zip(op.inputs, body.parameters, body.results, op.outputs, strict=True):
                self._alike(*carried)
        elif op.kind == "case":
            for results in zip(op.outputs, *(b.results for b in op.blocks), strict=True):
                self._alike(*results)
        elif op.kind == "constant":
            self._mix_unmapped(op.outputs[0], ())
        elif op.kind == "view":
            self._mapped(op.inputs[0], op.detail, op.outputs[0], ())
        elif op.kind == "take":
            self._alike(op.outputs[0], *op.inputs[1:])
            self._mapped(op.inputs[0], op.detail.axis_map, op.outputs[0], op.detail.axes)
        elif op.kind == "scatter":
            self._alike(op.inputs[0], op.outputs[0])
            self._alike(*op.inputs[1:])
            self._mapped(op.inputs[0], op.detail.axis_map, op.inputs[1], op.detail.axes)
            self._mix_unmapped(op.inputs[1], op.detail.axis_map)
        elif op.kind == "assemble":
            for piece, placing in zip(op.inputs, op.detail, strict=True):
                self._mapped(op.outputs[0], placing, piece, ())
        elif op.kind == "merge":
            self._link_merge(op)
        elif op.kind == "reduce":
            self._link_reduce(op)
        else:
            self._alike(op.outputs[0], *op.inputs)

    def _link_merge(self, op: Op) -> None:
        (source,), (result,) = op.inputs, op.outputs
        for axis, joined in enumerate(op.detail):
            if len(joined) == 1:
                self._same.join((result, axis), (source, joined[0]))
            else:
                self._mixed += [(result, axis), *((source, part) for part in joined)]

    def _link_reduce(self, op: Op) -> None:
        operand = op.inputs[0]
        self._alike(*op.inputs[: len(op.outputs)])
        self._alike(*op.outputs)
        kept = [axis for axis in range(operand.rank) if axis not in op.detail]
        for place, axis in enumerate(kept):
            self._same.join((op.outputs[0], place), (operand, axis))
        if is_plain_sum(op):
            self._summed += [((operand, axis), op) for axis in op.detail]
        elif op not in self._tests:
            self._mixed += [(operand, axis) for axis in op.detail]
