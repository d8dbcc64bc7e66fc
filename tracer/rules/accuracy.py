"""Limits that keep a rewrite as accurate as what it replaces, on any machine."""

import math
from collections.abc import Sequence

from tracer.ir.ops import Dot
from tracer.rewrites.rewriter import Decline

# Scatters and matrix-vector products add in sequence, which loses digits in a long sum.
MOST_SUMMED = 16_384
# In 16 bits, another order rounds and overflows too differently.
WIDE_FLOATS = ("float32", "float64")
WIDE_NUMBERS = (*WIDE_FLOATS, "complex64", "complex128")
_LARGEST_UNBLOCKED = 4  # elements of a result


def require_same_digits(product: Dot, shapes: Sequence[Sequence[int]], platform: str) -> None:
    """Decline unless `product` would round as well for operands of these `shapes`."""
    if product.names_an_algorithm:
        raise Decline("the product names an algorithm, which XLA may lack for a thinner one")
    depth = math.prod(shapes[0][axis] for axis in product.contracted[0])
    is_long = depth > MOST_SUMMED and product.node.outputs[0].is_inexact
    rows = [math.prod(shapes[side][axis] for axis in product.free(side)) for side in (0, 1)]
    was_sequential = _adds_in_sequence(product.rows(0), product.rows(1))
    if is_long and platform == "cpu" and _adds_in_sequence(*rows) and not was_sequential:
        raise Decline(f"a thinner product adds {depth} terms in sequence, which loses digits")


def _adds_in_sequence(rows: int, columns: int) -> bool:
    """XLA:CPU adds in blocks or pairs, except for a result that is a vector or a tiny matrix."""
    return rows * columns > 1 and (min(rows, columns) == 1 or rows * columns <= _LARGEST_UNBLOCKED)
