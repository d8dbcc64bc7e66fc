"""Gives a buffer of its own to everything that is updated in place, by inserting copies.

That is always right, and mostly wasteful. `buffers` then removes each copy whose two sides are
never needed at the same time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lowering.native.program import Block, Op, Value, new_op, types_of


def copy_of(value: Value, ops: list[Op]) -> Value:
    ops.append(new_op("copy", [value], types_of([value])))
    return ops[-1].outputs[0]


def insert_copies(program: Block) -> None:
    for block in list(program.blocks()):
        block.ops = _with_late_scatters(block)
    _insert(program)


def _reads(op: Op) -> Iterator[Value]:
    yield from op.inputs
    for body in op.bodies:
        yield from body.results
        for inner in body.ops:
            yield from _reads(inner)


def _with_late_scatters(block: Block) -> list[Op]:
    """Puts off each scatter until it is needed, so that what reads the old array comes first."""
    ops: list[Op] = []
    waiting: dict[Value, Op] = {}

    def release(values: Iterable[Value]) -> None:
        ops.extend(waiting.pop(value) for value in values if value in waiting)

    for op in block.ops:
        if op.kind == "scatter":
            release(op.inputs)
            waiting[op.outputs[0]] = op
            continue
        if waiting:
            release(_reads(op))
        ops.append(op)
    release(list(waiting))
    return ops


def _insert(block: Block) -> None:
    ops: list[Op] = []
    for op in block.ops:
        if op.kind == "scatter":
            op.inputs[0] = copy_of(op.inputs[0], ops)
        elif op.bodies:
            op.inputs = [copy_of(value, ops) for value in op.inputs]
        for body in op.bodies:
            _insert(body)
        if op.kind == "while":
            # A second round lets a loop swap two of its arrays.
            body = op.blocks[1]
            body.results = [copy_of(value, body.ops) for value in body.results]
        ops.append(op)
    block.ops = ops
    block.results = [copy_of(value, ops) for value in block.results]


def shared_buffers(program: Block) -> Iterator[list[Value]]:
    """The groups of values that must be in one buffer, once the copies are in."""
    for op in program.walk():
        if op.kind == "scatter":
            yield [op.inputs[0], op.outputs[0]]
        elif op.kind == "while":
            body = op.blocks[1]
            yield from map(
                list, zip(op.inputs, body.parameters, body.results, op.outputs, strict=True)
            )
        elif op.kind == "case":
            yield from map(list, zip(op.outputs, *(b.results for b in op.blocks), strict=True))
