"""The order that sorts each row of unsigned keys, with equal keys left as they come.

A key and its place in the row make one 64-bit word, so no two words are equal.
"""

from __future__ import annotations

import math

import jax
import numpy as np

from lowering.native.llvm import Reg
from lowering.native.program import INT32, INT64
from lowering.native.routines import writing
from lowering.native.routines.writing import Strided, Task

_WORD = np.dtype(np.uint64)
_HALF_WORD = np.dtype(np.uint32)
_PLACE_BITS = 22  # that are left below the highest of three digits
_PLACES = (1 << _PLACE_BITS) - 1
_MOST_COUNTED_VECTORS = 16
_LEAST_FOR_WIDE_DIGITS = 4096  # keys, which repay three tables of 2,048 counts
_KEYS_WORTH_A_TASK = 8192


def sorting_order(keys: jax.Array) -> jax.Array:
    """A stable `argsort` of each row of a matrix of unsigned integers, of up to 32 bits."""
    (order,) = writing.run(_write, (), [keys], [jax.ShapeDtypeStruct(keys.shape, np.int32)])
    return order


def _write(task: Task) -> int:
    keys, order = task.buffers
    rows, length = keys.shape
    tasks = max(1, min(rows, 4 * writing.THREADS, rows * length // _KEYS_WORTH_A_TASK))
    sort = _by_counting if length <= _MOST_COUNTED_VECTORS * task.lanes(_WORD) else _by_digits
    with task.share(rows, task.number, tasks) as row:
        sort(task, keys.at(0, row), order.at(0, row))
    return tasks


def _word(keys: Strided, place: Reg) -> Reg:
    return keys.read(place).resized(_WORD) << 32 | place.viewed_as(_WORD)


def _by_counting(task: Task, keys: Strided, order: Strided) -> None:
    """A word's rank is the number of lesser ones. That takes no branch, and fills the lanes."""
    code, (length,), lanes = task.code, keys.shape, task.lanes(_WORD)
    vectors = math.ceil(length / lanes)
    words, ranks = task.scratch((vectors * lanes,), _WORD), task.scratch((vectors * lanes,), INT64)
    with code.loop(length) as place:
        words.write(place, _word(keys, place))
    with code.loop(vectors, lanes) as first:
        own, rank = words.read(first, lanes), code.variable(INT64, lanes, code.constant(0, INT64))
        with code.loop(length) as place:
            rank.set(rank.get() + words.read(place).compare("lt", own).resized(INT64))
        ranks.write(first, rank.get())
    with code.loop(length) as place:
        order.write(ranks.read(place), place.resized(INT32))


def _by_digits(task: Task, keys: Strided, order: Strided) -> None:
    """A radix sort: one stable pass for each digit, from the lowest."""
    code, (length,) = task.code, keys.shape
    bits = 8 * keys.dtype.itemsize
    width = 11 if bits == 32 and length >= _LEAST_FOR_WIDE_DIGITS else 8
    passes = math.ceil(bits / width)
    tables = task.scratch((passes, 1 << width), INT32)
    # What the last pass reads is one digit and a place, which often take half the memory.
    is_packed = passes == 3 and length <= 1 << _PLACE_BITS
    kinds = [_WORD, _HALF_WORD if is_packed else _WORD][: passes - 1]
    copies = [task.scratch((length,), kind) for kind in kinds]

    def take_slot(word: Reg, number: int) -> Reg:
        table, digit = tables.at(0, number), word >> 32 + number * width & (1 << width) - 1
        slot = table.read(digit)
        table.write(digit, slot + 1)
        return slot

    task.clear(tables)
    with code.loop(length) as place:
        word = _word(keys, place)
        for number in range(passes):
            take_slot(word, number)
    _counts_to_starts(tables)
    for number in range(passes):
        with code.loop(length) as place:
            word = _get(copies[(number - 1) % 2], place) if number else _word(keys, place)
            if number == passes - 1:
                order.write(take_slot(word, number), word.resized(INT32))
            else:
                _put(copies[number % 2], take_slot(word, number), word)


def _put(words: Strided, slot: Reg, word: Reg) -> None:
    if words.dtype == _HALF_WORD:
        word = (word >> 32 & ~_PLACES | word).resized(_HALF_WORD)
    words.write(slot, word)


def _get(words: Strided, slot: Reg) -> Reg:
    """Of a half word's key, only the highest digit is right."""
    word = words.read(slot).resized(_WORD)
    return word << 32 | word & _PLACES if words.dtype == _HALF_WORD else word


def _counts_to_starts(tables: Strided) -> None:
    code, (passes, digits) = tables.start.code, tables.shape
    totals = [code.variable(INT32, 1, code.constant(0, INT32)) for _ in range(passes)]
    with code.loop(digits) as digit:
        for number, total in enumerate(totals):
            table, before = tables.at(0, number), total.get()
            total.set(before + table.read(digit))
            table.write(digit, before)
