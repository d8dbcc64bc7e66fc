"""The rules for a language model's head, its loss, and the gradients of softmax and variance."""

import math
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import ShapeDtypeStruct, lax
from jax.experimental import io_callback
from jax.sharding import Mesh, PartitionSpec

import tracer
from tests.support import (
    assert_like_jit,
    assert_reason,
    fired,
    normal,
    reasons,
    with_constants,
)
from tracer.compiler.options import Options
from tracer.compiler.planning import plan

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
BATCH, LENGTH, WIDTH, CLASSES = 4, 8, 4, 48
W, H = normal(WIDTH, CLASSES), normal(BATCH, LENGTH, WIDTH, seed=1)
LABELS = jnp.asarray(np.random.default_rng(0).integers(CLASSES, size=(BATCH, LENGTH)))


@pytest.fixture
def small_heads(monkeypatch):
    # Real logits are too large to stack again.
    with_constants(monkeypatch, tokens_per_chunk=4, least_logits=0, cache_bytes=0)


def largest(step, *args):
    """The number of elements in the largest array that XLA is given."""
    shapes = re.findall(r"tensor<((?:\d+x)+)", step.lower(*args).as_text())
    return max(math.prod(map(int, each[:-1].split("x"))) for each in shapes)


def masked(logits, labels):
    return (cross_entropy(logits, labels) * (labels > 9)).sum() / (labels > 9).sum()


