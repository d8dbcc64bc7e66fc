"""From a StableHLO module to the LLVM IR of a kernel, and what its caller must know of it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from lowering.native import memory
from lowering.native.buffers import aligned
from lowering.native.llvm import POINTER, Function, Reg
from lowering.native.module import ENTRY, Module, Plan, write_program
from lowering.native.parsing import DTYPES
from lowering.native.program import BOOL, BYTE, INT32, INT64, Block, Value
from lowering.native.shapes import row_major_strides
from lowering.native.tiling import Tiling, shrink_to_tile, work

TASK = "task"
"""`void task(ptr table, ptr scratch, i64 number)`. The table points to each argument, each result,
and then the flag of a kernel that may bail out."""

_WORK_WORTH_A_THREAD = 1 << 20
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
    """

    buffer_count: int
    result_types: list[str]
    scratch_size: int
    tasks: int
    aliases: list[tuple[int, int]]
    may_bail: bool
    is_tiled: bool

    @property
    def workers(self) -> int:
        return min(self.tasks, _MOST_WORKERS)


@dataclass(frozen=True)
class Source:
    text: str
    interface: Interface
    guarded_sizes: list[int]


def write_kernel(program: Block, vector_bytes: int, is_guarded: bool = False) -> Source:
    """Uses up `program`.

    Args:
        is_guarded: Whether to take each temporary buffer from the end of the table, so that a test
            can put it between pages that cannot be touched.
    """
    boundary = [dataclasses.replace(x) for x in (*program.parameters, *program.results)]
    argument_count, total_work = len(program.parameters), work(program)
    tiling = shrink_to_tile(program, vector_bytes // 4)
    strides = [_strides_in_xla(value) for value in boundary]
    strides.insert(argument_count, ())
    plan = Plan(program, vector_bytes, strides if tiling else None)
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
        tiles = math.ceil(tiling.batch / tiling.tile)
        wanted = max(1, min(int(total_work // _WORK_WORTH_A_THREAD), _MOST_TASKS))
        each = math.ceil(tiles / wanted)
        tasks = math.ceil(tiles / each)
        moves = [*_bytes_per_member(boundary, tiling), *[0] * len(guarded)]
        task.run_tiles(tiling, each, moves, argument_count, scratch_size)
        scratch_size += aligned(8 * (len(moves) + 2))
    module.define(task.code, "void", TASK)
    aliases = sorted(plan.buffers.aliases.items())
    result_types = [_mlir_type(value) for value in boundary[argument_count:]]
    interface = Interface(
        len(boundary), result_types, scratch_size, tasks, aliases, plan.may_bail, bool(tiling)
    )
    return Source(module.text(), interface, [buffer.size for buffer in guarded])


def _mlir_type(value: Value) -> str:
    (element,) = [name for name, dtype in DTYPES.items() if dtype == value.dtype]
    return f"tensor<{'x'.join([*map(str, value.shape), element])}>"


def _strides_in_xla(value: Value) -> tuple[int, ...]:
    strides = row_major_strides(value.shape)
    return tuple(stride * (size > 1) for stride, size in zip(strides, value.shape, strict=True))


def _bytes_per_member(boundary: list[Value], tiling: Tiling) -> list[int]:
    return [
        0 if axis is None else _strides_in_xla(value)[axis] * value.dtype.itemsize
        for value, axis in zip(boundary, tiling.batch_axes, strict=True)
    ]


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
        self, tiling: Tiling, each: int, moves: list[int], argument_count: int, offset: int
    ) -> None:
        """Runs `each` tiles, with a table for each that is built at `offset` in the scratch."""
        code = self.code
        start_holder = memory.advanced(self._scratch, BYTE, offset)
        table = memory.advanced(start_holder, POINTER, 1)
        with code.loop(each, tiling.tile) as within:
            start = self._number * (each * tiling.tile) + within
            inside = code.fresh("inside")
            code.branch(start.compare("lt", tiling.batch), inside, "finished")
            code.label(inside)
            # The last tile overlaps the one before it, and writes the same results there.
            start = start.intrinsic("umin", tiling.batch - tiling.tile)
            memory.write(start_holder, start.resized(INT32))
            entries = [
                memory.advanced(self._entry(slot), BYTE, start * move if move else 0)
                for slot, move in enumerate(moves)
            ]
            entries.insert(argument_count, start_holder)
            for slot, entry in enumerate(entries):
                memory.write(memory.advanced(table, POINTER, slot), entry)
            self._run(table)
        code.write("ret void\nfinished:\nret void")
