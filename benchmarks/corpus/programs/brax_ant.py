"""One step of 32 of Brax's ants, simulated in generalised coordinates."""

import jax
from brax import envs

from benchmarks.case import Case, function_case

ANTS = 32


def build() -> Case:
    ant = envs.get_environment("ant", backend="generalized")
    reset = jax.jit(jax.vmap(ant.reset))
    states = reset(jax.random.split(jax.random.PRNGKey(0), ANTS))
    torques = jax.random.uniform(jax.random.PRNGKey(1), (ANTS, ant.action_size), minval=-1)
    return function_case(jax.vmap(ant.step), states, torques)
