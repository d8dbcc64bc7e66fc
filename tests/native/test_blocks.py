"""Reductions and random bits that run a block of rows at a time."""

from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracer
from lowering.native import compiling
from lowering.native.kernel import write_kernel
from lowering.native.reading import read
from tests.native.support import assert_close, assert_like_xla, call_between_guards, natively
from tests.support import (
    assert_declines,
    assert_like_jit,
    fire_wherever_legal,
    fired,
    normal,
    reasons,
)
from tracer.ir.cleanup import merge_duplicates
from tracer.ir.inlining import inline_calls
from tracer.rewrites.machines import CPU
from tracer.rules.blocks import kernels
from tracer.rules.blocks.columns import cut_by_columns
from tracer.rules.blocks.groups import groups_of


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("shape", [(100_003,), (3, 67, 500)])
def test_random_bits_are_the_same(dtype, shape):
    with jax.enable_x64(True):
        key = jax.random.key(2**40 + 5)
        step = assert_like_jit(lambda key: jax.random.bits(key, shape, dtype), key)
        assert fired(step, key) == ["block_fusion"]


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_other_generators_are_left_alone(impl):
    key = jax.random.key(0, impl=impl)
    with jax.threefry_partitionable(False):
        step = assert_like_jit(lambda key: jax.random.uniform(key, (300, 500)), key)
        assert "block_fusion" not in fired(step, key)


def test_dropout_stores_no_bits():
    def dropout(key, x):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x, 0)

    args = jax.random.PRNGKey(1), normal(64, 4096)
    memory = assert_like_jit(dropout, *args).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < args[1].nbytes / 2


def test_a_sum_over_the_rows_counts_each_once():
    """The rows are a prime number, so the last block overlaps the one before it."""
    x = jnp.round(normal(4099, 64))
    assert fired(assert_like_jit(lambda x: ((x * x).sum(0), (x + 1).sum()), x), x) == [
        "block_fusion"
    ]


def test_repeated_layers_share_a_routine(monkeypatch):
    fire_wherever_legal(monkeypatch, routines=True)
    arrays = [normal(64, 512, seed=seed) for seed in range(3)]

    def sums(*arrays):
        return [(x * x).sum(0) for x in arrays]

    traced = Mock(wraps=kernels.traced_routine)
    monkeypatch.setattr(kernels, "traced_routine", traced)
    assert "block_fusion at" in repr(tracer.explain(sums, *arrays))
    assert traced.call_count == 1
    assert_like_jit(sums, *arrays, rtol=1e-4)


@pytest.mark.parametrize(
    "other",
    [
        lambda x, y: ((x - y) ** 2 * x + 2).sum(0),
        lambda x, y: ((x - y) ** 2 * y + 1).sum(0),
        lambda x, y: ((x - y) ** 4 * x + 1).sum(0),
        lambda x, y: ((x + y) ** 2 * x + 1).sum(0),
        lambda x, y: ((x - x) ** 2 * x + 1).sum(0),
        lambda x, y: ((x - y) ** 2 * x + 1).max(0),
        lambda x, y: ((x - y) ** 2 * x + 1).sum(),
    ],
)
def test_groups_that_are_nearly_alike_do_not(other, monkeypatch):
    fire_wherever_legal(monkeypatch, routines=True)

    def both(a, b, x, y):
        return ((a - b) ** 2 * a + 1).sum(0), other(x, y)

    args = [jnp.round(normal(64, 512, seed=seed)) for seed in range(4)]
    assert "block_fusion" in fired(assert_like_jit(both, *args), *args)


def test_a_maximum_is_found_again_among_its_terms():
    def gradient(x, y):
        return jax.grad(lambda x: (x * 1.1 + y).max(0).sum())(x)

    args = normal(512, 512), normal(512, 512, seed=1)
    assert "block_fusion" in fired(assert_like_jit(gradient, *args, rtol=1e-6), *args)


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize(
    "make", [lambda x: x * x[0], lambda x: x * x[0] + x[1], lambda x: x[:, :1] * x[0]]
)
def test_no_element_is_less_than_the_minimum(make, axis, monkeypatch):
    """It would be, if a product were rounded for the minimum and not for the difference."""

    def excess(x):
        y = make(x)
        return y - y.min(axis, keepdims=True)

    fire_wherever_legal(monkeypatch, routines=True, block_elements=256)
    x = normal(67, 45)
    assert "block_fusion" in fired(excess, x)
    for run in (tracer.compile(excess), natively(excess, x)):
        assert (np.asarray(run(x)).min(axis) == 0).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("extreme", [jnp.max, jnp.min])
def test_an_extreme_shows_a_nan(extreme, axis, monkeypatch):
    """NumPy is the reference, since XLA's library for large reductions can skip a NaN."""
    fire_wherever_legal(monkeypatch, routines=True, block_elements=256)
    x = normal(67, 45).at[3, 7].set(jnp.nan).at[66, 44].set(jnp.nan)
    step = tracer.compile(lambda x: extreme(2 * x, axis))
    assert fired(step, x) == ["block_fusion"]
    assert_close(step(x), getattr(np, extreme.__name__)(2 * np.asarray(x), axis))


def test_effects_keep_their_order():
    seen = []

    def noted(name, x):
        return jax.experimental.io_callback(lambda x: seen.append(name) or x, x, x, ordered=True)

    def fn(x):
        first = noted("first", jax.nn.softmax(x))
        second = noted("second", x[:, 0])
        return first, jax.nn.softmax(x * second[:, None])

    x = normal(16384, 16)
    assert "block_fusion" in fired(fn, x)
    jax.block_until_ready(tracer.compile(fn)(x))
    assert seen == ["first", "second"]


