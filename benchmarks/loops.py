"""Loops and batches of operations so small that starting each one costs more than its work."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.case import Case, Data, function_case, program


def _definite(data: Data, batch: int, size: int) -> Array:
    roots = data.normal(batch, size, size)
    return roots @ roots.mT / size + jnp.eye(size)


@program(speed=20, cold_start=0.5)
def solve_3x3(data: Data) -> Case:
    return function_case(jnp.linalg.solve, _definite(data, 50_000, 3), data.normal(50_000, 3, 1))


@program(speed=5, cold_start=0.5)
def solve_6x6(data: Data) -> Case:
    return function_case(jnp.linalg.solve, _definite(data, 20_000, 6), data.normal(20_000, 6, 1))


@program(speed=20 if jax.__version_info__ >= (0, 12) else 5, cold_start=0.5)
def cholesky_3x3(data: Data) -> Case:
    return function_case(jnp.linalg.cholesky, _definite(data, 50_000, 3))


@program(speed=1.3 if jax.__version_info__ >= (0, 12) else 20, cold_start=0.5)
def scan_of_scalars(data: Data) -> Case:
    def loss(rates: list[Array], inputs: Array) -> Array:
        def step(cells: list[Array], x: Array) -> tuple[list[Array], None]:
            return [jnp.tanh(c * rate + x) for c, rate in zip(cells, rates, strict=True)], None

        cells, _ = lax.scan(step, [jnp.zeros(())] * len(rates), inputs)
        return sum(cells)

    rates = list(0.9 + data.normal(40, scale=0.01))
    return function_case(data.grad(loss), rates, data.normal(600, scale=0.1))


@program(speed=3, cold_start=0.5)
def gamma_samples(data: Data) -> Case:
    return function_case(jax.random.gamma, jax.random.key(0), jnp.exp(data.normal(50_000)))
