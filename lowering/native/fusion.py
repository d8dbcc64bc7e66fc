"""Groups operations into steps. A step stores its results, and works out the rest as it goes.

A step on small arrays is written inline, and its result stays in a register. Any other is a nest
of loops over buffers.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from lowering.native import elementwise
from lowering.native.layouts import Layouts
from lowering.native.program import Block, Op, Shape, Value, axes_used, viewed

_MOST_FUSED = 200
"""The most operations in a step. Past this the registers spill, and LLVM slows down."""
_MOST_UNROLLED_VECTORS = 32


@dataclass(eq=False)
class Step:
    """`ops` is one operation, or several elementwise ones that share a nest of loops."""

    ops: list[Op]
    block: Block
    position: int
    is_inline: bool
    size: int = 1
    reads: dict[Value, bool] = field(default_factory=dict)
    """The stored values that it reads, and whether it reads each only where it is writing."""
    addresses: set[Value] = field(default_factory=set)
    """Those that it reads at places which are not known until it runs."""
    counts: bool = False
    """Whether it uses its own index as a number."""

    @property
    def op(self) -> Op:
        return self.ops[0]

    @property
    def outputs(self) -> list[Value]:
        return [value for op in self.ops for value in op.outputs]

    @property
    def is_map(self) -> bool:
        """Whether it works out each element of its results by itself."""
        return self.op.kind not in ("reduce", "scatter", "assemble", "while", "case", "bail")


class _Access(NamedTuple):
    """One way in which a step reads a value. An empty `path` is at the step's own index."""

    step: Step
    path: Hashable
    elements: int  # how many it reads, with repeats
    is_dynamic: bool = False


def most_in_register(vector_bytes: int) -> int:
    """The most elements of an array that is kept in registers."""
    return max(32, vector_bytes)


def fuse(program: Block, layouts: Layouts, vector_bytes: int) -> dict[Block, list[Step]]:
    """The steps of each block, in order."""
    fusion = _Fusion(program, layouts, vector_bytes)
    fusion.visit(program)
    return fusion.steps


