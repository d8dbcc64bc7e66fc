"""What every routine is made of: a task, its scratch arrays, and the nests that it calls."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lowering.native import machine_code, memory, transposing
from lowering.native.buffers import aligned
from lowering.native.calling import kernel_p
from lowering.native.compiling import Draft
from lowering.native.indices import index_of, sweep
from lowering.native.kernel import TASK, Interface, Source, mlir_type
from lowering.native.llvm import POINTER, Function, Reg
from lowering.native.module import Module
from lowering.native.program import BYTE, INT64, Shape
from lowering.native.shapes import row_major_strides

THREADS = os.cpu_count() or 1


class Strided(NamedTuple):
    """An array in memory. Its strides count elements."""

    start: Reg
    shape: Shape
    strides: tuple[int, ...]
    dtype: np.dtype

    def at(self, axis: int, index: Reg | int) -> Strided:
        """The slice at `index`, which has one axis fewer."""
        moved = self.part(axis, index, 1)
        return moved.in_order([each for each in range(len(self.shape)) if each != axis])

    def part(self, axis: int, first: Reg | int, count: int, step: int = 1) -> Strided:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, step * strides[axis]
        start = memory.advanced(self.start, self.dtype, first * self.strides[axis])
        return Strided(start, tuple(shape), tuple(strides), self.dtype)

    def repeated(self, axis: int, count: int, step: int) -> Strided:
        """With a new second axis, whose `count` slices lie `step` apart along `axis`."""
        shape = (self.shape[0], count, *self.shape[1:])
        strides = (self.strides[0], step * self.strides[axis], *self.strides[1:])
        return Strided(self.start, shape, strides, self.dtype)

    def in_order(self, axes: Sequence[int]) -> Strided:
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return Strided(self.start, shape, strides, self.dtype)

    def read(self, index: Reg | int, lanes: int = 1) -> Reg:
        """Of a dense array, counting through all its axes."""
        return memory.read(memory.advanced(self.start, self.dtype, index), self.dtype, lanes)

    def write(self, index: Reg | int, value: Reg) -> None:
        memory.write(memory.advanced(self.start, self.dtype, index), value)


class Task:
    """The function that XLA's threads call once for each `number`, under construction."""

    def __init__(self, vector_bytes: int, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self.code = Function(vector_bytes, is_nest=False)
        table, self._scratch = self.code.parameter(), self.code.parameter()
        self.number = self.code.parameter(INT64)
        self.buffers = [
            _dense(memory.read(memory.advanced(table, POINTER, slot), POINTER), x.shape, x.dtype)
            for slot, x in enumerate([*arguments, *results])
        ]
        self._results = results
        self._module = Module()
        self._used_bytes = self._most_bytes = 0

    def lanes(self, dtype: np.dtype) -> int:
        return self.code.vector_bytes // dtype.itemsize

    def scratch(self, shape: Shape, dtype: np.dtype) -> Strided:
        start = memory.advanced(self._scratch, BYTE, self._used_bytes)
        self._used_bytes += aligned(math.prod(shape) * dtype.itemsize)
        self._most_bytes = max(self._most_bytes, self._used_bytes)
        return _dense(start, shape, dtype)

    def release_scratch(self) -> None:
        self._used_bytes = 0

    def share(self, count: int, part: Reg, parts: int) -> contextlib.AbstractContextManager[Reg]:
        """A loop over those of `count` items that fall to `part`."""
        first, end = ((each * count).binary("udiv", parts) for each in (part, part + 1))
        return self.code.between(first, end)

    @contextlib.contextmanager
    def nest(self, *arrays: Strided) -> Iterator[list[Strided]]:
        """Calls a function that is written in this block, on the arrays as it knows them."""
        code = Function(self.code.vector_bytes, is_nest=True)
        yield [array._replace(start=code.parameter()) for array in arrays]
        code.write("ret void")
        arguments = ", ".join(str(array.start) for array in arrays)
        self.code.write(f"call void @{self._module.define(code, 'void')}({arguments})")

    def copy(self, source: Strided, target: Strided) -> None:
        assert source.shape == target.shape, (source, target)
        dtype, lanes = target.dtype, self.lanes(target.dtype)
        runs = transposing.runs_of(target.shape, source.strides, target.strides)
        with self.nest(source, target) as (source, target):
            if block := transposing.block_for(runs, lanes):
                transposing.transpose_nest(source.start, target.start, dtype, runs, block, lanes)
                return
            for index in _vectors(target.start.code, runs, lanes):
                place = index.flat([run.source for run in runs])
                value = memory.load(source.start, dtype, place, is_unchanging=True)
                memory.store(target.start, value, index.flat([run.target for run in runs]))

    def clear(self, target: Strided) -> None:
        runs = transposing.runs_of(target.shape, target.strides, target.strides)
        with self.nest(target) as (target,):
            code = target.start.code
            for index in _vectors(code, runs, self.lanes(target.dtype)):
                place = index.flat([run.target for run in runs])
                zeros = code.constant(0, target.dtype).spread(np.size(place.fixed))
                memory.store(target.start, zeros, place)

    def source(self, tasks: int) -> Source:
        self.code.write("ret void")
        self._module.define(self.code, "void", TASK)
        types = [mlir_type(result.shape, result.dtype) for result in self._results]
        interface = Interface(len(self.buffers), types, self._most_bytes, tasks, [], False)
        return Source(self._module.text(), interface, [])


def _dense(start: Reg, shape: Shape, dtype: np.dtype) -> Strided:
    return Strided(start, tuple(shape), tuple(row_major_strides(shape)), np.dtype(dtype))


def _vectors(code: Function, runs: Sequence[transposing.Run], lanes: int) -> Iterator[Any]:
    shape = tuple(run.size for run in runs)
    tile = {len(runs) - 1: min(lanes, shape[-1])} if runs else {}
    for corner, part in sweep(code, shape, range(len(runs)), tile, may_overlap=True):
        yield index_of(corner, part)


def vector_bytes() -> int:
    return machine_code.host().vector_bytes


def run(
    write: Callable[..., int],
    settings: Sequence[Any],
    arguments: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Calls the routine that `write(task, *settings)` writes. That returns its number of tasks.

    The `repr` of the settings must say all there is to them, since it names the machine code.
    """
    buffers: list[jax.Array | jax.ShapeDtypeStruct] = [*arguments, *results]
    types = [(x.shape, x.dtype.name) for x in buffers]
    name = f"{write.__module__}.{write.__name__} {settings} {types} {THREADS} {vector_bytes()}"

    def source() -> Source:
        task = Task(vector_bytes(), arguments, results)
        return task.source(write(task, *settings))

    return list(kernel_p.bind(*arguments, draft=Draft.named(name, source), types=tuple(results)))
