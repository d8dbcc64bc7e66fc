"""Builds elementwise operations and reductions, without the work that changes nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.native.builder import Builder
from lowering.native.program import (
    BOOL,
    Affine,
    Block,
    Value,
    along,
    axes_used,
    known,
    uniform,
    viewed,
)
from lowering.native.shapes import MOST_FOLDED

ON_INTEGERS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negate": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "select": np.where,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_MONOIDS = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


def apply(
    builder: Builder, kind: str, *operands: Any, dtype: np.dtype | None = None, detail: Any = None
) -> Value:
    """An elementwise operation. Scalars, numbers and axes of one element are broadcast."""
    arrays = [operand for operand in operands if isinstance(operand, Value)]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    element = arrays[-1].dtype
    inputs = []
    for operand in operands:
        value = operand if isinstance(operand, Value) else builder.constant(operand, element)
        if value.shape != shape:
            value = builder.broadcast(value, shape, range(value.rank))
        inputs.append(value)
    if dtype is None:
        dtype = BOOL if kind in ("compare", "is_finite") else element
    if kind in ("convert", "bitcast") and dtype == element:
        return inputs[0]
    result = _on_fewer_axes(builder, kind, inputs, dtype, detail)
    result = result or _folded(builder, kind, inputs, dtype, detail)
    if result is None and kind in _SIMPLIFIERS:
        result = _SIMPLIFIERS[kind](builder, *inputs)
    return result or builder.add(kind, inputs, [(shape, dtype)], detail)[0]


def _on_fewer_axes(
    builder: Builder, kind: str, inputs: Sequence[Value], dtype: np.dtype, detail: Any
) -> Value | None:
    """Does the operation before a broadcast that all its inputs share."""
    shape = inputs[0].shape
    if not shape or any(value.kind != "view" for value in inputs):
        return None
    used = sorted(set().union(*(axes_used(value.detail) for value in inputs)))
    if len(used) == len(shape):
        return None
    narrow = tuple(shape[axis] for axis in used)
    axis_map = tuple(along(used.index(a)) if a in used else Affine() for a in range(len(shape)))
    narrowed = [builder.view(value, narrow, axis_map) for value in inputs]
    result = apply(builder, kind, *narrowed, dtype=dtype, detail=detail)
    return builder.broadcast(result, shape, used)


def _folded(
    builder: Builder, kind: str, inputs: Sequence[Value], dtype: np.dtype, detail: Any
) -> Value | None:
    """Works out arithmetic on constant indices, so that gathers and loops can be seen through."""
    is_on_floats = any(value.dtype.kind == "f" for value in inputs)
    # A cast mask is not folded, or it could not be told from a constant that equals it.
    is_mask = inputs[0].dtype == BOOL and dtype.kind == "f"
    if kind == "convert" and not is_mask and (dtype.kind == "f" or not is_on_floats):
        function: Any = functools.partial(np.asarray, dtype=dtype)
    else:
        function = None if is_on_floats else ON_INTEGERS.get(detail or kind)
    if function is None or inputs[0].size > MOST_FOLDED:
        return None
    if any(viewed(value)[0].kind not in ("constant", "iota") for value in inputs):
        return None
    with np.errstate(all="ignore"):
        return builder.constant(function(*map(known, inputs)), dtype)


def _is(value: Value, number: float) -> bool:
    element = uniform(value)
    return element is not None and bool(element == number)


def _add(_: Builder, x: Value, y: Value) -> Value | None:
    return x if _is(y, 0) else y if _is(x, 0) else None


def _subtract(_: Builder, x: Value, y: Value) -> Value | None:
    return x if _is(y, 0) else None


def _multiply(_: Builder, x: Value, y: Value) -> Value | None:
    return x if _is(y, 1) else y if _is(x, 1) else None


def _power(builder: Builder, x: Value, y: Value) -> Value | None:
    if _is(y, 0):
        return builder.full(x.shape, 1, x.dtype)
    if _is(y, 1):
        return x
    if _is(y, 2):
        return apply(builder, "multiply", x, x)
    if _is(y, 0.5):
        is_lowest = apply(builder, "compare", x, -math.inf, detail="eq")
        root = apply(builder, "abs", apply(builder, "sqrt", x))
        return apply(builder, "select", is_lowest, math.inf, root)
    if _is(y, 3):
        return apply(builder, "multiply", x, apply(builder, "multiply", x, x))
    return apply(builder, "divide", 1, x) if _is(y, -1) else None


def _select(_: Builder, condition: Value, if_true: Value, if_false: Value) -> Value | None:
    if if_true is if_false or _is(condition, True):
        return if_true
    return if_false if _is(condition, False) else None


def _and(_: Builder, x: Value, y: Value) -> Value | None:
    if x.dtype != BOOL:
        return None
    return x if _is(y, True) or _is(x, False) else y if _is(x, True) or _is(y, False) else None


_SIMPLIFIERS: dict[str, Callable[..., Value | None]] = {
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "power": _power,
    "select": _select,
    "and": _and,
}


def inline(builder: Builder, combiner: Block, operands: Sequence[Value]) -> list[Value]:
    """Applies a block of scalar operations to each element of `operands`."""
    values = dict(zip(combiner.parameters, operands, strict=True))
    for op in combiner.ops:
        (result,) = op.outputs
        if op.kind == "constant":
            values[result] = builder.constant(op.detail)
        else:
            inputs = [values[value] for value in op.inputs]
            values[result] = apply(builder, op.kind, *inputs, dtype=result.dtype, detail=op.detail)
    results = [values[value] for value in combiner.results]
    return [builder.broadcast(value, operands[0].shape, range(value.rank)) for value in results]


@functools.cache
def combiner_for(kind: str, dtype: np.dtype) -> Block:
    builder = Builder([((), dtype)] * 2)
    builder.block.results = [apply(builder, kind, *builder.block.parameters)]
    return builder.block


def monoid(combiner: Block) -> str | None:
    """The one operation of a combiner that may be applied in any order, if it is such a one."""
    if len(combiner.results) != 1 or combiner.results[0].kind not in _MONOIDS:
        return None
    (result,) = combiner.results
    return result.kind if set(result.inputs) == set(combiner.parameters) else None


def neutral(kind: str, dtype: np.dtype) -> Any:
    """The element that leaves any other as it is under the operation `kind`."""
    if dtype.kind == "f":
        least, most = -math.inf, math.inf
    else:
        least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    all_ones = -1 if dtype.kind == "i" else most
    return {"multiply": 1, "maximum": least, "minimum": most, "and": all_ones}.get(kind, 0)


def reduce(
    builder: Builder,
    operands: Sequence[Value],
    starts: Sequence[Value],
    axes: Sequence[int],
    combiner: Block,
) -> list[Value]:
    first = operands[0]
    kept = [axis for axis in range(first.rank) if axis not in axes]
    shape = tuple(first.shape[axis] for axis in kept)
    if first.size == 0:
        return [builder.broadcast(start, shape, ()) for start in starts]
    kind = monoid(combiner)
    if kind is not None:
        combiner = combiner_for(kind, first.dtype)
    if kind is not None and _is(starts[0], neutral(kind, first.dtype)):
        if first.size == math.prod(shape):
            axis_map = [along(kept.index(a)) if a in kept else Affine() for a in range(first.rank)]
            return [builder.view(first, shape, tuple(axis_map))]
        if first.dtype.kind != "f" and first.size <= MOST_FOLDED:
            data, function = known(first), ON_INTEGERS[kind]
            if data is not None and isinstance(function, np.ufunc):
                return [builder.constant(function.reduce(data, tuple(axes), first.dtype))]
    types = [(shape, value.dtype) for value in operands]
    return builder.add("reduce", [*operands, *starts], types, tuple(sorted(axes)), (combiner,))


def fold(builder: Builder, kind: str, value: Value, axes: Sequence[int]) -> Value:
    """The sum, the maximum or the like of `value` over `axes`."""
    start = builder.constant(neutral(kind, value.dtype), value.dtype)
    return reduce(builder, [value], [start], axes, combiner_for(kind, value.dtype))[0]
