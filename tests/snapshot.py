"""Writes the StableHLO of the benchmark's programs and of random ones, a file for each.

    python -m tests.snapshot FOLDER [PART_OF_A_NAME]

A change that means to alter no output proves it with `diff -r` of two such folders.
"""

import sys
from pathlib import Path

import pytest

import tracer
from benchmarks.comparisons import COMPARISONS
from tests.fuzz import test_random_programs as fuzz
from tests.support import fire_wherever_legal

SEEDS = 20


def benchmark_programs(wanted):
    for name, comparison in COMPARISONS.items():
        if wanted in name and "grad_cost" not in name:
            side = comparison.sides(with_enzyme=False)[1]
            yield name.replace("/", "."), side.compiled(), side.case.args


def random_programs(wanted):
    with pytest.MonkeyPatch.context() as patch:
        fire_wherever_legal(patch)
        for family in fuzz.FAMILIES:
            for seed in range(SEEDS if wanted in family.__name__ else 0):
                program = fuzz.Program(family, seed)
                fn = fuzz.with_gradient(program) if seed % 5 == 3 else program
                donated = range(len(program.args)) if family is fuzz.training.optimisers else ()
                compiled = tracer.compile(fn, donate_argnums=donated)
                yield f"{family.__name__}.{seed}", compiled, program.args


def write(folder, wanted=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for programs in (benchmark_programs, random_programs):
        for name, compiled, args in programs(wanted):
            Path(folder, f"{name}.mlir").write_text(compiled.lower(*args).as_text())


if __name__ == "__main__":
    write(*sys.argv[1:])
