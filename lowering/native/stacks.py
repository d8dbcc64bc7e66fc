"""Leaves unfilled the arrays in which a loop stacks its results, since it writes every row."""

from __future__ import annotations

import collections
from collections.abc import Mapping

import numpy as np

from lowering.native.arithmetic import ON_INTEGERS
from lowering.native.program import (
    Block,
    Op,
    Value,
    axes_used,
    bounds,
    new_op,
    types_of,
    uniform,
    viewed,
)
from lowering.native.pruning import prune

_LEAST_ELEMENTS = 1024  # far more than registers hold, which cannot be left unwritten
_DEEPEST_INDEX = 12  # operations between the counter and the row


def leave_stacks_unfilled(program: Block) -> None:
    """Starts each such array as an `assemble` of no pieces, which writes nothing."""
    uses = collections.Counter(value for op in program.walk() for value in op.inputs)
    uses.update(value for block in program.blocks() for value in block.results)
    is_changed = False
    for block in list(program.blocks()):
        ops = []
        for op in block.ops:
            for place in _stacks(op, uses) if op.kind == "while" else ():
                ops.append(new_op("assemble", [], types_of([op.inputs[place]]), ()))
                op.inputs[place] = ops[-1].outputs[0]
            ops.append(op)
        is_changed |= len(ops) > len(block.ops)
        block.ops = ops
    if is_changed:
        prune(program)  # of what filled them


def is_unfilled(value: Value) -> bool:
    return value.kind == "assemble" and not value.inputs


def _stacks(loop: Op, uses: Mapping[Value, int]) -> list[int]:
    body, found = loop.blocks[1], list[int]()
    if (counting := _counter(loop)) is None:
        return found
    for place, (before, after) in enumerate(zip(body.parameters, body.results, strict=True)):
        is_update = after.kind == "scatter" and after.inputs[0] is before
        is_unread = uses[before] == uses[after] == 1
        if is_update and is_unread and _writes_each_row(after, *counting):
            found.append(place)
    return found


def _counter(loop: Op) -> tuple[Value, int] | None:
    """The parameter that counts the trips from zero, and how many there are."""
    test, body = loop.blocks
    (goes_on,) = test.results
    if goes_on.kind != "compare" or goes_on.detail != "lt":
        return None
    counter, end = goes_on.inputs
    if counter not in test.parameters or counter.dtype.kind != "i" or uniform(end) is None:
        return None
    place = test.parameters.index(counter)
    following = body.results[place]
    is_step = following.kind == "add" and counter in following.inputs
    adds_one = is_step and any(uniform(term) == 1 for term in following.inputs)
    return (counter, int(uniform(end))) if adds_one and uniform(loop.inputs[place]) == 0 else None


def _writes_each_row(stack: Value, counter: Value, trips: int) -> bool:
    assert stack.op is not None
    _, row, mask, *moves = stack.inputs
    axis_map, axes = stack.detail
    if stack.op.blocks or not uniform(mask) or len(axes) != 1 or stack.size < _LEAST_ELEMENTS:
        return False
    is_one_to_one = all(len(index.terms) <= 1 for index in axis_map)
    is_one_to_one &= axes_used(axis_map) == {a for a, size in enumerate(row.shape) if size > 1}
    is_whole_row = stack.size == trips * row.size and stack.shape[axes[0]] == trips
    if not (is_one_to_one and is_whole_row) or bounds(axis_map[axes[0]], row.shape) != (0, 0):
        return False
    counts = np.arange(trips, dtype=counter.dtype)
    rows = _on_each_trip(moves[0], {counter: counts}, _DEEPEST_INDEX)
    return rows is not None and np.unique(rows).size == trips


def _on_each_trip(value: Value, given: Mapping[Value, np.ndarray], depth: int) -> np.ndarray | None:
    """The values of an integer that follows from the counter alone."""
    source, _ = viewed(value)
    if source in given:
        return given[source]
    if source.size != 1 or source.dtype.kind == "f" or not depth:
        return None
    if source.kind == "constant":
        return np.asarray(source.detail).reshape(())
    function = ON_INTEGERS.get(source.detail if source.kind == "compare" else source.kind)
    if function is None and source.kind != "convert":
        return None
    operands = [_on_each_trip(operand, given, depth - 1) for operand in source.inputs]
    if any(operand is None for operand in operands):
        return None
    return np.asarray(function(*operands) if function else operands[0]).astype(source.dtype)
