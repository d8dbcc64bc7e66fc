"""Each stabiliser: values and gradients where the written form overflows, and its near misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import array, exp, inf, log, nan

import tracer
from tests.support import assert_same, fired, normal

FAR = array([[-120.0, 0, 120], [100, 100, -3]])


def by_hand_softmax(x):
    return exp(x) / exp(x).sum(-1, keepdims=True)


CASES = [
    ("log_one_plus_exp", lambda x: log(1 + exp(x)), jax.nn.softplus),
    ("log_one_plus_exp", lambda x: jnp.log1p(exp(-x)), lambda x: jax.nn.softplus(-x)),
    ("log_of_sigmoid", lambda x: log(jax.nn.sigmoid(x)), jax.nn.log_sigmoid),
    ("log_of_sigmoid", lambda x: log(1 - jax.nn.sigmoid(x)), lambda x: jax.nn.log_sigmoid(-x)),
    ("log_of_sigmoid", lambda x: log(1 / (1 + exp(-x))), jax.nn.log_sigmoid),
    ("sigmoid_by_hand", lambda x: 1 / (exp(-x) + 1), jax.nn.sigmoid),
    ("sigmoid_by_hand", lambda x: exp(x) / (1 + exp(x)), jax.nn.sigmoid),
    ("sigmoid_by_hand", lambda x: x / (1 + exp(-x)), jax.nn.silu),
    ("sigmoid_by_reciprocal", lambda x: (1 + exp(-x)) ** -1, jax.nn.sigmoid),
    ("softmax_by_hand", by_hand_softmax, jax.nn.softmax),
    ("log_of_softmax", lambda x: log(by_hand_softmax(x)), jax.nn.log_softmax),
    ("log_of_softmax", lambda x: log(jax.nn.softmax(x, 0)), lambda x: jax.nn.log_softmax(x, 0)),
    (
        "log_of_softmax",
        lambda x: log(jax.nn.softmax(x)[jnp.arange(2), array([0, 2])]),
        lambda x: jax.nn.log_softmax(x)[jnp.arange(2), array([0, 2])],
    ),
    ("log_sum_exp", lambda x: log(exp(x).sum(1)), lambda x: jax.nn.logsumexp(x, 1)),
    ("log_sum_exp", lambda x: log(exp(x).mean()), lambda x: jax.nn.logsumexp(x, b=1 / x.size)),
    ("log_add_exp", lambda x: log(exp(x[0]) + exp(x[1])), lambda x: jnp.logaddexp(*x)),
]


def weighted(fn):
    return lambda x: jnp.vdot(y := fn(x), normal(*y.shape, seed=5))


@pytest.mark.parametrize(("rule", "written", "stable"), CASES)
def test_agrees_with_the_library_form(rule, written, stable):
    assert rule in fired(written, FAR)
    assert not fired(tracer.compile(written, numerics="strict"), FAR)
    ours = tracer.compile(written), tracer.compile(tracer.value_and_grad(weighted(written)))
    for x in (FAR, normal(2, 3)):
        assert_same(ours[0](x), stable(x), rtol=1e-6)
        assert_same(ours[1](x), jax.value_and_grad(weighted(stable))(x), rtol=1e-5)
    tracer.verify(written, FAR)
    zeros = jnp.zeros((2, 3))  # where the replacements switch between their two sides
    hessian = jax.jit(jax.hessian(tracer.differentiable(weighted(written))))(zeros)
    np.testing.assert_allclose(hessian, jax.jit(jax.hessian(weighted(written)))(zeros), atol=1e-6)


@pytest.mark.parametrize(("rule", "written", "stable"), CASES)
def test_real_nans_stay(rule, written, stable):
    x = array([[nan, 1, 2], [-inf, 0, -inf]])
    assert_same(tracer.compile(written)(x), written(x), rtol=1e-6)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: log(2 + exp(x)),
        lambda x: log(1 - exp(x)),
        lambda x: exp(x) / exp(x).sum(1),  # without keepdims, it divides by other rows' sums
        lambda x: exp(x) / exp(2 * x).sum(1, keepdims=True),
        lambda x: log(jax.nn.softmax(x) + 1e-9),
        lambda x: log(1 + exp(x * 1j)),
        lambda x: jnp.log1p(exp(-abs(x))),
        *(jax.nn.softplus, jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp),
    ],
)
def test_near_misses_and_stable_forms_are_left(near_miss):
    assert not fired(near_miss, normal(3, 3))


def test_the_value_is_stabilised_too():
    assert tracer.value_and_grad(lambda x: log(1 + exp(x)))(100.0) == (100, 1)
    assert tracer.differentiable(lambda x: log(1 + exp(x)))(100.0) == 100


@pytest.mark.parametrize(
    "norm",
    [
        jnp.linalg.norm,
        lambda v: jnp.linalg.norm(v, axis=1)[0],
        lambda v: jnp.sqrt((v**2).sum()),
        lambda v: jnp.mean(v * v) ** 0.5,
        lambda v: jnp.sqrt(v[0] @ v[0]),
        lambda v: jnp.sqrt(v[0, 0] ** 2 + v[1, 1] ** 2),
        lambda v: jnp.linalg.norm(v * 1j),
    ],
)
def test_norms_are_flat_at_zero(norm):
    zeros, x = jnp.zeros((2, 2)), normal(2, 2)
    assert_same(tracer.grad(norm)(zeros), zeros)
    assert_same(tracer.grad(norm)(x), jax.grad(norm)(x), rtol=1e-6)


def test_a_squared_norm_keeps_its_curvature_at_zero():
    squared = tracer.differentiable(lambda v: jnp.linalg.norm(v) ** 2)
    assert_same(jax.hessian(squared)(jnp.zeros(2)), 2 * jnp.eye(2))


def test_compile_alone_changes_no_derivative():
    assert jnp.isnan(jax.grad(tracer.compile(jnp.linalg.norm))(jnp.zeros(2))).all()
