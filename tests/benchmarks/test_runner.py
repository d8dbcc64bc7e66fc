"""Worker processes, their allocators, and the executables that pass between them."""

import os
import platform

import jax
import jax.numpy as jnp
import pytest

import tracer
from benchmarks import allocators
from benchmarks.case import function_case
from benchmarks.job import Job
from benchmarks.measure import Side, compile_sides, time_sides
from benchmarks.runner import run
from tests.support import ROOT


def measure_program(name, job):
    """This module is the workers' suite. It reports what it sees in place of the rules."""
    if name == "dying":
        os._exit(3)
    case = function_case(jnp.tanh, jnp.ones(4))
    sides = [Side(compiler, case) for compiler in (jax.jit, tracer.compile)]
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    compile_sides(name, sides, job)
    seen = {
        "cache hits": events.count("/jax/compilation_cache/cache_hits"),
        "arenas": os.environ.get("MALLOC_ARENA_MAX"),
    }
    return time_sides(sides, job.seconds, error=0.0, rules=seen)


@pytest.mark.skipif(not allocators.is_available("kept"), reason="needs glibc")
@pytest.mark.slow
def test_only_the_second_allocator_reuses_executables_and_a_death_costs_one_row(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("MALLOC_ARENA_MAX", "7")
    job = Job(__name__, seconds=0, cold_starts=2)
    rows = run(job, [["dying", "tanh"]], ["default", "kept"])
    assert "status 3" in rows["dying"].failure
    assert not rows["tanh"].failure
    default, kept = rows["tanh"].results.values()
    assert default.rules == {"cache hits": 0, "arenas": None}
    assert kept.rules == {"cache hits": 2, "arenas": "1"}


def test_memory_can_be_kept_only_under_glibc(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("musl", "1"))
    assert allocators.is_available("default")
    assert not allocators.is_available("kept")
