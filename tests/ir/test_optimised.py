"""Promise 3: derivatives around a compiled function are those of the original."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import tracer
from tests.support import assert_same, cancel_negations, fired, lookup_step, normal
from tracer import op, var


@tracer.rewrite(op("slice", op("sort", var("x")), start_indices=(1,)))
def larger_of_two(x):
    """Right in value. At a tie its derivative is [0.5, 0.5], where that of sort is [0, 1]."""
    return x.max(keepdims=True)


def largest(x):
    return jnp.sort(x)[-1] ** 3


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.jit(jax.grad(f)),
        lambda f: tracer.compile(jax.grad(f)),
        lambda f: jax.grad(tracer.compile(f)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda x: lax.scan(lambda c, _: (c + f(x), None), 0.0, length=2)[0]),
        lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, x])).sum()),
        lambda f: lambda x: jax.vmap(jax.grad(f))(x[None]),
        lambda f: lambda x: jax.linearize(f, x)[1](jnp.array([1.0, 2.0])),
    ],
)
def test_ties(transform):
    step, tie = tracer.compile(largest, extra_rewrites=[larger_of_two]), jnp.ones(2)
    assert fired(step, tie) == ["larger_of_two"]
    assert_same(transform(step)(tie), transform(jax.jit(largest))(tie))


@jax.custom_jvp
def steep(x):
    return x


steep.defjvp(lambda primals, tangents: (steep(*primals), 5 * tangents[0]))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (clipped(x), None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def rewritten(fn):
    """`fn` compiled so that a rule fires in it."""

    def with_negations(x, *rest):
        return fn(lax.neg(-x), *rest)

    return tracer.compile(with_negations, extra_rewrites=[cancel_negations])


@pytest.mark.parametrize("inner", [lax.stop_gradient, steep, clipped, jax.nn.relu])
def test_custom_rules_survive(inner):
    def fn(x):
        return jnp.sum(jnp.sin(inner(x)) * x)

    x = jnp.array([0.0, 1.0, -2.0])
    assert fired(rewritten(fn), x) == ["cancel_negations"]
    for order in (jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.jacrev(jax.grad(f))):
        assert_same(order(rewritten(fn))(x), order(jax.jit(fn))(x), rtol=1e-6)


def test_remat_survives():
    def fn(x):
        return jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)))(x).sum()

    assert "optimization_barrier" in jax.jit(jax.grad(rewritten(fn))).lower(normal(3)).as_text()


def test_an_unperturbed_input_gains_no_nan():
    step = rewritten(lambda x, y: x + jnp.sqrt(y))
    assert jax.jacfwd(step)(1.0, 0.0) == 1


def test_an_unperturbed_output_gains_no_nan():
    step = rewritten(lambda x, y: (2 * x, y * y))

    def outer(x):
        moved, still = step(x, 0.0)
        return moved + jnp.sqrt(still) + jax.pure_callback(np.sin, still, still)

    assert jax.jacfwd(outer)(1.0) == jax.grad(jax.jit(outer))(1.0) == 2


def test_integers_and_keys_pass_through():
    def fn(x, count, key):
        return jnp.sum(x * count * jax.random.normal(key, x.shape)), (
            count + 1,
            jax.random.split(key),
        )

    args = (normal(3), 2, jax.random.key(0))
    ours, theirs = (jax.grad(f, has_aux=True)(*args) for f in (rewritten(fn), jax.jit(fn)))
    assert_same(ours, theirs)


def test_a_callback_runs_once_under_grad():
    calls = []

    def fn(x):
        jax.debug.callback(calls.append, x)
        return jnp.sin(x)

    jax.grad(rewritten(fn))(1.0)
    jax.effects_barrier()
    assert len(calls) == 1


def test_transposing_a_lowered_convolution():
    kernel, x = normal(3, 1, 8), normal(2, 9, 8, seed=1)

    def fn(x):
        order = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, order, 8)

    assert fired(fn, x) == ["grouped_convolution"]
    ours, theirs = (jax.linear_transpose(c(fn), x)(x) for c in (tracer.compile, jax.jit))
    assert_same(ours, theirs, rtol=1e-6)


def test_differentiating_through_sparse_updates():
    def train(table, batches):
        return lax.scan(lambda t, ids: (lookup_step(t, ids), None), table, batches)[0][:5].sum()

    args = (normal(20_000, 4), jnp.array([[1, 1, 2], [2, 3, 1]]))
    assert fired(train, *args) == ["sparse_update"]
    assert_same(jax.grad(tracer.compile(train))(*args), jax.grad(train)(*args), rtol=1e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: clipped(jnp.sin(x)),
        lambda x: lax.cond(x > 0, jnp.sin, jnp.exp, x),
        lambda x: x * lax.psum(x, "batch"),
    ],
)
@pytest.mark.parametrize("between", [lambda f: f, jax.jit, jax.checkpoint])
def test_grad_of_vmap(fn, between):
    def gradient(step):
        batched = between(jax.vmap(step, axis_name="batch"))
        return jax.grad(lambda x: batched(x).sum())(jnp.array([1.0, -2.0]))

    assert_same(gradient(rewritten(fn)), gradient(jax.jit(fn)), rtol=1e-6)


def test_a_mixed_second_derivative_through_scan():
    def mixed(step):
        def total(weight, y):
            return lax.scan(lambda c, s: (c + weight * step(y, s), None), 0.0, jnp.ones(2))[0]

        return jax.grad(jax.grad(total), argnums=1)(1.0, 3.0)

    def fn(y, s):
        return steep(y) * s

    assert mixed(rewritten(fn)) == mixed(jax.jit(fn)) == 10


def test_checkify_sees_inside_and_can_be_differentiated():
    checked = checkify.checkify(rewritten(jnp.log), checkify.float_checks)
    assert "nan generated by primitive: log" in checked(-1.0)[0].get()
    assert jax.grad(lambda x: checked(x)[1])(2.0) == 0.5


def test_an_export_is_differentiated_as_captured():
    step = tracer.compile(largest, extra_rewrites=[larger_of_two])
    exported = jax.export.export(step)(jnp.ones(2))
    assert_same(jax.grad(exported.call)(jnp.ones(2)), jax.grad(largest)(jnp.ones(2)))
