"""`exp`, `log`, `tanh`, `sin` and their kin, as straight-line vector code.

Most reduce their argument to a short interval and sum a Taylor series there, with enough terms
that the series' error is under one unit in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lowering.native import library
from lowering.native.llvm import Reg
from lowering.native.program import FLOAT32, FLOAT64, signed_like

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
_PI = Fraction("3.141592653589793238462643383279502884197169399375105820")
# tanh(x) / x as a ratio of polynomials in x², fitted on [0, 9] by Lawson's iteration to 2.2e-8.
_TANH_ABOVE = (1, 0.133839805, 0.00349899632, 2.06612667e-05, 1.34198278e-08)
_TANH_BELOW = (1, 0.46717302, 0.0258902073, 0.000329103878, 7.80473174e-07)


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


def _in_parts(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to `number`. All but the last are short, so their multiples are exact."""
    parts = []
    for place in range(1, count):
        scale = 2 ** (bits * place)
        parts.append(Fraction(round(number * scale), scale))
        number -= parts[-1]
    return [float(part) for part in (*parts, number)]


def _split_ln2(dtype: np.dtype) -> list[float]:
    return _in_parts(_LN2, np.finfo(dtype).nmant // 2, 2)


def _nearest_integer(x: Reg) -> tuple[Reg, Reg]:
    """As an integer and as a float. Adding a large number rounds it into the low bits."""
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x + rounder
    return bits_of(shifted) - bits_of(rounder), shifted - rounder


def _expm1_near_zero(r: Reg) -> Reg:
    terms = 7 if r.dtype == FLOAT32 else 13
    return (r * r) * _polynomial(r, [1 / math.factorial(k) for k in range(2, terms + 1)]) + r


def _reduce_by_ln2(x: Reg) -> tuple[Reg, Reg]:
    """The integer `n` and the number `t` for which `exp(x) = 2**n * (1 + t)`."""
    n, whole = _nearest_integer(x * (1 / math.log(2)))
    high, low = _split_ln2(x.dtype)
    return n, _expm1_near_zero((x - whole * high) - whole * low)


def _power_of_two(n: Reg, dtype: np.dtype) -> Reg:
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).viewed_as(dtype)


def _scaled(x: Reg, n: Reg) -> Reg:
    """`x * 2**n`. Two factors reach past both ends of the range, so neither end needs a test."""
    info = np.finfo(x.dtype)
    both = n + 2 * (info.maxexp - 1)  # the sum of their biased exponents
    first, second = (each << info.nmant for each in (both >> 1, both - (both >> 1)))
    return x * first.viewed_as(x.dtype) * second.viewed_as(x.dtype)


def _clamp(x: Reg, least: float, most: float) -> Reg:
    """Clamps `x`, and keeps a NaN."""
    x = x.compare("lt", least).select(least, x)
    return x.compare("gt", most).select(most, x)


def exp(x: Reg) -> Reg:
    limit = 1.25 * math.log(np.finfo(x.dtype).max)
    n, t = _reduce_by_ln2(_clamp(x, -limit, limit))
    return _scaled(t + 1.0, n)


def expm1(x: Reg) -> Reg:
    n, t = _reduce_by_ln2(_clamp(x, -50.0, math.log(np.finfo(x.dtype).max) + 0.25))
    half_scale = _power_of_two(n - 1, x.dtype)
    result = (half_scale * t + (half_scale - 0.5)) * 2.0
    return _is_tiny(x).select(x, result)


def _tanh_in_32_bits(x: Reg) -> Reg:
    size = _clamp(x.intrinsic("fabs"), -math.inf, 9.0)
    square = size * size
    ratio = size * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    is_saturated = ratio.compare("gt", 1.0) | size.compare("ge", 9.0)
    return _is_tiny(x).select(x, is_saturated.select(1.0, ratio).intrinsic("copysign", x))


def tanh(x: Reg) -> Reg:
    if x.dtype == FLOAT32:
        return _tanh_in_32_bits(x)
    n, t = _reduce_by_ln2(_clamp(x.intrinsic("fabs") * 2.0, 0.0, 40.0))
    scale = _power_of_two(n, x.dtype)
    grown = scale * t + (scale - 1.0)
    result = (grown / (grown + 2.0)).intrinsic("copysign", x)
    return _is_tiny(x).select(library.flushed(x), result)


def _is_tiny(x: Reg) -> Reg:
    """Whether `x * x` is lost beside `x`. Returning `x` there also keeps the sign of a zero."""
    return x.intrinsic("fabs").compare("lt", np.finfo(x.dtype).eps / 4)


def _split_logarithm(x: Reg) -> tuple[Reg, Reg, Reg]:
    """`n`, `f` and a small rest, for which `log(x) = n * log(2) + f + rest`."""
    mantissa_bits = np.finfo(x.dtype).nmant
    # x = 2**n * (1 + f), where 1 + f lies between the roots of a half and of two.
    n = (bits_of(x) - bits_of(x.like(math.sqrt(0.5)))) >> mantissa_bits
    f = (bits_of(x) - (n << mantissa_bits)).viewed_as(x.dtype) - 1.0
    # log(1 + f) = 2 atanh(s) = 2s + 2s³/3 + ..., and 2s = f - fs.
    s = f / (f + 2.0)
    square = s * s
    terms = 4 if x.dtype == FLOAT32 else 10
    series = square * _polynomial(square, [2 / (2 * k + 3) for k in range(terms)])
    return n.cast("sitofp", x.dtype), f, s * (series - f)


def _at_edges_of_log(x: Reg, result: Reg) -> Reg:
    result = x.compare("lt", math.inf).select(result, x)
    result = x.compare("eq", 0.0).select(-math.inf, result)
    return x.compare("lt", 0.0).select(math.nan, result)


