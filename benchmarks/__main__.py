"""Times @tracer.compile against jax.jit on single patterns, and checks that they agree.

python -m benchmarks                  everything
python -m benchmarks --only=embed     the programs whose names match
"""

import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from absl import app, flags
from rich import box
from rich.console import Console
from rich.table import Table

import tracer
from benchmarks import command, kernel_growth, passes, patterns, warm_start
from benchmarks.case import Goal
from benchmarks.comparisons import COMPARISONS
from benchmarks.job import Job, Result
from benchmarks.measure import call_overhead
from benchmarks.runner import Row, run

flags.adopt_module_key_flags(command)
ENZYME = flags.DEFINE_bool(
    "enzyme", False, "Time Enzyme-JAX too. It needs `pip install enzyme-ad`."
)

OVERHEAD_GOAL_MICROSECONDS = 1.5
COLUMNS = ("base MB", "ours MB", "memory", "cold start", "error")


def main(argv: Sequence[str]) -> int:
    console = command.start(argv)
    if ENZYME.value and not importlib.util.find_spec("enzyme_ad"):
        raise app.UsageError("--enzyme needs `pip install enzyme-ad`, on Python 3.11.")
    costs = {"call_overhead": _call_overhead, "pass_time": _pass_time, "warm_start": _warm_start}
    costs |= {"kernel_growth": _kernel_growth, "kalman_peer": _kalman_peer}
    chosen = command.chosen_names([*COMPARISONS, *costs])
    allocators = command.chosen_allocators(console)
    warnings.simplefilter("error", tracer.PassSkippedWarning)

    settings = {"enzyme": ENZYME.value}
    job = Job(patterns.__name__, command.SECONDS.value, command.COLD_STARTS.value, settings)
    rows = run(job, [[name for name in chosen if name in COMPARISONS]], allocators)

    console.print(command.machine())
    if rows:
        console.print(command.legend(allocators), _table(rows, allocators))
    figures = {name: report(console) for name, report in costs.items() if name in chosen}
    return command.finish(console, rows, **figures)


def _call_overhead(console: Console) -> dict[str, Any]:
    base, extra = (1e6 * each for each in call_overhead())
    verdict = "met" if extra <= OVERHEAD_GOAL_MICROSECONDS else "MISSED"
    console.print(
        f"Call overhead: {extra:.2f} µs on top of jax.jit's {base:.2f} µs "
        f"(goal: at most {OVERHEAD_GOAL_MICROSECONDS} µs, {verdict})"
    )
    return {"base_microseconds": base, "extra_microseconds": extra}


def _pass_time(console: Console) -> dict[str, Any]:
    small, large = passes.pass_times()
    checks = (small <= passes.MOST_SECONDS, large <= passes.MOST_GROWTH * small)
    quick, linear = ("met" if each else "MISSED" for each in checks)
    console.print(
        f"Passes: {small:.2f} s on {passes.OPERATIONS:,} operations "
        f"(goal: at most {passes.MOST_SECONDS} s, {quick}), and {large / small:.1f} times that "
        f"on ten times as many (goal: at most {passes.MOST_GROWTH}, {linear})"
    )
    return {"operations": [passes.OPERATIONS, 10 * passes.OPERATIONS], "seconds": [small, large]}


def _kernel_growth(console: Console) -> dict[str, Any]:
    small, large = kernel_growth.compile_times()
    verdict = "met" if large <= kernel_growth.MOST_GROWTH * small else "MISSED"
    console.print(
        f"Native kernels: {small:.2f} s to compile a loop of {kernel_growth.OPERATIONS:,} "
        f"operations, and {large / small:.1f} times that for ten times as many "
        f"(goal: at most {kernel_growth.MOST_GROWTH}, {verdict})"
    )
    return {"seconds": [small, large]}


def _kalman_peer(console: Console) -> dict[str, Any]:
    from benchmarks import kalman_peer  # no other row needs Numba

    seconds = kalman_peer.times()
    ratio = seconds["ours"] / seconds["numba"]
    verdict = "met" if ratio <= kalman_peer.MOST_SLOWDOWN else "MISSED"
    console.print(
        f"Kalman filter: {1e3 * seconds['jit']:.2f} ms under jax.jit, "
        f"{1e3 * seconds['numba']:.2f} ms in Numba and {1e3 * seconds['ours']:.2f} ms here, "
        f"which is {ratio:.2f} of Numba's (goal: at most {kalman_peer.MOST_SLOWDOWN}, {verdict})"
    )
    return {"seconds": seconds}


def _warm_start(console: Console) -> dict[str, Any]:
    cold, warm = warm_start.start_times(command.COLD_STARTS.value)
    verdict = "met" if cold.call >= warm_start.LEAST_GAIN * warm.call else "MISSED"
    console.print(
        f"Warm start: the first call takes {warm.call:.2f} s, not {cold.call:.2f} s, which is "
        f"{cold.call / warm.call:.1f} times sooner (goal: {warm_start.LEAST_GAIN}, {verdict}). "
        f"From the process's start: {warm.process:.2f} s, not {cold.process:.2f} s."
    )
    return {"cold_seconds": cold._asdict(), "warm_seconds": warm._asdict()}


def _table(rows: Mapping[str, Row], allocators: Sequence[str]) -> Table:
    table = Table("program", box=box.MARKDOWN)
    rival = ["Enzyme-JAX speed"] * ENZYME.value
    for title in (*command.timing_titles(allocators), *COLUMNS, *rival):
        table.add_column(title, justify="right")
    table.add_column("goals")
    for name, row in rows.items():
        if row.crash:
            table.add_row(name, "FAILED")
            continue
        result = row.first
        table.add_row(
            name,
            *command.timing_cells(row),
            *(f"{size / 1e6:.1f}" for size in result.temporary_bytes[:2]),
            f"{result.memory:.2f}",
            f"{result.cold_start:.2f}",
            f"{row.error:.0e}",
            *(f"{result.call_seconds[0] / seconds:.2f}" for seconds in result.call_seconds[2:]),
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
        checks.append((f"< {goal.megabytes} MB", result.temporary_bytes[1] < goal.megabytes * 1e6))
    return ", ".join(f"{text} {'met' if met else 'MISSED'}" for text, met in checks)


if __name__ == "__main__":
    app.run(main)
