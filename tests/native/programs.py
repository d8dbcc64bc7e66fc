"""A program that goes native at its own size."""

import jax.numpy as jnp
import numpy as np
from jax import lax

OBSERVATIONS = np.random.default_rng(0).standard_normal((100, 2)).astype(np.float32)


def filtering(ys, on_each_step=lambda covariance: covariance):
    """The means that a Kalman filter finds."""
    moving, seeing = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def step(state, y):
        mean, covariance = moving @ state[0], moving @ state[1] @ moving.T + jnp.eye(4)
        spread = seeing @ covariance @ seeing.T + jnp.eye(2)
        gain = jnp.linalg.solve(spread, seeing @ covariance).T
        mean += gain @ (y - seeing @ mean)
        return (mean, on_each_step(covariance - gain @ spread @ gain.T)), mean

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), ys)[1]


def kernels_in(stablehlo):
    return stablehlo.count("@tracer_native(")
