"""The options of a compiled function that `tracer.grad` opens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracer

TINY, HUGE = np.full((256, 256), 1e-25, np.float32), np.full((256, 256), 1e25, np.float32)
ARGS = 1.0, TINY, HUGE, HUGE[0]


def chain(scale, a, b, v):
    """It overflows in the cheaper order."""
    return scale * ((a @ b) @ v).sum()


def beside_another(inner):
    hidden, other = jax.jit(lambda *args: inner(*args)), tracer.compile(lambda scale: scale * 0)
    return tracer.grad(lambda *args: hidden(*args) + other(args[0]))


GRADIENTS = {
    "of an outer function": lambda inner: tracer.grad(tracer.compile(lambda *args: inner(*args))),
    "beside another": beside_another,
    "compiled": lambda inner: tracer.compile(tracer.grad(inner)),
}


@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
def test_what_it_forbids_stays_forbidden(gradient):
    expected = jax.grad(chain)(*ARGS)
    for options in ({"numerics": "strict"}, {"disable_rewrites": ["reorder_products"]}):
        differentiate = gradient(tracer.compile(chain, **options))
        for _ in range(3):
            np.testing.assert_allclose(differentiate(*ARGS), expected, rtol=1e-4)
    relaxed = gradient(tracer.compile(chain))
    assert np.isinf([relaxed(*ARGS) for _ in range(3)][-1])


def test_the_report_says_strict_and_shows_no_scope():
    inner = tracer.compile(chain, numerics="strict")
    report = str(tracer.explain(tracer.grad(inner), *ARGS))
    assert "strict" in report.splitlines()[0]
    assert "tracer:strict" not in report


def test_its_own_rules_reach_nothing_else():
    @tracer.rewrite(tracer.op("sin", tracer.var("x")))
    def small_angle(x):
        return x

    other = tracer.compile(lambda x: (x * 0).sum(), extra_rewrites=[small_angle])
    both = tracer.value_and_grad(lambda x: other(x) + jnp.sin(x).sum())
    x = jnp.array([-1.0, 0.5, 2.0])
    for _ in range(3):
        np.testing.assert_allclose(both(x)[0], jnp.sin(x).sum(), rtol=1e-5)
