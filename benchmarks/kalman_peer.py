"""A Kalman filter as one writes it for JAX, against the same filter as one writes it for Numba.

The Numba form is the quick one: plain loops over buffers that are allocated once. With `@` and
`np.linalg.solve` it would allocate and call LAPACK on every step.
"""

import time
from statistics import median

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import Array, lax

import tracer

STEPS, HIDDEN, SEEN = 2000, 4, 2
MOST_SLOWDOWN = 1.2


def in_jax(moving: Array, seeing: Array, drift: Array, noise: Array, ys: Array) -> Array:
    def step(state: tuple[Array, Array], y: Array) -> tuple[tuple[Array, Array], Array]:
        mean, covariance = moving @ state[0], moving @ state[1] @ moving.T + drift
        cross = seeing @ covariance
        gain = jnp.linalg.solve(cross @ seeing.T + noise, cross).T
        mean += gain @ (y - seeing @ mean)
        return (mean, covariance - gain @ cross), mean

    return lax.scan(step, (jnp.zeros(len(moving)), jnp.eye(len(moving))), ys)[1]


@numba.njit(inline="always")
def _product(left: np.ndarray, right: np.ndarray, start: np.ndarray, out: np.ndarray) -> None:
    for i in range(left.shape[0]):
        for j in range(right.shape[1]):
            total = start[i, j]
            for k in range(left.shape[1]):
                total += left[i, k] * right[k, j]
            out[i, j] = total


@numba.njit(inline="always")
def _solve_in_place(matrix: np.ndarray, right: np.ndarray) -> None:
    """Gauss-Jordan. The matrix is positive definite, so it needs no pivoting."""
    for k in range(len(matrix)):
        scale = np.float32(1) / matrix[k, k]
        for side in (matrix, right):
            for j in range(side.shape[1]):
                side[k, j] *= scale
        for i in range(len(matrix)):
            factor = matrix[i, k]
            for side in (matrix, right):
                for j in range(side.shape[1] if i != k else 0):
                    side[i, j] -= factor * side[k, j]


@numba.njit(fastmath=True, error_model="numpy")
def in_numba(
    moving: np.ndarray, seeing: np.ndarray, drift: np.ndarray, noise: np.ndarray, ys: np.ndarray
) -> np.ndarray:
    seen, hidden = seeing.shape
    zeros, half = np.zeros((hidden, hidden), np.float32), np.empty_like(moving)
    cross, gain, spread = np.empty_like(seeing), np.empty_like(seeing), np.empty_like(noise)
    mean, predicted = np.zeros((hidden, 1), np.float32), np.empty((hidden, 1), np.float32)
    covariance = np.eye(hidden, dtype=np.float32)
    means = np.empty((len(ys), hidden), np.float32)
    for step in range(len(ys)):
        _product(moving, mean, zeros, predicted)
        _product(moving, covariance, zeros, half)
        _product(half, moving.T, drift, covariance)
        _product(seeing, covariance, zeros, cross)
        _product(seeing, covariance, zeros, gain)
        _product(cross, seeing.T, noise, spread)
        _solve_in_place(spread, gain)
        for i in range(hidden):
            mean[i, 0] = predicted[i, 0]
        for k in range(seen):
            surprise = ys[step, k]
            for i in range(hidden):
                surprise -= seeing[k, i] * predicted[i, 0]
            for i in range(hidden):
                mean[i, 0] += gain[k, i] * surprise
                for j in range(hidden):
                    covariance[i, j] -= gain[k, i] * cross[k, j]
        for i in range(hidden):
            means[step, i] = mean[i, 0]
    return means


def times(turns: int = 50) -> dict[str, float]:
    """Median seconds per call under `jax.jit`, under tracer and in Numba, taking turns."""
    random = np.random.default_rng(0)
    moving = 0.9 * np.linalg.qr(random.standard_normal((HIDDEN, HIDDEN)))[0]
    seeing, ys = random.standard_normal((SEEN, HIDDEN)), random.standard_normal((STEPS, SEEN))
    arrays = [np.float32(x) for x in (moving, seeing, 0.1 * np.eye(HIDDEN), np.eye(SEEN), ys)]
    on_device, plain, ours = jax.device_put(arrays), jax.jit(in_jax), tracer.compile(in_jax)
    calls = {
        "jit": lambda: plain(*on_device).block_until_ready(),
        "ours": lambda: ours(*on_device).block_until_ready(),
        "numba": lambda: in_numba(*arrays),
    }
    taken: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        np.testing.assert_allclose(call(), calls["jit"](), atol=1e-4)
    for _ in range(turns):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            taken[name].append(time.perf_counter() - start)
    return {name: median(seconds) for name, seconds in taken.items()}
