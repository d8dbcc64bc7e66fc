"""Special functions that newer JAX hands to a library, in place of a formula."""

from __future__ import annotations

import math

from lowering.native.arrays import Array
from lowering.native.program import FLOAT64

_SHIFT = 10
# The Bernoulli number B(2k) over 2k, from k = 1.
_ASYMPTOTIC = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


def digamma(argument: Array) -> Array:
    """The asymptotic series, after the recurrence has moved `x` to where that is accurate."""
    x = argument.apply("convert", dtype=FLOAT64)
    is_reflected = x <= 0
    z = is_reflected.where(1 - x, x)
    steps = 1 / z
    for step in range(1, _SHIFT):
        steps += 1 / (z + step)
    inverse = 1 / (z + _SHIFT)
    square, series = inverse * inverse, x.full((), 0)
    for coefficient in reversed(_ASYMPTOTIC):
        series = (series + coefficient) * square
    result = (z + _SHIFT).apply("log") - inverse * 0.5 - series - steps
    fraction = x - x.apply("round_nearest_even")
    angle = fraction * math.pi
    reflected = result - angle.apply("cosine") / angle.apply("sine") * math.pi
    at_pole = x.equals(0).where(-1 / x, math.nan)
    result = is_reflected.where(fraction.equals(0).where(at_pole, reflected), result)
    return result.apply("convert", dtype=argument.value.dtype)
