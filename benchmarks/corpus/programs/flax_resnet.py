"""One step of SGD with momentum on ResNet-20 in Flax, with batch norm, on 16 CIFAR-sized images."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import optax
from jax import Array

from benchmarks.case import Case, cross_entropy, function_case
from benchmarks.corpus.training import cifar_batch

STAGES = ((16, 1), (32, 2), (64, 2))  # the width of each, and the stride of its first block
OPTIMISER = optax.sgd(0.1, momentum=0.9, nesterov=True)


class ResidualBlock(nn.Module):
    width: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, self.width, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=False, momentum=0.9)
        residual = conv((3, 3), strides=self.stride)(x)
        residual = nn.relu(norm()(residual))
        residual = norm()(conv((3, 3))(residual))
        if residual.shape != x.shape:
            x = norm()(conv((1, 1), strides=self.stride)(x))
        return nn.relu(x + residual)


class ResNet20(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(16, (3, 3), use_bias=False)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=False)(x))
        for width, first_stride in STAGES:
            for stride in (first_stride, 1, 1):
                x = ResidualBlock(width, stride)(x)
        return nn.Dense(10)(x.mean(axis=(1, 2)))


def loss(params: Any, statistics: Any, images: Array, labels: Array) -> tuple[Array, Any]:
    variables = {"params": params, "batch_stats": statistics}
    logits, changed = ResNet20().apply(variables, images, mutable=["batch_stats"])
    return cross_entropy(logits, labels).mean(), changed["batch_stats"]


def train_step(params: Any, statistics: Any, momentum: Any, images: Array, labels: Array) -> Any:
    with_gradients = jax.value_and_grad(loss, has_aux=True)
    (value, statistics), gradients = with_gradients(params, statistics, images, labels)
    updates, momentum = OPTIMISER.update(gradients, momentum, params)
    return optax.apply_updates(params, updates), statistics, momentum, value


def build() -> Case:
    images, labels = cifar_batch(16)
    variables = jax.jit(ResNet20().init)(jax.random.PRNGKey(0), images)
    params, statistics = variables["params"], variables["batch_stats"]
    return function_case(train_step, params, statistics, OPTIMISER.init(params), images, labels)
