"""The LAPACK routines that JAX calls, for batches of small matrices.

Each step works on the whole matrix under a mask. That wastes some arithmetic, but every matrix of
a batch then takes the same path, so the batch can lie in the vector lanes. The masks are selects,
never products, so that a NaN in a part that LAPACK does not read stays out of the result.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.native.arrays import Array, repeat
from lowering.native.program import INT32, signed_like

_ROWS, _COLUMNS = -2, -1


def _first_failure(info: Array, fails: Array, k: Array) -> Array:
    """LAPACK's `info`: zero, or the first step that failed, counted from one."""
    return (info.equals(0) & fails).where(k + 1, info)


def cholesky(matrix: Array, lower: bool) -> Sequence[Array]:
    """`potrf`. The other triangle is left as it was."""
    if not lower:
        factor, info = cholesky(matrix.transposed, lower=True)
        return factor.transposed, info
    *batch, size, _ = matrix.value.shape
    row, column = matrix.counting(_ROWS), matrix.counting(_COLUMNS)

    def step(k: Array, a: Array, info: Array) -> Sequence[Array]:
        entries = a.at(_COLUMNS, k)
        diagonal = entries.at(_ROWS, k)
        root = diagonal.apply("sqrt")
        scaled = row.equals(k).where(root, entries * (1 / root))
        updated = column.equals(k).where(scaled, a - scaled * scaled.transposed)
        is_active = (column >= k) & (row >= column)
        return is_active.where(updated, a), _first_failure(info, ~(diagonal > 0), k)

    factor, info = repeat(size, step, matrix, matrix.full([*batch, 1, 1], 0, INT32))
    return factor, info.reshape(batch)


def lu(matrix: Array) -> Sequence[Array]:
    """`getrf`: both factors in one matrix, the rows that were swapped in, and `info`."""
    *batch, rows, columns = matrix.value.shape
    steps = min(rows, columns)
    row, column = matrix.counting(_ROWS), matrix.counting(_COLUMNS)

    def step(k: Array, a: Array, swaps: Array, info: Array) -> Sequence[Array]:
        magnitude = abs(a.at(_COLUMNS, k))
        magnitude = ((row >= k) & (magnitude >= 0)).where(magnitude, -1)
        is_largest = magnitude.equals(magnitude.fold("maximum", _ROWS)) & (row >= k)
        chosen = is_largest.where(row, rows).fold("minimum", _ROWS)
        pivot_row = a.at(_ROWS, chosen)
        a = row.equals(k).where(pivot_row, row.equals(chosen).where(a.at(_ROWS, k), a))
        pivot = pivot_row.at(_COLUMNS, k)
        is_singular = pivot.equals(0)
        multipliers = a.at(_COLUMNS, k) * is_singular.where(1, 1 / pivot)
        updated = column.equals(k).where(multipliers, a - multipliers * pivot_row)
        a = ((row > k) & (column >= k)).where(updated, a)
        swaps = swaps.counting(_ROWS).equals(k).where(chosen + 1, swaps)
        return a, swaps, _first_failure(info, is_singular, k)

    start = matrix.full([*batch, steps, 1], 0, INT32), matrix.full([*batch, 1, 1], 0, INT32)
    factors, swaps, info = repeat(steps, step, matrix, *start)
    return factors, swaps.reshape([*batch, steps]), info.reshape(batch)


def triangular_solve(
    matrix: Array, right: Array, *, left: bool, lower: bool, transpose: bool, unit: bool
) -> Array:
    """`trsm`."""
    if not left:
        options = {"lower": lower, "transpose": not transpose, "unit": unit}
        return triangular_solve(matrix, right.transposed, left=True, **options).transposed
    if transpose:
        matrix, lower = matrix.transposed, not lower
    size, row = matrix.value.shape[-1], right.counting(_ROWS)

    def step(count: Array, b: Array) -> Sequence[Array]:
        k = count if lower else (size - 1) - count
        entries, solved = matrix.at(_COLUMNS, k), b.at(_ROWS, k)
        if not unit:
            solved = solved * (1 / entries.at(_ROWS, k))
        is_waiting = row > k if lower else row < k
        return [row.equals(k).where(solved, is_waiting.where(b - entries * solved, b))]

    return repeat(size, step, right)[0]


def _reflected(a: Array, direction: Array, scale: Array, k: Array) -> Array:
    """`a` after the reflection `I - scale * direction * directionᵀ` of its rows from `k` on."""
    is_reached = a.counting(_ROWS) >= k
    projection = is_reached.where(direction * a, 0).fold("add", _ROWS)
    return (is_reached & ~scale.equals(0)).where(a - direction * (scale * projection), a)


def _power_of_two_below(x: Array) -> Array:
    dtype = x.value.dtype
    bits = x.apply("bitcast", dtype=signed_like(dtype)) & (-1 << np.finfo(dtype).nmant)
    return bits.apply("bitcast", dtype=dtype)


def qr(matrix: Array) -> Sequence[Array]:
    """`geqrf`: R above the diagonal, the reflections' directions below it, and their scales."""
    *batch, rows, columns = matrix.value.shape
    steps = min(rows, columns)
    row, column = matrix.counting(_ROWS), matrix.counting(_COLUMNS)

    def step(k: Array, a: Array, scales: Array) -> Sequence[Array]:
        entries = a.at(_COLUMNS, k)
        head = entries.at(_ROWS, k)
        tail = (row > k).where(abs(entries), 0).fold("maximum", _ROWS)
        # Dividing by the largest entry's power of two keeps the squares in range, and is exact.
        unit = _power_of_two_below(tail.apply("maximum", abs(head)))
        ratios = (row >= k).where(entries / unit, 0)
        norm = unit * (ratios * ratios).fold("add", _ROWS).apply("sqrt")
        is_negative = head.apply("bitcast", dtype=signed_like(head.value.dtype)) < 0
        is_done = tail.equals(0)
        diagonal = is_done.where(head, is_negative.where(norm, -norm))
        scale = is_done.where(0, (diagonal - head) / diagonal)
        below = is_done.where(entries, entries * (1 / (head - diagonal)))
        reflected = _reflected(a, row.equals(k).where(1, below), scale, k)
        own = row.equals(k).where(diagonal, (row > k).where(below, entries))
        a = column.equals(k).where(own, (column > k).where(reflected, a))
        return a, scales.counting(_ROWS).equals(k).where(scale, scales)

    packed, scales = repeat(steps, step, matrix, matrix.full([*batch, steps, 1], 0))
    return packed, scales.reshape([*batch, steps])


def product_of_reflections(packed: Array, scales: Array) -> Array:
    """`orgqr`: the Q of what `qr` gave."""
    steps = scales.value.shape[-1]
    row, column = packed.counting(_ROWS), packed.counting(_COLUMNS)
    start = row.equals(column).where(packed.full(packed.value.shape, 1), 0)
    if steps == 0:
        return start
    scales = scales.reshape([*scales.value.shape, 1])

    def step(count: Array, q: Array) -> Sequence[Array]:
        k = (steps - 1) - count
        direction = row.equals(k).where(1, packed.at(_COLUMNS, k))
        return [(column >= k).where(_reflected(q, direction, scales.at(_ROWS, k), k), q)]

    return repeat(steps, step, start)[0]
