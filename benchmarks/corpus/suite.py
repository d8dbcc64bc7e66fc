"""Measures one program of the corpus."""

import importlib
from collections import Counter

import jax

import tracer
from benchmarks.case import Case
from benchmarks.corpus.agreement import compare
from benchmarks.corpus.pytorch_peer import turns_of
from benchmarks.job import Job, Result
from benchmarks.measure import Side, compile_sides, time_sides

_UNOPTIMISED = "jax_disable_most_optimizations"


def measure_program(name: str, job: Job) -> Result:
    case = _build(f"{job.settings['programs']}.{name}")
    base, ours = sides = [Side(compiler, case) for compiler in (jax.jit, tracer.compile)]
    # This comes first so that neither cold start pays for what a library does on its first trace.
    fired = tracer.explain(ours.compiled(), *case.args).rewrites if job.cold_starts else []
    rules = dict(Counter(each.rule for each in fired))
    compile_sides(name, sides, job)
    agreement = compare(base.executable, case.args, ours.executable(*case.args))
    with turns_of(name, job.settings["pytorch"]) as peers:
        return time_sides(sides, job.seconds, peers=peers, rules=rules, **agreement._asdict())


def _build(module: str) -> Case:
    """The code that makes the arguments runs once, and optimising it would take far longer."""
    before = jax.config.read(_UNOPTIMISED)
    jax.config.update(_UNOPTIMISED, True)
    try:
        return importlib.import_module(module).build()
    finally:
        jax.config.update(_UNOPTIMISED, before)
