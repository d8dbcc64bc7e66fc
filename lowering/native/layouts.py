"""Chooses the order of each array's axes in memory.

The last axis in that order lies along the vector lanes. Under `vmap` the arrays often end in a few
elements and begin with the batch, and then the batch is put last.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection

from lowering.native.copies import copy_of, shared_buffers
from lowering.native.families import Families
from lowering.native.program import Block, Op, Shape, Value, axes_used, new_op, types_of, viewed
from lowering.native.shapes import row_major_strides

Order = tuple[int, ...]

_FEWEST_LANES = 8
_REREADS_WORTH_PACKING = 8
_LEAST_TURNED = 1 << 12
_MOST_REARRANGED = 1 << 16
"""A larger array is only read or updated in parts, which would not repay moving it all."""


class Layouts:
    """The layouts of `program`, to which it adds the copies that change one to another."""

    def __init__(self, program: Block, vector_bytes: int) -> None:
        self._vector_bytes = vector_bytes
        self._families: Families[Value] = Families()
        self._fixed: dict[Value, Order] = {}
        self._indexed: dict[Value, set[int]] = collections.defaultdict(set)
        self._find_families(program)
        self._fix_boundary(program)
        self._absorb_transposes(program)
        for block in program.blocks():
            self._rearrange_operands(block)
        self._pack_factors(program)

    def order(self, value: Value) -> Order:
        head = self._families.head(value)
        if head not in self._fixed:
            # Lanes are counted for 32 bits, so that masks and floats get the same layout.
            self._fixed[head] = _preferred(head.shape, self._indexed[head], self._vector_bytes // 4)
        return self._fixed[head]

    def strides(self, value: Value) -> tuple[int, ...]:
        order = self.order(value)
        strides = row_major_strides([value.shape[axis] for axis in order])
        return tuple(strides[order.index(a)] * (size > 1) for a, size in enumerate(value.shape))

    def _find_families(self, program: Block) -> None:
        for members in shared_buffers(program):
            self._families.join(*members)
        results = set(program.results)
        for op in program.walk():
            if op.kind == "copy" and op.outputs[0] not in results:
                self._families.join(op.inputs[0], op.outputs[0])
        for op in program.walk():
            if op.kind in ("take", "scatter"):
                source, axis_map = viewed(op.inputs[0])
                self._indexed[self._families.head(source)].update(
                    axis
                    for axis, index in enumerate(axis_map)
                    if axes_used((index,)) & set(op.detail.axes)
                )

    def _fix_boundary(self, program: Block) -> None:
        """XLA's arrays are in row-major order."""
        entry: list[Op] = []
        for place, value in enumerate(program.parameters):
            if self.order(value) != tuple(range(value.rank)):
                program.parameters[place] = outside = Value(value.shape, value.dtype)
                self._fixed[outside] = tuple(range(value.rank))
                value.op = Op("copy", [outside], [value])
                entry.append(value.op)
        program.ops[:0] = entry
        for value in program.results:
            self._fixed[value] = tuple(range(value.rank))

    def _absorb_transposes(self, program: Block) -> None:
        """A reduction that is only read transposed is stored that way."""
        readers = collections.Counter(value for op in program.walk() for value in op.inputs)
        for op in program.walk():
            source = op.inputs[0] if op.kind == "view" else None
            if source and source.kind == "reduce" and readers[source] == 1:
                (view,) = op.outputs
                places = [index.terms[0][0] if len(index.terms) == 1 else -1 for index in op.detail]
                if view.size == source.size and sorted(places) == list(range(view.rank)):
                    self._fixed[source] = tuple(places.index(axis) for axis in self.order(view))

    def _rearrange_operands(self, block: Block) -> None:
        ops: list[Op] = []
        for op in block.ops:
            if op.kind == "merge" and not self._can_merge(op):
                op.inputs = [copy_of(op.inputs[0], ops)]
                self._fixed[op.inputs[0]] = tuple(range(op.inputs[0].rank))
            elif op.is_elementwise and op.outputs[0].size >= _LEAST_TURNED:
                op.inputs = [self._turned(value, op, ops) for value in op.inputs]
            ops.append(op)
        block.ops = ops

    def _turned(self, value: Value, reader: Op, ops: list[Op]) -> Value:
        """A copy of a transposed operand, if no order of loops could run along all the operands."""
        order = self.order(reader.outputs[0])
        across = self._quickest_axis(value)
        others = [self._quickest_axis(x) for x in reader.inputs if x is not value]
        if value.kind != "view" or across in (None, order[-1]) or order[-1] not in others:
            return value
        turned = copy_of(value, ops)
        self._fixed[turned] = order
        return turned

    def _quickest_axis(self, value: Value) -> int | None:
        """The one that runs along memory, if it is long and `value` shows a whole array once."""
        source, axis_map = viewed(value)
        axis = self.order(source)[-1] if source.rank > 1 else None
        if axis is None or source.size != value.size or source.shape[axis] < 2 * _FEWEST_LANES:
            return None
        terms = axis_map[axis].terms
        return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 else None

    def _pack_factors(self, program: Block) -> None:
        """Transposes a factor of a product if the lanes would read across it again and again."""
        packed: dict[Value, dict[int, Op]] = collections.defaultdict(dict)
        for block in program.blocks():
            ops: list[Op] = []
            for op in block.ops:
                if (
                    op.kind == "reduce"
                    and op.inputs[0].kind == "multiply"
                    and op.outputs[0].size > 1
                ):
                    factors = [self._packed(op, x, packed, ops) for x in op.inputs[0].inputs]
                    if factors != op.inputs[0].inputs:
                        ops.append(new_op("multiply", factors, types_of(op.inputs[:1])))
                        op.inputs[0] = ops[-1].outputs[0]
                ops.append(op)
            block.ops = ops
        # Each is packed where it is made, which may be outside a loop.
        for block in program.blocks():
            ops = [copy for value in block.parameters for copy in packed.pop(value, {}).values()]
            for op in block.ops:
                ops += [op, *(copy for x in op.outputs for copy in packed.pop(x, {}).values())]
            block.ops = ops

    def _packed(
        self, product: Op, factor: Value, packed: dict[Value, dict[int, Op]], ops: list[Op]
    ) -> Value:
        (result,), (source, axis_map) = product.outputs, viewed(factor)
        kept = [axis for axis in range(factor.rank) if axis not in product.detail]
        lane_axis = kept[self.strides(result).index(1)]
        crossed = [axis for axis, index in enumerate(axis_map) if lane_axis in axes_used((index,))]
        if factor.size < _REREADS_WORTH_PACKING * source.size or source.size <= self._vector_bytes:
            return factor
        if len(crossed) != 1 or self.strides(source)[crossed[0]] == 1:
            return factor
        (axis,) = crossed
        if axis not in packed[source]:
            packed[source][axis] = copy = new_op("copy", [source], types_of([source]))
            self._fixed[copy.outputs[0]] = (*(a for a in range(source.rank) if a != axis), axis)
        ops.append(new_op("view", packed[source][axis].outputs, types_of([factor]), axis_map))
        return ops[-1].outputs[0]

    def _can_merge(self, op: Op) -> bool:
        """Whether the axes that `op` joins lie together in memory, in their order."""
        (source,) = op.inputs
        strides = self.strides(source)
        return source.kind not in ("view", "merge", "constant") and all(
            strides[outer] == strides[inner] * source.shape[inner]
            for axes in op.detail
            for outer, inner in itertools.pairwise(axes)
        )


def _preferred(shape: Shape, indexed: Collection[int], lanes: int) -> Order:
    """Row-major order, with another axis moved to the end if it fills the lanes much better."""
    row_major = tuple(range(len(shape)))
    long_axes = [axis for axis in row_major if shape[axis] > 1]

    def filled(axis: int) -> float:
        vectors = math.ceil(shape[axis] / lanes)
        return 1 if vectors > 3 else shape[axis] / (lanes * vectors)

    free = [a for a in long_axes if a not in indexed and shape[a] >= min(lanes, _FEWEST_LANES)]
    if not free or math.prod(shape) > _MOST_REARRANGED:
        return row_major
    best = max(free, key=lambda axis: (filled(axis), axis == long_axes[-1], -axis))
    if best == long_axes[-1]:
        return row_major
    return (*(axis for axis in row_major if axis != best), best)
