"""`install`: what it reaches, what it leaves, and that nothing compiles more often."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from tests.support import assert_same, normal
from tracer.ir.sources import user_line
from tracer.jit.staging import outcomes


@pytest.fixture
def traces():
    """One for each time that tracer plans a function."""
    found = []
    token = outcomes.set(found)
    tracer.install()
    yield found
    tracer.uninstall()
    outcomes.reset(token)


def smooth(state, x):
    return jnp.tanh(state + x), state


def halve(x):
    return x / 2


def is_large(x):
    return x.sum() > 1


def add_index(index, x):
    return jnp.sin(x) + index


LOOPS = {
    "scan": lambda x: lax.scan(smooth, x[0], x, reverse=True),
    "while_loop": lambda x: lax.while_loop(is_large, halve, abs(x)),
    "fori_loop": lambda x: lax.fori_loop(0, 9, add_index, x),
    "map": lambda x: lax.map(halve, x),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_outside_any_jit_is_compiled_as_often_as_under_jax(name, traces):
    x = normal(20, 4)
    tracer.uninstall()
    expected = LOOPS[name](x)
    compilations = []
    for is_installed in (False, True):
        if is_installed:
            tracer.install()
        assert_same(LOOPS[name](x), expected, rtol=1e-6)
        with jax.log_compiles(), CountedCompilations() as counted:
            LOOPS[name](x + 1)
        compilations.append(counted.count)
    assert traces[0].fn.__name__.startswith(f"{name}(")
    assert traces[0].plan.target.outermost
    assert user_line([traces[0].plan.captured.nodes[0].source]).path == __file__
    assert compilations[1] <= compilations[0]


class CountedCompilations:
    count = 0

    def __enter__(self):
        jax.monitoring.register_event_duration_secs_listener(self.note)
        return self

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self.note)

    def note(self, event, *_, **__):
        self.count += event.endswith("backend_compile_duration")


def test_a_loop_under_grad_and_vmap(traces):
    def gradients(x):
        return jax.vmap(jax.grad(lambda x: LOOPS["scan"](x)[0].sum()))(x)

    found = gradients(normal(3, 20, 4))
    assert [each.fn.__name__ for each in traces] == [
        "vmap(jvp(scan(smooth)))",
        "vmap(transpose(jvp(scan(smooth))))",
    ]
    tracer.uninstall()
    assert_same(found, gradients(normal(3, 20, 4)), rtol=1e-5)


def test_a_loop_inside_a_jit_is_part_of_it(traces):
    jax.jit(LOOPS["map"])(normal(5, 2))
    jax.make_jaxpr(LOOPS["scan"])(normal(5, 2))
    with jax.disable_jit():
        LOOPS["fori_loop"](normal(5, 2))
    assert [each.fn for each in traces] == [LOOPS["map"]]


def test_pmap(traces):
    def per_device(x, power):
        return lax.psum((x @ x)[0] ** power, "i")

    x = normal(1, 512, 512)
    found = [jax.pmap(per_device, "i", static_broadcasted_argnums=1)(x, 2) for _ in range(2)]
    assert [each.rule for trace in traces for each in trace.plan.decisions][:1] == ["slice_first"]
    assert len(traces) == 1
    tracer.uninstall()
    assert_same(found[0], jax.pmap(per_device, "i", static_broadcasted_argnums=1)(x, 2), rtol=1e-4)


def test_pmap_tells_apart_functions_that_share_attributes(traces):
    def loss(x):
        return (x**2).sum()

    x = jnp.array([[1.0, 2.0]])
    assert jax.pmap(loss)(x) == 5
    np.testing.assert_array_equal(jax.pmap(jax.grad(loss))(x), 2 * x)
    assert vars(loss) == {}


def test_uninstalling_reaches_the_names_that_a_library_kept(traces):
    kept = jax.jit
    assert pickle.loads(pickle.dumps(kept)) is kept
    tracer.install()
    assert "tracer" in repr(jax.jit(halve))
    tracer.uninstall()
    assert "tracer" not in repr(kept(halve)) + repr(jax.jit(halve))


def test_gradients_are_replaced_only_on_request(traces):
    def masked(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0).sum()

    x = jnp.array([-1.0, 4.0])
    assert np.isnan(jax.grad(masked)(x)[0])
    tracer.install(grad=True)
    for grad in (jax.grad, eqx.filter_grad):
        np.testing.assert_array_equal(grad(masked)(x), [0, 0.25])


def test_a_notebook_loads_it_and_shows_a_report_as_a_page():
    plain = jax.jit
    tracer.load_ipython_extension(None)
    is_installed = jax.jit is not plain
    tracer.unload_ipython_extension(None)
    assert is_installed
    assert jax.jit is plain
    shown = tracer.explain(halve, 1.0)._repr_html_()
    assert shown.startswith('<iframe srcdoc="&lt;!doctype html&gt;')
