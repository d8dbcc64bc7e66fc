"""One training step of a neural ODE in Diffrax, fitted to 32 circular paths of 100 points."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.case import Case
from benchmarks.corpus.training import training_case

PATHS, POINTS = 32, 100


def build() -> Case:
    key = jax.random.PRNGKey(0)
    times = jnp.linspace(0, 10, POINTS)
    angles = times + jax.random.uniform(key, (PATHS, 1), maxval=6.28)
    paths = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    network = eqx.nn.MLP(
        in_size=2,
        out_size=2,
        width_size=64,
        depth=2,
        activation=jax.nn.softplus,
        final_activation=jnp.tanh,
        key=key,
    )
    params, structure = eqx.partition(network, eqx.is_array)

    def velocity(time: Array, position: Array, params: eqx.nn.MLP) -> Array:
        return eqx.combine(params, structure)(position)

    def path_from(params: eqx.nn.MLP, start: Array) -> Array:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(velocity),
            diffrax.Tsit5(),
            t0=times[0],
            t1=times[-1],
            dt0=times[1] - times[0],
            y0=start,
            args=params,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
        )
        return solution.ys

    def loss(params: eqx.nn.MLP, paths: Array) -> Array:
        predicted = jax.vmap(path_from, in_axes=(None, 0))(params, paths[:, 0])
        return jnp.mean((predicted - paths) ** 2)

    return training_case(loss, optax.adabelief(3e-3), params, paths)
