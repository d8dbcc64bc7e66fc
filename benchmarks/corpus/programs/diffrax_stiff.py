"""Robertson's stiff reactions, solved implicitly by Diffrax for 32 sets of rates, in float64."""

import diffrax
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.case import Case, function_case

RATES = (0.04, 3e7, 1e4)
SAVED_TIMES = (0, 1e-4, 1e-3, 1e-2, 1e-1, 1, 10, 100)


def reactions(time: Array, amounts: Array, rates: Array) -> Array:
    slow = rates[0] * amounts[0]
    fastest = rates[1] * amounts[1] ** 2
    fast = rates[2] * amounts[1] * amounts[2]
    return jnp.stack([-slow + fast, slow - fastest - fast, fastest])


def amounts_over_time(rates: Array) -> Array:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(reactions),
        diffrax.Kvaerno5(),
        t0=0.0,
        t1=100.0,
        dt0=2e-4,
        y0=jnp.array([1.0, 0.0, 0.0]),
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.array(SAVED_TIMES)),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
    )
    return solution.ys


def build() -> Case:
    jax.config.update("jax_enable_x64", True)  # for good: the process runs no other program
    rates = jnp.outer(jnp.linspace(0.8, 1.2, 32), jnp.array(RATES))
    return function_case(jax.vmap(amounts_over_time), rates)
