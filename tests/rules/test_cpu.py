"""Operations that XLA:CPU runs poorly: what replaces each, and where it stays."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from tests.support import assert_declines, assert_like_jit, fired, normal, reasons
from tracer.compiler.options import Options
from tracer.compiler.planning import plan


def pool_gradient(window, stride):
    def pool(x):
        return lax.reduce_window(x, 0.0, lax.add, (window, window), (stride, stride), "SAME")

    return lambda x: jax.vjp(pool, x)[1](x[::stride, ::stride])[0]


def weight_gradient(x):
    return jnp.einsum("btd,bte->de", x, x[..., 1:])


# The rule, a program, its input's shape, and the StableHLO that must go.
REPLACED = [
    ("unroll_short_sum", lambda x: ((x[:, None] - x) ** 2).sum(-1), (128, 3), "stablehlo.reduce"),
    ("unroll_short_product", lambda x: x @ x, (128, 8, 8), "dot_general"),
    ("unroll_short_product", lambda x: x @ x[:3], (4096, 3), "dot_general"),
    ("unroll_short_sum", lambda x: jnp.exp(x).sum(-1), (4096, 8), "stablehlo.reduce"),
    ("unroll_short_sum", lambda x: ((x % 2) ** 2).sum(-1), (2**14, 3), "stablehlo.reduce"),
    ("flatten_weight_gradient", weight_gradient, (8, 64, 80), "contracting_dims = [0, 1]"),
    ("average_pool_gradient", pool_gradient(3, 2), (255, 256), "reduce_window"),
    ("short_convolution", lambda x: jnp.convolve(x, x[:5], "same"), (999,), "convolution"),
    ("compensated_cumsum", lambda x: x.cumsum(1), (16, 2048), "reduce_window"),
]


@pytest.mark.parametrize(("rule", "fn", "shape", "gone"), REPLACED)
def test_replaced_on_cpu_alone(rule, fn, shape, gone):
    x = normal(*shape)
    step = assert_like_jit(fn, x, rtol=1e-6)
    assert fired(step, x) == [rule]
    assert gone in jax.jit(fn).lower(x).as_text()
    assert gone not in step.lower(x).as_text()
    graph = tracer.capture(fn, x)
    assert plan(graph, replace(graph.target, platform="cuda"), Options()).graph is graph
    assert "strict" in reasons(tracer.compile(fn, numerics="strict"), x)


@pytest.mark.parametrize(
    ("fn", "shape", "reason"),
    [
        (lambda x: x.sum(-1), (4096, 9), "each sum has 9 terms, and it is measured to pay up to 8"),
        (
            lambda x: x.sum(-1),
            (3800, 8),
            "30,400 terms in all, and it is measured to pay from 32,768",
        ),
        (lambda x: x.sum(-1), (4096, 99), None),
        (lambda x: lax.reduce_sum(x.astype(jnp.bfloat16), (1,)), (2**14, 3), "not for bfloat16"),
        (lambda x: jnp.sin(x) / jnp.sin(x).sum(-1)[:, None], (4096, 8), "compute sin twice"),
        (lambda x: jnp.tan(x).sum(-1), (4096, 8), "slow at tan in an unrolled sum"),
        (lambda x: (2 * lax.bessel_i0e(x)).sum(-1), (4096, 8), "slow at bessel_i0e"),
        (lambda x: jnp.exp(-jnp.exp(x)).sum(-1), (4096, 8), "slow at exp and exp"),
        (lambda x: x[:, :8] @ x, (8, 4096), "rows are long"),
        (lambda x: x.cumsum(1), (1024, 1024), "do not fit in the cache"),
        (lambda x: x.cumsum(1), (32, 1024, 16), "do not fit in the cache"),
        (lambda x: x @ x.T, (256, 3), None),
        (lambda x: x.astype(int) @ x.astype(int), (128, 8, 8), "not for int32"),
        (weight_gradient, (2, 4, 8), None),
        (pool_gradient(2, 2), (256, 256), "do not overlap"),
        (pool_gradient(7, 2), (256, 256), "spans 3.5 strides"),
        (lambda x: jnp.convolve(x, x[:40]), (9999,), "40 taps"),
        (lambda x: jnp.convolve(x * 1j, x[:5]), (999,), "not real floats"),
        (lambda x: x.cumsum(1), (2048, 16), None),
        (lambda x: x.astype(int).cumsum(), (2**16,), "not on int32"),
    ],
)
def test_near_misses(fn, shape, reason):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    assert_declines(fn, x, because=reason)


@pytest.mark.parametrize("shape", [(1_000_000,), (100_000, 8)])
def test_a_long_cumulative_sum_is_right_to_the_last_digits(shape):
    x = np.full(shape, 0.1, np.float32)
    sums = tracer.compile(lambda x: x.cumsum(0))(x)
    np.testing.assert_allclose(sums, x.astype(np.float64).cumsum(0), rtol=3e-7)


def test_a_cumulative_sum_keeps_infinities_where_they_are():
    x = np.ones(2**15, np.float32)
    x[[100, 20_000]] = np.inf, -np.inf
    assert_like_jit(lambda x: (x.cumsum(), lax.cumsum(x, reverse=True)), x)


def test_a_sum_of_negative_zeros_is_positive():
    def angles(a, b):
        return jnp.arctan2(0.0, (a * b).sum(-1)), jnp.arctan2(0.0, a @ b[:3])

    args = np.zeros((2**14, 3), np.float32), np.full((2**14, 3), -1, np.float32)
    step = assert_like_jit(angles, *args)
    assert fired(step, *args) == ["unroll_short_sum", "unroll_short_product"]


def test_a_filter_does_not_multiply_its_padding():
    def filtered(signal, taps):
        return lax.conv_general_dilated(signal, taps, [1], [(2, 0)])

    args = jnp.ones((1, 1, 50_000)), jnp.array([[[jnp.inf, 1, 1]]])
    assert fired(filtered, *args) == ["short_convolution"]
    assert tracer.compile(filtered)(*args)[0, 0, :3].tolist() == [1, 2, np.inf]
