"""Rules apply to what an outer `vmap`, `grad` or `jvp` makes of a compiled function."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import tracer
from tests.support import assert_same, max_pool, normal
from tracer.jit.staging import outcomes


def pooled(x):
    return (max_pool(x @ x)[:8] ** 2).sum() + (x @ x.T)[0].sum()


def tangent(fn):
    return lambda x: jax.jvp(fn, (x,), (x,))


def in_a_loop(fn):
    return lambda x: lax.map(fn, jnp.stack([x, 2 * x])).sum()


AROUND = {
    "grad": (jax.grad, "max_pool_gradient"),
    "our grad": (tracer.grad, "max_pool_gradient"),
    "jvp": (tangent, "slice_first"),
    "vmap": (lambda fn: lambda x: jax.vmap(fn)(jnp.stack([x, 2 * x])), "slice_first"),
    "vmap of grad": (lambda fn: lambda x: jax.vmap(jax.grad(fn))(x[None]), "max_pool_gradient"),
    "jit of grad": (lambda fn: jax.jit(jax.grad(fn)), "max_pool_gradient"),
    "grad of jit": (lambda fn: jax.grad(jax.jit(fn)), "max_pool_gradient"),
    "grad of a loop": (lambda fn: jax.grad(in_a_loop(fn)), "max_pool_gradient"),
    "jvp of grad": (lambda fn: tangent(jax.grad(fn)), "slice_first"),
    "grad of checkpoint": (lambda fn: jax.grad(jax.checkpoint(fn)), None),
    "linearize": (lambda fn: lambda x: jax.linearize(fn, x)[1](x), None),
}


def planned(fn, *args):
    """The result, and each plan that was made on the way."""
    found = []
    token = outcomes.set(found)
    try:
        return fn(*args), [each.plan for each in found]
    finally:
        outcomes.reset(token)


@pytest.mark.parametrize("name", AROUND)
def test_rules_fire_and_nothing_is_planned_twice(name):
    (around, rule), x = AROUND[name], normal(128, 128)
    step = around(tracer.compile(lambda x: pooled(x)))
    found, plans = planned(step, x)
    assert_same(found, around(jax.jit(pooled))(x), rtol=1e-5)
    assert rule in [None, *(x.rule for each in plans for x in each.decisions if not x.reason)]
    if "loop" not in name:  # JAX traces a new closure anew
        assert planned(step, x)[1] == []


def test_an_eager_gradient_of_ours_keeps_the_options_and_the_masks():
    def loss(x):
        return pooled(x) + jnp.where(x > 0, jnp.sqrt(x), 0).sum()

    x = normal(128, 128)
    expected, plans = planned(tracer.grad(jax.jit(loss)), x)
    assert not plans and jnp.isfinite(expected).all()
    for numerics in ("relaxed", "strict"):
        gradient = tracer.grad(tracer.compile(loss, numerics=numerics))
        found, plans = planned(lambda x, gradient=gradient: [gradient(x), gradient(x)][1], x)
        assert_same(found, expected, rtol=1e-5)
        assert {each.target.numerics for each in plans} == {numerics}


def test_ties_keep_the_derivative_of_what_was_written():
    def largest(x):
        return jnp.sort(x)[-1]

    x = jnp.ones(4096)
    assert_same(jax.grad(tracer.compile(largest))(x), jax.grad(largest)(x))


def with_metric(x):
    def step(totals, each):
        return (totals[0] + each**2, totals[1] + jnp.sqrt(each)), None

    return lax.scan(step, (0.0, 0.0), x)[0]


def with_search(x):
    return (x**2).sum(), lax.while_loop(lambda y: y > 1, lambda y: y / 2, x.sum())


@pytest.mark.parametrize("fn", [with_metric, with_search])
@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["bare", "jit"])
def test_an_unused_result_is_not_differentiated(fn, outer):
    x = jnp.arange(4.0)
    assert_same(outer(jax.grad(tracer.compile(fn), has_aux=True))(x)[0], 2 * x)


def test_second_derivatives_of_a_scan():
    def curvature(fn):
        return jax.grad(lambda x: jax.grad(lambda x: fn(x)[0])(x).prod())

    x = jnp.arange(1.0, 5.0)
    assert_same(curvature(tracer.compile(with_metric))(x), curvature(jax.jit(with_metric))(x))


def test_a_linearised_function_can_be_jitted():
    x = normal(8)
    _, linear = jax.linearize(tracer.compile(jnp.sin), x)
    assert_same(jax.jit(linear)(x), x * jnp.cos(x), rtol=1e-6)


def test_donation_passes_through_vmap():
    x = jnp.ones((2, 8))
    jax.vmap(tracer.compile(jnp.sin, donate_argnums=0))(x)
    assert x.is_deleted()


def test_an_effect_happens_once():
    seen = []

    def noisy(x):
        jax.debug.callback(seen.append, x[0, 0])
        return pooled(x)

    jax.grad(tracer.compile(noisy))(normal(128, 128))
    jax.effects_barrier()
    assert len(seen) == 1


def test_what_was_transformed_does_not_keep_the_function_alive():
    def fn(x):
        return pooled(x)

    jax.grad(tracer.compile(fn))(normal(16, 16))
    watched = weakref.ref(fn)
    del fn
    gc.collect()
    assert watched() is None
