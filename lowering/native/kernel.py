"""From a StableHLO module to the LLVM IR of a kernel, and what its caller must know of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowering.native import memory
from lowering.native.buffers import aligned
from lowering.native.llvm import POINTER, Function, Reg
from lowering.native.module import ENTRY, Module, Plan, write_program
from lowering.native.parsing import DTYPES
from lowering.native.program import BOOL, BYTE, INT32, INT64, Block, Shape, Value
from lowering.native.shapes import row_major_strides
from lowering.native.tiling import WORK_WORTH_A_THREAD, Tiling, shrink_to_tile, work

TASK = "task"
"""`void task(ptr table, ptr scratch, i64 number)`. The table points to each argument, each result,
and then the flag of a kernel that may bail out."""

_COST_OF_FAR_MEMORY = 4  # in a pass over large arrays, as a factor on the work
_MOST_TASKS = 64
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Interface:
    """How a kernel is called.

    Attributes:
        buffer_count: The number of the program's arguments and results.
        result_types: As MLIR spells them.
        tasks: How many calls make the results. They may run at once, each with its own scratch.
        aliases: Pairs of a result and the argument that must already be in its buffer.
        may_bail: Whether it has one more result, which is 1 if the others are not to be used.
        tiles: How many the batch is cut into, or 0 if there is none.
        summed: The results that the caller must sum over their first axis, which counts the tiles.
    """

    buffer_count: int
    result_types: list[str]
    scratch_size: int
    tasks: int
    aliases: list[tuple[int, int]]
    may_bail: bool
    tiles: int = 0
    summed: Sequence[int] = ()

    @property
    def workers(self) -> int:
        return min(self.tasks, _MOST_WORKERS)


@dataclass(frozen=True)
class Source:
    text: str
    interface: Interface
    guarded_sizes: list[int]


def write_kernel(
    program: Block, vector_bytes: int, is_guarded: bool = False, tiling: Tiling | None = None
) -> Source:
    """Uses up `program`.

    Args:
        is_guarded: Whether to take each temporary buffer from the end of the table, so that a test
            can put it between pages that cannot be touched.
        tiling: Given if `program` is written for one tile already.
    """
    boundary = [dataclasses.replace(x) for x in (*program.parameters, *program.results)]
    argument_count, total_work = len(program.parameters), work(program)
    summed: list[int] = []
    if tiling is None:
        if tiling := shrink_to_tile(program, vector_bytes // 4):
            summed = [slot - argument_count for slot in tiling.stacked]
            for slot in tiling.stacked:
                boundary[slot].shape = (tiling.tiles, *boundary[slot].shape)
    else:
        argument_count -= 1
        del boundary[argument_count]
        _widen_to_batch(boundary, tiling)
        total_work *= tiling.tiles * _COST_OF_FAR_MEMORY
    if tiling is None:
        plan = Plan(program, vector_bytes)
    else:
        plan = _plan_of_tile(program, vector_bytes, boundary, tiling)
    guarded = plan.buffers.scratch if is_guarded else []
    for slot, buffer in enumerate(guarded, len(boundary) + (plan.may_bail or bool(tiling))):
        buffer.slot = slot
    module = Module()
    write_program(module, plan)
    task = _Task(vector_bytes)
    scratch_size, tasks = plan.buffers.scratch_size, 1
    if tiling is None:
        task.run_whole(len(boundary) if plan.may_bail else None)
    else:
        wanted = max(1, min(int(total_work // WORK_WORTH_A_THREAD), _MOST_TASKS))
        each = math.ceil(tiling.tiles / wanted)
        tasks = math.ceil(tiling.tiles / each)
        moves = [*_moves(boundary, tiling), *[_Move()] * len(guarded)]
        task.run_tiles(tiling, each, moves, argument_count, scratch_size)
        scratch_size += aligned(8 * (len(moves) + 2))
    module.define(task.code, "void", TASK)
    aliases = sorted(plan.buffers.aliases.items())
    result_types = [mlir_type(value.shape, value.dtype) for value in boundary[argument_count:]]
    tiles = tiling.tiles if tiling else 0
    interface = Interface(
        len(boundary), result_types, scratch_size, tasks, aliases, plan.may_bail, tiles, summed
    )
    return Source(module.text(), interface, [buffer.size for buffer in guarded])


def _plan_of_tile(program: Block, vector_bytes: int, boundary: list[Value], tiling: Tiling) -> Plan:
    argument_count = len(boundary) - len(program.results)
    strides = [_strides_in_xla(value) for value in boundary]
    strides.insert(argument_count, ())
    strides = list(map(_within_tile, strides, (*program.parameters, *program.results)))
    results = range(len(program.results))
    shared = [number for number in results if not tiling.is_private(argument_count + number)]
    return Plan(program, vector_bytes, strides, shared)


def mlir_type(shape: Shape, dtype: np.dtype) -> str:
    (element,) = [name for name, known in DTYPES.items() if known == dtype]
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def _strides_in_xla(value: Value) -> tuple[int, ...]:
    strides = row_major_strides(value.shape)
    return tuple(stride * (size > 1) for stride, size in zip(strides, value.shape, strict=True))


def _within_tile(strides: tuple[int, ...], value: Value) -> tuple[int, ...]:
    return tuple(stride * (size > 1) for stride, size in zip(strides, value.shape, strict=True))


def _widen_to_batch(boundary: list[Value], tiling: Tiling) -> None:
    for slot, (value, axis) in enumerate(zip(boundary, tiling.batch_axes, strict=True)):
        if axis is not None:
            value.shape = (*value.shape[:axis], tiling.batch, *value.shape[axis + 1 :])
        elif slot in tiling.stacked:
            value.shape = (tiling.tiles, *value.shape[1:])


class _Move(NamedTuple):
    """How many bytes further on a buffer is used."""

    per_member: int = 0
    per_tile: int = 0


def _moves(boundary: list[Value], tiling: Tiling) -> Iterator[_Move]:
    for slot, (value, axis) in enumerate(zip(boundary, tiling.batch_axes, strict=True)):
        steps = [stride * value.dtype.itemsize for stride in _strides_in_xla(value)]
        if axis is not None:
            yield _Move(per_member=steps[axis])
        elif slot in tiling.stacked:
            yield _Move(per_tile=steps[0])
        else:
            yield _Move()


class _Task:
    def __init__(self, vector_bytes: int) -> None:
        self.code = Function(vector_bytes, is_nest=False)
        self._table, self._scratch = self.code.parameter(), self.code.parameter()
        self._number = self.code.parameter(INT64)

    def _entry(self, slot: int) -> Reg:
        return memory.read(memory.advanced(self._table, POINTER, slot), POINTER)

    def _run(self, table: Reg) -> Reg:
        return self.code.ordered(f"call i1 @{ENTRY}({table}, {self._scratch})", BOOL)

    def run_whole(self, flag_slot: int | None) -> None:
        bailed = self._run(self._table)
        if flag_slot is not None:
            memory.write(self._entry(flag_slot), bailed.resized(INT32))
        self.code.write("ret void")

    def run_tiles(
        self, tiling: Tiling, each: int, moves: list[_Move], argument_count: int, offset: int
    ) -> None:
        """Runs `each` tiles, with a table for each that is built at `offset` in the scratch."""
        code = self.code
        start_holder = memory.advanced(self._scratch, BYTE, offset)
        table = memory.advanced(start_holder, POINTER, 1)
        with code.loop(each) as within:
            number = self._number * each + within
            start = number * tiling.tile
            inside = code.fresh("inside")
            code.branch(start.compare("lt", tiling.batch), inside, "finished")
            code.label(inside)
            # The last tile overlaps the one before it, and writes the same results there.
            start = start.intrinsic("umin", tiling.batch - tiling.tile)
            memory.write(start_holder, start.resized(INT32))
            entries = [
                memory.advanced(self._entry(slot), BYTE, start * by_member + number * by_tile)
                for slot, (by_member, by_tile) in enumerate(moves)
            ]
            entries.insert(argument_count, start_holder)
            for slot, entry in enumerate(entries):
                memory.write(memory.advanced(table, POINTER, slot), entry)
            self._run(table)
        code.write("ret void\nfinished:\nret void")
