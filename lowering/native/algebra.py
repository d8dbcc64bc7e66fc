"""The simplifications by which XLA changes a result, so that a kernel can make the same ones.

They decide whether a program overflows, whether a NaN shows, and which way a quotient rounds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.native.arithmetic import apply
from lowering.native.builder import Builder
from lowering.native.program import Value, uniform, viewed
from lowering.native.shapes import reshape


def as_xla_has_it(builder: Builder, kind: str, inputs: Sequence[Value]) -> Value | None:
    """The result of an elementwise operation, if XLA would not work it out as it is written."""
    if inputs[0].dtype.kind != "f":
        return None
    if kind == "multiply" and (masked := masked_product(builder, *inputs)):
        return masked
    if kind == "divide" and inputs[1] in builder.literals:
        divisor, limits = uniform(inputs[1]), np.finfo(inputs[1].dtype)
        if divisor is not None and limits.tiny <= abs(divisor) <= 1 / limits.tiny:
            return apply(builder, "multiply", inputs[0], 1 / divisor)
    return _cancelled(builder, kind, *inputs) if builder.cancels_exponentials else None


def masked_product(builder: Builder, x: Value, y: Value) -> Value | None:
    """A product with a cast boolean is a select, so a NaN behind the mask vanishes."""
    for mask, other in ((x, y), (y, x)):
        if mask in builder.cast_from_boolean:
            return apply(builder, "select", builder.cast_from_boolean[mask], other, 0)
    return None


def _cancelled(builder: Builder, kind: str, x: Value, *others: Value) -> Value | None:
    def exp(exponent: Value) -> Value:
        return apply(builder, "exponential", exponent)

    match (kind, x.kind, *(other.kind for other in others)):
        case "multiply", "exponential", "exponential":
            return exp(apply(builder, "add", *x.inputs, *others[0].inputs))
        case "divide", "exponential", "exponential":
            return exp(apply(builder, "subtract", *x.inputs, *others[0].inputs))
        case "divide", _, "exponential":
            return apply(builder, "multiply", x, exp(apply(builder, "negate", *others[0].inputs)))
        case "power", "exponential", _:
            return exp(apply(builder, "multiply", *x.inputs, *others))
        case "sqrt", "multiply" if x.inputs[0] is x.inputs[1]:
            return apply(builder, "abs", x.inputs[0])
        case "log", "power":
            base, exponent = x.inputs
            logarithm = apply(builder, "log", apply(builder, "abs", base))
            product = apply(builder, "multiply", logarithm, exponent)
            is_zero = apply(builder, "compare", exponent, 0, detail="eq")
            return apply(builder, "select", is_zero, 0, product)
        case "log", _:
            flat = builder.reshaped_from.get(x, x)
            source, axis_map = viewed(flat)
            if source.kind == "exponential":
                exponent = builder.view(source.inputs[0], flat.shape, axis_map)
                return reshape(builder, exponent, x.shape)
    return None
