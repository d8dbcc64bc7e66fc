"""Attention in blocks, as the libraries write it."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracer
from tests.support import assert_like_jit, fired, normal, reasons, with_constants


def by_hand(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def in_flax(q, k, v):
    dropout = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.1, "broadcast_dropout": False}
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0]), **dropout)


def in_equinox(*inputs):
    layer = eqx.nn.MultiheadAttention(2, 16, key=jax.random.key(0))
    return jax.vmap(layer)(*(x.reshape(*x.shape[:2], 16) for x in inputs))


def with_grouped_heads(q, k, v):
    return jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True)


def gradients_of(layer):
    return jax.grad(lambda *inputs: jnp.sin(layer(*inputs)).sum(), (0, 1, 2))


def inputs(length):
    return [normal(1, length, 2, 8, seed=seed) for seed in range(3)]


@pytest.fixture
def small_blocks(monkeypatch):
    with_constants(
        monkeypatch, least_attention_scores=2**16, least_attention_keys=256, scores_per_block=2**12
    )


@pytest.mark.parametrize("layer", [by_hand, in_flax, in_equinox, with_grouped_heads])
@pytest.mark.slow
def test_memory_grows_linearly(layer, small_blocks):
    step = assert_like_jit(gradients_of(layer), *inputs(263), rtol=1e-5)
    assert fired(step, *inputs(263)).count("block_attention") == 1
    short, long = (step.lower(*inputs(n)).compile().memory_analysis() for n in (1024, 4096))
    assert long.temp_size_in_bytes < 4.5 * short.temp_size_in_bytes


def test_layers_that_feed_each_other(small_blocks):
    step = assert_like_jit(
        gradients_of(lambda q, k, v: by_hand(k, by_hand(q, k, v), v)), *inputs(256), rtol=1e-5
    )
    assert fired(step, *inputs(256)).count("block_attention") == 2


def test_a_long_chain_of_work_on_the_scores(small_blocks):
    def attend(x):
        scores = x @ x.T
        for _ in range(700):
            scores = jnp.sin(scores)
        return jax.nn.softmax(scores) @ x

    x = normal(256, 8)
    assert "block_attention" in fired(tracer.compile(attend, disable_rewrites=["reroll_loop"]), x)


def test_it_declines_if_the_weights_are_returned(small_blocks):
    def with_weights(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights

    assert "as large as the scores is needed elsewhere" in reasons(with_weights, *inputs(256))


def test_short_sequences_are_left_alone():
    assert "block_attention" not in fired(tracer.compile(gradients_of(by_hand)), *inputs(256))


def masked(mask, fill=-jnp.inf, after=lambda weights: weights, bias=0.0):
    def layer(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias
        rows, columns = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
        weights = jax.nn.softmax(jnp.where(mask(rows, columns, k), scores, fill))
        return jnp.einsum("bhqk,bkhd->bqhd", after(weights), v)

    return layer


def past(rows, columns, k):
    return columns <= rows


def past_and_unpadded(rows, columns, k):
    return (rows >= columns) & ((k[0, :, 0, 0] > -1) | (columns == 0))


def skips_keys(layer, *args):
    """Whether some block of 64 queries has only the first 64 keys."""
    text = assert_like_jit(layer, *args, rtol=2e-5).lower(*args).as_text()
    assert "stablehlo.while" in text
    return "64x64xf32" in text


@pytest.mark.parametrize(
    "layer",
    [
        by_hand,
        pytest.param(in_flax, marks=pytest.mark.slow),
        pytest.param(with_grouped_heads, marks=pytest.mark.slow),
        pytest.param(
            masked(lambda rows, columns, k: ~(columns > rows), -1e9), marks=pytest.mark.slow
        ),
        masked(lambda rows, columns, k: (columns < rows + 1) & (rows - columns < 40)),
        masked(past_and_unpadded),
        pytest.param(
            masked(lambda rows, columns, k: (columns <= rows) & (columns > rows - 40), -1e9),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_causal_mask_saves_the_future(layer, small_blocks):
    assert skips_keys(gradients_of(layer), *inputs(256))


@pytest.mark.parametrize(
    "layer",
    [
        masked(lambda rows, columns, k: columns <= rows + 1),
        masked(lambda rows, columns, k: columns >= rows),
        masked(lambda rows, columns, k: (columns <= rows) | (columns == 200)),
        masked(past, fill=-3.0),
        masked(past, after=lambda weights: weights + 0.01),
        masked(past_and_unpadded, fill=-1e9),
        masked(lambda rows, columns, k: columns < rows, fill=-1e9),
    ],
)
def test_a_future_that_may_count_is_computed(layer, small_blocks):
    assert not skips_keys(layer, *inputs(256))


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
def test_scores_as_low_as_the_fill_still_share_with_the_future(fill, small_blocks):
    bias = jnp.zeros((256, 1)).at[3].set(np.finfo(np.float32).min if fill < -1e9 else 2 * fill)
    assert skips_keys(masked(past, fill, bias=bias), *inputs(256))


def test_a_mask_on_complex_weights(small_blocks):
    def waves(q, k):
        weights = jnp.tril(jnp.exp(1j * (q @ k.T)))
        return weights @ k.astype(weights.dtype), weights.sum(-1)

    args = normal(256, 8), normal(256, 8, seed=1)
    assert "block_attention" in fired(assert_like_jit(waves, *args, rtol=1e-5), *args)


def test_wide_heads_over_few_keys_are_left_alone():
    args = [jax.ShapeDtypeStruct((4, 512, 4, 128), np.float32)] * 3
    assert "4 keys for each feature" in reasons(gradients_of(by_hand), *args)
