"""Finds a batch whose members never meet, and shrinks the program to one tile of it.

A tile's arrays stay in the nearest cache, tiles can go to different threads, and a batched loop
stops when its own tile is done, not when the slowest member of the whole batch is.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from lowering.native import elementwise
from lowering.native.arithmetic import monoid
from lowering.native.families import Families
from lowering.native.program import (
    INT32,
    AxisMap,
    Block,
    Op,
    Value,
    along,
    axes_used,
    bounds,
    new_op,
    uniform,
    viewed,
)

Axis = tuple[Value, int]

_ASSUMED_TRIPS = 30
_ELEMENTS_PER_TILE = 1024
_LONGEST_TILE = 256


@dataclass(frozen=True)
class Tiling:
    """`batch_axes` has the batch's axis, or None, for each argument and then each result.

    Attributes:
        has_partial_results: Whether each tile has its own part of a result with no such axis. The
            parts are stacked along the first axis.
    """

    batch: int
    tile: int
    batch_axes: list[int | None]
    has_partial_results: bool = False

    @property
    def tiles(self) -> int:
        return math.ceil(self.batch / self.tile)

    @property
    def overlaps(self) -> bool:
        """Whether two tiles may write the same element."""
        return self.batch % self.tile > 0 or not self.has_partial_results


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
    """Changes `program` to work on one tile, if it can be. Its last argument is then the start."""
    if any(op.kind == "bail" for op in program.walk()):
        return None
    for batch_axes in _Links(program).independent_axes():
        some, axis = next(iter(batch_axes.items()))
        batch = some.shape[axis]
        if batch < 2 * lanes:
            continue
        tile = _tile_size(program, batch_axes, batch, lanes)
        own = work(program, set(batch_axes))
        repeated_for_each_tile = work(program) - own
        if repeated_for_each_tile < 0.25 * own * tile / batch:
            boundary = [batch_axes.get(x) for x in (*program.parameters, *program.results)]
            _shrink(program, batch_axes, tile)
            return Tiling(batch, tile, boundary)
    return None


def _tile_size(program: Block, batch_axes: dict[Value, int], batch: int, lanes: int) -> int:
    if any(op.kind == "while" and _ends_with_last_member(op) for op in program.walk()):
        return lanes
    largest = max((x.size for x in batch_axes if x.kind != "view"), default=0) // batch
    wanted = min(_ELEMENTS_PER_TILE // max(1, largest), _LONGEST_TILE, batch // 2)
    return max(1, wanted // lanes) * lanes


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
        self._values = list(program.parameters)
        loops = [op for op in program.walk() if op.kind == "while" and _ends_with_last_member(op)]
        self._tests = {loop.blocks[0].results[0].op for loop in loops}
        self._loops = loops
        for op in program.walk():
            self._values += op.outputs + (op.blocks[0].parameters if op.kind == "while" else [])
            self._link(op)

    def independent_axes(self) -> list[dict[Value, int]]:
        """For each axis along which nothing is mixed, where each value has it. Longest first."""
        members: dict[Axis, list[Axis]] = collections.defaultdict(list)
        for value in self._values:
            for axis in range(value.rank):
                members[self._same.head((value, axis))].append((value, axis))
        mixed = {self._same.head(axis) for axis in self._mixed}
        found = [
            dict(axes)
            for head, axes in members.items()
            if head not in mixed and len(dict(axes)) == len(axes)
        ]
        found = [axes for axes in found if all(self._may_stop_early(x, axes) for x in self._loops)]
        return sorted(found, key=lambda axes: -sum(value.size for value in axes))[:2]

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
        if op not in self._tests:
            self._mixed += [(operand, axis) for axis in op.detail]
