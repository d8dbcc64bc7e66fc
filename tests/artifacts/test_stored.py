"""The artifacts of past versions, on a day when JAX refuses its own serialised form."""

import datetime
import re
import time

import jax
import numpy as np
import pytest

import tracer
from tests.fixtures import programs
from tests.fixtures.programs import Layer, Mode, Opaque, Settings, ramp, scaler, stored
from tests.support import ROOT, assert_same, succeed

each_format = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture(autouse=True)
def years_later(monkeypatch):
    def refuse(*_, **__):
        raise ValueError("It is older than the 6-month backward-compatibility window.")

    class Later(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.fromtimestamp(time.time(), tz)

    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 4 * 365 * 86400)
    monkeypatch.setattr(datetime, "datetime", Later)
    monkeypatch.setattr("jax.export.deserialize", refuse)
    monkeypatch.setattr("jax.export.Exported.serialize", refuse)
    monkeypatch.setattr("jax._src.export.serialization.deserialize", refuse)


@each_format
def test_a_rewrite(version):
    loaded = tracer.load(stored("rewrite", version))
    table, ids = jax.device_put(ramp(4096, 16)), np.array([3, 5, 3])
    expected = programs.lookup_step(table, ids)
    assert_same(loaded(table, ids), expected, rtol=1e-6)
    assert table.is_deleted()
    assert "cpu: sparse_update" in repr(loaded)
    assert loaded._manifest["programs"][0]["xla_hints"] == ["in_place"]


@each_format
def test_symbolic_sizes_keys_weak_types_and_an_unused_argument(version):
    loaded = tracer.load(stored("symbolic", version))
    assert str(loaded.arguments["x"].shape) == "(b, 2*c)"
    for shape in ((1, 2), (5, 6)):
        args = ramp(*shape), jax.random.key(7), ramp(2), 4
        assert_same(loaded(*args), jax.jit(programs.pair_up)(*args))
    with pytest.raises(ValueError, match="Division had remainder 1"):
        loaded(ramp(2, 3), *args[1:])

    def outer(x):
        return loaded(x, *args[1:])[0]

    again = tracer.export(outer, programs.any_size("n, 4"))
    assert_same(again(ramp(3, 4)), outer(ramp(3, 4)))


@each_format
def test_linear_algebra(version):
    loaded = tracer.load(stored("linalg", version))
    args = ramp(4, 4) + np.eye(4, dtype=np.float32), ramp(4)
    assert_same(loaded(*args), jax.jit(programs.factorise)(*args), rtol=1e-5)
    assert {"lapack_spotrf_ffi", "lapack_sgesdd_ffi"} < set(loaded.custom_calls())


def test_meshes_and_linear_algebra_in_a_process_that_has_used_neither():
    script = """
import jax, numpy as np, tracer
from tests.fixtures.programs import DEVICES, ramp, stored

jax.config.update("jax_num_cpu_devices", DEVICES)
jax.export.deserialize = None
table, ids, x = ramp(8192, 32), np.arange(4096) * 7919 % 8192, ramp(12, 8)
for version in (1, 2):
    solution, *_ = tracer.load(stored("linalg", version))(np.eye(4), np.ones(4))
    np.testing.assert_allclose(solution, 0.5, rtol=1e-6)

    lookup = tracer.load(stored("mesh", version))
    rows = lookup(table, ids)
    np.testing.assert_array_equal(rows, table[ids])
    print("all_to_all" in lookup.as_text(), rows.sharding.shard_shape(rows.shape))

    centre = tracer.load(stored("explicit_mesh", version))
    centred = centre(x, 3.0)
    np.testing.assert_allclose(centred, 3 * x - x.mean(0), atol=1e-5)
    with jax.set_mesh(centred.sharding.mesh):
        twice = jax.jit(lambda x: centre(x, 1.0) + x)(centred)
    np.testing.assert_allclose(twice, 2 * centred - np.mean(centred, 0), atol=1e-5)
    print(jax.typeof(centred), jax.typeof(twice))
"""
    expected = ["True (1024, 32)", "float32[12@(x,y),8] float32[12@(x,y),8]"]
    assert succeed("-c", script).splitlines() == expected * 2


@each_format
@pytest.mark.parametrize(
    ("position", "other"),
    [
        (0, Layer(ramp(2), (jax.nn.log_softmax, 2))),
        (0, Layer(ramp(2), (jax.nn.softmax, 2, 2))),
        (0, Layer(ramp(2), (jax.nn.softmax, None))),
        (1, Layer(ramp(2), Mode.TRAIN)),
        (1, Layer(ramp(2), 2)),
        ("settings", Settings(2.0, Mode.EVAL)),
        ("opaque", Opaque(2.0)),
        ("fn", scaler(4)),
    ],
)
def test_other_static_values_are_refused(version, position, other):
    args = [{"weight": ramp(2)}] * 2
    kwargs = {position: other} if isinstance(position, str) else {}
    if not kwargs:
        args[position] = other
    is_unknown = version == 1 and (position == "fn" or getattr(other, "option", None) is Mode.TRAIN)
    noticed = pytest.warns(UserWarning) if is_unknown else pytest.raises(TypeError, match="static")
    with noticed:
        tracer.load(stored("statics", version))(*args, **kwargs)


def test_format_2_knows_its_static_values_on_any_python_and_jax():
    args = programs.configured_arguments()
    assert_same(tracer.load(stored("statics", 2))(*args), programs.configured(*args), rtol=1e-6)


def test_format_1_warns_of_the_static_values_that_it_cannot_check(tmp_path):
    first, second, settings, _, fn = args = programs.configured_arguments()
    tracer.load(stored("statics", 1)).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes()[8] == 2
    for path in (stored("statics", 1), tmp_path / "again"):
        loaded, plain = tracer.load(path), {"weight": second.weight}
        assert_same(loaded(first, plain, settings=settings), programs.configured(*args), rtol=1e-6)
        with pytest.warns(UserWarning, match="format 1 stores only that text"):
            loaded(first, plain, fn=fn)
        with pytest.warns(UserWarning, match="format 1 stores only the names"):
            assert_same(loaded(first, second), programs.configured(*args), rtol=1e-6)


def test_they_are_of_their_format_and_name_no_folder():
    paths = list((ROOT / "tests/fixtures").glob("*.tracer"))
    assert len(paths) == 13
    for path in paths:
        contents = path.read_bytes()
        assert path.suffixes[0] == f".v{contents[8]}"
        assert not re.search(rb"/\w+/[\w./-]+\.py", contents)
