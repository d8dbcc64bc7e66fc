"""The small language that StableHLO is translated into before code is made for it.

An array is a function from indices to elements. These kinds of operation are enough:

=============  ==================================================================================
`constant`     `detail` is the array.
`iota`         Counts along its one axis.
elementwise    Every kind that is not listed here. The inputs have the result's shape.
`view`         `result[i] = input[detail(i)]`: a broadcast, transpose, slice, reversal or window.
`merge`        A reshape that joins neighbouring axes. `detail` has the axes that each one joins.
`take`         A view that is moved, element by element, by the inputs after the first.
`scatter`      Writes the second input into the first where the third is true. See `Placement`.
`assemble`     Writes each input in turn where its map in `detail` says: a join or a padding.
               What no input covers is never read.
`reduce`       Folds the axes in `detail` of the first half of the inputs, from the second half.
`copy`         The input, in a buffer of its own.
`while`        Runs its second block while its first gives true. The two share parameters.
`case`         Runs the block that the input counts to.
`bail`         Gives up, so that XLA runs the region instead.
=============  ==================================================================================
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

BOOL = np.dtype(np.bool_)
BYTE = np.dtype(np.uint8)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

CONTROL_FLOW = frozenset({"while", "case"})
_STRUCTURAL = CONTROL_FLOW | {
    "constant", "iota", "view", "merge", "take", "scatter", "assemble", "reduce", "copy", "bail",
}  # fmt: skip


def signed_like(dtype: np.dtype) -> np.dtype:
    """The signed integer of the same width."""
    return np.dtype(f"i{dtype.itemsize}")


class UnsupportedError(Exception):
    """The program holds something that native kernels leave to XLA. The message names it."""


class Affine(NamedTuple):
    """`offset` plus, for each (axis, step) of `terms`, the index on that axis times the step."""

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()


AxisMap = tuple[Affine, ...]
"""The index on each axis of one array, as a function of the indices of another."""


def along(axis: int, step: int = 1, offset: int = 0) -> Affine:
    return Affine(offset, ((axis, step),))


def identity(rank: int) -> AxisMap:
    return tuple(along(axis) for axis in range(rank))


def simplify(axis_map: AxisMap, shape: Shape) -> AxisMap:
    """`axis_map` without the terms that are always zero over `shape`."""
    return tuple(
        Affine(offset, tuple((axis, step) for axis, step in terms if step and shape[axis] != 1))
        for offset, terms in axis_map
    )


def is_identity(axis_map: AxisMap, shape: Shape) -> bool:
    return axis_map == simplify(identity(len(shape)), shape)


def compose(outer: AxisMap, inner: AxisMap) -> AxisMap:
    """The map `i -> outer(inner(i))`."""
    composed = []
    for offset, terms in outer:
        steps: dict[int, int] = {}
        for axis, step in terms:
            offset += step * inner[axis].offset
            for inner_axis, inner_step in inner[axis].terms:
                steps[inner_axis] = steps.get(inner_axis, 0) + step * inner_step
        composed.append(Affine(offset, tuple(sorted(term for term in steps.items() if term[1]))))
    return tuple(composed)


def axes_used(axis_map: AxisMap) -> set[int]:
    return {axis for _, terms in axis_map for axis, _ in terms}


def bounds(index: Affine, shape: Shape) -> tuple[int, int]:
    """The least and the greatest value of `index` over `shape`."""
    reaches = [step * (shape[axis] - 1) for axis, step in index.terms]
    least = index.offset + sum(reach for reach in reaches if reach < 0)
    return least, index.offset + sum(reach for reach in reaches if reach > 0)


class Placement(NamedTuple):
    """Where a `take` reads or a `scatter` writes: at `axis_map`, moved along `axes`.

    The moves are the operation's last inputs, one for each axis. They are 32-bit integers that
    have already been clamped, so no place lies outside the array.
    """

    axis_map: AxisMap
    axes: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Value:
    """An array. `op` made it, or is None for a parameter of a block."""

    shape: Shape
    dtype: np.dtype
    op: Op | None = field(default=None, repr=False)
    depth: int = 0
    """How many blocks lie around the one that defines it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def kind(self) -> str:
        return self.op.kind if self.op else "parameter"

    @property
    def inputs(self) -> list[Value]:
        return self.op.inputs if self.op else []

    @property
    def detail(self) -> Any:
        return self.op.detail if self.op else None


@dataclass(eq=False, slots=True)
class Op:
    """One operation. The block of a `reduce` or a `scatter` combines two scalars of each kind."""

    kind: str
    inputs: list[Value]
    outputs: list[Value]
    detail: Any = None
    blocks: tuple[Block, ...] = ()

    @property
    def is_elementwise(self) -> bool:
        return self.kind not in _STRUCTURAL

    @property
    def bodies(self) -> tuple[Block, ...]:
        """The blocks that it runs as control flow."""
        return self.blocks if self.kind in CONTROL_FLOW else ()


@dataclass(eq=False, slots=True)
class Block:
    """Operations in order. They may use the values of the blocks around them."""

    parameters: list[Value]
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every operation, those of loops and branches included."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()

    def blocks(self) -> Iterator[Block]:
        """This block, and those of its loops and branches."""
        yield self
        for op in self.ops:
            for body in op.bodies:
                yield from body.blocks()


def new_op(
    kind: str,
    inputs: Sequence[Value],
    types: Iterable[tuple[Shape, np.dtype]],
    detail: Any = None,
    blocks: tuple[Block, ...] = (),
) -> Op:
    op = Op(kind, list(inputs), [], detail, blocks)
    op.outputs = [Value(shape, dtype, op) for shape, dtype in types]
    return op


def types_of(values: Iterable[Value]) -> list[tuple[Shape, np.dtype]]:
    return [(value.shape, value.dtype) for value in values]


def viewed(value: Value) -> tuple[Value, AxisMap]:
    """The array that `value` is a view of, which may be itself, and the map into it."""
    if value.kind == "view":
        return value.inputs[0], value.detail
    return value, simplify(identity(value.rank), value.shape)


def uniform(value: Value) -> Any:
    """The one element of a constant whose elements are all alike, or None."""
    source, _ = viewed(value)
    if source.kind == "constant" and source.rank == 0:
        return source.detail[()]
    return None


def known(value: Value) -> np.ndarray | None:
    """The elements of a constant, an iota or a view of one, or None."""
    source, axis_map = viewed(value)
    if source.kind not in ("constant", "iota"):
        return None
    data = source.detail if source.kind == "constant" else np.arange(source.size)
    grid = np.indices(value.shape, sparse=True)
    index = tuple(start + sum(step * grid[a] for a, step in terms) for start, terms in axis_map)
    return np.broadcast_to(np.asarray(data[index], value.dtype), value.shape)
