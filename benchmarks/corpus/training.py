"""The training steps that several programs share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.case import Case, function_case


def training_case(
    loss: Callable[..., Array], optimiser: optax.GradientTransformation, params: Any, *batch: Any
) -> Case:
    """One step, which returns the new parameters, the optimiser's new state and the loss."""

    def train_step(params: Any, state: Any, *batch: Any) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return function_case(train_step, params, optimiser.init(params), *batch)


def cifar_batch(size: int) -> tuple[Array, Array]:
    """Random images and labels in CIFAR-10's shapes."""
    random = np.random.default_rng(0)
    images = random.normal(size=(size, 32, 32, 3))
    labels = random.integers(0, 10, size)
    return jnp.asarray(images, jnp.float32), jnp.asarray(labels)
