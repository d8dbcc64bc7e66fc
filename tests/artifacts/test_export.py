"""Artifacts: what they hold, who can run them, and what damage does."""

import collections
import enum
import os
import pickle
import struct

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tracer
from tests.support import ROOT, assert_same, lookup_step, normal, pool_gradient, run_python
from tracer.artifacts import CustomCallWarning

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
ADAM = optax.adam(0.1)


def adam_step(params, state, x):
    loss, gradients = jax.value_and_grad(lambda p: jnp.tanh(x @ p["w"] + p["b"]).mean())(params)
    updates, state = ADAM.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def adam_arguments(batch=4):
    params = {"w": jnp.arange(6.0).reshape(3, 2) / 10, "b": jnp.zeros(2)}
    return params, ADAM.init(params), jnp.arange(3.0 * batch).reshape(batch, 3) / 10


def any_batch(*rest):
    return jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *rest), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.tracer"


@pytest.fixture
def through_a_file(path):
    def round_trip(*args, **kwargs):
        tracer.export(*args, **kwargs, path=path)
        return tracer.load(path)

    return round_trip


def test_a_step_with_optax_state_and_any_batch_size(through_a_file):
    loaded = through_a_file(adam_step, *adam_arguments()[:2], any_batch(3), platforms=PLATFORMS)
    assert loaded.platforms == PLATFORMS
    for batch in (1, 5):
        args = adam_arguments(batch)
        assert_same(loaded(*args), jax.jit(adam_step)(*args), rtol=1e-6)


def test_it_runs_without_the_source_or_optax(path):
    tracer.export(adam_step, *adam_arguments(), path=path)
    script = """
import sys, jax, numpy as np, tracer
step = tracer.load("step.tracer")
params, state, x = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), [*step.arguments.values()])
for _ in range(2):
    params, state, loss = step(params, state, x)
print(state[0].count, type(state[0]).__name__, params["b"][0], "optax" in sys.modules)
"""
    done = run_python("-c", script, cwd=path.parent)
    count, name, bias, imported = done.stdout.split() or pytest.fail(done.stderr)
    assert (count, name, imported) == ("2", "ScaleByAdamState", "False")
    assert float(bias) == pytest.approx(-0.2, abs=1e-3)


def test_an_artifact_of_the_first_format_still_runs():
    """It is `adam_step` for any batch size and all platforms, from jax 0.10.2. Never remake it."""
    loaded = tracer.load(ROOT / "tests/fixtures/adam_step.v1.tracer")
    args = adam_arguments(7)
    assert_same(loaded(*args), jax.jit(adam_step)(*args), rtol=1e-6)
    assert loaded.platforms == PLATFORMS


def test_each_platform_gets_its_own_lowerings_and_cost_model():
    def fn(image, scores, a, v):
        return pool_gradient(image), jnp.sort(scores)[:, -3:], a @ a @ v

    args = normal(8, 8), normal(64, 2000), normal(256, 256), normal(256)
    artifact = tracer.export(fn, *args, platforms=["tpu", "cpu"])
    cpu, tpu = map(artifact.as_text, ("cpu", "tpu"))
    assert ("select_and_scatter" in cpu, "select_and_scatter" in tpu) == (False, True)
    assert ("top_k" in cpu, "top_k" in tpu) == (True, False)
    assert "  tpu: reorder_products\n" in repr(artifact)
    assert_same(artifact(*args), jax.jit(fn)(*args), rtol=1e-5)
    assert tracer.explain(fn, *args).target.platform == "cpu"


def test_a_donated_table_is_still_updated_in_place(through_a_file):
    table, ids = normal(4096, 16), jnp.array([3, 5, 3])
    loaded = through_a_file(tracer.compile(lookup_step, donate_argnums=0), table, ids)
    assert "sparse_update" in repr(loaded)
    expected = lookup_step(table, ids)
    assert_same(loaded(table, ids), expected, rtol=1e-6)
    assert table.is_deleted()


class Layer(eqx.Module):
    weight: jax.Array
    activation: object = eqx.field(static=True)


Metrics = collections.namedtuple("Metrics", "loss by_layer")


