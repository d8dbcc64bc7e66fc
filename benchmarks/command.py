"""The flags and the output that `python -m benchmarks` and `python -m benchmarks.corpus` share."""

import json
import logging
import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jaxlib
from absl import app, flags
from rich.console import Console

from benchmarks import allocators
from benchmarks.runner import Row

ONLY = flags.DEFINE_string("only", "", "Run the programs whose names match this regex.")
SECONDS = flags.DEFINE_float(
    "seconds", 5, "Time spent timing each program under each allocator.", lower_bound=0
)
COLD_STARTS = flags.DEFINE_integer("cold_starts", 3, "Compilations per side.", lower_bound=1)
ALLOCATORS = flags.DEFINE_list(
    "allocators",
    list(allocators.DESCRIPTIONS),
    "`default` is the allocator as it comes, and `kept` makes glibc keep freed memory.",
)
JSON = flags.DEFINE_string("json", None, "Save the figures in this file too.")


def start(argv: Sequence[str]) -> Console:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Choose programs with --only.")
    if JSON.value is not None:
        file = Path(JSON.value)
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise app.UsageError(f"--json names no file that can be written: {JSON.value!r}")
    logging.getLogger("jax").setLevel(logging.WARNING)  # absl would show each absent backend
    return Console(width=None if sys.stdout.isatty() else 240, highlight=False, markup=False)


def chosen_names(names: Sequence[str]) -> list[str]:
    try:
        chosen = [name for name in names if re.search(ONLY.value, name)]
    except re.error as error:
        raise app.UsageError(f"--only is not a regular expression: {error}") from None
    if not chosen:
        raise app.UsageError(f"--only matches none of: {', '.join(names)}")
    return chosen


def chosen_allocators(console: Console) -> list[str]:
    known, asked = list(allocators.DESCRIPTIONS), ALLOCATORS.value
    if not asked or not set(asked) <= set(known):
        raise app.UsageError(f"--allocators takes one or both of {','.join(known)}, not {asked}.")
    chosen = [each for each in known if each in asked and allocators.is_available(each)]
    if not chosen:
        raise app.UsageError("Keeping freed memory needs glibc, and this system has another libc.")
    if len(chosen) < len(set(asked)):
        console.print("Times with freed memory kept are left out: this system's libc is not glibc.")
    return chosen


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores, "
        f"{platform.machine()}; device: {jax.devices()[0].device_kind}; "
        f"Python {platform.python_version()}, jax {jax.__version__}, jaxlib {jaxlib.__version__}"
    )


def legend(chosen: Sequence[str]) -> str:
    text = "Ratios are the baseline's figure over ours: above 1 is better."
    if allocators.KEPT in chosen:
        text += ' In the "kept" columns, glibc keeps freed memory on both sides.'
    return text


def timing_titles(chosen: Sequence[str]) -> list[str]:
    prefixes = ["" if each == allocators.DEFAULT else f"{each} " for each in chosen]
    return [prefix + title for prefix in prefixes for title in ("base ms", "ours ms", "speed")]


def timing_cells(row: Row) -> list[str]:
    cells = []
    for result in row.results.values():
        cells += [f"{1e3 * seconds:.2f}" for seconds in result.call_seconds[:2]]
        cells.append(f"{result.speed:.2f}")
    return cells


def finish(console: Console, rows: Mapping[str, Row], **other_figures: Any) -> int:
    """Save the figures and name the programs that failed. Returns the command's exit status."""
    if JSON.value:
        figures = {
            "machine": machine(),
            "jax": jax.__version__,
            "seconds": SECONDS.value,
            "cold_starts": COLD_STARTS.value,
            "programs": {name: _figures(row) for name, row in rows.items()},
            **other_figures,
        }
        Path(JSON.value).write_text(json.dumps(figures, indent=2) + "\n")
    failed = [name for name, row in rows.items() if row.failure]
    for name in failed:
        console.print(f"\n{name}: {rows[name].failure}", soft_wrap=True)
    if failed:
        console.print(f"\nFAILED: {', '.join(failed)}", soft_wrap=True)
    return 1 if failed else 0


def _figures(row: Row) -> dict[str, Any]:
    if row.crash:
        return {"failure": row.failure}
    first = asdict(row.first)
    kept_as_they_are = ("cold_start_seconds", "temporary_bytes", "unchecked_outputs", "rules")
    return {
        "call_seconds": {name: each.call_seconds for name, each in row.results.items()},
        "speed": {name: each.speed for name, each in row.results.items()},
        "cold_start": row.first.cold_start,
        "memory": row.first.memory,
        **{name: first[name] for name in kept_as_they_are},
        "error": row.error,
        "failure": row.failure,
    }
