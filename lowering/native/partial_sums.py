"""Follows sums over a batch, to see whether each tile of the batch may keep its own part of them.

That is so if nothing but further sums and moves is done with them, as with the gradient of the
weights in a loop. The parts are then added up after the last tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from lowering.native.arithmetic import monoid
from lowering.native.program import Block, Op, Value, uniform

_LINEAR = frozenset({"add", "subtract", "negate", "view", "merge", "assemble", "copy"})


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
        is_mixed = any(x not in partial and not _is_zero(x) for x in sources)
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
    elif terms := _terms(op):
        yield op.inputs[:terms], op.outputs


def _needed_whole(op: Op) -> Sequence[Value]:
    return () if op.kind == "while" else op.inputs[_terms(op) :]


def _terms(op: Op) -> int:
    """In how many of its first inputs `op` is linear."""
    if op.kind == "scatter":
        return 2 if not op.blocks or monoid(op.blocks[0]) == "add" else 0
    return len(op.inputs) if op.kind in _LINEAR or is_plain_sum(op) else 0


def _is_zero(value: Value) -> bool:
    return bool(uniform(value) == 0)