def test_results_have_the_callers_classes(through_a_file):
    def fn(layer, ordered, key):
        doubled = jax.tree.map(lambda x: 2 * x, (layer, ordered))
        return doubled, Metrics(layer.weight.sum(), {1: None, 2: [()]}), jax.random.split(key)

    ordered = collections.OrderedDict(z=normal(1), a=normal(2))
    args = Layer(normal(2), jnp.tanh), ordered, jax.random.key(0)
    loaded = through_a_file(fn, *args)
    assert_same(loaded(*args), jax.jit(fn)(*args))
    (layer, plain), *_ = loaded({"weight": normal(2)}, dict(ordered), args[2])
    assert_same(
        (layer, plain), ({"weight": 2 * normal(2)}, {"z": 2 * normal(1), "a": 2 * normal(2)})
    )


def test_static_fields_are_built_in(through_a_file):
    loaded = through_a_file(lambda layer: layer.activation(layer.weight), Layer(1.0, jnp.tanh))
    assert loaded(Layer(0.0, jnp.tanh)) == loaded({"weight": 0.0}) == 0
    with pytest.raises(TypeError, match="layer was exported with the static field tanh, not exp"):
        loaded(Layer(0.0, jnp.exp))


def test_weak_results_stay_weak(through_a_file):
    weak, strong = through_a_file(lambda x, y: (x + 1, y + 1), 1.0, normal(1))(1.0, normal(1))
    assert (weak.weak_type, strong.weak_type) == (True, False)


def test_custom_calls_are_named(path):
    def fn(x):
        return jnp.linalg.cholesky(x), jax.ffi.ffi_call("my_kernel", x)(x)

    with pytest.warns(CustomCallWarning, match="cpu program of fn calls lapack_spotrf_ffi, my_k"):
        tracer.export(fn, normal(2, 2), path=path)
    assert tracer.load(path).custom_calls("cpu") == ["lapack_spotrf_ffi", "my_kernel"]
    assert "promise: lapack_spotrf_ffi, my_kernel" in repr(tracer.load(path))
    assert tracer.export(adam_step, *adam_arguments()[:2], any_batch(3)).custom_calls() == []
    with pytest.raises(ValueError, match="my_kernel"):
        tracer.export(jax.ffi.ffi_call("my_kernel", (), has_side_effect=True), 1.0)


def test_every_type_of_array_keeps_its_type(through_a_file):
    kinds = (bool, jnp.int4, jnp.uint16, jnp.float8_e4m3fn, jnp.bfloat16, jnp.complex64)
    arrays = [*(jnp.ones(2, each) for each in kinds), jax.random.key(1, impl="unsafe_rbg")]
    results = through_a_file(lambda x: x, arrays)(arrays)
    assert list(map(jax.typeof, results)) == list(map(jax.typeof, arrays))
    with jax.enable_x64(True):
        wide = through_a_file(lambda x: x / 3, np.ones(1))
        assert wide(np.ones(1)).item() == 1 / 3
    with pytest.raises(TypeError, match="Turn on jax_enable_x64"):
        wide(np.ones(1))


def test_it_works_while_jit_is_replaced(through_a_file, monkeypatch):
    loaded = through_a_file(jnp.negative, 1.0)
    monkeypatch.setattr(jax, "jit", None)
    assert loaded(1.0) == -1


def test_it_names_no_folder_of_this_machine(path):
    assert "test_export.py" in tracer.export(adam_step, *adam_arguments(), path=path).as_text()
    assert not any(os.fsencode(x) in path.read_bytes() for x in (ROOT, optax.__path__[0]))


def test_static_arguments_are_built_in(through_a_file):
    step = tracer.compile(lambda x, n, y, *, scale: x**n * scale - y, static_argnames="n")
    loaded = through_a_file(step, 2.0, 3, 1.0, scale=2.0)
    assert loaded(3.0, 1.0, scale=1.0) == loaded(3.0, 3, 1.0, scale=1.0) == 26
    assert loaded(3.0, y=1.0, n=3, scale=1.0) == 26
    with pytest.raises(TypeError, match="exported for the static n=3, not 2"):
        loaded(3.0, 2, 1.0, scale=1.0)
    with pytest.raises(TypeError, match=r"to take \(x, n, y, scale=\), not \(..., ...\)"):
        loaded(3.0, 1.0)


