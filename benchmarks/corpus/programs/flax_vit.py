"""One AdamW step of a vision transformer in Flax, with dropout, on 16 CIFAR-sized images."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.case import Case, cross_entropy
from benchmarks.corpus.training import cifar_batch, training_case

WIDTH, LAYERS, HEADS, PATCH, DROPOUT = 192, 4, 3, (4, 4), 0.1


class EncoderLayer(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        dropout = nn.Dropout(DROPOUT, deterministic=False)
        attend = nn.MultiHeadDotProductAttention(HEADS, dropout_rate=DROPOUT, deterministic=False)
        x += dropout(attend(nn.LayerNorm()(x)))
        hidden = dropout(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return x + dropout(nn.Dense(WIDTH)(hidden))


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        batch = len(images)
        patches = nn.Conv(WIDTH, PATCH, strides=PATCH, padding="VALID")(images)
        patches = patches.reshape(batch, -1, WIDTH)
        class_token = self.param("class_token", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(class_token, (batch, 1, 1)), patches], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(LAYERS):
            x = EncoderLayer()(x)
        return nn.Dense(10)(nn.LayerNorm()(x)[:, 0])


def loss(params: Any, images: Array, labels: Array, key: Array) -> Array:
    logits = VisionTransformer().apply(params, images, rngs={"dropout": key})
    return cross_entropy(logits, labels).mean()


def build() -> Case:
    key = jax.random.PRNGKey(0)
    images, labels = cifar_batch(16)
    params = jax.jit(VisionTransformer().init)(key, images)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    return training_case(loss, optimiser, params, images, labels, key)
