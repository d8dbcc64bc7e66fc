"""Decides which values share a buffer, and where the buffers lie in the scratch memory."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from lowering.native.copies import shared_buffers
from lowering.native.families import Families
from lowering.native.fusion import Step
from lowering.native.program import Block, Value

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Buffer:
    """Either entry `slot` of the table of XLA's buffers, or at `offset` in the scratch memory."""

    size: int
    slot: int | None = None
    offset: int = 0


class _Lifetimes:
    """When each value is needed, as one bit for each moment."""

    def __init__(self, program: Block, steps: dict[Block, list[Step]]) -> None:
        self.moments: dict[Value, int] = collections.defaultdict(int)
        self._steps = steps
        self._now = 4 * sum(len(listed) + 2 for listed in steps.values()) + 4
        ends = dict.fromkeys(program.results, self._now)
        self._walk_back(program, ends)
        self._begin(program.parameters, ends, 0)

    def _earlier(self) -> int:
        self._now -= 2
        return self._now

    def _span(self, value: Value, first: int, last: int) -> None:
        self.moments[value] |= (2 << last) - (1 << first)

    def _begin(self, values: Iterable[Value], ends: dict[Value, int], moment: int) -> None:
        for value in values:
            self._span(value, moment, ends.pop(value, moment))

    def _walk_back(self, block: Block, ends: dict[Value, int]) -> None:
        for step in reversed(self._steps[block]):
            op, moment = step.op, self._earlier()
            self._begin(step.outputs, ends, moment)
            if op.kind == "while":
                self._loop(step, ends, moment)
            elif op.kind == "case":
                self._case(step, ends)
            elif op.kind == "scatter":
                ends.setdefault(op.inputs[0], moment - 1)
            for value, is_in_step in step.reads.items():
                # An element that is read only to make the one in its place can be written over.
                ends.setdefault(value, moment - 1 if is_in_step else moment)

    def _loop(self, step: Step, ends: dict[Value, int], last: int) -> None:
        test, body = step.op.blocks
        inside = dict.fromkeys(body.results, last - 1)
        self._walk_back(body, inside)
        leaving = self._earlier()
        for value in (*test.parameters, *test.results):
            inside.setdefault(value, leaving)
        self._walk_back(test, inside)
        first = self._earlier()
        self._begin(test.parameters, inside, first)
        for value in inside:
            ends.setdefault(value, last - 1)
        for value in step.op.inputs:
            ends.setdefault(value, first - 1)

    def _case(self, step: Step, ends: dict[Value, int]) -> None:
        used = list(step.op.inputs)
        for branch in reversed(step.op.blocks):
            inside = dict.fromkeys(branch.results, self._now - 1)
            self._walk_back(branch, inside)
            used += inside
            self._begin(list(inside), inside, self._earlier())
        for value in used:
            ends.setdefault(value, self._now - 1)


class Buffers:
    """The buffer of each value that needs one.

    Args:
        strides: The layout of a value.
        small: The most elements of a value that passes through registers when it is copied.
        write_only: The results whose buffers may not hold other values first.
        may_overwrite_arguments: Whether XLA may be asked to put an argument where a result goes.

    Attributes:
        aliases: For each result that begins as an argument, which one.
        scratch: The buffers that lie in the scratch memory.
    """

    def __init__(
        self,
        program: Block,
        steps: dict[Block, list[Step]],
        in_memory: set[Value],
        strides: Callable[[Value], Sequence[int]],
        *,
        small: int,
        write_only: Container[Value],
        may_overwrite_arguments: bool,
    ) -> None:
        self._families: Families[Value] = Families()
        self._moments = _Lifetimes(program, steps).moments
        self._arguments = {value: slot for slot, value in enumerate(program.parameters)}
        self._results = {value: slot for slot, value in enumerate(program.results)}
        self.aliases: dict[int, int] = {}
        for first, *others in shared_buffers(program):
            if first.size > small or others[0].kind == "scatter":
                for other in others:
                    self._join(first, other)
        copies = [
            (step.op.inputs[0], step.op.outputs[0])
            for block in reversed(list(program.blocks()))
            for step in steps[block]
            if step.op.kind == "copy" and not step.is_inline and step.op.inputs[0] in in_memory
        ]
        copies = [(old, new) for old, new in copies if strides(old) == strides(new)]
        for old, new in copies:
            if old not in self._arguments and new not in write_only:
                self._remove_copy(old, new)
        for old, new in copies:
            if old in self._arguments and may_overwrite_arguments:
                self._alias(old, new)
        self._buffers: dict[Value, Buffer] = {}
        for value in [value for value in self._moments if value in in_memory]:
            self._make(self._families.head(value), len(program.parameters))
        self.scratch = [buffer for buffer in self._buffers.values() if buffer.slot is None]
        self.scratch_size = self._lay_out()

    def __getitem__(self, value: Value) -> Buffer:
        return self._buffers[self._families.head(value)]

    def _join(self, first: Value, second: Value) -> None:
        first, second = self._families.head(first), self._families.head(second)
        if second in self._results:
            first, second = second, first
        self._families.join(first, second)
        self._moments[first] |= self._moments[second]

    def _remove_copy(self, old: Value, new: Value) -> None:
        first, second = self._families.head(old), self._families.head(new)
        are_both_results = first in self._results and second in self._results
        if not are_both_results and not self._moments[first] & self._moments[second]:
            self._join(first, second)

    def _alias(self, argument: Value, new: Value) -> None:
        result = self._families.head(new)
        is_free = result in self._results and self._results[result] not in self.aliases
        is_alone = self._families.head(argument) is argument
        if is_free and is_alone and not self._moments[argument] & self._moments[result]:
            self.aliases[self._results[result]] = self._arguments[argument]
            self._join(result, argument)

    def _make(self, head: Value, argument_count: int) -> None:
        slot = self._arguments.get(head)
        if head in self._results:
            slot = argument_count + self._results[head]
        self._buffers.setdefault(head, Buffer(head.size * head.dtype.itemsize, slot))

    def _lay_out(self) -> int:
        """Gives each buffer the place of a dead one of its size, or else a new place."""
        spans = []
        for head, buffer in self._buffers.items():
            moments = self._moments[head]
            if buffer.slot is None:
                spans.append(((moments & -moments).bit_length(), moments.bit_length(), buffer))
        end = 0
        free: dict[int, list[int]] = collections.defaultdict(list)
        in_use: list[tuple[int, int, int]] = []
        for first, last, buffer in sorted(spans, key=lambda span: span[0]):
            # One moment more, since only buffers that were joined may be updated in place.
            while in_use and in_use[0][0] + 1 < first:
                _, size, offset = heapq.heappop(in_use)
                free[size].append(offset)
            size = aligned(buffer.size)
            if free[size]:
                buffer.offset = free[size].pop()
            else:
                buffer.offset, end = end, end + size
            heapq.heappush(in_use, (last, size, buffer.offset))
        return end
