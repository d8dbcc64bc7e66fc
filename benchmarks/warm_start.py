"""How much sooner a second process has its first result, with `tracer.enable_cache`."""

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

LEAST_GAIN = 3


class Seconds(NamedTuple):
    call: float  # from the first call to its result
    process: float  # with Python's start, the imports and making the arguments


def start_times(turns: int) -> tuple[Seconds, Seconds]:
    """For a process that finds the cache empty, and for the next."""
    runs = []
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as cache:
            runs.append((_start(cache), _start(cache)))
    cold, warm = (Seconds(*map(median, zip(*x, strict=True))) for x in zip(*runs, strict=True))
    return cold, warm


def _start(cache: str) -> Seconds:
    started = time.time()
    printed = subprocess.check_output([sys.executable, "-m", __name__, cache])
    called, finished = map(float, printed.split())
    return Seconds(finished - called, finished - started)


def _first_result(cache: str) -> None:
    tracer.enable_cache(cache)
    case = cold_start_12_layers(Data(our_gradients=False))
    args, called = jax.block_until_ready(case.args), time.time()
    jax.block_until_ready(tracer.compile(case.fn, donate_argnums=0)(*args))
    print(called, time.time())


if __name__ == "__main__":
    _first_result(sys.argv[1])
