"""Products and reductions over windows, as reductions of views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.native import shapes
from lowering.native.arithmetic import apply, fold, inline, monoid, neutral, reduce
from lowering.native.builder import Builder
from lowering.native.program import Affine, Block, Shape, Value, uniform


def product(
    builder: Builder, left: Value, right: Value, shape: Shape, dtype: np.dtype, numbers: Any
) -> Value:
    """`dot_general`: the sum, over the last axes, of the product of two broadcasts."""
    contracted = [left.shape[axis] for axis in numbers.lhs_contracting_dimensions]
    if 0 in contracted:
        return builder.full(shape, 0, dtype)
    space = (*shape, *contracted)
    free_places = iter(range(len(numbers.lhs_batching_dimensions), len(shape)))
    factors = []
    for value, batch, summed in (
        (left, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
        (right, numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
    ):
        places = {axis: place for place, axis in enumerate(batch)}
        places |= {axis: place for place, axis in enumerate(summed, len(shape))}
        axes = [places[a] if a in places else next(free_places) for a in range(value.rank)]
        factors.append(
            builder.broadcast(apply(builder, "convert", value, dtype=dtype), space, axes)
        )
    # Not `apply`, whose simplifications XLA does not make inside a product.
    (terms,) = builder.add("multiply", factors, [(space, dtype)])
    return fold(builder, "add", terms, range(len(shape), len(space)))


class Window(NamedTuple):
    """A window along one axis."""

    size: int
    stride: int
    dilation: int
    padding: tuple[int, int, int]
    """Before, after and between the elements."""


def reduce_window(
    builder: Builder,
    operands: Sequence[Value],
    starts: Sequence[Value],
    shape: Shape,
    windows: Sequence[Window],
    combiner: Block,
) -> list[Value]:
    kind = monoid(combiner)
    # The one other combiner that JAX accumulates with is `logaddexp`.
    least = neutral(kind, starts[0].dtype) if kind else -math.inf
    if len(operands) == 1 and uniform(starts[0]) == least:
        running = _running(builder, combiner, operands[0], starts[0], windows)
        if running is not None:
            return [running]
    rank = len(shape)
    space = (*shape, *(window.size for window in windows))
    axis_map = tuple(
        Affine(0, ((axis, window.stride), (rank + axis, window.dilation)))
        for axis, window in enumerate(windows)
    )
    widths = [window.padding for window in windows]
    views = [
        builder.view(shapes.pad(builder, operand, start, widths), space, axis_map)
        for operand, start in zip(operands, starts, strict=True)
    ]
    return reduce(builder, views, starts, range(rank, 2 * rank), combiner)


def _running(
    builder: Builder, combiner: Block, value: Value, start: Value, windows: Sequence[Window]
) -> Value | None:
    """A cumulative sum or the like, in steps that each double the reach, if it is one."""
    still = Window(1, 1, 1, (0, 0, 0))
    moving = [axis for axis, window in enumerate(windows) if window != still]
    if len(moving) != 1:
        return None
    (axis,) = moving
    length = value.shape[axis]
    forward = Window(length, 1, 1, (length - 1, 0, 0))
    if windows[axis] not in (forward, forward._replace(padding=(0, length - 1, 0))):
        return None
    for level in range((length - 1).bit_length()):
        shift = 1 << level if windows[axis] == forward else -(1 << level)
        widths = [(shift, -shift, 0) if a == axis else (0, 0, 0) for a in range(value.rank)]
        (value,) = inline(builder, combiner, [shapes.pad(builder, value, start, widths), value])
    return value
