"""Interleaved measurements: the two sides take turns, so that drift in the machine hits both.

What is timed is the executable that each side's cold start made, so nothing is compiled twice.
`call_overhead` times what a call through `tracer.compile` adds to that.
"""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp

import tracer
from benchmarks.caches import use_cache
from benchmarks.case import Case
from benchmarks.job import Job, Result

_TURN_SECONDS = 0.05
_MIN_TURNS = 5


@dataclass
class Side:
    """One compiler's work on one program."""

    compiler: Callable[..., Any]
    case: Case
    executable: Any = None
    cold_starts: list[float] = field(default_factory=list)

    def compiled(self) -> Any:
        return self.compiler(self.case.fn, donate_argnums=(0,) if self.case.donate else ())

    def compile(self) -> None:
        self.executable = self.compiled().lower(*self.case.args).compile()

    def caller(self) -> Callable[[], Any]:
        args = list(self.case.args)
        if self.case.donate:
            args[0] = jax.tree.map(jnp.copy, args[0])

        def call() -> Any:
            result = jax.block_until_ready(self.executable(*args))
            if self.case.step:
                args[0] = result
            return result

        return call


def compile_sides(name: str, sides: Sequence[Side], job: Job) -> None:
    """Give each side its executable, and time as many cold starts as the job asks for.

    Each side has a cache of its own: where no rule fires, it would find the other's executable.
    Only the last cold start fills it, which adds a few percent to that one on either side.
    """
    numbered = list(enumerate(sides))
    if not job.cold_starts:
        for index, side in numbered:
            use_cache(job.cache, name, str(index))
            side.compile()
    for turn in range(job.cold_starts):
        cache = job.cache if turn == job.cold_starts - 1 else None
        for index, side in numbered[:: -1 if turn % 2 else 1]:
            use_cache(cache, name, str(index))
            _start_cold(side)
    use_cache(job.cache)


def time_sides(
    sides: Sequence[Side],
    seconds: float,
    error: float,
    peers: Sequence[Callable[[], list[float]]] = (),
    **findings: Any,
) -> Result:
    """Each of `peers` times a turn of its own. Their figures follow those of the sides."""
    players = [*(partial(_take_turn, side.caller()) for side in sides), *peers]
    runs: list[list[float]] = [[] for _ in players]
    deadline, turns = time.perf_counter() + seconds, 0
    while turns < _MIN_TURNS or time.perf_counter() < deadline:
        for take_turn, taken in zip(players, runs, strict=True):
            taken += take_turn()
        turns += 1
    return Result(
        call_seconds=[median(taken) for taken in runs],
        cold_start_seconds=[median(side.cold_starts) for side in sides if side.cold_starts],
        temporary_bytes=[side.executable.memory_analysis().temp_size_in_bytes for side in sides],
        error=error,
        **findings,
    )


def warm_up_compilers() -> None:
    """Pay for what only a process's first compilation needs, which would count against one side."""

    def loss(x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ x), None), x, length=2)[0].sum()

    for compiler in (jax.jit, tracer.compile):
        compiler(jax.grad(loss)).lower(jax.ShapeDtypeStruct((4, 4), jnp.float32)).compile()


def call_overhead(turns: int = 200, calls: int = 500) -> tuple[float, float]:
    """Seconds per call of a tiny function under `jax.jit`, and how many more under ours."""
    x = jnp.ones(4)
    functions = [compiler(lambda x: x + 1) for compiler in (jax.jit, tracer.compile)]
    times: list[list[float]] = [[], []]
    for _ in range(turns):
        for fn, taken in zip(functions, times, strict=True):
            fn(x).block_until_ready()
            start = time.perf_counter()
            for _ in range(calls):
                fn(x)
            taken.append((time.perf_counter() - start) / calls)
    return median(times[0]), median(ours - jit for jit, ours in zip(*times, strict=True))


def _start_cold(side: Side) -> None:
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    side.compile()
    side.cold_starts.append(time.perf_counter() - start)


def _take_turn(call: Callable[[], Any]) -> list[float]:
    call()  # XLA frees temporaries after it reports completion: this call pays for the other side
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
