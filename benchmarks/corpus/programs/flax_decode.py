"""Sampling 32 tokens from a four-layer transformer, with Flax's own cache of keys and values."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.case import Case, function_case

VOCABULARY, WIDTH, CONTEXT, LAYERS, HEADS = 8000, 256, 256, 4, 4
NEW_TOKENS, TOP_K, TEMPERATURE = 32, 40, 0.8


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens: Array, positions: Array) -> Array:
        words = nn.Embed(VOCABULARY, WIDTH)
        x = words(tokens) + nn.Embed(CONTEXT, WIDTH)(positions)
        for _ in range(LAYERS):
            attention = nn.MultiHeadDotProductAttention(HEADS, decode=True)
            x += attention(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
            x += nn.Dense(WIDTH)(hidden)
        return words.attend(nn.LayerNorm()(x))


def sample(logits: Array, key: Array) -> Array:
    best_logits, best_tokens = jax.lax.top_k(logits, TOP_K)
    choice = jax.random.categorical(key, best_logits / TEMPERATURE)
    return jnp.take_along_axis(best_tokens, choice[:, None], axis=1)


def generate(params: Any, cache: Any, first_token: Array, key: Array) -> Array:
    def next_token(carry: tuple[Any, Array], step: tuple[Array, Array]) -> tuple[Any, Array]:
        cache, token = carry
        position, key = step
        variables = {"params": params, "cache": cache}
        logits, changed = Decoder().apply(variables, token, position[None], mutable=["cache"])
        token = sample(logits[:, -1], key)
        return (changed["cache"], token), token[:, 0]

    steps = (jnp.arange(NEW_TOKENS), jax.random.split(key, NEW_TOKENS))
    return jax.lax.scan(next_token, (cache, first_token), steps)[1]


def build() -> Case:
    key = jax.random.PRNGKey(0)
    full_context = jnp.zeros((1, CONTEXT), jnp.int32)  # its length sizes the cache
    variables = jax.jit(Decoder().init)(key, full_context, jnp.arange(CONTEXT))
    first_token = jnp.ones((1, 1), jnp.int32)
    return function_case(generate, variables["params"], variables["cache"], first_token, key)
