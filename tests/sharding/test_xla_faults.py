"""The faults of XLA that `sharding` works around. When one is mended, its workaround can go."""

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

from tests.support import run_python

pytestmark = pytest.mark.eight_devices

UNEVEN_UNSIGNED_IDS = """
import resource

import jax
import numpy as np
from jax import P, lax

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), P("x"))


def update(table, ids, rows):
    ids, rows = lax.with_sharding_constraint((ids, rows), split)
    return lax.scatter_add(table, ids, rows, lax.ScatterDimensionNumbers((), (0,), (0,)))


jax.jit(update)(np.zeros(16), np.zeros((13, 1), np.uint32), np.ones(13))
"""


def test_a_sum_across_devices_loses_negative_zero():
    mesh = Mesh(jax.devices(), ("x",))
    total = jax.shard_map(lambda x: lax.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
    assert not np.signbit(jax.jit(total)(np.full(8, -0.0))).any()


def test_collecting_a_dimension_with_empty_parts_loses_negative_zero():
    split = NamedSharding(Mesh(jax.devices(), ("x",)), P("x"))
    collect = jax.jit(
        lambda x: lax.with_sharding_constraint(x, split), out_shardings=split.update(spec=P())
    )
    assert not np.signbit(collect(np.full((2, 4), -0.0))).any()


def test_a_slice_update_that_starts_out_of_range_is_dropped():
    split = NamedSharding(Mesh(jax.devices(), ("x",)), P("x"))
    write = jax.jit(
        lambda table, at: lax.dynamic_update_slice(table, np.ones((1, 4), int), (at, 0))
    )
    assert write(jax.device_put(np.zeros((32, 4), int), split), 40).sum() == 0


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="jaxlib 0.12.2 does not abort")
def test_uneven_unsigned_ids_abort():
    assert "Check failed" in run_python("-c", UNEVEN_UNSIGNED_IDS).stderr
