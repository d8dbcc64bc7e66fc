"""How the time to compile a native kernel grows with the body of its loop."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import tracer

OPERATIONS, MOST_GROWTH = 2_000, 12
_PER_LINK = 5


def _seconds(operations: int, seed: int) -> float:
    """The links are wired at random, so that the body cannot be rolled up."""
    random = np.random.default_rng(seed)

    def step(_: Array, state: list[Array]) -> list[Array]:
        state = list(state)
        for to, left, right in random.integers(len(state), size=(operations // _PER_LINK, 3)):
            mixed = state[to] + state[left] @ state[right] * state[left]
            state[to] = mixed / lax.max(mixed, state[right])
        return state

    traced = jax.make_jaxpr(lambda state: lax.fori_loop(0, 100, step, state))
    state = [jnp.ones((4, 4))] * 8
    compiled = tracer.compile(jax.extend.core.jaxpr_as_fun(traced(state)))
    start = time.perf_counter()
    lowered = compiled.lower(*state)
    lowered.compile()
    seconds = time.perf_counter() - start
    assert "while" not in lowered.as_text(), "the loop did not become a kernel"
    return seconds


def compile_times() -> tuple[float, float]:
    """Seconds for a body of `OPERATIONS` operations, and for one ten times that size."""
    _seconds(OPERATIONS // 10, seed=0)  # loads LLVM
    return _seconds(OPERATIONS, seed=1), _seconds(10 * OPERATIONS, seed=2)
