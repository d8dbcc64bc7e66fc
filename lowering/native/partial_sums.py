"""Follows sums over a batch, to see whether each tile of the batch may keep its own part of them.

That is so if nothing but further sums and moves is done with them, as with the gradient of the
weights in a loop. The parts are then added up after the last tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from lowering.native.arithmetic import monoid
from lowering.native.program import Block, Op, Value, uniform
from lowering.native.stacks import is_unfilled

_LINEAR = frozenset({"add", "subtract", "negate", "view", "merge", "assemble", "copy", "while"})


def is_plain_sum(op: Op) -> bool:
    if op.kind != "reduce" or monoid(op.blocks[0]) != "add":
        return False
    return op.outputs[0].dtype.kind == "f" and _is_zero(op.inputs[1])


def partial_values(program: Block, sums: Iterable[Op]) -> set[Value] | None:
    """The values of which each tile would hold a part. None if anything needs one of them whole."""
    flows = [flow for op in program.walk() for flow in _flows(op)]
    partial = {op.outputs[0] for op in sums}
    count = 0
    while count != len(partial):  # each round follows them once more around the loops
        count = len(partial)
        for sources, targets in flows:
            if not partial.isdisjoint(sources):
                partial.update(targets)
    for sources, _ in flows:
        # Any other term would be counted once for each tile.
        is_mixed = any(x not in partial and not _adds_nothing(x) for x in sources)
        if is_mixed and not partial.isdisjoint(sources):
            return None
    needed_whole = (value for op in program.walk() for value in _needed_whole(op))
    return partial if partial.isdisjoint(needed_whole) else None


def _flows(op: Op) -> Iterator[tuple[Sequence[Value], Sequence[Value]]]:
    """Pairs of some values, and those that `op` makes from them by adding and moving."""
    if op.kind == "while":
        body = op.blocks[1]
        carries = zip(op.inputs, body.results, body.parameters, op.outputs, strict=True)
        for first, following, parameter, last in carries:
            yield (first, following), (parameter, last)
    elif op.kind == "case":
        for place, result in enumerate(op.outputs):
            yield [branch.results[place] for branch in op.blocks], (result,)
    elif places := _linear_inputs(op):
        yield [op.inputs[place] for place in places], op.outputs


def _needed_whole(op: Op) -> Sequence[Value]:
    linear = _linear_inputs(op)
    return [value for place, value in enumerate(op.inputs) if place not in linear]


def _linear_inputs(op: Op) -> Sequence[int]:
    if op.kind == "select":
        return (1, 2)
    if op.kind == "scatter":
        return (0, 1) if not op.blocks or monoid(op.blocks[0]) == "add" else ()
    return range(len(op.inputs)) if op.kind in _LINEAR or is_plain_sum(op) else ()


def _adds_nothing(value: Value) -> bool:
    return _is_zero(value) or is_unfilled(value)


def _is_zero(value: Value) -> bool:
    return bool(uniform(value) == 0)
