"""What holds of any compiled function still holds when part of it is a native kernel."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import tracer
from lowering.native import machine_code, runtime
from lowering.native.kernel import write_kernel
from lowering.native.machine_code import Processor
from lowering.native.reading import read
from tests.native.programs import OBSERVATIONS, filtering, kernels_in
from tests.native.support import stablehlo
from tests.support import assert_like_jit, assert_same, fired, normal, succeed


def test_transformations_around_it():
    ours, theirs = tracer.compile(filtering), jax.jit(filtering)
    assert_same(*(jax.grad(lambda y, f=f: f(y).sum())(OBSERVATIONS) for f in (ours, theirs)), 1e-5)
    assert_same(*(jax.vmap(f)(np.stack([OBSERVATIONS] * 2)) for f in (ours, theirs)), 1e-5)
    assert_same(*(jax.jit(lambda y, f=f: f(y) + 1)(OBSERVATIONS) for f in (ours, theirs)), 1e-5)


@pytest.mark.parametrize("donated", [(), (0,)])
def test_an_argument_is_overwritten_only_if_it_is_donated(donated):
    def fn(table, ys):
        def add_row(k, table):
            return table.at[k].add(jnp.linalg.solve(jnp.eye(2) * 2 + ys[k] ** 2, ys[k]))

        return lax.fori_loop(0, len(ys), add_row, table)

    table, compiled = jnp.ones((100_000, 2)), tracer.compile(fn, donate_argnums=donated)
    assert kernels_in(compiled.lower(table, OBSERVATIONS).as_text()) == 1
    expected, place = jax.jit(fn)(table, OBSERVATIONS), table.unsafe_buffer_pointer()
    result = compiled(table, OBSERVATIONS)
    assert_same(result, expected, 1e-6)
    assert result.unsafe_buffer_pointer() == place if donated else (table == 1).all()


@pytest.mark.eight_devices
@pytest.mark.parametrize("has_callback", [False, True])
def test_in_a_shard_map(has_callback):
    mesh = jax.make_mesh((8,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def body(ys):
        def step(x, y):
            if has_callback:
                lax.cond(x[0] > 1e9, lambda: jax.debug.print("{}", x), lambda: None)
            return jnp.linalg.solve(jnp.eye(2) * 3 + jnp.outer(y, y), x + y), x

        xs = lax.scan(step, ys[0], ys + lax.axis_index("x"))[1]
        return lax.psum(xs + jnp.searchsorted(jnp.arange(3.0), ys), "x")

    fn = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P())
    compiled = assert_like_jit(fn, normal(800, 2), rtol=1e-5)
    assert kernels_in(compiled.lower(normal(800, 2)).as_text()) == 1


@pytest.mark.parametrize("limit", [1e9, 0.0])
def test_callbacks_in_a_branch_keep_their_count_and_order(limit):
    seen = []

    def fn(ys):
        def watch(covariance):
            def report():
                jax.debug.callback(lambda x: seen.append(round(float(x), 3)), covariance[0, 0])

            lax.cond(covariance[0, 0] > limit, report, lambda: None)
            return covariance

        return filtering(ys, watch)

    expected = jax.block_until_ready(jax.jit(fn)(OBSERVATIONS))
    jax.effects_barrier()
    theirs, seen[:] = list(seen), []
    assert_same(tracer.compile(fn)(OBSERVATIONS), expected, 1e-5)
    jax.effects_barrier()
    assert seen == theirs
    assert len(seen) == (0 if limit else len(OBSERVATIONS))
    assert tracer.explain(fn, OBSERVATIONS).declined == []


@pytest.mark.parametrize("ordered", [False, True])
def test_a_callback_on_every_step_keeps_its_loop_with_xla(ordered):
    seen = []

    def fn(ys):
        def watch(covariance):
            jax.debug.callback(seen.append, covariance[0, 0], ordered=ordered)
            return covariance

        return filtering(ys, watch)

    jax.block_until_ready(tracer.compile(fn)(OBSERVATIONS))
    jax.effects_barrier()
    assert len(seen) == len(OBSERVATIONS)


@pytest.mark.slow
def test_diffrax_goes_native_and_still_raises():
    def solve(rate):
        term = diffrax.ODETerm(lambda t, y, _: rate * jnp.array([y[1], -y[0]]))
        steps = {"stepsize_controller": diffrax.PIDController(1e-5, 1e-5), "max_steps": 64}
        return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, 1, 0.1, jnp.ones(2), **steps).ys

    compiled = assert_like_jit(solve, jnp.float32(1), rtol=1e-4)
    assert fired(compiled, jnp.float32(1)) == ["native_kernel"]
    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(compiled(jnp.float32(1000)))


def test_calls_from_several_threads():
    compiled = tracer.compile(lambda a: jnp.linalg.inv(a + 5 * jnp.eye(3)))
    batches = [normal(30_001, 3, 3, seed=seed) for seed in range(4)]
    expected = [np.asarray(compiled(batch)) for batch in batches]
    assert fired(compiled, batches[0]) == ["native_kernel"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: np.asarray(compiled(batch)), batches * 10))
    for result, alone in zip(results, expected * 10, strict=True):
        np.testing.assert_array_equal(result, alone)


def test_exports_and_other_platforms_get_plain_stablehlo():
    compiled = tracer.compile(filtering)
    exported = jax.export.export(jax.jit(compiled))(OBSERVATIONS)
    assert kernels_in(exported.mlir_module()) == 0
    assert_same(exported.call(OBSERVATIONS), compiled(OBSERVATIONS), 1e-5)
    assert (
        kernels_in(compiled.trace(OBSERVATIONS).lower(lowering_platforms=("tpu",)).as_text()) == 0
    )


def test_machine_code_lives_as_long_as_an_executable_and_no_longer():
    def loaded():
        jax.clear_caches()
        gc.collect()
        return runtime.free_unused()

    before = loaded()
    executable = tracer.compile(lambda ys: filtering(ys + 123)).lower(OBSERVATIONS).compile()
    assert loaded() == before + 1
    assert_same(executable(OBSERVATIONS), jax.jit(filtering)(OBSERVATIONS + 123), 1e-5)
    del executable
    assert loaded() == before


WARM_START = """
import sys, tracer
from lowering.native import machine_code
from tests.native.programs import OBSERVATIONS, filtering
assert "llvmlite" not in sys.modules
tracer.enable_cache(sys.argv[1])
original, kernels = machine_code.compile_text, []
machine_code.compile_text = lambda text, on: kernels.append("@run" in text) or original(text, on)
print(float(tracer.compile(filtering)(OBSERVATIONS).sum()), sum(kernels))
"""


@pytest.mark.slow
def test_a_warm_start_compiles_no_kernel_unless_its_file_is_damaged(tmp_path):
    total, compiled = succeed("-c", WARM_START, tmp_path).split()
    assert compiled == "1"
    assert succeed("-c", WARM_START, tmp_path).split() == [total, "0"]
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert succeed("-c", WARM_START, tmp_path).split() == [total, "1"]


PREFETCHED = """
import sys, tracer
from tests.native.programs import OBSERVATIONS, filtering
from tracer.ir import compat
tracer.enable_cache(sys.argv[1])
original, loaded = compat.load_cached, []
compat.load_cached = lambda *args: loaded.append(original(*args)) or loaded[-1]
print(float(tracer.compile(filtering)(OBSERVATIONS).sum()), len(loaded))
"""


@pytest.mark.slow
def test_an_executable_that_calls_a_kernel_is_prefetched(tmp_path):
    total, _ = succeed("-c", PREFETCHED, tmp_path).split()
    assert succeed("-c", PREFETCHED, tmp_path).split() == [total, "1"]


@pytest.mark.parametrize(
    ("processor", "absent"),
    [
        (Processor("aarch64-unknown-linux-gnu", "generic", "+neon"), "xmm"),
        (Processor("arm64-apple-darwin", "apple-m1"), "xmm"),
        (Processor("x86_64-unknown-linux-gnu", "x86-64"), "ymm"),
    ],
)
def test_it_compiles_for_other_processors(processor, absent):
    def fn(key, ys, ids):
        waves = jnp.sin(ys) ** jnp.tanh(ys) + jnp.log1p(jnp.exp(ys))
        return filtering(ys), waves[ids], jnp.sort(ids), jax.random.normal(key, (70,))

    program = read(stablehlo(fn, jax.random.key(0), OBSERVATIONS, np.arange(90, dtype=np.int32)))
    text = write_kernel(program, processor.vector_bytes).text
    assembly = machine_code.assembly(text, processor)
    assert re.search(r"^_?task:", assembly, re.MULTILINE)
    assert absent not in assembly


AFTER_THE_MAIN_THREAD = """
import threading, warnings
import jax.numpy as jnp, tracer

def search(length):
    x = jnp.arange(5000.0)
    step = tracer.compile(jnp.searchsorted)
    print(step(x[:length], x)[-1], len(tracer.explain(step, x[:length], x).rewrites))

warnings.simplefilter("error", tracer.PassSkippedWarning)
search(50)
threading.Thread(target=lambda: (threading.main_thread().join(), search(60))).start()
"""


def test_a_thread_that_outlives_the_main_one_can_compile():
    assert succeed("-c", AFTER_THE_MAIN_THREAD).split() == ["50", "1", "60", "1"]
