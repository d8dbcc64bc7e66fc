"""Calls to the C library's mathematical functions, which take one lane at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lowering.native.llvm import Function, Reg, type_name, type_suffix
from lowering.native.program import BOOL, FLOAT32


def flushed(x: Reg) -> Reg:
    """Arithmetic takes a denormal for zero under XLA, but the library looks at the bits."""
    is_denormal = x.intrinsic("fabs").compare("lt", np.finfo(x.dtype).tiny)
    return is_denormal.select(x.like(0.0).intrinsic("copysign", x), x)


def _always(*operands: Reg) -> Reg:
    return operands[0].code.constant(True, BOOL)


def on_each_lane(name: str, *operands: Reg) -> Reg:
    return for_rare_lanes(name, lambda first, *_: first, _always, *operands)


def for_rare_lanes(
    name: str, usual: Callable[..., Reg], is_rare: Callable[..., Reg], *operands: Reg
) -> Reg:
    """`usual` of the operands, but the library's function `name` in each lane that `is_rare`.

    This is written once, as a function of its own, since a nest of loops cannot hold a branch.
    """
    caller, dtype = operands[0].code, operands[0].dtype
    lanes = max(operand.lanes for operand in operands)
    code = Function(caller.vector_bytes, is_nest=False)
    arguments = [code.parameter(dtype, lanes) for _ in operands]
    result = code.variable(dtype, lanes, usual(*arguments))
    rare = is_rare(*arguments).spread(lanes)
    any_rare = rare
    if lanes > 1:
        any_rare = code.call(f"llvm.vector.reduce.or.{type_suffix(BOOL, lanes)}", [rare], BOOL)
    with code.provided(any_rare), code.loop(lanes) as lane, code.provided(rare.lane(lane)):
        symbol = name + "f" * (dtype == FLOAT32)
        exact = code.call(symbol, [argument.lane(lane) for argument in arguments], dtype)
        result.set(result.get().with_lane(lane, exact))
    code.write(f"ret {result.get()}")
    helper = f"{type_name(dtype, lanes)} @{name}.{type_suffix(dtype, lanes)}"
    caller.declarations |= {f"define internal {helper}{code.body()}", *code.declarations}
    spread = [operand.spread(lanes) for operand in operands]
    return caller.pure(
        f"call {helper}({', '.join(map(str, spread))})", dtype, lanes, *spread, cost=40
    )
