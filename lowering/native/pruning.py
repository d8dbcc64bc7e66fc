"""Removes the operations, and the results of loops and branches, that nothing needs."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.native.program import Block, Op, Value


def prune(program: Block) -> None:
    _remove_unneeded(program, *_needed(program))


def _needed(program: Block) -> tuple[set[Op], set[Value]]:
    carried_by: dict[Value, tuple[Op, int]] = {}
    enclosing: dict[Op, Op] = {}
    for op in program.walk():
        for body in op.bodies:
            enclosing.update(dict.fromkeys(body.ops, op))
            for place, output in enumerate(op.outputs):
                carried_by[output] = op, place
            for place, parameter in enumerate(body.parameters):
                carried_by[parameter] = op, place

    ops: set[Op] = set()
    values: set[Value] = set()
    waiting = list(program.results)

    def need(op: Op | None) -> None:
        while op is not None and op not in ops:
            ops.add(op)
            waiting.extend(op.blocks[0].results if op.kind == "while" else op.inputs)
            op = enclosing.get(op)

    for op in program.walk():
        if op.kind == "bail":
            need(op)
    while waiting:
        value = waiting.pop()
        if value in values:
            continue
        values.add(value)
        need(value.op)
        if value in carried_by:
            op, place = carried_by[value]
            need(op)
            if op.kind == "while":
                body = op.blocks[1]
                waiting += [op.inputs[place], body.parameters[place], body.results[place]]
                waiting.append(op.outputs[place])
            else:
                waiting += [branch.results[place] for branch in op.blocks]
    return ops, values


def _remove_unneeded(block: Block, ops: set[Op], values: set[Value]) -> None:
    block.ops = [op for op in block.ops if op in ops]
    for op in block.ops:
        if op.bodies:
            _keep_results(op, [place for place, x in enumerate(op.outputs) if x in values])
        for body in op.bodies:
            _remove_unneeded(body, ops, values)


def _keep_results(op: Op, places: Sequence[int]) -> None:
    def kept(items: list[Value]) -> list[Value]:
        return [items[place] for place in places]

    op.outputs = kept(op.outputs)
    if op.kind == "while":
        test, body = op.blocks
        op.inputs, body.results = kept(op.inputs), kept(body.results)
        test.parameters, body.parameters = kept(test.parameters), kept(body.parameters)
    else:
        for branch in op.blocks:
            branch.results = kept(branch.results)
