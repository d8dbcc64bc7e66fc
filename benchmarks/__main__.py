"""Times @tracer.compile against jax.jit on the same programs, and checks that they agree.

python -m benchmarks                  everything
python -m benchmarks --only=embed     the programs whose names match
"""

import importlib.util
import logging
import os
import platform
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import jax
import jaxlib
from absl import app, flags
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import tracer
from benchmarks import passes, warm_start
from benchmarks.case import Goal
from benchmarks.comparisons import COMPARISONS
from benchmarks.measure import Result, call_overhead, measure

ONLY = flags.DEFINE_string("only", "", "Run the programs whose names match this regex.")
SECONDS = flags.DEFINE_float("seconds", 5, "Time spent timing each program.", lower_bound=0)
COLD_STARTS = flags.DEFINE_integer("cold_starts", 3, "Compilations per side.", lower_bound=1)
ENZYME = flags.DEFINE_bool(
    "enzyme", False, "Time Enzyme-JAX too. It needs `pip install enzyme-ad`."
)

MAX_ERROR = 1e-3
OVERHEAD, PASSES, WARM = "call_overhead", "pass_time", "warm_start"
OVERHEAD_GOAL_MICROSECONDS = 1.5
COLUMNS = ("base ms", "ours ms", "speed", "base MB", "ours MB", "memory", "cold start", "error")


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Choose programs with --only.")
    if ENZYME.value and not importlib.util.find_spec("enzyme_ad"):
        raise app.UsageError("--enzyme needs `pip install enzyme-ad`, on Python 3.11.")
    names = [*COMPARISONS, OVERHEAD, PASSES, WARM]
    try:
        chosen = [name for name in names if re.search(ONLY.value, name)]
    except re.error as error:
        raise app.UsageError(f"--only is not a regular expression: {error}") from None
    if not chosen:
        raise app.UsageError(f"--only matches none of: {', '.join(names)}")
    warnings.simplefilter("error", tracer.PassSkippedWarning)
    logging.getLogger("jax").setLevel(logging.WARNING)  # absl would show each absent backend

    results: dict[str, Result] = {}
    # The bar is redrawn by hand: its own thread would compete with what is being timed.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(chosen))
        for done, name in enumerate(chosen):
            progress.update(task, description=name, completed=done, refresh=True)
            if name in COMPARISONS:
                sides = COMPARISONS[name].sides(ENZYME.value)
                results[name] = measure(sides, SECONDS.value, COLD_STARTS.value)

    console = Console(width=None if sys.stdout.isatty() else 200, highlight=False)
    console.print(_machine())
    if results:
        console.print(
            "Ratios are the baseline's figure over ours: above 1 is better.", _table(results)
        )
    if OVERHEAD in chosen:
        base, extra = (1e6 * each for each in call_overhead())
        verdict = "met" if extra <= OVERHEAD_GOAL_MICROSECONDS else "MISSED"
        console.print(
            f"Call overhead: {extra:.2f} µs on top of jax.jit's {base:.2f} µs "
            f"(goal: at most {OVERHEAD_GOAL_MICROSECONDS} µs, {verdict})"
        )
    if PASSES in chosen:
        small, large = passes.pass_times()
        checks = (small <= passes.MOST_SECONDS, large <= passes.MOST_GROWTH * small)
        quick, linear = ("met" if each else "MISSED" for each in checks)
        console.print(
            f"Passes: {small:.2f} s on {passes.OPERATIONS:,} operations "
            f"(goal: at most {passes.MOST_SECONDS} s, {quick}), and {large / small:.1f} times that "
            f"on ten times as many (goal: at most {passes.MOST_GROWTH}, {linear})"
        )
    if WARM in chosen:
        cold, warm = warm_start.start_times(COLD_STARTS.value)
        verdict = "met" if cold.call >= warm_start.LEAST_GAIN * warm.call else "MISSED"
        console.print(
            f"Warm start: the first call takes {warm.call:.2f} s, not {cold.call:.2f} s, which is "
            f"{cold.call / warm.call:.1f} times sooner (goal: {warm_start.LEAST_GAIN}, {verdict}). "
            f"From the process's start: {warm.process:.2f} s, not {cold.process:.2f} s."
        )
    wrong = [name for name, result in results.items() if not result.error <= MAX_ERROR]
    if wrong:
        console.print(f"RESULTS DISAGREE: {', '.join(wrong)}")
    return 1 if wrong else 0


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores, "
        f"{platform.machine()}; device: {jax.devices()[0].device_kind}; "
        f"Python {platform.python_version()}, jax {jax.__version__}, jaxlib {jaxlib.__version__}"
    )


def _table(results: dict[str, Result]) -> Table:
    table = Table("program", box=box.MARKDOWN)
    for title in (*COLUMNS, *["Enzyme-JAX speed"] * ENZYME.value):
        table.add_column(title, justify="right")
    table.add_column("goals")
    for name, result in results.items():
        sides = (result.base, result.ours)
        table.add_row(
            name,
            *(f"{1e3 * median(side.runs):.2f}" for side in sides),
            f"{result.speed:.2f}",
            *(f"{side.temporary_bytes / 1e6:.1f}" for side in sides),
            f"{result.memory:.2f}",
            f"{result.cold_start:.2f}",
            f"{result.error:.0e}",
            *(f"{median(result.base.runs) / median(x.runs):.2f}" for x in [result.rival] if x),
            _verdict(COMPARISONS[name].goal, result),
        )
    return table


def _verdict(goal: Goal, result: Result) -> str:
    checks = [
        (f"{title} ≥ {least:.3g}", figure >= least)
        for title, least, figure in (
            ("speed", goal.speed, result.speed),
            ("memory", goal.memory, result.memory),
            ("cold start", goal.cold_start, result.cold_start),
        )
        if least
    ]
    if goal.megabytes:
        checks.append(
            (f"< {goal.megabytes} MB", result.ours.temporary_bytes < goal.megabytes * 1e6)
        )
    return ", ".join(f"{text} {'met' if met else 'MISSED'}" for text, met in checks)


if __name__ == "__main__":
    app.run(main)
