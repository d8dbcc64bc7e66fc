"""A function behaves under `tracer.grad` as it does under `jax.grad`, though we run it later."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import array, sqrt, where

import tracer
from tests.support import assert_same, normal

modes = pytest.mark.parametrize("mode", [lambda fn: fn, jax.jit], ids=["eager", "jit"])

X = array([-1.0, 0.5, 2])

USES_OF_A_BUFFER = {
    "operand": lambda x, buffer: x - buffer,
    "view": lambda x, buffer: x - buffer[1:2],
    "scalar view": lambda x, buffer: x - buffer[1, ...],
    "converted": lambda x, buffer: x - jnp.asarray(buffer),
    "compared": lambda x, buffer: where(x - buffer > -1, x, 0),
    "closed over by jit": lambda x, buffer: jax.jit(lambda y: y - buffer)(x),
    "closed over by scan": lambda x, buffer: lax.map(lambda y: y - buffer, x),
    "closed over by remat": lambda x, buffer: jax.checkpoint(lambda y: y - buffer)(x),
    "argument of a custom call": lambda x, buffer: jnp.logaddexp(x, buffer),
    "indices": lambda x, buffer: x[buffer.view(np.int32) % 3],
}


def refilling(use, fresh):
    def loss(x):
        buffer, total = np.zeros(3, np.float32), 0
        for _ in range(3):
            buffer += 1
            total += (use(x, buffer.copy() if fresh else buffer) ** 2).sum()
        return total

    return loss


@pytest.mark.parametrize("name", USES_OF_A_BUFFER)
def test_a_numpy_buffer_counts_as_it_was_when_used(name):
    use = USES_OF_A_BUFFER[name]
    found = tracer.value_and_grad(refilling(use, fresh=False))(X)
    assert_same(found, jax.value_and_grad(refilling(use, fresh=True))(X), rtol=1e-6)


def test_a_rule_that_reads_a_changing_buffer_is_left_to_jax():
    def use(x, buffer):
        shifted = jax.custom_jvp(lambda y: y - buffer)
        shifted.defjvp(lambda ys, ts: (jax.block_until_ready(ys[0] - buffer), ts[0]))
        return shifted(x)

    with pytest.warns(tracer.PassSkippedWarning, match="NumPy array"):
        found = tracer.grad(refilling(use, fresh=False))(X)
    np.testing.assert_array_equal(found, 6 * X - 12)


def with_backward(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return identity


PLAIN_UNDER_JAX = {
    "custom_jvp": lambda x: jax.nn.relu(X).sum(),
    "custom_vjp": lambda x: with_backward(jnp.negative)(X).sum(),
    "remat": lambda x: jax.checkpoint(jnp.sum)(X),
    "stop_gradient": lambda x: jax.nn.softplus(lax.stop_gradient(x)),
    "rounded": lambda x: jnp.floor(x) + jnp.sign(x),
    "zeros_like": lambda x: jnp.zeros_like(x) + 1,
}


@pytest.mark.parametrize("read", [float, np.asarray])
@pytest.mark.parametrize("name", PLAIN_UNDER_JAX)
def test_what_has_no_tangent_can_be_read(name, read):
    calls = []

    def loss(x):
        calls.append(None)
        return read(PLAIN_UNDER_JAX[name](x)) * x

    found = tracer.grad(loss)(2.5)
    assert len(calls) == 1
    assert found == jax.grad(loss)(2.5)


@modes
@pytest.mark.parametrize(
    "backward",
    [
        lambda g: g.at[array([0, 2])].apply(jnp.cos),
        lambda g: g.at[array([0, 2])].apply(jnp.negative),
        lambda g: g.at[0].max(1).at[1].multiply(3),
        lambda g: jnp.zeros_like(g).at[1].apply(jnp.exp) + g,
    ],
)
def test_a_custom_backward_may_scatter(backward, mode):
    def loss(x):
        return with_backward(backward)(jnp.sin(x))[1:].sum()

    assert_same(mode(tracer.grad(loss))(X), jax.grad(loss)(X), rtol=1e-6)


def scaled_by_option(x, scale):
    scaled = jax.custom_vjp(lambda options, y: options["by"] * y, nondiff_argnums=(0,))
    scaled.defvjp(lambda o, y: (o["by"] * y, None), lambda o, _, g: (o["back"][0] * g,))
    return scaled({"by": 2, "back": [3]}, x)


def jvp_with_option(x, scale):
    scaled = jax.custom_jvp(lambda options, y: options[0] * y, nondiff_argnums=(0,))
    scaled.defjvp(lambda o, ys, ts: (o[0] * ys[0], o[1] * ts[0]))
    return scaled([2, 3], x)


def converted_closure(x, scale):
    call = jax.custom_vjp(lambda fn, *args: fn(*args), nondiff_argnums=(0,))
    call.defvjp(lambda fn, *args: jax.vjp(fn, *args), lambda fn, pull_back, g: pull_back(2 * g))
    fn, held = jax.closure_convert(lambda y: jnp.sin(x * y) * scale, X)
    return call(fn, X, *held)


def closing_in_backward(x, scale):
    twice = 2 * scale
    return with_backward(lambda g: g * twice + g * scale)(x)


def closing_in_forward(x, scale):
    twice = 2 * scale
    scaled = jax.custom_vjp(lambda y: y * twice)
    scaled.defvjp(lambda y: (y * twice, twice), lambda saved, g: (g * saved * scale,))
    return scaled(x)


def closing_in_jvp(x, scale):
    twice = 2 * scale + lax.stop_gradient(x)
    scaled = jax.custom_jvp(lambda y: y * twice)
    scaled.defjvp(lambda ys, ts: (ys[0] * twice, ts[0] * twice * scale))
    return scaled(x)


CUSTOM_RULES = [
    scaled_by_option,
    jvp_with_option,
    converted_closure,
    closing_in_backward,
    closing_in_forward,
    closing_in_jvp,
]


@pytest.mark.parametrize(
    "mode",
    [lambda fn: fn, jax.jit, lambda fn: jax.vmap(fn, (None, 0))],
    ids=["eager", "jit", "vmap"],
)
@pytest.mark.parametrize("custom", CUSTOM_RULES)
def test_custom_rules_with_options_and_closures(custom, mode):
    def loss(x, scale):
        return where(x > 0, custom(x, scale) ** 2, 0).sum()

    found, expected = (mode(grad(loss))(X, X + 2) for grad in (tracer.grad, jax.grad))
    assert_same(found, expected, rtol=1e-6)


@modes
def test_a_rule_may_not_close_over_what_is_differentiated(mode):
    with pytest.raises(jax.errors.UnexpectedTracerError, match="Pass it as an argument"):
        mode(tracer.grad(lambda x: closing_in_jvp(x, jnp.sin(x))))(1.0)


def constant_by_jvp():
    probe = jax.custom_jvp(lambda x: jnp.full(x.shape, 7.0))
    probe.defjvp(lambda xs, ts: (probe(*xs), 2 * ts[0]))
    return probe


def constant_by_vjp():
    probe = jax.custom_vjp(lambda x: jnp.full(x.shape, 7.0))
    probe.defvjp(lambda x: (7 + 0 * x, None), lambda _, g: (2 * g,))
    return probe


def other_axis_by_jvp():
    """vmap leaves the batch axis of the function last, and puts that of the rule first."""
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda xs, ts: (2 * xs[0].reshape(1, -1)[0], 3 * ts[0].reshape(1, -1)[0]))
    return double


@modes
@pytest.mark.parametrize("make", [constant_by_jvp, constant_by_vjp, other_axis_by_jvp])
def test_a_rule_that_vmap_batches_otherwise_than_its_function(make, mode):
    def loss(x):
        return (jax.vmap(make(), 1)(x) ** 2 * normal(3, 3, seed=1)).sum()

    found = mode(tracer.value_and_grad(loss))(normal(3, 3))
    assert_same(found, jax.value_and_grad(loss)(normal(3, 3)), rtol=1e-6)


@pytest.mark.parametrize("make", [constant_by_jvp, constant_by_vjp, other_axis_by_jvp])
def test_the_same_with_vmap_around_differentiable(make):
    def gradient(wrap):
        mapped = jax.vmap(wrap(make()), 1)
        return jax.grad(lambda x: (mapped(x) ** 2 * normal(3, 3, seed=1)).sum())(normal(3, 3))

    assert_same(gradient(tracer.differentiable), gradient(lambda fn: fn), rtol=1e-6)


HOLDERS = {
    "plain": lambda data: lambda w: ((w - data) ** 2).sum(),
    "masked": lambda data: lambda w: where(data > 0, sqrt(w * data), 0).at[0].set(data[1]).sum(),
    "jit": lambda data: jax.jit(lambda w: (w * data).sum()),
    "compiled": lambda data: tracer.compile(lambda w: (w * data).sum()),
    "scan": lambda data: lambda w: lax.map(lambda _: sqrt(w * data)[1:].sum(), X).sum(),
    "rule": lambda data: lambda w: with_backward(lambda g: g * data.sum())(w),
}


@modes
@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.slow
def test_what_a_function_closed_over_is_freed(name, mode):
    def fit(data):
        gradient = mode(tracer.grad(HOLDERS[name](data)))
        gradient(1.0), gradient(2.0)
        return weakref.ref(data)

    held = [fit(jnp.ones(5) + step) for step in range(3)]
    for _ in range(3):  # a cache entry goes only once its key has been collected
        gc.collect()
    assert [each() for each in held[:-1]] == [None, None]


@pytest.mark.parametrize("last", [jnp.sin, jax.nn.relu])
def test_a_repeated_eager_call_is_prepared_once(last, monkeypatch):
    prepared = []
    prepare = tracer.gradients.api.prepare
    monkeypatch.setattr(
        tracer.gradients.api, "prepare", lambda *args: prepared.append(None) or prepare(*args)
    )

    def step(carry, x):
        return jnp.arctan(carry * x), None

    for start in (1.0, 2.0, 3.0):
        tracer.grad(lambda w: last(lax.scan(step, w, X)[0]))(start)
        gc.collect()
    assert len(prepared) == 1


def test_eager_calls_that_differ_only_in_a_custom_rule_are_told_apart():
    relu = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    relu.defjvps(lambda tangent, *_: 2 * tangent)
    found = [tracer.grad(fn)(7.0) for fn in (jax.nn.relu, jax.nn.relu6, relu) * 2]
    assert found == [1, 0, 2] * 2