def test_a_loaded_function_can_be_part_of_another(through_a_file):
    loaded = through_a_file(jnp.sin, normal(3))
    assert_same(tracer.compile(lambda x: 2 * loaded(x))(normal(3)), 2 * jnp.sin(normal(3)), 1e-6)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": np.ones((3, 2)), "bias": np.ones(2)}, r"params .* entries \['b', 'w'\], but it has"),
        ({"w": np.ones((2, 2)), "b": np.ones(2)}, r"params\['w'\] .* float32\[3, 2\], but is"),
        ({"w": np.ones((3, 2), int), "b": np.ones(2)}, "but is int32"),
        ({"w": None, "b": np.ones(2)}, "exported as an array"),
        (np.ones(2), "but it is ndarray"),
    ],
)
def test_wrong_arguments_are_named(params, message):
    with pytest.raises(TypeError, match=message):
        tracer.export(adam_step, *adam_arguments())(params, *adam_arguments()[1:])


def test_what_cannot_be_exported_or_run():
    with pytest.raises(ValueError, match=r"no platform 'gpu'. Choose from cpu, cuda"):
        tracer.export(jnp.sin, 1.0, platforms=["gpu"])
    with pytest.raises(ValueError, match="exported for tpu, but this call would run on cpu"):
        tracer.export(jnp.sin, 1.0, platforms="tpu")(1.0)
    with pytest.raises(ValueError, match=r"test_export.py:\d+: debug_\w+ calls back into Python"):
        tracer.export(lambda x: jax.debug.print("{}", x), 1.0)
    with pytest.raises(TypeError, match=r"The key .* cannot be exported"):
        tracer.export(lambda x: {enum.Enum("Part", "A").A: x}, 1.0)


def test_every_flipped_bit_and_every_truncation_is_refused(path):
    tracer.export(jnp.sin, 1.0, path=path)
    whole = path.read_bytes()
    for at in [*range(60), *range(60, len(whole), 29), len(whole) - 1]:
        path.write_bytes(whole[:at])
        with pytest.raises(tracer.ArtifactError, match="truncated"):
            tracer.load(path)
        for bit in (1, 64):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            with pytest.raises(tracer.ArtifactError, match="corrupt"):
                tracer.load(path)
    for contents, message in (
        (whole + b"\n", "checksum"),
        (whole[:8] + struct.pack("<I", 3) + whole[12:], "version 3, which is newer .* Upgrade"),
        (pickle.dumps({"a": 1}), "not a tracer artifact"),
    ):
        path.write_bytes(contents)
        with pytest.raises(tracer.ArtifactError, match=message):
            tracer.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*step\.tracer"):
        tracer.export(jnp.sin, 1.0, path=path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_again_keeps_the_permissions(path, mode):
    artifact = tracer.export(jnp.sin, 1.0, path=path)
    path.chmod(mode)
    (link := path.with_name("link")).symlink_to(path)
    artifact.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == mode


def mlp(weights, x):
    return jax.nn.softmax(jax.nn.relu(x @ weights[0]) @ weights[1])[-1]


def cnn(kernel, images):
    def features(images):
        filtered = jax.lax.conv(images, kernel, (1, 1), "SAME")
        pooled = jax.lax.reduce_window(
            filtered, -jnp.inf, jax.lax.max, *[(1, 1, 2, 2)] * 2, "VALID"
        )
        return jnp.tanh(pooled).sum()

    return jax.value_and_grad(features)(images)


@pytest.mark.parametrize(
    ("fn", "shapes", "rule"),
    [
        (mlp, ([(64, 256), (256, 10)], (256, 64)), "slice_first"),
        (cnn, ((4, 3, 3, 3), (2, 3, 8, 8)), "max_pool_gradient"),
    ],
)
def test_another_compiler_runs_the_stablehlo(fn, shapes, rule, through_a_file):
    compiler, runtime = (pytest.importorskip(f"iree.{each}") for each in ("compiler", "runtime"))
    args = jax.tree.map(lambda x: normal(*x) / 8, [*shapes], is_leaf=lambda x: type(x) is tuple)
    loaded = through_a_file(fn, *args)
    assert rule in repr(loaded)
    binary = compiler.compile_str(
        loaded.as_text(),
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=host"],
    )
    main = runtime.load_vm_flatbuffer(binary, driver="local-sync").main
    results = main(*map(np.asarray, jax.tree.leaves(args)))
    assert_same(jax.tree.map(lambda x: jnp.asarray(x.to_host()), results), fn(*args), rtol=1e-4)
