"""Training steps whose losses have flat places, in which `tracer.grad` has the most to do."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.case import Builder, Case, Data, adam_case, cross_entropy


def _layers(data: Data, *widths: int) -> list[tuple[Array, Array]]:
    pairs = pairwise(widths)
    return [(data.normal(a, b, scale=a**-0.5), data.normal(b, scale=0.1)) for a, b in pairs]


def _perceptron(layers: Any, x: Array, activation: Callable[[Array], Array]) -> Array:
    for matrix, bias in layers[:-1]:
        x = activation(x @ matrix + bias)
    return x @ layers[-1][0] + layers[-1][1]


def clipped_policy(data: Data) -> Case:
    def loss(layers: Any, seen: Array, action: Array, before: Array, advantage: Array) -> Array:
        mean = _perceptron(layers, seen, jnp.tanh)
        ratio = jnp.exp(-0.5 * jnp.square(action - mean).sum(1) - before)
        return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()

    action = data.normal(2048, 6)
    batch = data.normal(2048, 32), action, -0.5 * jnp.square(action).sum(1), data.normal(2048)
    return adam_case(data, loss, _layers(data, 32, 64, 64, 6), *batch)


def left_to_right_hmm(data: Data) -> Case:
    states = 32
    allowed = np.eye(states, dtype=bool) | np.eye(states, k=1, dtype=bool)

    def loss(params: Any, seen: Array) -> Array:
        moves = jax.nn.log_softmax(jnp.where(allowed, params["moves"], -1e4))
        scores = _perceptron(params["emissions"], seen, jnp.tanh)

        def step(alpha: Array, score: Array) -> tuple[Array, None]:
            return jax.nn.logsumexp(alpha[:, :, None] + moves, 1) + score, None

        return -jax.nn.logsumexp(lax.scan(step, scores[0], scores[1:])[0], 1).mean()

    params = {"moves": data.normal(states, states), "emissions": _layers(data, 16, states)}
    return adam_case(data, loss, params, data.normal(100, 16, 16))


def mlp_with_norms(data: Data) -> Case:
    def activation(x: Array) -> Array:
        return jax.nn.relu(x / jnp.linalg.norm(x, axis=1, keepdims=True))

    def loss(layers: Any, x: Array, labels: Array) -> Array:
        return cross_entropy(_perceptron(layers, x, activation), labels).mean()

    layers = _layers(data, 256, 256, 256, 256, 10)
    return adam_case(data, loss, layers, data.normal(512, 256), data.integers(10, 512))


def cnn_behind_root(data: Data) -> Case:
    def loss(params: Any, x: Array, labels: Array) -> Array:
        x = jnp.sqrt(x * params["gain"])
        for kernel in params["kernels"]:
            layouts = ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(
                lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layouts)
            )
        return cross_entropy(_perceptron(params["head"], x.mean((1, 2)), jnp.tanh), labels).mean()

    kernels = [data.normal(3, 3, width, 16, scale=0.1) for width in (3, 16, 16)]
    params = {"gain": jnp.ones(3), "kernels": kernels, "head": _layers(data, 16, 10)}
    images = jnp.abs(data.normal(32, 32, 32, 3)) + 0.1
    return adam_case(data, loss, params, images, data.integers(10, 32))


FLAT_LOSSES: dict[str, Builder] = {
    each.__name__: each
    for each in (clipped_policy, left_to_right_hmm, mlp_with_norms, cnn_behind_root)
}
