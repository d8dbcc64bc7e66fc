"""`profile`. No test here judges a speed, only where time is said to go."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import tracer
from tests.support import lookup_step, normal
from tracer.profiling import measuring


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_RUNS", 2)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(256, name="first")(x)
        return nn.Dense(8, name="second")(jnp.tanh(hidden)).sum()


def test_time_is_split_by_line_layer_and_direction():
    x = normal(64, 256)
    found = tracer.profile(jax.value_and_grad(Net().apply), Net().init(jax.random.key(0), x), x)
    first = {x.is_backward: x for x in found.lines if x.layer == "Net/first"}
    assert first.keys() == {False, True}
    assert first[True].source == first[False].source
    assert 'name="first"' in str(found)
    assert first[False].products == 64 * 256 * 256
    assert sum(each.seconds for each in found.lines) == pytest.approx(found.seconds)
    assert sum(each.jit_seconds for each in found.lines) == pytest.approx(found.jit_seconds)
    page = found.html()
    assert page.index("Where the time goes") < page.index("Graph")


def test_a_line_says_what_was_done_or_what_would_help():
    table, ids = normal(50_000, 16), jnp.arange(4)
    assert "use donate_argnums" in str(tracer.profile(lookup_step, table, ids))
    step = tracer.compile(lookup_step, donate_argnums=0)
    assert "rewritten by sparse_update" in str(tracer.profile(step, table, ids))
    assert not table.is_deleted()


def test_it_repeats_no_effect():
    seen, count = [], jax.new_ref(jnp.zeros(()))

    def noisy(x):
        jax.debug.callback(seen.append, x)
        io_callback(seen.append, None, x, ordered=True)
        count[...] += 1
        return jnp.sin(x)

    tracer.profile(noisy, normal(8))
    jax.effects_barrier()
    assert (seen, count[...]) == ([], 0)
    with pytest.raises(ValueError, match=r"test_profile.py:\d+: profiling would repeat"):
        tracer.profile(lambda x: io_callback(np.sin, x, x), normal(8))


def test_it_needs_real_arrays():
    with pytest.raises(TypeError, match="needs real arrays"):
        tracer.profile(jnp.sin, jax.ShapeDtypeStruct((8,), np.float32))


@pytest.mark.eight_devices
def test_on_a_mesh():
    rows = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
    found = tracer.profile(lambda x: jnp.tanh(x).sum(), jax.device_put(normal(64, 64), rows))
    assert any(each.source.startswith(__file__) for each in found.lines)


def test_a_jitted_function_keeps_its_static_and_donated_arguments():
    @jax.jit(static_argnames="times", donate_argnums=0)
    def step(table, ids, times):
        for _ in range(times):
            table = lookup_step(table, ids)
        return table

    class Model:
        @jax.jit(static_argnums=0)
        def first_row(self, x):
            return (x @ x)[0]

    table, ids = normal(50_000, 8), np.arange(4)
    assert tracer.explain(step, table, ids, times=1).rewrites[0].rule == "sparse_update"
    assert tracer.profile(step, table, ids, 2).seconds > 0
    tracer.verify(step, table, ids, 2)
    assert tracer.explain(Model().first_row, normal(512, 512)).rewrites[0].rule == "slice_first"
