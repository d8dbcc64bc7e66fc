"""Each elementwise operation on registers, with the results that XLA gives at the edges."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from lowering.native import functions, library
from lowering.native.functions import bits_of
from lowering.native.llvm import Function, Reg, type_suffix
from lowering.native.program import BOOL, Block, Op, Value


def _add(x: Reg, y: Reg) -> Reg:
    return x | y if x.dtype == BOOL else x + y


def _multiply(x: Reg, y: Reg) -> Reg:
    return x & y if x.dtype == BOOL else x * y


def _safe_divisor(x: Reg, y: Reg) -> Reg:
    """`y`, or 1 where dividing by it would trap."""
    traps = y.compare("eq", 0)
    if x.dtype.kind == "i":
        traps |= x.compare("eq", np.iinfo(x.dtype).min) & y.compare("eq", -1)
    return traps.select(1, y)


def _divide(x: Reg, y: Reg) -> Reg:
    if x.dtype.kind == "f":
        return x / y
    quotient = x.binary("sdiv" if x.dtype.kind == "i" else "udiv", _safe_divisor(x, y))
    return y.compare("eq", 0).select(-1, quotient)


def _remainder(x: Reg, y: Reg) -> Reg:
    if x.dtype.kind == "f":
        return functions.remainder(x, y)
    remainder = x.binary("srem" if x.dtype.kind == "i" else "urem", _safe_divisor(x, y))
    return y.compare("eq", 0).select(x, remainder)


def extreme(name: str, x: Reg, y: Reg) -> Reg:
    if x.dtype == BOOL:
        return x | y if name == "max" else x & y
    if x.dtype.kind == "f":
        return x.intrinsic(f"{name}imum", y)
    return x.intrinsic(("s" if x.dtype.kind == "i" else "u") + name, y)


def _abs(x: Reg) -> Reg:
    if x.dtype.kind == "f":
        return x.intrinsic("fabs")
    return x.intrinsic("abs", flag="poison at the least integer") if x.dtype.kind == "i" else x


def _sign(x: Reg) -> Reg:
    if x.dtype.kind == "f":
        magnitude = x.compare("one", 0.0).cast("uitofp", x.dtype)
        return x.is_nan().select(x, magnitude.intrinsic("copysign", x))
    return x.compare("gt", 0).resized(x.dtype) - x.compare("lt", 0).resized(x.dtype)


def _shift(instruction: str, x: Reg, amount: Reg) -> Reg:
    width = 8 * x.dtype.itemsize
    fits = amount.binary("icmp ult", width, BOOL)
    if instruction == "ashr":
        return x.binary(instruction, fits.select(amount, width - 1))
    return fits.select(x.binary(instruction, amount), 0)


def _in_total_order(x: Reg) -> Reg:
    """Integers that sort as the floats do, from the negative NaNs to the positive ones."""
    bits = bits_of(x)
    return bits.compare("lt", 0).select(bits ^ np.iinfo(bits.dtype).max, bits)


def convert(x: Reg, dtype: np.dtype) -> Reg:
    if dtype == BOOL:
        return x.compare("ne", 0)
    if x.dtype.kind == "f" and dtype.kind == "f":
        return x.cast("fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc", dtype)
    if dtype.kind == "f":
        return x.cast("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    if x.dtype.kind == "f":
        name = "fptosi" if dtype.kind == "i" else "fptoui"
        types = f"{type_suffix(dtype, x.lanes)}.{type_suffix(x.dtype, x.lanes)}"
        return x.code.call(f"llvm.{name}.sat.{types}", [x], dtype, x.lanes)
    return x.resized(dtype)


_ON_ANY_TYPE: dict[str, Callable[..., Reg]] = {
    "add": _add,
    "subtract": operator.sub,
    "multiply": _multiply,
    "divide": _divide,
    "remainder": _remainder,
    "negate": operator.neg,
    "abs": _abs,
    "sign": _sign,
    "maximum": functools.partial(extreme, "max"),
    "minimum": functools.partial(extreme, "min"),
    "select": Reg.select,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
    "shift_right_arithmetic": functools.partial(_shift, "ashr"),
    "popcnt": lambda x: x.intrinsic("ctpop"),
    "count_leading_zeros": lambda x: x.intrinsic("ctlz", flag="poison at zero"),
}
_INTRINSICS = {
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round_nearest_even": "roundeven",
    "round_nearest_afz": "round",
    "fma": "fma",
}
_FROM_C_LIBRARY = ("cbrt", "lgamma")
_INLINE_FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "exponential": functions.exp,
    "exponential_minus_one": functions.expm1,
    "log": functions.log,
    "log_plus_one": functions.log1p,
    "exp2": functions.exp2,
    "log2": functions.log2,
    "tanh": functions.tanh,
    "sine": functions.sin,
    "cosine": functions.cos,
    "tan": functions.tan,
    "atan2": functions.atan2,
    "power": functions.power,
}
_ON_FLOATS: dict[str, Callable[..., Reg]] = {
    "rsqrt": lambda x: x.like(1.0) / x.intrinsic("sqrt"),
    "is_finite": lambda x: x.intrinsic("fabs").compare("lt", math.inf),
    "in_total_order": _in_total_order,
    **_INLINE_FUNCTIONS,
}

FLOAT_KINDS = frozenset({*_INTRINSICS, *_FROM_C_LIBRARY, *_ON_FLOATS})
KINDS = FLOAT_KINDS | set(_ON_ANY_TYPE)


def cost(kind: str) -> int:
    """Roughly how many instructions an operation takes on one vector."""
    if kind in _FROM_C_LIBRARY:
        return 100
    if kind in _INLINE_FUNCTIONS:
        return 25
    return 8 if kind in ("divide", "remainder", "sqrt", "rsqrt") else 1


def apply(op: Op, operands: Sequence[Reg]) -> Reg:
    kind, dtype = op.kind, op.outputs[0].dtype
    if kind == "compare":
        return operands[0].compare(op.detail, operands[1])
    if kind == "convert":
        return convert(operands[0], dtype)
    if kind == "bitcast":
        return operands[0].viewed_as(dtype)
    if kind in _INTRINSICS:
        return operands[0].intrinsic(_INTRINSICS[kind], *operands[1:])
    if kind in _FROM_C_LIBRARY:
        return library.on_each_lane(kind, *map(library.flushed, operands))
    return (_ON_ANY_TYPE.get(kind) or _ON_FLOATS[kind])(*operands)


def combine(code: Function, combiner: Block, operands: Sequence[Reg]) -> list[Reg]:
    """Runs the scalar block of a reduction or a scatter on every lane of `operands`."""
    registers: dict[Value, Reg] = dict(zip(combiner.parameters, operands, strict=True))
    for op in combiner.ops:
        (result,) = op.outputs
        if op.kind == "constant":
            registers[result] = code.constant(op.detail[()], result.dtype)
        else:
            registers[result] = apply(op, [registers[value] for value in op.inputs])
    return [registers[value] for value in combiner.results]
