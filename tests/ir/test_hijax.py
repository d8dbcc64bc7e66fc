"""Rules fire under JAX's coming defaults, and derivatives around a compiled function stay JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import tracer
from tests.ir.settings import COMING_DEFAULTS, switched_on
from tests.support import assert_same, fired, normal


@pytest.fixture(params=COMING_DEFAULTS, autouse=True, ids="+".join)
def setting(request):
    with switched_on(request.param):
        yield


def softplus(x):
    return jnp.log(1 + jnp.exp(x))


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda xs, ts: (wrapped(*xs), 3 * ts[0]))
    return wrapped


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (wrapped(x), None), lambda _, g: (5 * g,))
    return wrapped


def saving_names(fn):
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return jax.checkpoint(lambda x: checkpoint_name(fn(x), "kept"), policy=policy)


AROUND = {
    "remat": jax.checkpoint,
    "names": saving_names,
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "mapped custom_vjp": lambda fn: jax.vmap(with_custom_vjp(fn)),
    "nested": lambda fn: jax.checkpoint(with_custom_vjp(jax.checkpoint(with_custom_jvp(fn)))),
    "scan": lambda fn: lambda xs: lax.map(fn, xs),
}


@pytest.mark.parametrize("around", AROUND)
def test_rules_fire_inside(around):
    compiled = tracer.compile(AROUND[around](softplus))
    assert fired(compiled, normal(2)) == ["log_one_plus_exp"]
    np.testing.assert_allclose(compiled(jnp.array([0, 200.0])), [np.log(2), 200], rtol=1e-6)


@pytest.mark.parametrize("around", AROUND)
def test_derivatives_around_a_compiled_function(around):
    def gradient(jit):
        fn = jit(lambda x: AROUND[around](softplus)(x * x))
        return jax.grad(lambda x: fn(x).sum())(normal(2))

    found = gradient(tracer.compile)
    with switched_on([]):
        assert_same(found, gradient(jax.jit), rtol=1e-6)


def test_an_untouched_call_is_written_back_as_it_came():
    def fn(x):
        return jax.checkpoint(jnp.sin)(x) + with_custom_vjp(jnp.cos)(x)

    graph = tracer.ir.jaxprs.from_jaxpr(jaxpr := jax.make_jaxpr(fn)(1.0))
    rebuilt = tracer.ir.jaxprs.to_jaxpr(graph.with_body(graph.nodes, graph.outputs * 2))
    assert [node.op for node in graph.nodes] == ["remat2", "custom_vjp_call", "add"]
    assert [eqn.primitive for eqn in rebuilt.eqns] == [eqn.primitive for eqn in jaxpr.eqns]


def test_a_scan_keeps_its_direction():
    def sums(xs):
        return lax.scan(lambda total, x: (total + x, total), 0.0, xs, reverse=True)[1]

    np.testing.assert_array_equal(tracer.compile(sums)(jnp.arange(3.0)), [3, 2, 0])


def test_effects_in_a_body_run_once():
    seen = []

    def noisy(x):
        jax.debug.callback(seen.append, x)
        return softplus(x)

    assert tracer.compile(lambda x: jax.jit(jax.checkpoint(noisy))(x))(200.0) == 200
    jax.effects_barrier()
    assert seen == [200]


def test_a_collective_in_a_body():
    def total(x):
        return with_custom_vjp(lambda y: lax.psum(y, "x"))(jnp.log(jnp.exp(x).sum()))

    with jax.set_mesh(jax.make_mesh((1,), ("x",))):
        compiled = tracer.compile(jax.shard_map(jax.checkpoint(total), out_specs=jax.P()))
        assert compiled(jax.device_put(jnp.full(1, 200.0), jax.P("x"))) == 200


def test_the_rules_on_scans_fire():
    def loss(into, within, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x @ into + h @ within), None), xs[0], xs)[0].sum()

    shapes = [
        jax.ShapeDtypeStruct(each, np.float32) for each in ((512, 512),) * 2 + ((64, 2, 512),)
    ]
    assert {"hoist_from_scan", "sink_from_scan"} <= set(fired(jax.grad(loss, (0, 1)), *shapes))
