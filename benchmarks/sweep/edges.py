"""Finds the sizes at which a rule starts and stops firing, by asking `explain`, and times them."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np

import tracer
from benchmarks.case import Case, Data
from benchmarks.measure import Side, time_sides
from benchmarks.sweep.programs import PROGRAMS, Ids, Program
from tracer.compiler.options import BUILT_IN
from tracer.rules import PREPARATIONS

_MOST_ELEMENTS = 2**22  # in an argument, at a threshold
_USUAL_ELEMENTS = 2**16  # for a rule that fires at any size
_STEP = 2**0.25


def program_of(rule: str, seed: int, n: int) -> Program:
    random = np.random.default_rng([seed, *rule.encode()])
    return PROGRAMS[rule](lambda *options: options[random.integers(len(options))], n)


def alone(rule: str) -> Callable[..., Any]:
    allowed = {rule, *(each.name for each in PREPARATIONS)}
    if any(each.is_native for each in BUILT_IN if each.name == rule):
        allowed.add("native_kernel")  # without which no rule runs machine code
    others = [each.name for each in BUILT_IN if each.name not in allowed]
    return partial(tracer.compile, disable_rewrites=others)


def sizes_to_time(rule: str, seed: int) -> Iterator[tuple[str, int]]:
    """Where it starts to fire, ten times that, and where it stops. Nothing if it never fires."""

    @cache
    def fires(n: int) -> bool:
        program = program_of(rule, seed, n)
        compiled = alone(rule)(program.fn, donate_argnums=(0,) * program.is_step)
        report = tracer.explain(compiled, *map(_abstract, program.arguments))
        return any(each.rule == rule for each in report.rewrites)

    def elements(n: int) -> int:
        return max(_abstract(each).size for each in program_of(rule, seed, n).arguments)

    rungs = (round(_STEP**power) for power in range(4 * round(math.log2(_MOST_ELEMENTS))))
    ladder = [n for n in dict.fromkeys(rungs) if elements(n) <= _MOST_ELEMENTS]
    inside = next((at for at in range(0, len(ladder), 8) if fires(ladder[at])), None)
    if inside is None:
        return
    first = _edge(fires, ladder[inside::-1])
    last = _edge(fires, ladder[inside:])
    if first == 1:
        first = max(n for n in ladder if n == 1 or (n <= last and elements(n) <= _USUAL_ELEMENTS))
    yield "threshold", first
    if fires(10 * first):
        yield "ten times", 10 * first
    if first < last < ladder[-1]:
        yield "ceiling", last


def _edge(fires: Callable[[int], bool], sizes: list[int]) -> int:
    """The last of `sizes` at which the rule fires. It does at the first."""
    if fires(sizes[-1]):
        return sizes[-1]
    low, high = 0, len(sizes) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fires(sizes[middle]) else (low, middle)
    return sizes[low]


def speed(rule: str, program: Program, seconds: float) -> float:
    """`jax.jit`'s time over ours, with no other rule allowed."""
    data = Data(our_gradients=False)
    args = tuple(
        data.integers(each.below, each.count) if isinstance(each, Ids) else data.normal(*each)
        for each in program.arguments
    )
    case = Case(program.fn, args, step=program.is_step, donate=program.is_step)
    sides = [Side(jax.jit, case), Side(alone(rule), case)]
    for side in sides:
        side.compile()
    return time_sides(sides, seconds, error=0.0).speed


def _abstract(argument: tuple[int, ...] | Ids) -> jax.ShapeDtypeStruct:
    if isinstance(argument, Ids):
        return jax.ShapeDtypeStruct((argument.count,), np.int32)
    return jax.ShapeDtypeStruct(argument, np.float32)
