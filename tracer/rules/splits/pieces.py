"""Values that are a stretch of a larger array, whatever shape they have been given since."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from tracer.ir.graph import Node
from tracer.ir.ops import joined_axis


class Piece(NamedTuple):
    """In row-major order, its elements are those of `whole.reshape(rows, width)[:, start:stop]`.

    A reshape keeps that order, so it keeps the piece: no axis has to be followed through it.
    """

    whole: Any  # a value, or whatever stands for one
    rows: int
    width: int
    start: int
    stop: int

    def cut_from(self, whole: Array, shape: Sequence[int]) -> Array:
        if self.start == self.stop:  # XLA 0.10 aborts on an empty slice of a concatenation
            return lax.full_like(whole, 0, shape=shape)
        if self.stop - self.start == self.width:
            return whole.reshape(shape)
        flat = whole.reshape(self.rows, self.width)
        return lax.slice_in_dim(flat, self.start, self.stop, axis=1).reshape(shape)


def pieces_of(node: Node) -> list[Piece] | None:
    """The results of one of `CUTS`, if it cuts one axis."""
    (whole,), params = node.inputs, node.params
    if not all(value.is_static for value in (whole, *node.outputs)) or whole.size == 0:
        return None
    if node.op == "slice":
        axes = [a for a, n in enumerate(node.outputs[0].shape) if n != whole.shape[a]]
        if len(axes) != 1 or any(each != 1 for each in params["strides"] or ()):
            return None
        axis, first = axes[0], params["start_indices"][axes[0]]
    else:
        axis, first = params["axis"], 0
    rows = math.prod(whole.shape[:axis])
    found, start = [], first * math.prod(whole.shape[axis + 1 :])
    for value in node.outputs:
        found.append(Piece(whole, rows, whole.size // rows, start, start + value.size // rows))
        start = found[-1].stop
    return found


def joined(node: Node, pieces: Sequence[Piece | None]) -> Piece | None:
    """The result of one of `JOINS`, if its operands are these pieces and they are neighbours."""
    if not node.outputs[0].is_static:
        return None
    filled = [piece for piece, value in zip(pieces, node.inputs, strict=True) if value.size]
    found = filled[0] if filled else None
    if found is None or found.rows != math.prod(node.outputs[0].shape[: joined_axis(node)]):
        return None
    for piece in filled[1:]:
        if piece is None or (*piece[:3], piece.start) != (*found[:3], found.stop):
            return None
        found = found._replace(stop=piece.stop)
    return found
