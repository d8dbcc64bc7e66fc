"""Times @tracer.compile against jax.jit on whole programs, and checks that they agree.

python -m benchmarks.corpus                 everything
python -m benchmarks.corpus --only=flax     the programs whose names match
"""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from statistics import geometric_mean, median

from absl import app, flags
from rich import box
from rich.table import Table

from benchmarks import command
from benchmarks.allocators import DESCRIPTIONS
from benchmarks.corpus import programs
from benchmarks.corpus.pytorch_peer import has_torch
from benchmarks.job import Job
from benchmarks.runner import Row, run

flags.adopt_module_key_flags(command)
flags.set_default(command.COLD_STARTS, 1)  # these programs take seconds to compile
PROGRAMS = flags.DEFINE_string(
    "programs", programs.__name__, "A package whose modules each have a `build()`."
)
PYTORCH = flags.DEFINE_string(
    "pytorch", None, "A Python that has torch. Two programs are then timed in eager PyTorch too."
)

SUITE = "benchmarks.corpus.suite"  # only the workers import it
COLUMNS = ("base cold s", "ours cold s", "cold start", "error", "unchecked")


def main(argv: Sequence[str]) -> int:
    console = command.start(argv)
    names = command.chosen_names(_modules_of(PROGRAMS.value))
    allocators = command.chosen_allocators(console)
    if PYTORCH.value is not None and not has_torch(PYTORCH.value):
        raise app.UsageError(f"--pytorch names no Python that has torch: {PYTORCH.value!r}")
    settings = {"programs": PROGRAMS.value, "pytorch": PYTORCH.value}
    job = Job(SUITE, command.SECONDS.value, command.COLD_STARTS.value, settings)
    # A process for each, since a program may change JAX's settings.
    rows = run(job, [[name] for name in names], allocators)

    console.print(command.machine())
    console.print(command.legend(allocators), "The baseline is jax.jit.")
    console.print('The error leaves out the "unchecked" outputs, which rounding alone decides.')
    console.print(_table(rows, allocators))
    if any(row.failure for row in rows.values()):
        console.print("There is no mean, because not every program has a figure that counts.")
        return command.finish(console, rows, summary=None)

    speeds = {
        each: _averages([row.results[each].speed for row in rows.values()]) for each in allocators
    }
    cold_start = _averages([row.first.cold_start for row in rows.values()])
    lines = {f"Speed {DESCRIPTIONS[each]}": speeds[each] for each in allocators}
    for title, averages in (lines | {"Cold start": cold_start}).items():
        console.print(
            f"{title}: geometric mean {averages['geometric_mean']:.2f}, "
            f"median {averages['median']:.2f}"
        )
    return command.finish(console, rows, summary={"speed": speeds, "cold_start": cold_start})


def _modules_of(package: str) -> list[str]:
    try:
        folders = importlib.import_module(package).__path__
    except (AttributeError, ImportError, ValueError) as error:
        raise app.UsageError(f"--programs names no package: {error}") from None
    return [module.name for module in pkgutil.iter_modules(folders)]


def _averages(ratios: Sequence[float]) -> dict[str, float]:
    return {"geometric_mean": geometric_mean(ratios), "median": median(ratios)}


def _peer_cell(seconds: Sequence[float]) -> str:
    return f"{1e3 * seconds[2]:.2f}" if len(seconds) > 2 else ""


def _table(rows: Mapping[str, Row], allocators: Sequence[str]) -> Table:
    table = Table("program", box=box.MARKDOWN)
    peers = [f"PyTorch ms ({each})" for each in allocators if PYTORCH.value]
    for title in (*command.timing_titles(allocators), *peers, *COLUMNS):
        table.add_column(title, justify="right")
    table.add_column("rules that fired")
    for name, row in rows.items():
        if row.crash:
            table.add_row(name, "FAILED")
            continue
        result = row.first
        table.add_row(
            name,
            *command.timing_cells(row),
            *(_peer_cell(each.call_seconds) for each in row.results.values() if peers),
            *(f"{seconds:.2f}" for seconds in result.cold_start_seconds),
            f"{result.cold_start:.2f}",
            f"{row.error:.0e}",
            str(result.unchecked_outputs),
            ", ".join(f"{rule} ({count})" for rule, count in result.rules.items()) or "none",
        )
    return table


if __name__ == "__main__":
    app.run(main)
