"""Builds programs: shares equal operations, and moves out of loops what does not change there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowering.native.program import (
    Affine,
    AxisMap,
    Block,
    Op,
    Shape,
    UnsupportedError,
    Value,
    along,
    bounds,
    compose,
    is_identity,
    new_op,
    simplify,
    types_of,
    viewed,
)

_COSTS_NOTHING = ("constant", "iota", "view")
_MOST_PIECES_FOLLOWED = 16
_MOST_ELEMENTS = 2**31 - 1


@dataclass
class _Open:
    """A block that is being built."""

    block: Block
    outside: int | None
    """For a part of a loop, the depth of the block that holds the loop."""
    keys: list[Hashable] = field(default_factory=list)


class Builder:
    """Adds operations to `block`, or to a loop or branch in it.

    Attributes:
        cancels_exponentials: Whether this XLA takes `log(exp(x))` for `x`, and so on.
        literals: The constants that the program spelled out, as against those worked out here.
    """

    def __init__(
        self, types: Iterable[tuple[Shape, np.dtype]], cancels_exponentials: bool = False
    ) -> None:
        self.cancels_exponentials = cancels_exponentials
        self.literals: set[Value] = set()
        self.block = Block([Value(shape, dtype) for shape, dtype in types])
        self.reshaped_from: dict[Value, Value] = {}
        self.cast_from_boolean: dict[Value, Value] = {}
        self._open = [_Open(self.block, None)]
        self._built: dict[Hashable, Op] = {}

    def add(
        self,
        kind: str,
        inputs: Sequence[Value],
        types: Sequence[tuple[Shape, np.dtype]],
        detail: Any = None,
        blocks: tuple[Block, ...] = (),
    ) -> list[Value]:
        """The results of an operation that has no effects and no control flow."""
        content = detail.tobytes() if kind == "constant" else detail
        key = (kind, *inputs, *types, content, *blocks)
        if key not in self._built:
            depth = self._depth_for(kind, inputs)
            self._built[key] = self._append(new_op(kind, inputs, types, detail, blocks), depth)
            self._open[depth].keys.append(key)
        return self._built[key].outputs

    def _depth_for(self, kind: str, inputs: Sequence[Value]) -> int:
        least = max((value.depth for value in inputs), default=0)
        if kind in _COSTS_NOTHING:
            return least
        depth = len(self._open) - 1
        while (outside := self._open[depth].outside) is not None and outside >= least:
            depth = outside
        return depth

    def _append(self, op: Op, depth: int | None = None) -> Op:
        depth = len(self._open) - 1 if depth is None else depth
        for value in op.outputs:
            if value.size > _MOST_ELEMENTS:
                raise UnsupportedError(f"an array of {value.size:,} elements")
            value.depth = depth
        self._open[depth].block.ops.append(op)
        return op

    @contextlib.contextmanager
    def _inside(self, block: Block, outside: int | None) -> Iterator[None]:
        self._open.append(_Open(block, outside))
        yield
        for key in self._open.pop().keys:
            del self._built[key]

    def loop(
        self,
        start: Sequence[Value],
        test: Callable[[list[Value]], Value],
        step: Callable[[list[Value]], Sequence[Value]],
    ) -> list[Value]:
        outside = len(self._open) - 1
        carried = [Value(value.shape, value.dtype, depth=outside + 1) for value in start]
        testing, stepping = Block(carried), Block(list(carried))
        # The step lies inside the test, since a batched loop's step repeats the test's work.
        with self._inside(testing, outside):
            testing.results = [test(carried)]
            with self._inside(stepping, outside):
                stepping.results = list(step(carried))
        op = new_op("while", start, types_of(start), blocks=(testing, stepping))
        return self._append(op).outputs

    def case(self, index: Value, branches: Sequence[Callable[[], Sequence[Value]]]) -> list[Value]:
        """Runs the branch that `index` counts to, or the last if it is out of range."""
        blocks = tuple(Block([]) for _ in branches)
        for block, branch in zip(blocks, branches, strict=True):
            with self._inside(block, None):
                block.results = list(branch())
        op = new_op("case", [index], types_of(blocks[0].results), blocks=blocks)
        return self._append(op).outputs

    def bail(self) -> None:
        self._append(new_op("bail", [], []))

    def constant(self, data: Any, dtype: np.dtype | None = None) -> Value:
        """A constant. It is stored without the axes along which it repeats itself."""
        data = np.asarray(data, dtype)
        if data.size == 0:
            return self.full(data.shape, 0, data.dtype)
        shape, varying = data.shape, []
        for axis in range(data.ndim):
            first = data.take([0], axis)
            bits = f"u{data.itemsize}"
            if data.strides[axis] == 0 or (data.view(bits) == first.view(bits)).all():
                data = first
            else:
                varying.append(axis)
        stored = np.array(data.reshape([shape[axis] for axis in varying]), order="C")
        (value,) = self.add("constant", [], [(stored.shape, stored.dtype)], stored)
        return self.broadcast(value, shape, varying)

    def full(self, shape: Shape, number: Any, dtype: np.dtype) -> Value:
        return self.broadcast(self.constant(number, dtype), shape, ())

    def iota(self, shape: Shape, axis: int, dtype: np.dtype) -> Value:
        (counting,) = self.add("iota", [], [((shape[axis],), dtype)])
        return self.broadcast(counting, shape, (axis,))

    def view(self, value: Value, shape: Shape, axis_map: AxisMap) -> Value:
        for _ in range(_MOST_PIECES_FOLLOWED):
            source, outer = viewed(value)
            resolved = simplify(compose(outer, axis_map), shape)
            if shape == source.shape and is_identity(resolved, shape):
                return source
            if source.kind != "assemble" or not (found := _within_piece(source, shape, resolved)):
                break
            value, axis_map = found
        return self.add("view", [source], [(shape, value.dtype)], resolved)[0]

    def broadcast(self, value: Value, shape: Shape, axes: Sequence[int]) -> Value:
        """`value` with its axes at `axes` of `shape`. An axis of one element is repeated."""
        sizes = zip(axes, value.shape, strict=True)
        return self.view(value, shape, tuple(along(axis, int(size != 1)) for axis, size in sizes))


def _within_piece(whole: Value, shape: Shape, axis_map: AxisMap) -> tuple[Value, AxisMap] | None:
    """The piece that a view lies in, if it lies in one, and the map into that piece."""
    reach = [bounds(index, shape) for index in axis_map]
    for piece, placing in reversed(list(zip(whole.inputs, whole.detail, strict=True))):
        box = [bounds(index, piece.shape) for index in placing]
        pairs = list(zip(reach, box, strict=True))
        if any(seen[1] < held[0] or held[1] < seen[0] for seen, held in pairs):
            continue
        is_inside = all(held[0] <= seen[0] and seen[1] <= held[1] for seen, held in pairs)
        inverse = _inverse_of_shift(placing, piece.rank)
        if not is_inside or inverse is None:
            return None
        return piece, compose(inverse, axis_map)
    return None


def _inverse_of_shift(placing: AxisMap, rank: int) -> AxisMap | None:
    inverse = [Affine()] * rank
    for whole_axis, (offset, terms) in enumerate(placing):
        if len(terms) > 1 or any(step != 1 for _, step in terms):
            return None
        for axis, _ in terms:
            if inverse[axis].terms:
                return None  # a diagonal, which does not fill the box around it
            inverse[axis] = along(whole_axis, offset=-offset)
    return tuple(inverse)
