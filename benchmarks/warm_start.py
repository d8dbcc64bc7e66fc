"""How much sooner a second process has its first result, with `tracer.enable_cache`.

`python -m benchmarks.warm_start` measures that with and without prefetching.
"""

import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import NamedTuple

import jax

import tracer
from benchmarks.case import Data
from benchmarks.dense import cold_start_12_layers
from tracer.jit.caching import stop_prefetching

LEAST_GAIN = 3


class Seconds(NamedTuple):
    call: float  # from the first call to its result
    process: float  # with Python's start, the imports and making the arguments


def start_times(turns: int, prefetch: bool = True) -> tuple[Seconds, Seconds]:
    """For a process that finds the cache empty, and for the next."""
    runs = []
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as cache:
            runs.append((_start(cache, prefetch), _start(cache, prefetch)))
    cold, warm = (Seconds(*map(median, zip(*x, strict=True))) for x in zip(*runs, strict=True))
    return cold, warm


def _start(cache: str, prefetch: bool) -> Seconds:
    started = time.time()
    command = [sys.executable, "-m", "benchmarks.warm_start", cache, str(prefetch)]
    printed = subprocess.check_output(command)
    called, finished = map(float, printed.split())
    return Seconds(finished - called, finished - started)


def _first_result(cache: str, prefetch: bool) -> None:
    tracer.enable_cache(cache)
    if not prefetch:
        stop_prefetching()
    case = cold_start_12_layers(Data(our_gradients=False))
    args, called = jax.block_until_ready(case.args), time.time()
    jax.block_until_ready(tracer.compile(case.fn, donate_argnums=0)(*args))
    print(called, time.time())


def _compare(turns: int = 3) -> None:
    for prefetch, how in ((True, "With"), (False, "Without")):
        cold, warm = start_times(turns, prefetch)
        print(f"{how} prefetching: {warm.call:.2f} s warm, {cold.call:.2f} s cold.")


if __name__ == "__main__":
    if sys.argv[1:]:
        _first_result(sys.argv[1], prefetch=sys.argv[2] == "True")
    else:
        _compare()
