"""Cumulative sums, products and extremes, in one pass over an array where it lies."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import jax
import numpy as np

from lowering.native import functions
from lowering.native.elementwise import convert, extreme
from lowering.native.llvm import Reg
from lowering.native.routines import writing
from lowering.native.routines.contraction import even_part
from lowering.native.routines.writing import Strided, Task

_WIDE = np.dtype(np.float64)
_MOST_COLUMNS = 1024  # whose totals stay in the nearest cache
_ELEMENTS_WORTH_A_TASK = 1 << 16


def _log_add_exp(x: Reg, y: Reg) -> Reg:
    gap = (x - y).intrinsic("fabs")
    total = extreme("max", x, y) + functions.log1p(functions.exp(-gap))
    return gap.is_nan().select(x + y, total)


_STEPS: dict[str, Callable[[Reg, Reg], Reg]] = {
    "cumsum": operator.add,
    "cumprod": operator.mul,
    "cummax": functools.partial(extreme, "max"),
    "cummin": functools.partial(extreme, "min"),
    "cumlogsumexp": _log_add_exp,
}
KINDS = tuple(_STEPS)
ROUNDED_BY_LENGTH = ("cumsum", "cumlogsumexp")
"""Their error would grow with the length, if the totals were no wider than the terms."""


def accumulate(x: jax.Array, kind: str, axis: int, reverse: bool) -> jax.Array:
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    result = jax.ShapeDtypeStruct(shape, x.dtype)
    return writing.run(_write, (kind, reverse), [x.reshape(shape)], [result])[0].reshape(x.shape)


def _write(task: Task, kind: str, reverse: bool) -> int:
    terms, results = task.buffers
    outer, length, inner = terms.shape
    wanted = min(2 * writing.THREADS, max(1, math.prod(terms.shape) // _ELEMENTS_WORTH_A_TASK))
    least = 8 * task.lanes(terms.dtype)
    columns = even_part(inner, min(_MOST_COLUMNS, max(least, inner * outer // wanted)))
    panels = math.ceil(inner / columns)
    tasks = min(wanted, outer * panels)
    with task.share(outer * panels, task.number, tasks) as number:
        # The last panel overlaps the one before it, and writes the same results there.
        first = (number.binary("urem", panels) * columns).intrinsic("umin", inner - columns)
        parts = [x.at(0, number.binary("udiv", panels)) for x in (terms, results)]
        parts = [x.part(1, first, columns) for x in parts]
        if reverse:
            parts = [x.part(0, length - 1, length, -1) for x in parts]
        _down_columns(task, kind, *parts)
    return tasks


def _down_columns(task: Task, kind: str, terms: Strided, results: Strided) -> None:
    code, (length, columns) = task.code, terms.shape
    is_widened = terms.dtype.kind == "f" and kind not in ("cummax", "cummin")
    dtype = _WIDE if is_widened else terms.dtype
    lanes = min(columns, task.lanes(terms.dtype))
    vectors = math.ceil(columns / lanes)

    def step(row: Reg | int, vector: Reg | int, total: Reg | None) -> Reg:
        first = vector * lanes
        first = first.intrinsic("umin", columns - lanes) if isinstance(first, Reg) else first
        term = terms.at(0, row).read(first, lanes)
        term = convert(term, dtype) if dtype != terms.dtype else term
        if total is not None:
            total = _STEPS[kind](total, term)
        else:
            total = term + 0 if kind == "cumsum" else term  # XLA's sums start at +0
        results.at(0, row).write(
            first, convert(total, terms.dtype) if dtype != terms.dtype else total
        )
        return total

    later_rows = functools.partial(
        code.between, *(code.constant(n, np.dtype(np.int64)) for n in (1, length))
    )
    if vectors == 1:
        running = code.variable(dtype, lanes, step(0, 0, None))
        with later_rows() as row:
            running.set(step(row, 0, running.get()))
        return
    totals = task.scratch((vectors, lanes), dtype)
    with code.loop(vectors) as vector:
        totals.at(0, vector).write(0, step(0, vector, None))
    with later_rows() as row, code.loop(vectors) as vector:
        slot = totals.at(0, vector)
        slot.write(0, step(row, vector, slot.read(0, lanes)))
