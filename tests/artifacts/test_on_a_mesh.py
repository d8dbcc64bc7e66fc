"""Sharded programs through a file, and recompilation for another place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

import tracer
from tests.support import normal

pytestmark = pytest.mark.eight_devices

TABLE, IDS = np.asarray(normal(8192, 32)), np.arange(4096, dtype=np.int32) * 7919 % 8192


def reloaded(tmp_path, *args, **kwargs):
    tracer.export(*args, **kwargs, path=tmp_path / "step")
    return tracer.load(tmp_path / "step")


def lookup(table, ids):
    return table[ids]


@pytest.mark.parametrize("mesh", [{"x": 8}, AbstractMesh((2, 4), ("y", "x"), (AxisType.Auto,) * 2)])
def test_a_planned_lookup(tmp_path, mesh):
    spmd = tracer.SpmdConfig(mesh, {"table": P("x"), "ids": P("x")}, gather="routed")
    step = tracer.compile(lookup, spmd=spmd)
    loaded = reloaded(tmp_path, step, TABLE, IDS, platforms=["tpu", "cpu"])
    assert all("all_to_all" in loaded.as_text(each) for each in loaded.platforms)
    rows = loaded(TABLE, IDS)
    np.testing.assert_array_equal(rows, TABLE[IDS])
    assert rows.sharding.is_equivalent_to(step(TABLE, IDS).sharding, 2)


def test_a_mesh_that_this_machine_lacks(tmp_path):
    spmd = tracer.SpmdConfig({"x": 32}, {"table": P("x"), "ids": P("x")})
    loaded = reloaded(tmp_path, tracer.compile(lookup, spmd=spmd), TABLE, IDS, platforms="cpu,tpu")
    assert "tpu on the mesh x=32: partition" in repr(loaded)
    with pytest.raises(ValueError, match="exported for 32 devices, but JAX finds 8"):
        loaded(TABLE, IDS)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments_of_any_batch_size(tmp_path, kind):
    split = NamedSharding(Mesh(jax.devices()[::-1], ("x",), (kind,)), P("x"))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("8*b, 32"), np.float32, sharding=split)
    loaded = reloaded(tmp_path, lambda x, scale: x * scale - x.mean(0), batch, 2.0)
    for x in (TABLE[:16], jax.device_put(TABLE[:24], split)):
        result = loaded(x, 3.0)
        np.testing.assert_allclose(result, 3 * x - np.mean(x, 0), atol=1e-5)
        assert result.sharding.shard_shape(x.shape) == (len(x) // 8, 32)


def test_a_program_that_is_split_only_within(tmp_path):
    mesh = Mesh(jax.devices(), ("x",))
    total = jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
    assert reloaded(tmp_path, total, np.arange(8))(np.arange(8)) == 28


def test_recompiling_for_another_device_or_sharding():
    step, x = tracer.compile(lambda x: x + 1), jnp.ones(8)
    mesh = Mesh(jax.devices(), ("x",))
    for place in (*jax.devices()[:2], NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))):
        step(jax.device_put(x, place))
    step(jax.device_put(x, jax.devices()[1]))
    device, _, layout = step.recompilations
    assert device == "the device of x changed from {} to {}".format(*jax.devices()[:2])
    assert layout == f"the sharding of x changed from {P()} on {{'x': 8}} to {P('x')} on {{'x': 8}}"
