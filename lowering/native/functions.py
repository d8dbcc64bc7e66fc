"""`exp`, `log`, `tanh`, `sin` and their kin, as straight-line vector code.

Each reduces its argument to a short interval and sums a Taylor series there, with enough terms
that the series' error is under one unit in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lowering.native.llvm import Reg
from lowering.native.program import FLOAT32, signed_like

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")


def bits_of(x: Reg) -> Reg:
    return x.viewed_as(signed_like(x.dtype))


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """The polynomial whose constant term comes first.

    The even and the odd terms are summed side by side, which halves the chain of dependent
    instructions. In a loop over scalars that chain is the whole cost.
    """
    square = x * x
    halves = []
    for terms in (coefficients[0::2], coefficients[1::2]):
        total = x.like(terms[-1])
        for coefficient in reversed(terms[:-1]):
            total = total * square + coefficient
        halves.append(total)
    return halves[1] * x + halves[0]


def _split_ln2(dtype: np.dtype) -> tuple[float, float]:
    """ln 2 in two parts. The first is short enough that its product with an exponent is exact."""
    scale = 2 ** (np.finfo(dtype).nmant // 2)
    high = Fraction(round(_LN2 * scale), scale)
    return float(high), float(_LN2 - high)


def _reduce_by_ln2(x: Reg) -> tuple[Reg, Reg]:
    """The integer `n` and the number `t` for which `exp(x) = 2**n * (1 + t)`."""
    # Adding this leaves the nearest integer in the low bits.
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x * (1 / math.log(2)) + rounder
    n = shifted - rounder
    high, low = _split_ln2(x.dtype)
    r = (x - n * high) - n * low
    terms = 7 if x.dtype == FLOAT32 else 13
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, terms + 1)])
    return bits_of(shifted) - bits_of(rounder), (r * r) * series + r


def _power_of_two(n: Reg, dtype: np.dtype) -> Reg:
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).viewed_as(dtype)


def _clamp(x: Reg, least: float, most: float) -> Reg:
    """Clamps `x`, and keeps a NaN."""
    x = x.compare("lt", least).select(least, x)
    return x.compare("gt", most).select(most, x)


def exp(x: Reg) -> Reg:
    limit = 1.25 * math.log(np.finfo(x.dtype).max)
    n, t = _reduce_by_ln2(_clamp(x, -limit, limit))
    # Two factors reach past both ends of the range, so overflow and underflow need no test.
    half = n >> 1
    return (t + 1.0) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)


def expm1(x: Reg) -> Reg:
    n, t = _reduce_by_ln2(_clamp(x, -50.0, math.log(np.finfo(x.dtype).max) + 0.25))
    half_scale = _power_of_two(n - 1, x.dtype)
    result = (half_scale * t + (half_scale - 0.5)) * 2.0
    return _is_tiny(x).select(x, result)


def tanh(x: Reg) -> Reg:
    n, t = _reduce_by_ln2(_clamp(x.intrinsic("fabs") * 2.0, 0.0, 40.0))
    scale = _power_of_two(n, x.dtype)
    grown = scale * t + (scale - 1.0)
    result = (grown / (grown + 2.0)).intrinsic("copysign", x)
    return _is_tiny(x).select(x, result)


def _is_tiny(x: Reg) -> Reg:
    """Whether `x * x` is lost beside `x`. Returning `x` there also keeps the sign of a zero."""
    return x.intrinsic("fabs").compare("lt", np.finfo(x.dtype).eps / 4)


def _log(x: Reg, correction: Reg | None) -> Reg:
    info = np.finfo(x.dtype)
    # x = 2**n * (1 + f), where 1 + f lies between the roots of a half and of two.
    n = (bits_of(x) - bits_of(x.like(math.sqrt(0.5)))) >> info.nmant
    f = (bits_of(x) - (n << info.nmant)).viewed_as(x.dtype) - 1.0
    # log(1 + f) = 2 atanh(s) = 2s + 2s³/3 + ..., and 2s = f - fs.
    s = f / (f + 2.0)
    square = s * s
    terms = 4 if x.dtype == FLOAT32 else 10
    series = square * _polynomial(square, [2 / (2 * k + 3) for k in range(terms)])
    exponent = n.cast("sitofp", x.dtype)
    high, low = _split_ln2(x.dtype)
    small = exponent * low if correction is None else exponent * low + correction
    result = exponent * high + (f + (s * (series - f) + small))
    result = x.compare("lt", math.inf).select(result, x)
    result = x.compare("eq", 0.0).select(-math.inf, result)
    return x.compare("lt", 0.0).select(math.nan, result)


def log(x: Reg) -> Reg:
    return _log(x, None)


def log1p(x: Reg) -> Reg:
    whole = x + 1.0
    lost_in_rounding = x - (whole - 1.0)
    return _is_tiny(x).select(x, _log(whole, lost_in_rounding / whole))


def from_c_library(name: str, *operands: Reg) -> Reg:
    """Calls the C library's function on each lane."""
    code, dtype = operands[0].code, operands[0].dtype
    lanes = max(operand.lanes for operand in operands)
    symbol = name + ("f" if dtype == FLOAT32 else "")
    results = [
        code.call(symbol, [operand.pick([lane]) for operand in operands], dtype)
        for lane in range(lanes)
    ]
    if lanes == 1:
        return results[0]
    vector = code.undefined(dtype, lanes)
    for lane, result in enumerate(results):
        vector = vector.with_lane(lane, result)
    return vector
