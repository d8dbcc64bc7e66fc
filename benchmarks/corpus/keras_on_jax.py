"""Keras with its JAX backend, which has to be chosen before Keras is imported."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax.numpy as jnp
import keras
import numpy as np

from benchmarks.case import Case, function_case

__all__ = ["fit_step_case", "keras"]


def fit_step_case(model: keras.Model, inputs: np.ndarray, targets: np.ndarray) -> Case:
    """The step that `model.fit` compiles, on the state that it would start from."""
    batch = (jnp.asarray(inputs), jnp.asarray(targets))
    # The optimiser, the loss and the metrics make their variables when they are first used.
    predictions = jnp.full((len(inputs), *model.output_shape[1:]), 0.5)
    model.compute_loss(*batch, predictions)
    model.compute_metrics(*batch, predictions)
    model.reset_metrics()
    model.optimizer.build(model.trainable_variables)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in groups)
    return function_case(model.train_step, state, batch)
