"""The axis along which an operation can be cut into blocks of rows."""

from typing import NamedTuple

import numpy as np

from tracer.ir import ops
from tracer.ir.axes import operand_axes
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.rewrites.machines import Machine
from tracer.rules.parts import MOST_ELEMENTS, counts_places

FOLDS = ops.IDEMPOTENT_REDUCTIONS | {"reduce_sum"}
ON_BITS = frozenset(
    {"shift_left", "shift_right_logical", "shift_right_arithmetic", "bitcast_convert_type"}
)
VIEWS = ops.REARRANGEMENTS | {"stop_gradient", "slice", "iota"}
POSITIONS = frozenset({"argmax", "argmin"})
_BY_WINDOW = ops.ELEMENTWISE | ops.REDUCTIONS | VIEWS | {"pad", "gather"}
_TYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))


class Cut(NamedTuple):
    """Where the rows lie in an operation's arrays. An operand with no such axis is read whole.

    A *fold* reduces over the rows, so its result has no such axis.
    """

    rows: int
    result: int | None
    operands: tuple[int | None, ...]


def row_axis(value: Value, machine: Machine) -> int | None:
    """The first that is long enough, so that a block is one stretch of memory, or a few."""
    is_wide = max(value.shape, default=0) >= machine.least_wide_axis
    least = machine.least_wide_block_rows if is_wide else machine.least_block_rows
    return next((axis for axis, length in enumerate(value.shape) if length >= least), None)


def cut_of(node: Node, machine: Machine) -> Cut | None:
    if not _is_covered(node):
        return None
    (result,) = node.outputs
    axis = row_axis(node.inputs[0], machine) if node.op in FOLDS else None
    if axis is not None and axis in node.params["axes"]:
        return Cut(node.inputs[0].shape[axis], None, (axis,))
    if (axis := row_axis(result, machine)) is None or (axes := _operand_axes(node, axis)) is None:
        return None
    pairs = zip(node.inputs, axes, strict=True)
    if any(own not in (None, row_axis(value, machine)) for value, own in pairs):
        return None
    return Cut(result.shape[axis], axis, tuple(axes))


def column_cut_of(node: Node) -> Cut | None:
    """Along the last axis, however short it is beside the others."""
    axis = len(node.outputs[0].shape) - 1
    if not _is_covered(node) or (axes := _operand_axes(node, axis)) is None:
        return None
    return Cut(node.outputs[0].shape[axis], axis, tuple(axes))


def _is_covered(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    if len(node.outputs) != 1 or not node.pure or not has_fixed_sizes(values):
        return False
    if any(value.size > MOST_ELEMENTS for value in values):
        return False
    if ops.needs_c_library(node):
        return False
    if node.op == "random_bits":
        return counts_places(node)
    return all(isinstance(value.dtype, np.dtype) and value.dtype in _TYPES for value in values)


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    if node.op in ("iota", "random_bits"):
        return [None] * len(node.inputs)
    if node.op == "concatenate" and axis != node.params["dimension"]:
        return [axis] * len(node.inputs)
    if node.op in ON_BITS and all(x.shape in ((), node.outputs[0].shape) for x in node.inputs):
        is_resized = node.inputs[0].dtype.itemsize != node.outputs[0].dtype.itemsize
        return None if is_resized else [axis if x.shape else None for x in node.inputs]
    return operand_axes(node, axis) if node.op in _BY_WINDOW else None
