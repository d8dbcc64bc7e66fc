"""How the time that our own passes take grows with the graph."""

import gc
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import tracer
from tracer.compiler.options import Options
from tracer.compiler.planning import plan

OPERATIONS, MOST_SECONDS, MOST_GROWTH = 10_000, 2, 12


def _layers(count: int) -> tuple[Callable[..., Any], Any]:
    """Each has weights of its own, so that none can be rolled up, and rules fire in all."""

    def loss(weights: list[Array], x: Array) -> Array:
        for each in weights:
            x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
            x = x + jax.nn.softmax(x @ each)
        return x.sum()

    matrix, batch = (jax.ShapeDtypeStruct(x, jnp.float32) for x in ((128, 128), (8, 64, 128)))
    return jax.grad(loss), ([matrix] * count, batch)


def pass_times(turns: int = 3) -> tuple[float, float]:
    """Seconds for a graph of `OPERATIONS` operations, and for one ten times that size."""
    fn, args = _layers(10)
    layers = 10 * OPERATIONS // tracer.capture(fn, *args).expanded_size + 1
    graphs = [tracer.capture(fn, *args) for fn, args in map(_layers, (layers, 10 * layers))]
    times: list[list[float]] = [[], []]
    for _ in range(turns):
        for graph, taken in zip(graphs, times, strict=True):
            gc.collect()
            start = time.perf_counter()
            plan(graph, graph.target, Options())
            taken.append(time.perf_counter() - start)
    return median(times[0]), median(times[1])
