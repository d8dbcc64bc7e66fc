"""The corpus's command, on programs that need none of its libraries."""

import json
import re

import pytest

from benchmarks import allocators
from tests.support import run_python


def corpus(*flags):
    programs = "--programs=tests.benchmarks.programs"
    command = ("-m", "benchmarks.corpus", programs, "--seconds=0", *flags)
    return run_python(*command, JAX_DISABLE_MOST_OPTIMIZATIONS="0")


@pytest.mark.slow
def test_it_prints_and_saves_the_figures(tmp_path):
    done = corpus("--only=pooling", f"--json={tmp_path / 'figures.json'}")
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    pooling = figures["programs"]["pooling"]
    available = [each for each in allocators.DESCRIPTIONS if allocators.is_available(each)]
    assert list(pooling["speed"]) == available
    for allocator in available:
        base, ours = pooling["call_seconds"][allocator]
        mean = figures["summary"]["speed"][allocator]["geometric_mean"]
        assert mean == pytest.approx(base / ours)
        assert f"{allocators.DESCRIPTIONS[allocator]}: geometric mean {mean:.2f}" in done.stdout
    base, ours = pooling["cold_start_seconds"]
    assert pooling["cold_start"] == base / ours
    assert pooling["rules"]
    assert all(re.search(rf"pooling .*{rule}", done.stdout) for rule in pooling["rules"])


@pytest.mark.slow
def test_a_program_that_fails_or_disagrees_is_named_and_there_is_no_mean():
    done = corpus("--only=faulty_pass|fickle", "--allocators=default")
    assert done.returncode == 1
    assert "PassSkippedWarning: a pass was skipped" in done.stdout
    assert "fickle: The results disagree: result['scaled'] is off by" in done.stdout
    assert done.stdout.endswith("FAILED: faulty_pass, fickle\n")
    assert "geometric mean" not in done.stdout


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--allocators=jemalloc", "one or both of default,kept"),
        ("--pytorch=no/such/python", "no Python that has torch"),
        ("--json=no/such/folder.json", "no file that can be written"),
    ],
)
@pytest.mark.slow
def test_bad_flags_are_refused_before_anything_runs(flag, message):
    done = corpus(flag)
    assert done.returncode == 1
    assert message in done.stderr
    assert "measurements" not in done.stderr