def _log(x: Reg, correction: Reg | None) -> Reg:
    n, f, rest = _split_logarithm(x)
    high, low = _split_ln2(x.dtype)
    small = n * low if correction is None else n * low + correction
    return _at_edges_of_log(x, n * high + (f + (rest + small)))


def log(x: Reg) -> Reg:
    return _log(x, None)


def log1p(x: Reg) -> Reg:
    whole = x + 1.0
    lost_in_rounding = x - (whole - 1.0)
    return _is_tiny(x).select(x - x * x, _log(whole, lost_in_rounding / whole))


def exp2(x: Reg) -> Reg:
    limit = 1.25 * np.finfo(x.dtype).maxexp
    x = _clamp(x, -limit, limit)
    n, whole = _nearest_integer(x)
    return _scaled(_expm1_near_zero((x - whole) * math.log(2)) + 1.0, n)


def log2(x: Reg) -> Reg:
    n, f, rest = _split_logarithm(x)
    return _at_edges_of_log(x, (f + rest) * (1 / math.log(2)) + n)


def _sine(x: Reg, quarter_turns: int) -> Reg:
    """The sine of `x` plus so many right angles, where `x` is not large."""
    wide = x if x.dtype == FLOAT64 else x.cast("fpext", FLOAT64)
    n, whole = _nearest_integer(wide * float(2 / _PI))
    for part in _in_parts(_PI / 2, 32, 2 if x.dtype == FLOAT32 else 3):
        wide = wide - whole * part
    r = wide if x.dtype == FLOAT64 else wide.cast("fptrunc", FLOAT32)
    square, terms = r * r, range(1, 6 if x.dtype == FLOAT32 else 9)
    odd, even = (
        _polynomial(square, [(-1) ** k / math.factorial(2 * k + extra) for k in terms])
        for extra in (1, 0)
    )
    quadrant = n.resized(signed_like(x.dtype)) + quarter_turns
    value = (quadrant & 1).compare("eq", 0).select(r * square * odd + r, square * even + 1.0)
    return (quadrant & 2).compare("eq", 0).select(value, -value)


def _is_far(x: Reg) -> Reg:
    """Whether the multiple of a right angle that is taken from `x` would not be exact."""
    return x.intrinsic("fabs").compare("gt", 2.0**20)


def sin(x: Reg) -> Reg:
    def usual(x: Reg) -> Reg:
        return _is_tiny(x).select(x, _sine(x, 0))

    return library.for_rare_lanes("sin", usual, _is_far, x)


def cos(x: Reg) -> Reg:
    return library.for_rare_lanes("cos", lambda x: _sine(x, 1), _is_far, x)


def power(x: Reg, y: Reg) -> Reg:
    x, y = library.flushed(x), library.flushed(y)
    if x.dtype == FLOAT64:
        return library.on_each_lane("pow", x, y)

    def usual(x: Reg, y: Reg) -> Reg:
        return exp(log(x.cast("fpext", FLOAT64)) * y.cast("fpext", FLOAT64)).cast(
            "fptrunc", FLOAT32
        )

    def is_rare(x: Reg, y: Reg) -> Reg:
        return ~(x.compare("gt", 0.0) & (x + y.intrinsic("fabs")).compare("lt", math.inf))

    return library.for_rare_lanes("pow", usual, is_rare, x, y)


def remainder(x: Reg, y: Reg) -> Reg:
    info = np.finfo(x.dtype)

    def usual(x: Reg, y: Reg) -> Reg:
        size, step = x.intrinsic("fabs"), y.intrinsic("fabs")
        # The fused product is exact. The rounded quotient may be one too large, and no more.
        left = (-(size / step).intrinsic("trunc")).intrinsic("fma", step, size)
        return left.compare("lt", 0.0).select(left + step, left).intrinsic("copysign", x)

    def is_rare(x: Reg, y: Reg) -> Reg:
        size, step, least = x.intrinsic("fabs"), y.intrinsic("fabs"), info.tiny / info.eps
        is_usual = (size / step).compare("lt", 1 / info.eps) & step.compare("lt", math.inf)
        is_usual &= size.compare("ge", least) | bits_of(size).compare("eq", 0)
        return ~(is_usual & step.compare("ge", least))

    return library.for_rare_lanes("fmod", usual, is_rare, x, y)


def tan(x: Reg) -> Reg:
    def usual(x: Reg) -> Reg:
        return _is_tiny(x).select(x, _sine(x, 0) / _sine(x, 1))

    return library.for_rare_lanes("tan", usual, _is_far, x)


def atan2(y: Reg, x: Reg) -> Reg:
    def usual(y: Reg, x: Reg) -> Reg:
        rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
        is_steep = rise.compare("gt", run)
        less, more = is_steep.select(run, rise), is_steep.select(rise, run)
        # Past π/8, measure from the diagonal.
        is_past = less.compare("gt", more * math.tan(math.pi / 8))
        t = is_past.select(less - more, less) / is_past.select(less + more, more)
        terms = range(1, 9 if x.dtype == FLOAT32 else 20)
        angle = t * (t * t) * _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in terms]) + t
        angle = is_past.select(angle + math.pi / 4, angle)
        angle = is_steep.select(math.pi / 2 - angle, angle)
        return x.compare("lt", 0.0).select(math.pi - angle, angle).intrinsic("copysign", y)

    def is_rare(y: Reg, x: Reg) -> Reg:
        size = y.intrinsic("fabs") + x.intrinsic("fabs")
        info = np.finfo(x.dtype)
        return ~(size.compare("gt", info.tiny / info.eps) & size.compare("lt", math.inf))

    return library.for_rare_lanes("atan2", usual, is_rare, library.flushed(y), library.flushed(x))
