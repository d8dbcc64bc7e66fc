"""The product and the two triangular solves of the gradient through a Cholesky factor.

Columns never meet, so a task packs a panel of them, works on it in place, and writes it out.
Matrices are padded to whole panels, and are moved one square tile at a time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lowering.native.llvm import Reg
from lowering.native.program import INT32
from lowering.native.routines import writing
from lowering.native.routines.writing import Strided, Task

_VECTORS = 3  # in a row of a panel
_TERMS_PER_SUM = 64  # a longer sum is taken in parts, so that its error stays that of BLAS
_PRODUCTS_WORTH_A_TASK = 1 << 19


def pull_back(factor: Array, operand: Array, multiplies: bool) -> Array:
    """`inv(L).T @ M @ inv(L)`, where `L` is the lower triangle of `factor`.

    `M` is the lower triangle of `operand`. If it `multiplies`, `M` is instead that of
    `L.T @ operand`, with its diagonal halved.
    """
    length, dtype = factor.shape[-1], factor.dtype
    width = _VECTORS * writing.vector_bytes() // dtype.itemsize
    rows, side = (step * math.ceil(length / step) for step in (_block_rows(width), width))
    # Ones on the added part of the diagonal keep the added rows of each result at zero.
    added = jnp.eye(rows, dtype=bool) & (lax.broadcasted_iota(np.int32, (rows, rows), 0) >= length)
    upper = jnp.where(added, 1, _padded(factor.mT, rows))
    padded = _padded(operand, side)
    like = jax.ShapeDtypeStruct(padded.shape, dtype)
    # The other order would keep M triangular and save work, but can lose two more bits.
    (halfway,) = writing.run(_from_left, (multiplies,), [upper, padded], [like])
    (result,) = writing.run(_from_right, (), [upper, halfway], [like])
    return result[:, :length, :length].reshape(operand.shape)


def _padded(matrices: Array, side: int) -> Array:
    extra = side - matrices.shape[-1]
    return jnp.pad(matrices.reshape(-1, *matrices.shape[-2:]), ((0, 0), (0, extra), (0, extra)))


def _block_rows(width: int) -> int:
    """As many as the registers can hold the sums of."""
    return math.gcd(8 if writing.vector_bytes() >= 64 else 4, width)


def _from_left(task: Task, multiplies: bool) -> int:
    with _each_panel(task, transposes=False) as panel:
        panel.load_from(panel.number)
        if multiplies:
            panel.multiply()
        panel.keep_lower_triangle(diagonal_factor=0.5 if multiplies else 1)
        panel.solve()
        panel.store()
    return _task_count(task)


def _from_right(task: Task) -> int:
    """`x @ inv(L)` is the transpose of `inv(L).T @ x.T`."""
    with _each_panel(task, transposes=True) as panel:
        panel.load_from(0)
        panel.solve()
        panel.store()
    return _task_count(task)


def _panel_count(task: Task) -> int:
    batch, side, _ = task.buffers[1].shape
    return batch * side // (_VECTORS * task.lanes(task.buffers[1].dtype))


def _task_count(task: Task) -> int:
    batch, rows, _ = task.buffers[0].shape
    wanted = max(1, batch * rows**3 // _PRODUCTS_WORTH_A_TASK)
    return min(wanted, _panel_count(task), 8 * writing.THREADS)


@contextlib.contextmanager
def _each_panel(task: Task, transposes: bool) -> Iterator[_Panel]:
    """Tasks take panels in turn, since neighbouring panels are alike in their amount of work."""
    code, panels, tasks = task.code, _panel_count(task), _task_count(task)
    with code.loop(math.ceil(panels / tasks), tasks) as first:
        number = first + task.number
        with code.provided(number.compare("lt", panels)):
            yield _Panel(task, number, transposes)


class _Panel:
    """Some columns of one matrix of the batch. Its tile `number` lies on the diagonal."""

    def __init__(self, task: Task, number_in_batch: Reg, transposes: bool) -> None:
        self._task, self._code = task, task.code
        (_, self._rows, _), (_, side, _) = task.buffers[0].shape, task.buffers[1].shape
        self._dtype = task.buffers[0].dtype
        self._lanes = task.lanes(self._dtype)
        self._width = _VECTORS * self._lanes
        self._tiles, self._block = side // self._width, _block_rows(self._width)
        self.number = number_in_batch.binary("urem", self._tiles)
        matrix = number_in_batch.binary("udiv", self._tiles)
        self._upper, *others = (each.at(0, matrix) for each in task.buffers)
        others = [each.in_order((1, 0)) if transposes else each for each in others]
        first_column = self.number * self._width
        self._source, self._target = (each.part(1, first_column, self._width) for each in others)
        self._packed = task.scratch((side, self._width), self._dtype)

    def load_from(self, first_tile: Reg | int) -> None:
        with self._between(first_tile, self._tiles) as tile:
            self._task.copy(self._tile(self._source, tile), self._tile(self._packed, tile))

    def store(self) -> None:
        with self._code.loop(self._tiles) as tile:
            self._task.copy(self._tile(self._packed, tile), self._tile(self._target, tile))

    def keep_lower_triangle(self, diagonal_factor: float) -> None:
        with self._between(0, self.number) as tile:
            self._task.clear(self._tile(self._packed, tile))
        with self._code.loop(self._width) as place:
            row, kept = self.number * self._width + place, []
            for number, vector in enumerate(self._read(row)):
                columns = self._code.constants(np.arange(self._lanes) + number * self._lanes)
                below = columns.compare("lt", place.resized(INT32)).select(vector, 0)
                is_diagonal = columns.compare("eq", place.resized(INT32))
                kept.append(is_diagonal.select(vector * diagonal_factor, below))
            self._write(row, kept)

    def multiply(self) -> None:
        """From the diagonal tile down. A row needs only those below it, which are unchanged yet."""
        first = self.number * (self._width // self._block)
        with self._between(first, self._rows // self._block) as block:
            top = block * self._block
            given = [self._read(top + row) for row in range(self._block)]
            for row in range(self._block):
                total = [each * self._entry(top + row, top + row) for each in given[row]]
                for below in range(row + 1, self._block):
                    entry = self._entry(top + row, top + below)
                    total = [x + y * entry for x, y in zip(total, given[below], strict=True)]
                self._write(top + row, total)
            self._add_rows_below(top, Reg.__add__)

    def solve(self) -> None:
        """Back substitution, a block of rows at a time."""
        with self._code.loop(self._rows // self._block, self._block) as done:
            top = self._rows - self._block - done
            self._add_rows_below(top, Reg.__sub__)
            solved: dict[int, list[Reg]] = {}
            for row in reversed(range(self._block)):
                rest = self._read(top + row)
                for below, known in solved.items():
                    entry = self._entry(top + row, top + below)
                    rest = [x - y * entry for x, y in zip(rest, known, strict=True)]
                solved[row] = [each / self._entry(top + row, top + row) for each in rest]
                self._write(top + row, solved[row])

    def _add_rows_below(self, top: Reg, combine: Callable[[Reg, Reg], Reg]) -> None:
        """Combines the block at `top` with its weighted sums of the later rows, the last first."""
        code, first, end = self._code, top + self._block, self._rows
        zero = code.constant(0, self._dtype)
        parts = (end - first + (_TERMS_PER_SUM - 1)).binary("udiv", _TERMS_PER_SUM)
        with self._between(0, parts) as part:
            stop = end - part * _TERMS_PER_SUM
            sums = [
                [code.variable(self._dtype, self._lanes, zero) for _ in range(_VECTORS)]
                for _ in range(self._block)
            ]
            with self._between(0, (stop - first).intrinsic("umin", _TERMS_PER_SUM)) as step:
                below = stop - 1 - step
                vectors = self._read(below)
                for row, totals in enumerate(sums):
                    entry = self._entry(top + row, below)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.set(total.get() + vector * entry)
            for row, totals in enumerate(sums):
                pairs = zip(self._read(top + row), totals, strict=True)
                self._write(top + row, [combine(old, total.get()) for old, total in pairs])

    def _entry(self, row: Reg, column: Reg) -> Reg:
        return self._upper.at(0, row).read(column)

    def _read(self, row: Reg) -> list[Reg]:
        line = self._packed.at(0, row)
        return [line.read(number * self._lanes, self._lanes) for number in range(_VECTORS)]

    def _write(self, row: Reg, vectors: list[Reg]) -> None:
        for number, vector in enumerate(vectors):
            self._packed.at(0, row).write(number * self._lanes, vector)

    def _tile(self, columns: Strided, number: Reg) -> Strided:
        return columns.part(0, number * self._width, self._width)

    def _between(self, first: Reg | int, end: Reg | int) -> contextlib.AbstractContextManager[Reg]:
        return self._code.between(self.number.like(first), self.number.like(end))
