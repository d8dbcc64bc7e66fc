"""Binary searches that make the probes of `jnp.searchsorted`, so a table need not be sorted."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lowering.native import memory
from lowering.native.indices import Position
from lowering.native.llvm import Reg
from lowering.native.program import INT32
from lowering.native.routines import writing
from lowering.native.routines.writing import Strided, Task

MOST_ELEMENTS = 2**30  # so that the sum of two places fits in 32 bits
_VECTORS = 4  # that are searched side by side, since each probe waits for the one before it
_PROBES_WORTH_A_TASK = 1 << 17


def bisect(tables: Array, queries: Array, steps: int, test: str) -> Array:
    """The upper bounds after `steps` halvings, for a row of integer queries in each table.

    A search goes left where `test`, "lt" or "le", holds of the query and the probed element.
    """
    missing = max(0, _VECTORS * writing.vector_bytes() // INT32.itemsize - queries.size)
    flat = jnp.pad(queries.ravel(), (0, missing))
    result = jax.ShapeDtypeStruct(flat.shape, INT32)
    (places,) = writing.run(_write, (queries.shape[1], steps, test), [tables, flat], [result])
    return places[: queries.size].reshape(queries.shape)


def _write(task: Task, per_table: int, steps: int, test: str) -> int:
    code, (tables, queries, places) = task.code, task.buffers
    (count,), lanes = queries.shape, task.lanes(INT32)
    together = _VECTORS * lanes
    groups = math.ceil(count / together)
    tasks = max(1, min(groups, 4 * writing.THREADS, count * steps // _PROBES_WORTH_A_TASK))
    with task.share(groups, task.number, tasks) as group:
        # The last group overlaps the one before it, and writes the same results there.
        start = (group * together).intrinsic("umin", count - together)
        firsts = [start + number * lanes for number in range(_VECTORS)]
        searches = [_Search(tables, queries, first, lanes, per_table) for first in firsts]
        with code.loop(steps):
            for search in searches:
                search.halve(test)
        for first, search in zip(firsts, searches, strict=True):
            places.write(first, search.high.get())
    return tasks


class _Search:
    """Of one vector of queries."""

    def __init__(
        self, tables: Strided, queries: Strided, first: Reg, lanes: int, per_table: int
    ) -> None:
        code, (rows, length) = first.code, tables.shape
        self._tables, self._query = tables, queries.read(first, lanes)
        self._table_start = None
        if rows > 1:
            numbers = first.resized(INT32) + code.constants(np.arange(lanes))
            row = numbers.binary("udiv", per_table).intrinsic("umin", rows - 1)  # or it is padding
            self._table_start = row * length
        self._low = code.variable(INT32, lanes, code.constant(0, INT32))
        self.high = code.variable(INT32, lanes, code.constant(length, INT32))

    def halve(self, test: str) -> None:
        low, high = self._low.get(), self.high.get()
        middle = (low + high) >> 1
        place = middle if self._table_start is None else middle + self._table_start
        position = Position(fixed=0, moving=((place, 1),))
        probed = memory.load(self._tables.start, self._tables.dtype, position, is_unchanging=False)
        goes_left = self._query.compare(test, probed)
        self._low.set(goes_left.select(low, middle))
        self.high.set(goes_left.select(middle, high))
