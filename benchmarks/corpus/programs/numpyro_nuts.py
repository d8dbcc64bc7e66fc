"""Fifty draws of NumPyro's NUTS, after warm-up, from a regression with 85 groups and 919 rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.distributions import HalfNormal, Normal
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState

from benchmarks.case import Case, function_case

GROUPS, ROWS, WARM_UP, DRAWS = 85, 919, 150, 50
Table = tuple[Array, Array, Array]


def varying_slopes(group: Array, x: Array, y: Array) -> None:
    intercept_mean = numpyro.sample("intercept_mean", Normal(0, 5))
    slope_mean = numpyro.sample("slope_mean", Normal(0, 5))
    intercept_scale = numpyro.sample("intercept_scale", HalfNormal(1))
    slope_scale = numpyro.sample("slope_scale", HalfNormal(1))
    with numpyro.plate("groups", GROUPS):
        intercept = numpyro.sample("intercept", Normal(intercept_mean, intercept_scale))
        slope = numpyro.sample("slope", Normal(slope_mean, slope_scale))
    noise = numpyro.sample("noise", HalfNormal(1))
    with numpyro.plate("rows", ROWS):
        numpyro.sample("y", Normal(intercept[group] + slope[group] * x, noise), obs=y)


def synthetic_table() -> Table:
    random = np.random.default_rng(0)
    group = random.integers(0, GROUPS, ROWS)
    x = random.normal(size=ROWS)
    intercept = random.normal(1, 0.5, GROUPS)
    slope = random.normal(-0.5, 0.4, GROUPS)
    y = intercept[group] + slope[group] * x + random.normal(0, 0.7, ROWS)
    return jnp.asarray(group), jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32)


def build() -> Case:
    table, sampler = synthetic_table(), NUTS(varying_slopes)

    def chain(state: HMCState, table: Table, length: int = DRAWS) -> tuple[HMCState, Any]:
        def draw(state: HMCState, _: None) -> tuple[HMCState, Any]:
            state = sampler.sample(state, table, {})
            return state, state.z

        return jax.lax.scan(draw, state, length=length)

    state = sampler.init(jax.random.PRNGKey(0), WARM_UP, model_args=table, model_kwargs={})
    state, _ = jax.jit(chain, static_argnames="length")(state, table, length=WARM_UP)
    return function_case(chain, state, table)