class _Fusion:
    """Walks backwards, so that every reader of a value is placed before the value is."""

    def __init__(self, program: Block, layouts: Layouts, vector_bytes: int) -> None:
        self.steps: dict[Block, list[Step]] = {}
        self._layouts = layouts
        self._vector_bytes = vector_bytes
        self._small = most_in_register(vector_bytes)
        self._positions = {op: position for position, op in enumerate(program.walk())}
        self._accesses: dict[Value, dict[_Access, None]] = collections.defaultdict(dict)
        self._copied_at: dict[Value, int] = {}
        self._stored: set[Value] = set()

    def visit(self, block: Block) -> None:
        steps: list[Step] = []
        latest: dict[Hashable, Step] = {}
        for op in reversed(block.ops):
            for body in reversed(op.bodies):
                self.visit(body)
            if op.kind == "constant":
                self._note_reads(op.outputs[0])
                continue
            accesses = list(self._accesses[op.outputs[0]]) if op.outputs else []
            if self._fuses(op, accesses, block):
                for access in accesses:
                    self._pass_on(op, access)
                continue
            step = self._host(op, accesses, latest)
            if step is None:
                step = Step([], block, self._positions[op], self._is_inline(op))
                steps.append(step)
                if op.is_elementwise and not step.is_inline:
                    latest[self._space(op)] = step
            step.ops.append(op)
            for value in op.outputs:
                self._note_reads(value, apart_from=step)
            self._start(op, step)
        for value in block.parameters:
            self._note_reads(value)
        self.steps[block] = steps[::-1]

    def _note_reads(self, value: Value, apart_from: Step | None = None) -> None:
        for step, path, _, is_dynamic in self._accesses.pop(value, ()):
            if step is not apart_from:
                step.reads[value] = step.reads.get(value, True) and not path
                if is_dynamic:
                    step.addresses.add(value)

    def _fuses(self, op: Op, accesses: list[_Access], block: Block) -> bool:
        if not (op.is_elementwise or op.kind in ("view", "merge", "iota", "take")):
            return False
        (value,) = op.outputs
        if op.kind == "iota" or not accesses:
            return True
        if value in self._stored or self._would_outlast_update(op, accesses):
            return False
        if op.kind in ("view", "merge"):
            return True
        if any(access.step.block is not block for access in accesses):
            return False
        # A sum may take a product unrounded. Two readers must see one value, or `y - y.min()`
        # could be negative.
        may_differ = op.kind == "mul" and value.dtype.kind == "f" and len(accesses) > 1
        if _is_outer_product(op) and not may_differ:
            return True
        if len(accesses) != 1:
            return False
        return accesses[0].elements <= value.size and accesses[0].step.size < _MOST_FUSED

    def _would_outlast_update(self, op: Op, accesses: list[_Access]) -> bool:
        """Whether fusing would read part of an array after it could be updated in place.

        The whole array would then have to be copied, perhaps on every trip of a loop.
        """
        if op.kind not in ("view", "take"):
            return False
        source, _ = viewed(op.inputs[0])
        if source.size <= max(op.outputs[0].size, self._small) or source not in self._copied_at:
            return False
        return any(access.step.position > self._copied_at[source] for access in accesses)

    def _space(self, op: Op) -> Hashable:
        return op.outputs[0].shape, self._layouts.order(op.outputs[0])

    def _host(self, op: Op, accesses: list[_Access], latest: dict[Hashable, Step]) -> Step | None:
        """A later nest of loops that can store this result as well as its own."""
        step = latest.get(self._space(op)) if op.is_elementwise else None
        if step is None or step.size >= _MOST_FUSED:
            return None
        for access in accesses:
            if access.step.position < step.position or (access.step is step and access.path):
                return None
        return step

    def _is_inline(self, op: Op) -> bool:
        if op.bodies or op.kind == "bail":
            return True
        if op.kind == "scatter":
            updates = op.inputs[1]
            return updates.size <= self._small and not sequential_axes(op)
        result = op.outputs[0]
        if result.size > self._small or op.kind != "reduce":
            return result.size <= self._small
        vectors = math.ceil(result.size * result.dtype.itemsize / self._vector_bytes)
        terms = op.inputs[0].size // result.size
        return op.inputs[0].size <= self._small or vectors * terms <= _MOST_UNROLLED_VECTORS // 2

    def _start(self, op: Op, step: Step) -> None:
        """Notes how a step reads the inputs of an operation whose result it stores."""
        if op.kind == "copy":
            (source,) = op.inputs
            self._copied_at[source] = step.position
            if not step.is_inline and source.kind not in ("view", "merge"):
                self._stored.add(source)
        if step.is_map:
            self._pass_on(op, _Access(step, (), op.outputs[0].size))
        elif op.kind == "scatter":
            updates = op.inputs[1]
            if updates.size == math.prod(updates.shape[axis] for axis in sequential_axes(op)):
                # It takes one element at a time, so its inputs are better made in vectors first.
                self._stored.update(x for x in op.inputs[1:] if x.size > 16 and x.kind != "view")
            for value in op.inputs[1:]:
                self._accesses[value][_Access(step, "update", value.size)] = None
        elif op.kind in ("reduce", "assemble"):
            for place, value in enumerate(op.inputs):
                path = op.kind if op.kind == "reduce" else (op.kind, place)
                self._accesses[value][_Access(step, path, value.size)] = None

    def _pass_on(self, op: Op, access: _Access) -> None:
        inputs = op.inputs
        if op.kind in ("view", "merge", "take"):
            source, *inputs = inputs
            path = (access.path, op if op.kind == "take" else op.detail)
            is_dynamic = access.is_dynamic or op.kind == "take"
            self._accesses[source][access._replace(path=path, is_dynamic=is_dynamic)] = None
            if op.kind == "merge":
                self._stored.add(source)
        access.step.counts |= op.kind == "iota"
        if op.is_elementwise or op.kind == "take":
            access.step.size += 1 + elementwise.cost(op.kind) // 8
        for value in inputs:
            self._accesses[value][access] = None


def _is_outer_product(op: Op) -> bool:
    """Whether `op` is cheap and so much larger than what it reads that storing it is a loss."""
    if not op.is_elementwise or elementwise.cost(op.kind) > 1:
        return False
    if any(value.kind != "view" for value in op.inputs):
        return False
    return sum(value.inputs[0].size for value in op.inputs) < op.outputs[0].size


def sequential_axes(scatter: Op) -> list[int]:
    """The axes of the updates along which two of them may land on one place."""
    shape: Shape = scatter.inputs[1].shape
    apart = axes_used(scatter.detail.axis_map)
    return [axis for axis, size in enumerate(shape) if size > 1 and axis not in apart]