def smoothed(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels - 5, logits.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(logits, targets).mean()


def shifted(logits, labels):
    return cross_entropy(logits[:, :-1].reshape(-1, logits.shape[-1]), labels[:, 1:].ravel()).mean()


def taken(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def weights_first(w, h):
    return jax.vmap(jax.vmap(lambda token: w.T @ token + w[0]))(h)


def training(loss, head=lambda w, h: h @ w, differentiate=jax.value_and_grad):
    def with_accuracy(w, h, labels):
        return loss(logits := head(w, h), labels), (logits.argmax(-1) == labels).mean()

    return differentiate(with_accuracy, (0, 1), has_aux=True)


def distilled(w, h, _):
    return optax.softmax_cross_entropy(h @ w, jax.nn.softmax(jnp.sin(h) @ lax.stop_gradient(w)))


def in_a_shard_map(w, h, labels):
    whole, split = PartitionSpec(), PartitionSpec("batch")
    step = jax.value_and_grad(lambda w, h, labels: lax.pmean(taken(h @ w, labels), "batch"))
    mesh = Mesh(jax.devices()[:1], ("batch",))
    return jax.shard_map(step, mesh=mesh, in_specs=(whole, split, split), out_specs=whole)(
        w, h, labels
    )


CHUNKED = {
    "masked, under tracer.grad": training(masked, differentiate=tracer.value_and_grad),
    "smoothed labels": training(smoothed),
    "shifted, with the weights first": training(shifted, weights_first),
    "a teacher's logits": jax.grad(lambda *args: distilled(*args).sum()),
    "in a shard_map": in_a_shard_map,
}


@pytest.mark.parametrize("name", CHUNKED)
def test_no_array_holds_all_the_logits(name, small_heads):
    fn, logits = CHUNKED[name], LABELS.size * CLASSES
    step = assert_like_jit(fn, W, H, LABELS, rtol=1e-5)
    assert largest(step, W, H, LABELS) <= logits // 4


@pytest.mark.parametrize("head", [jnp.matmul, lambda h, w: weights_first(w, h)])
def test_a_long_batch_of_16_bit_logits_is_chunked(head):
    w, h = (ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((64, 8000), (64, 2048, 64)))
    step = jax.grad(lambda w, h, labels: cross_entropy(head(h, w), labels).mean())
    with jax.numpy_dtype_promotion("strict"):
        assert "chunk_head" in fired(step, w, h, ShapeDtypeStruct((64, 2048), np.int32))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_chunks_of_a_wide_head_are_not_stacked_again(dtype):
    tokens = 17 * 64  # so the chunks are as small as they may be
    w, h = (ShapeDtypeStruct(shape, dtype) for shape in ((900, 8000), (tokens, 900)))
    step = jax.grad(lambda w, h, labels: cross_entropy(h @ w, labels).mean())
    rules = fired(step, w, h, ShapeDtypeStruct((tokens,), np.int32))
    assert "chunk_head" in rules and "sink_from_scan" not in rules


def weighted_by_the_host(w, h, labels):
    losses, pull = jax.vjp(lambda w: cross_entropy(h @ w, labels), w)
    io_callback(lambda _: None, None, losses.sum(), ordered=True)
    return pull(io_callback(np.ones_like, losses, h[..., 0], ordered=True))


def teacher_returned(w, h, _):
    targets = jax.nn.softmax(jnp.sin(h) @ w)
    return (jax.nn.log_softmax(h @ w) * targets).sum(), targets


UNCHUNKED = {
    "returned logits": (lambda w, h, y: (taken(z := h @ w, y), z), "as large as the logits"),
    "the largest logit": (lambda w, h, y: (taken(z := h @ w, y), z.max()), "needs all tokens"),
    "a gradient that needs the whole loss": (
        jax.grad(lambda w, h, y: taken(h @ w, y) ** 2),
        "needs all tokens",
    ),
    "an effect before the gradient": (weighted_by_the_host, "must keep its place"),
    "a teacher that is returned": (teacher_returned, "would be computed twice"),
    "fewer tokens than features": (
        lambda w, h, y: training(taken)(jnp.tile(w, (3, 1)), jnp.tile(h[:1], 3), y[:1]),
        "would take more memory",
    ),
    "no softmax": (lambda w, h, y: jnp.tanh(h @ w).sum(), None),
}


@pytest.mark.parametrize("name", UNCHUNKED)
def test_near_misses_of_chunk_head(name, small_heads):
    fn, reason = UNCHUNKED[name]
    report = tracer.explain(fn, W, H, LABELS)
    assert "chunk_head" not in [each.rule for each in report.rewrites] and not report.faults
    assert_reason(report, reason, rule="chunk_head")


def test_of_two_heads_that_need_each_other_one_is_chunked(small_heads):
    fn = jax.grad(lambda w, h, y: (cross_entropy(h @ w, y) * cross_entropy(-h @ w, y)).sum())
    report = tracer.explain(fn, W, H, LABELS)
    assert [each.rule for each in report.rewrites] == ["chunk_head"] and not report.faults
    assert "each need the other's loss" in report.declined[0].reason


X, G = np.array(normal(256, 256)), normal(256, 256, seed=1)
X[110, 30] = np.nan  # it must show
IDS = (np.arange(256, dtype=np.int32) * 3 - 300)[:, None]  # some are out of range on each side


def pulled_back(fn):
    return lambda x, g, ids: jax.vjp(fn, x)[1](g)


def softmax(x):
    """Newer JAX gives its own a short derivative."""
    e = jnp.exp(x - lax.stop_gradient(x.max(-1, keepdims=True)))
    return e / e.sum(-1, keepdims=True)


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def picked(x, g, ids):
    return (jax.nn.one_hot(ids[:, 0], 256) * jax.nn.log_softmax(x)).sum(-1)


def taken_gradient(x, g, ids):
    return jax.grad(
        lambda x: jnp.take_along_axis(jax.nn.log_softmax(x), ids, -1, fill_value=0).sum()
    )(x)


# With the operation that each makes fewer of.
SIMPLIFIED = {
    "softmax_gradient": (pulled_back(softmax), "negate"),
    "variance_gradient": (pulled_back(normalised), "reduce"),
    "pick_class": (picked, "multiply"),
    "sum_of_scatter": (taken_gradient, "negate %.* : tensor<256x256"),
}


@pytest.mark.parametrize("rule", SIMPLIFIED)
def test_a_pass_over_the_rows_is_saved(rule):
    fn, op = SIMPLIFIED[rule]
    step = assert_like_jit(fn, X, G, IDS, rtol=1e-5)
    assert fired(step, X, G, IDS) == [rule]
    texts = (each.lower(X, G, IDS).as_text() for each in (step, jax.jit(fn)))
    ours, theirs = (len(re.findall(f"stablehlo.{op}", text)) for text in texts)
    assert ours < theirs


@pytest.mark.parametrize("rule", SIMPLIFIED)
def test_only_a_sure_saving_is_made_on_a_gpu(rule):
    graph = tracer.capture(SIMPLIFIED[rule][0], X, G, IDS)
    planned = plan(graph, replace(graph.target, platform="cuda"), Options()).graph
    assert (planned is graph) == (rule == "softmax_gradient")


LEFT_ALONE = {
    "a sum over the other axis": pulled_back(lambda x: jnp.exp(x) / jnp.exp(x).sum(0)[:, None]),
    "a mean for a sum": pulled_back(lambda x: (e := jnp.exp(x)) / e.mean(-1, keepdims=True)),
    "one more in the sum": pulled_back(lambda x: (e := jnp.exp(x)) / (e.sum(-1)[:, None] + 1)),
    "deviations weighted one by one": pulled_back(
        lambda x: jnp.square(x - x.mean(-1, keepdims=True))
    ),
    "16 bits": lambda x, g, _: jax.vjp(softmax, x.astype("float16"))[1](g.astype("float16")),
    "a sum over the rows": lambda x, g, ids: (jax.nn.one_hot(ids[:, 0], 256) * x).sum(0),
    "two classes in a row": lambda x, g, ids: taken_gradient(x, g, jnp.hstack([ids, ids])),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_near_misses_of_the_simplifications(name):
    assert not SIMPLIFIED.keys() & fired(LEFT_ALONE[name], X, G, IDS)


def test_the_gradient_of_a_bare_variance_keeps_its_digits_far_from_zero():
    gradient, x = jax.grad(lambda x: x.var(-1).sum()), np.asarray(G) + 1e4
    step = assert_like_jit(gradient, x, rtol=1e-6)
    assert "corrects the rounding" in reasons(step, x)


def test_one_iota_may_count_both_tokens_and_classes(small_heads):
    def loss(a, b):
        places = jnp.arange(len(a), dtype=a.dtype)
        return ((jax.nn.softmax(a @ b.T) @ places - places) ** 2).mean()

    args = normal(32, 4), normal(32, 4, seed=1)
    assert "chunk_head" in fired(assert_like_jit(jax.grad(loss, (0, 1)), *args, rtol=1e-4), *args)
