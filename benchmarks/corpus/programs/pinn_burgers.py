"""One Adam step of a physics-informed network in Flax, for Burgers' equation on 2,048 points."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.case import Case
from benchmarks.corpus.training import training_case

POINTS, INITIAL_POINTS, VISCOSITY = 2048, 256, 0.01 / jnp.pi
TIME, SPACE = 0, 1  # the coordinates of a point


class Velocity(nn.Module):
    @nn.compact
    def __call__(self, point: Array) -> Array:
        hidden = point
        for _ in range(4):
            hidden = nn.tanh(nn.Dense(64)(hidden))
        return nn.Dense(1)(hidden)[0]


def residual(params: Any, point: Array) -> Array:
    velocity, slopes = jax.value_and_grad(Velocity().apply, argnums=1)(params, point)
    curvature = jax.hessian(Velocity().apply, argnums=1)(params, point)[SPACE, SPACE]
    return slopes[TIME] + velocity * slopes[SPACE] - VISCOSITY * curvature


def loss(params: Any, points: Array) -> Array:
    initial = points[:INITIAL_POINTS].at[:, TIME].set(0)
    predicted = jax.vmap(Velocity().apply, in_axes=(None, 0))(params, initial)
    initial_errors = predicted + jnp.sin(jnp.pi * initial[:, SPACE])
    residuals = jax.vmap(residual, in_axes=(None, 0))(params, points)
    return jnp.mean(residuals**2) + jnp.mean(initial_errors**2)


def build() -> Case:
    key = jax.random.PRNGKey(0)
    points = jax.random.uniform(key, (POINTS, 2), minval=-1)
    params = Velocity().init(key, points[0])
    return training_case(loss, optax.adam(1e-3), params, points)
