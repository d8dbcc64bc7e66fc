"""Values with operators, for the algorithms that are written in the kernels' own language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lowering.native import arithmetic, indexing, shapes
from lowering.native.builder import Builder
from lowering.native.program import INT32, Value, identity

_MOST_UNROLLED = 6


@dataclass(frozen=True)
class Array:
    """Operands broadcast from scalars and from axes of one element, never from a lower rank."""

    builder: Builder
    value: Value

    def apply(self, kind: str, *others: Any, **options: Any) -> Array:
        operands = [x.value if isinstance(x, Array) else x for x in (self, *others)]
        return self._new(arithmetic.apply(self.builder, kind, *operands, **options))

    def _new(self, value: Value) -> Array:
        return Array(self.builder, value)

    def where(self, if_true: Any, if_false: Any) -> Array:
        return self.apply("select", if_true, if_false)

    def counting(self, axis: int) -> Array:
        """The indices along `axis`, with one element on every other axis."""
        axis %= self.value.rank
        shape = tuple(size if a == axis else 1 for a, size in enumerate(self.value.shape))
        return self._new(self.builder.iota(shape, axis, INT32))

    def at(self, axis: int, index: Array) -> Array:
        """The elements at `index` along `axis`, which is kept, with as many as `index` has."""
        value, axis = self.value, axis % self.value.rank
        length = index.value.shape[axis] if index.value.rank else 1
        shape = (*value.shape[:axis], length, *value.shape[axis + 1 :])
        axis_map = list(identity(value.rank))
        axis_map[axis] = axis_map[axis]._replace(terms=())
        starts = {axis: index.value}
        return self._new(indexing.take(self.builder, value, shape, tuple(axis_map), starts))

    def fold(self, kind: str, axis: int) -> Array:
        """The sum, the maximum or the like along `axis`, which is kept."""
        value, axis = self.value, axis % self.value.rank
        folded = arithmetic.fold(self.builder, kind, value, [axis])
        return self._new(folded).reshape((*value.shape[:axis], 1, *value.shape[axis + 1 :]))

    def reshape(self, shape: Sequence[int]) -> Array:
        return self._new(shapes.reshape(self.builder, self.value, tuple(shape)))

    def full(self, shape: Sequence[int], number: Any, dtype: Any = None) -> Array:
        dtype = self.value.dtype if dtype is None else dtype
        return self._new(self.builder.full(tuple(shape), number, dtype))

    @property
    def transposed(self) -> Array:
        *batch, rows, columns = range(self.value.rank)
        return self._new(shapes.transpose(self.builder, self.value, [*batch, columns, rows]))

    def equals(self, other: Any) -> Array:
        return self.apply("compare", other, detail="eq")

    def __lt__(self, other: Any) -> Array:
        return self.apply("compare", other, detail="lt")

    def __le__(self, other: Any) -> Array:
        return self.apply("compare", other, detail="le")

    def __gt__(self, other: Any) -> Array:
        return self.apply("compare", other, detail="gt")

    def __ge__(self, other: Any) -> Array:
        return self.apply("compare", other, detail="ge")

    def __add__(self, other: Any) -> Array:
        return self.apply("add", other)

    def __sub__(self, other: Any) -> Array:
        return self.apply("subtract", other)

    def __rsub__(self, other: Any) -> Array:
        return self.full((), other) - self

    def __mul__(self, other: Any) -> Array:
        return self.apply("multiply", other)

    def __truediv__(self, other: Any) -> Array:
        return self.apply("divide", other)

    def __rtruediv__(self, other: Any) -> Array:
        return self.full((), other) / self

    def __neg__(self) -> Array:
        return self.apply("negate")

    def __abs__(self) -> Array:
        return self.apply("abs")

    def __and__(self, other: Any) -> Array:
        return self.apply("and", other)

    def __or__(self, other: Any) -> Array:
        return self.apply("or", other)

    def __invert__(self) -> Array:
        return self.apply("not")


def repeat(count: int, step: Callable[..., Sequence[Array]], *start: Array) -> Sequence[Array]:
    """Runs `state = step(k, *state)` for each `k` below `count`."""
    builder, state = start[0].builder, list(start)
    if count <= _MOST_UNROLLED:
        for k in range(count):
            state = list(step(Array(builder, builder.constant(k, INT32)), *state))
        return state

    def advance(carried: list[Value]) -> list[Value]:
        k, *arrays = [Array(builder, value) for value in carried]
        return [array.value for array in (k + 1, *step(k, *arrays))]

    _, *results = builder.loop(
        [builder.constant(0, INT32), *(array.value for array in start)],
        lambda carried: (Array(builder, carried[0]) < count).value,
        advance,
    )
    return [Array(builder, value) for value in results]
