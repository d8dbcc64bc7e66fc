"""Seeded property tests of each lowering against XLA's own, over all of its parameters."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lowering
import tracer
from lowering.cpu import windows
from tests.support import (
    assert_like_jit,
    assert_same,
    fire_wherever_legal,
    fired,
    normal,
    pool_gradient,
    reasons,
    seeds,
)
from tracer.rules.cpu import convolutions

TOLERANCE = {"float32": 2e-5, "float64": 1e-13, "float16": 1e-2, "bfloat16": 4e-2}


def random_pool(rng):
    rank = int(rng.integers(1, 5))
    largest = int(rng.choice([3, 4, 7])) if rank < 3 else 3
    window = rng.integers(1, largest + 1, rank)
    strides = window + rng.integers(0, 2, rank) if rng.random() < 0.4 else rng.integers(1, 4, rank)
    padding = rng.integers(0, 3, (rank, 2)) * (rng.random() < 0.6)
    shape = np.maximum(window + rng.integers(0, 9, rank) - padding.sum(1), 1)
    start, pick = (-np.inf, lax.max) if rng.random() < 0.7 else (np.inf, lax.min)
    dtype = jnp.dtype(rng.choice(["float32", "float32", "float64", "float16", "bfloat16"]))
    geometry = [window.tolist(), strides.tolist(), list(map(tuple, padding.tolist()))]

    def pool(x):
        return lax.reduce_window(x, np.array(start, dtype), pick, *geometry)

    values = [0.0, -0.0, 1, 1, 2, -1, np.nan, np.inf, -np.inf]
    x = rng.choice(values[: rng.choice([6, 9])], shape).astype(dtype)
    return pool, x, rng.standard_normal(jax.eval_shape(pool, x).shape).astype(dtype)


@pytest.mark.parametrize("unrolled", [windows.MAX_UNROLLED, 2])
def test_max_pool_gradient_keeps_every_value(monkeypatch, unrolled):
    monkeypatch.setattr(windows, "MAX_UNROLLED", unrolled)
    cases, firings = seeds(20), 0
    for seed in cases:
        with jax.enable_x64(True):
            pool, x, cotangent = random_pool(np.random.default_rng([seed, unrolled]))

            def pull_back(x, cotangent, pool=pool):
                return jax.vjp(pool, x)[1](cotangent)

            step = assert_like_jit(pull_back, x, cotangent, numerics="strict")
            firings += bool(fired(step, x, cotangent))
    assert firings > 0.8 * len(cases)


@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [((3, 40, 40), (1, 40, 40), (1, 1, 1)), ((500,), (130,), (140,)), ((24, 24), (12, 12), (1, 1))],
)
def test_large_pooling_windows(shape, window, strides):
    def pool(x):
        padding = "SAME" if len(shape) == 2 else "VALID"
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)

    def gradient(x):
        pooled, pull_back = jax.vjp(pool, x)
        return pull_back(normal(*pooled.shape))

    x = jnp.where(normal(*shape) > 2.3, np.nan, jnp.round(normal(*shape, seed=1)))
    assert fired(assert_like_jit(gradient, x, numerics="strict"), x) == ["max_pool_gradient"]


def random_convolution(rng):
    rank = int(rng.choice([0, 1, 1, 2, 2, 2, 3]))
    groups = int(rng.choice([1, 1, 2, 3, 9]))
    inputs, outputs = [(1, 1), (1, 1), (1, 2), (2, 1), (3, 4), (10, 3)][rng.integers(6)]
    batch = int(rng.integers(1, 4)) if rng.random() < 0.8 else 10
    by_batch = rng.random() < 0.2
    window = rng.integers(1, 4, rank)
    lhs_dilation, rhs_dilation, strides = (rng.choice([1, 1, 2, 3], rank) for _ in range(3))
    padding = rng.integers(-1, 4, (rank, 2))
    space = (window - 1) * rhs_dilation + 3 + rng.integers(0, 8 if rank < 3 else 2, rank)
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    dtype = jnp.dtype(rng.choice(["float32"] * 4 + ["float64", "float16", "bfloat16"]))
    widened = np.float32 if dtype.itemsize == 2 and rng.random() < 0.5 else None

    def convolve(lhs, rhs):
        return lax.conv_general_dilated(
            lhs,
            rhs,
            strides.tolist(),
            list(map(tuple, padding.tolist())),
            lhs_dilation.tolist(),
            rhs_dilation.tolist(),
            lax.ConvDimensionNumbers(*specs),
            feature_group_count=1 if by_batch else groups,
            batch_group_count=groups if by_batch else 1,
            preferred_element_type=widened,
        )

    def operand(sizes, spec):
        return rng.standard_normal(np.array(sizes)[np.argsort(spec)]).astype(dtype)

    leading = (batch * groups, inputs) if by_batch else (batch, inputs * groups)
    lhs = operand([*leading, *space], specs[0])
    return convolve, lhs, operand([outputs * groups, inputs, *window], specs[1]), widened


@pytest.mark.parametrize("part", range(2))
def test_convolutions_and_both_gradients(monkeypatch, part):
    ways = Counter()
    for name in ("sum_over_taps", "sum_per_position", "each_group", "all_groups"):

        def counted(conv, name=name, original=getattr(convolutions, name)):  # noqa: B008
            ways[name] += 1
            return original(conv)

        monkeypatch.setattr(convolutions, name, counted)
    if part == 0:
        monkeypatch.setattr(windows, "MAX_UNROLLED", 2)

    for seed in seeds(25):
        with jax.enable_x64(True):
            convolve, lhs, rhs, widened = random_convolution(np.random.default_rng([seed, part]))

            def all_three(operands, convolve=convolve, widened=widened):
                value, pull_back = jax.vjp(convolve, *operands)
                return value, None if widened else pull_back(
                    jnp.cos(value.size * jnp.arange(value.size))
                    .reshape(value.shape)
                    .astype(value.dtype)
                )

            def in_loop(*operands):
                return lax.map(all_three, [each[None] for each in operands])

            assert_like_jit(in_loop, lhs, rhs, rtol=TOLERANCE[lhs.dtype.name])
    assert len(ways) == 4


def depthwise(x, kernel):
    order = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, order, x.shape[-1])


def test_a_long_depthwise_kernel():
    def all_three(x, kernel):
        return depthwise(x, kernel), jax.vjp(depthwise, x, kernel)[1](x)

    args = (normal(2, 256, 8), normal(101, 1, 8, seed=1))
    assert fired(assert_like_jit(all_three, *args, rtol=1e-5), *args) == ["grouped_convolution"] * 3


def test_nan_stays_in_its_own_channel_and_window():
    x = normal(2, 16, 8).at[0, 3, 2].set(np.nan).at[1, 9, 5].set(np.inf)
    assert fired(assert_like_jit(depthwise, x, normal(3, 1, 8), rtol=1e-6), x, normal(3, 1, 8))


def channels_first(x, kernel):
    return lax.conv(x, kernel, (1, 1), "SAME")


def test_reordering_happens_only_where_xla_would_not_do_it():
    x, kernel = normal(1, 8, 5, 5), normal(8, 8, 3, 3)
    assert "outside loops" in reasons(channels_first, x, kernel)
    in_loop = tracer.compile(
        lambda x: lax.fori_loop(0, 2, lambda _, x: channels_first(x, kernel), x)
    )
    assert "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in in_loop.lower(x).as_text()
    inner = tracer.compile(channels_first)
    outer = jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, x: inner(x, kernel), x))
    assert "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in outer.lower(x).as_text()


@pytest.mark.parametrize(
    ("x", "kernel", "reason"),
    [
        (np.ones((1, 5, 4), np.int32), np.ones((3, 1, 4), np.int32), "not real floats"),
        (np.ones((1, 5, 4), np.complex64), np.ones((3, 1, 4), np.complex64), "not real floats"),
        (np.ones((0, 5, 4), np.float32), np.ones((3, 1, 4), np.float32), "empty"),
    ],
)
def test_convolutions_left_to_xla(x, kernel, reason):
    assert reason in reasons(assert_like_jit(depthwise, x, kernel), x, kernel)


@pytest.mark.parametrize("padding", [(-2, 1), (-1, 1), (1, -1), (-10, 11)])
@pytest.mark.parametrize(
    ("groups", "rule"), [(1, "channels_last_convolution"), (2, "grouped_convolution")]
)
def test_a_negative_padding_crops_the_image(monkeypatch, groups, rule, padding):
    """The reference is NumPy, since on jax 0.10 XLA's fast kernel gets these wrong."""
    fire_wherever_legal(monkeypatch)
    images, kernel = normal(3, 2, 16 * groups, 9), normal(16 * groups, 16, 1)

    def layers(images, kernel):
        def layer(x):
            return lax.conv_general_dilated(x, kernel, [1], [padding], feature_group_count=groups)

        return lax.map(layer, images)

    wide = np.pad(images, [(0, 0)] * 3 + [(20, 20)])
    cropped = wide[..., 20 - padding[0] : 29 + padding[1]].reshape(3, 2, groups, 16, -1)
    expected = np.einsum("tbgix,goi->tbgox", cropped, np.reshape(kernel, (groups, 16, 16)))
    compiled = tracer.compile(layers)
    assert rule in fired(compiled, images, kernel)
    actual = np.reshape(compiled(images, kernel), expected.shape)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_hugely_dilated_image_is_not_built():
    def resample(x, kernel):
        return lax.conv_general_dilated(x, kernel, (147,), [(9, 9)], (160,), feature_group_count=2)

    assert "too much memory" in reasons(resample, normal(1, 2, 500), normal(2, 1, 19))


@pytest.mark.parametrize("platform", ["tpu", "cuda", "rocm"])
def test_other_platforms_keep_the_original_operations(platform):
    def fn(x, kernel):
        return pool_gradient(depthwise(x, kernel)[0])

    args = (normal(1, 6, 8), normal(3, 1, 8))
    there, here = (
        tracer.compile(fn).trace(*args).lower(lowering_platforms=(p,)).as_text()
        for p in (platform, "cpu")
    )
    for operation in ("stablehlo.select_and_scatter", "stablehlo.convolution"):
        assert operation in there
        assert operation not in here
    assert "optimization_barrier" not in there


def test_one_export_serves_several_platforms():
    x = normal(4, 4)
    exported = jax.export.export(tracer.compile(pool_gradient), platforms=("cpu", "tpu"))(x)
    assert "select_and_scatter" in exported.mlir_module()
    assert_same(exported.call(x), pool_gradient(x))


def test_names_are_unique():
    def max_pool_gradient(): ...

    with pytest.raises(ValueError, match="already registered"):
        lowering.registry.lowers(lax.neg_p, platform="cpu", exact=True)(max_pool_gradient)
