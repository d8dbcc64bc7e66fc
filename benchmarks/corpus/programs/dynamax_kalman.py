"""Dynamax's Kalman smoother over 2,000 steps, with four hidden and two observed dimensions."""

import jax
from dynamax.linear_gaussian_ssm import LinearGaussianSSM

from benchmarks.case import Case, function_case

STEPS = 2000


def build() -> Case:
    model = LinearGaussianSSM(state_dim=4, emission_dim=2)
    params, _ = model.initialize(jax.random.PRNGKey(0))
    emissions = jax.random.normal(jax.random.PRNGKey(1), (STEPS, model.emission_dim))
    return function_case(model.smoother, params, emissions)
