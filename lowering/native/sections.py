"""Cuts long blocks into functions, because LLVM's time grows faster than a function's length."""

from __future__ import annotations

from dataclasses import dataclass, field

from lowering.native.fusion import Step
from lowering.native.program import Block, Op, Value

_LONGEST = 600


@dataclass(eq=False)
class Section:
    """Steps that become one function."""

    steps: list[Step] = field(default_factory=list)


class Sections:
    """Which function each step is in, and so which small values cannot stay in registers.

    Attributes:
        cut: The sections of each block that is too long to lie in the function around it.
        in_memory: The values that need a buffer.
    """

    def __init__(self, program: Block, steps: dict[Block, list[Step]], small: int) -> None:
        self.cut: dict[Block, list[Section]] = {}
        self.in_memory: set[Value] = {*program.parameters, *program.results}
        self._steps = steps
        self._small = small
        self._homes: dict[Value, Section] = {}
        self._length(program)
        self._place_block(program, Section())

    def _length(self, block: Block) -> int:
        sections, length, total = [Section()], 0, 0
        for step in self._steps[block]:
            own = step.size if step.is_inline else 2 + len(step.reads)
            own += sum(self._length(body) for body in step.op.bodies)
            if length and length + own > _LONGEST:
                sections.append(Section())
                length = 0
            sections[-1].steps.append(step)
            length += own
            total += own
        if len(sections) == 1:
            return total
        self.cut[block] = sections
        return len(sections)

    def _place_block(self, block: Block, around: Section) -> None:
        for section in self.cut.get(block, [None]):
            for step in section.steps if section else self._steps[block]:
                self._place(step, section or around)

    def _place(self, step: Step, section: Section) -> None:
        op = step.op
        for value in step.reads:
            self._use(value, section if step.is_inline and value not in step.addresses else None)
        if op.bodies:
            self._place_control_flow(op, section)
        if op.kind == "scatter":
            self.in_memory.add(op.inputs[0])
        for value in step.outputs:
            self._define(value, section if step.is_inline and op.kind != "scatter" else None)

    def _place_control_flow(self, op: Op, section: Section) -> None:
        for value in op.inputs:
            self._use(value, section)
        for value in op.blocks[0].parameters:
            self._define(value, section)
        for body in op.blocks:
            self._place_block(body, section)
            for value in body.results:
                self._use(value, section)

    def _define(self, value: Value, section: Section | None) -> None:
        if section is not None and value.size <= self._small:
            self._homes[value] = section
        else:
            self.in_memory.add(value)

    def _use(self, value: Value, section: Section | None) -> None:
        if value.kind != "constant" and (section is None or self._homes.get(value) is not section):
            self.in_memory.add(value)
