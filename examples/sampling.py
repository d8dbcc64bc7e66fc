"""Samples a Bayesian logistic regression with Hamiltonian Monte Carlo, as one native kernel.

The model tells two species of iris apart by four measurements of the flower. The data are
Anderson's, published by Fisher in 1936, as scikit-learn bundles them.
"""

import logging
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array, lax
from sklearn.datasets import load_iris

import tracer

DRAWS = flags.DEFINE_integer("draws", 5000, "Draws from the posterior.", lower_bound=10)
LEAPS, STEP_SIZE, PRIOR_SCALE = 20, 0.07, 2.5


def sample(key: Array, features: Array, labels: Array) -> Array:
    def energy(weights: Array) -> Array:
        logits = features @ weights
        prior = 0.5 * ((weights / PRIOR_SCALE) ** 2).sum()
        return prior + (jax.nn.softplus(logits) - labels * logits).sum()

    def leap(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, momentum = state
        weights += 0.5 * STEP_SIZE * momentum
        momentum -= STEP_SIZE * jax.grad(energy)(weights)
        return weights + 0.5 * STEP_SIZE * momentum, momentum

    def draw(weights: Array, key: Array) -> tuple[Array, Array]:
        for_momentum, for_verdict = jax.random.split(key)
        momentum = jax.random.normal(for_momentum, weights.shape)
        proposal, final = lax.fori_loop(0, LEAPS, leap, (weights, momentum))
        change = energy(weights) - energy(proposal) + 0.5 * (momentum @ momentum - final @ final)
        weights = jnp.where(jnp.log(jax.random.uniform(for_verdict)) < change, proposal, weights)
        return weights, weights

    return lax.scan(draw, jnp.zeros(features.shape[1]), jax.random.split(key, DRAWS.value))[1]


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    logging.getLogger("jax").setLevel(logging.WARNING)  # absl would show each absent backend
    iris = load_iris()
    measured, labels = iris.data[iris.target > 0], iris.target[iris.target > 0] == 2
    standard = (measured - measured.mean(0)) / measured.std(0)
    features = np.column_stack([standard, np.ones(len(standard))])
    args = jax.random.key(0), jnp.asarray(features), jnp.asarray(labels, float)

    print(tracer.explain(sample, *args))
    print(f"\nPosterior means of the weights of {', '.join(iris.feature_names)} and the intercept:")
    for name, compiler in [("jax.jit", jax.jit), ("tracer.compile", tracer.compile)]:
        compiled = compiler(sample)
        compiled(*args).block_until_ready()
        start = time.perf_counter()
        draws = np.asarray(compiled(*args))
        seconds = time.perf_counter() - start
        means = " ".join(f"{mean:5.2f}" for mean in draws[len(draws) // 10 :].mean(0))
        print(f"  {name:14}  {means}  in {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    app.run(main)