@pytest.mark.parametrize(
    ("function", "name"),
    [(jax.lax.lgamma, "lgamma"), (jnp.cbrt, "cbrt"), (lambda x: x**x, "power")],
)
def test_what_needs_the_c_library_stays_with_xla(function, name):
    def fn(x):
        terms = function(x)
        return terms / terms.sum(-1, keepdims=True)

    with jax.enable_x64():
        x = 3 + np.abs(normal(20_000, 8), dtype=np.float64)
        step = assert_like_jit(fn, x, rtol=1e-12)
        assert fired(step, x) == ["block_fusion"]
        assert name in step.lower(x).as_text()


def test_a_near_miss():
    assert "measured to pay from" in reasons(lambda x: jax.nn.softmax(x), normal(2500, 16))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.nn.softmax(jnp.where(x[:, :1] > 0, x @ x.T, -9)) @ x,
        lambda x: jnp.tanh(x @ x.T).sum(0),
        lambda x: jax.nn.softmax(x.reshape(-1, 16) @ x[:16, :16]),
    ],
)
def test_what_xla_runs_in_blocks_is_left_to_it(fn):
    assert_declines(fn, normal(512, 512), because="XLA runs this in blocks too")


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_blocks_stay_within_their_buffers(monkeypatch, vector_bytes):
    def fn(x):
        return jax.nn.softmax(x), (x * x).sum((0, 1))

    def keep_source(module, cancels_exponentials, tiling=None):
        if tiling:
            program = read(module.operation.clone().opview)
            sources.append(write_kernel(program, vector_bytes, True, tiling))
            tiles.append(tiling.tiles)
        return make_draft(module, cancels_exponentials, tiling)

    fire_wherever_legal(monkeypatch, routines=True, block_elements=256, least_fused_elements=1)
    sources, tiles, make_draft, x = [], [], compiling.Draft.of, normal(3, 37, 31)
    monkeypatch.setattr(compiling.Draft, "of", keep_source)
    assert fired(tracer.compile(fn, disable_rewrites=["unroll_short_sum"]), x) == ["block_fusion"]
    types = [x, jax.ShapeDtypeStruct((tiles[0], 31), x.dtype)]
    weights, parts = call_between_guards(sources[0], [x], types)
    assert_close((weights, parts.sum(0)), fn(x), ulps=8)


def transport(axis):
    return lambda costs, f: jax.nn.logsumexp((f - costs) / f[0] ** 2, axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_logsumexp_and_what_feeds_it_are_one_kernel(axis):
    costs = normal(300, 333).at[:, 5].set(jnp.inf).at[7].set(jnp.inf)
    step = assert_like_jit(transport(axis), costs, normal(333), rtol=1e-6)
    assert fired(step, costs, normal(333)) == ["block_fusion"]


def test_columns_are_not_cut_if_the_terms_are_returned_too():
    def with_terms(x):
        return jax.nn.logsumexp(2 * x, 0), jax.nn.softmax(2 * x, 0)

    graph = merge_duplicates(inline_calls(tracer.capture(with_terms, normal(300, 333))))
    assert not cut_by_columns(graph, CPU)


@pytest.mark.parametrize(("rows", "is_cut"), [(256, True), (300, False)])
def test_a_stored_array_is_cut_into_columns_only_if_they_are_short(rows, is_cut):
    graph = tracer.capture(lambda x: jax.nn.logsumexp(x, 0), normal(rows, 333))
    assert bool(cut_by_columns(merge_duplicates(inline_calls(graph)), CPU)) == is_cut


def test_long_rows_are_searched_side_by_side():
    x = normal(70, 4000)
    assert fired(assert_like_jit(lambda x: x.argmax(1), x), x) == ["block_fusion"]
    (group,) = groups_of(inline_calls(tracer.capture(lambda x: x.argmax(1), x)), CPU)
    assert kernels.rows_per_block(group, CPU) > 8


@pytest.mark.parametrize("shape", [(17, 70, 67), (16, 64, 130)])
def test_an_array_that_meets_a_transposed_one(shape):
    def asymmetry(a, b):
        return jnp.abs(a - b.mT).max(-1)

    args = normal(*shape), normal(*shape, seed=1).mT
    assert fired(assert_like_jit(asymmetry, *args), *args) == ["block_fusion"]
    assert_like_xla(asymmetry, *args)


@pytest.mark.parametrize("position", [jnp.argmax, jnp.argmin])
def test_the_position_of_an_extreme_is_the_first_of_its_ties_or_nans(position):
    x = np.random.default_rng(0).choice([0.0, -0.0, 1, -1, np.inf, -np.inf], (2001, 37))
    x = jnp.asarray(x, np.float32).at[::3, 30].set(jnp.nan).at[::6, 4].set(jnp.nan).at[1].set(0)
    assert fired(assert_like_jit(lambda x: position(x, 1), x), x) == ["block_fusion"]


def test_a_short_count_is_left_to_xla():
    x, edges = normal(30_000), normal(12)
    assert fired(lambda x, edges: (x[:, None] > edges).sum(-1), x, edges) == []
    assert fired(lambda x, edges: abs(x[:, None] - edges).min(-1), x, edges) == ["block_fusion"]
