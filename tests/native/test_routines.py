"""Convolutions, sorts and running totals in machine code, beside XLA's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from lowering.native import machine_code
from lowering.native.routines import convolution, cumulative, streaming, triangles, writing
from lowering.native.routines.convolution import convolve
from lowering.native.routines.ordering import sorting_order
from lowering.native.routines.searching import bisect
from tests.fuzz.programs import Program, large
from tests.native.support import assert_close, call_between_guards
from tests.support import (
    assert_declines,
    assert_like_jit,
    fire_wherever_legal,
    fired,
    normal,
    reasons,
    seeds,
)

CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


@pytest.fixture(params=[16, 32, 64])
def guarded(request, monkeypatch):
    """Routines run eagerly, for vectors of that many bytes, with every buffer between guards."""

    def run(write, settings, arguments, results):
        task = writing.Task(request.param, arguments, results)
        source = task.source(write(task, *settings))
        return list(map(jnp.asarray, call_between_guards(source, arguments, results)))

    monkeypatch.setattr(writing, "vector_bytes", lambda: request.param)
    monkeypatch.setattr(writing, "run", run)
    return request.param


def test_convolutions_stay_within_their_buffers(guarded, monkeypatch):
    monkeypatch.setattr(convolution, "_FOLDED_LENGTH", {16: 2, 32: 3, 64: 512}[guarded])
    checked = 0
    for seed in seeds(8):
        program = Program(large.convolutions, 7 * (3 * seed + guarded // 32))
        for eqn in jax.make_jaxpr(program)(*program.args).eqns:
            shapes = [each.aval.shape for each in (*eqn.invars, *eqn.outvars)]
            if eqn.primitive is lax.conv_general_dilated_p and 0 not in shapes[2]:
                operands = [jnp.round(normal(*shape)) for shape in shapes[:2]]
                expected = eqn.primitive.bind(*operands, **eqn.params)
                assert_close(convolve(*operands, shapes[2], eqn.params), expected)
                checked += 1
    assert checked >= 4


@pytest.mark.parametrize("shape", [(5, 1), (3, 13), (2, 300), (1, 5000)])
def test_orders_stay_within_their_buffers(guarded, shape):
    keys = np.random.default_rng(0).integers(0, 2**32, 700, np.uint32)
    keys = np.random.default_rng(1).choice(keys, shape)
    np.testing.assert_array_equal(sorting_order(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("shape", [(3, 1, 5), (2, 9, 1), (1, 4, 1100), (3, 7, 19)])
def test_running_totals_stay_within_their_buffers(guarded, shape):
    x = jnp.round(normal(*shape))
    assert_close(cumulative.accumulate(x, "cumsum", 1, True), lax.cumsum(x, 1, reverse=True))


@pytest.mark.parametrize(("rows", "queries"), [(1, 3), (3, 50)])
def test_searches_stay_within_their_buffers(guarded, rows, queries):
    tables = np.arange(7 * rows, dtype=np.int32).reshape(rows, 7)
    wanted = np.random.default_rng(0).integers(-1, 7 * rows + 1, (rows, queries), np.int32)
    expected = np.stack([*map(np.searchsorted, tables, wanted)])
    np.testing.assert_array_equal(bisect(jnp.asarray(tables), wanted, 3, "le"), expected)


def test_triangular_solves_stay_within_their_buffers(guarded):
    factor, cotangent = jnp.tril(normal(2, 53, 53)) / 53 + jnp.eye(53), normal(2, 53, 53, seed=1)
    inverse = np.linalg.inv(factor)
    expected = inverse.mT @ (jnp.tril(factor.mT @ cotangent) / (1 + jnp.eye(53))) @ inverse
    assert_close(triangles.pull_back(factor, cotangent, multiplies=True), expected, ulps=16)


def layer_and_gradients(layer, x, kernel):
    result, pull_back = jax.vjp(layer, x, kernel)
    return result, pull_back(jnp.cos(result / 16))


@pytest.mark.parametrize(
    ("layer", "image", "kernel"),
    [
        (partial(lax.conv, window_strides=(1, 1), padding="SAME"), (4, 8, 20, 20), (24, 8, 3, 3)),
        (
            partial(lax.conv_transpose, strides=(2, 2), padding="SAME"),
            (4, 9, 9, 16),
            (4, 4, 16, 20),
        ),
        (partial(lax.conv, window_strides=(2,), padding="VALID"), (3, 16, 1500), (10, 16, 5)),
    ],
)
def test_a_layer_and_its_gradients_leave_xla_no_convolution(layer, image, kernel):
    args = normal(*image), normal(*kernel, seed=1)
    step = assert_like_jit(partial(layer_and_gradients, layer), *args, rtol=1e-5)
    assert fired(step, *args).count("direct_convolution") == 3
    assert "stablehlo.convolution" not in step.lower(*args).as_text()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_long_signal_needs_little_scratch(stride):
    layer = partial(lax.conv, window_strides=(stride,), padding="SAME")
    step = tracer.compile(layer)
    args = normal(1, 1, 2**20), normal(1, 1, 101, seed=1)
    assert fired(step, *args) == ["direct_convolution"]
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < args[0].nbytes
    assert_like_jit(partial(layer_and_gradients, layer), args[0][..., :5000], args[1], rtol=1e-5)


def test_a_long_kernel_gradient_keeps_its_digits():
    def gradient(x):
        layer = partial(lax.conv_general_dilated, x, window_strides=(1, 1), padding="VALID")
        return jax.grad(lambda k: layer(k, dimension_numbers=CHANNELS_LAST).sum())(
            x[0, :1, :1, :, None]
        )

    x = jnp.full((64, 128, 128, 2), 0.1, np.float32)
    assert "direct_convolution" in fired(gradient, x)
    np.testing.assert_allclose(tracer.compile(gradient)(x), 0.1 * 2**20, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_a_sort_keeps_every_bit_and_the_order_of_ties(dtype):
    tiny = float(jnp.finfo(dtype).tiny)
    values = [0.0, -0.0, tiny / 2, -tiny / 2, tiny, 1, -1, np.nan, -np.nan, np.inf, -np.inf]
    with jax.enable_x64(True):
        x = np.random.default_rng(0).choice(values, (3, 1500)).astype(jnp.dtype(dtype))
        for fn in (jnp.sort, jnp.argsort, partial(jnp.argsort, axis=0, descending=True)):
            step = tracer.compile(fn, numerics="strict")
            assert fired(step, x) == ["radix_sort"]
            ours, theirs = np.asarray(step(x)), np.asarray(jax.jit(fn)(x))
            np.testing.assert_array_equal(ours, theirs)
            np.testing.assert_array_equal(np.signbit(ours), np.signbit(theirs))


@pytest.mark.parametrize("fn", [jnp.median, jnp.nanmedian, partial(jnp.sort, stable=False)])
def test_floats_alone_need_no_stable_sort(fn):
    x = jnp.round(normal(5001), 1)
    step = assert_like_jit(fn, x)
    assert "radix_sort" in fired(step, x)
    assert_like_jit(fn, x.at[::7].set(np.nan))


def test_strict_leaves_the_order_of_zeros_in_an_unstable_sort_to_xla():
    step = tracer.compile(partial(jnp.sort, stable=False), numerics="strict")
    assert "leaves the order of ties to XLA" in reasons(step, normal(5001))


def test_a_permutation_is_the_same():
    def shuffled(key):
        return jax.random.permutation(key, 5000)

    assert "radix_sort" in fired(assert_like_jit(shuffled, jax.random.key(3)), jax.random.key(3))


def test_a_running_sum_of_negative_zeros_is_positive():
    x = -jnp.zeros((400, 100))
    assert fired(assert_like_jit(lambda x: 1 / x.cumsum(0), x), x) == ["running_total"]


def test_a_long_running_sum_keeps_its_digits():
    x = jnp.full(2**20, 0.1, np.float32)
    assert fired(jnp.cumsum, x) == ["running_total"]
    exact = np.cumsum(np.asarray(x, np.float64))
    np.testing.assert_allclose(tracer.compile(jnp.cumsum)(x), exact, rtol=1e-7)


@pytest.mark.parametrize("kind", cumulative.KINDS)
def test_running_totals_carry_nan_and_infinities(kind):
    x = np.random.default_rng(0).choice([1, 1, 1, 0.5, 2, np.nan, np.inf, -np.inf], (6, 2**13))
    step = assert_like_jit(partial(getattr(lax, kind), axis=0), x.astype(np.float32), rtol=1e-6)
    assert fired(step, x.astype(np.float32)) == ["running_total"]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (partial(jnp.argsort, stable=False), "leaves the order of ties to XLA"),
        (lambda x: jnp.sort(x[:1, :1500]), "1,500 elements, and it is measured to pay from"),
        (lambda x: jnp.cumprod(x * 1j, 1), "not for complex64"),
        (lambda x: jnp.convolve(*x.astype(jnp.bfloat16)[:2]), "float32 or float64"),
    ],
)
def test_near_misses(fn, reason):
    assert_declines(fn, normal(16, 2048), because=reason)


def test_without_machine_code_the_program_is_xlas(monkeypatch):
    x = normal(4096)
    switched_off = tracer.compile(jnp.sort, disable_rewrites=["native_kernel"])
    assert "native_kernel is named in disable_rewrites" in reasons(switched_off, x)
    assert machine_code.why_unavailable() is None
    monkeypatch.setattr("tracer.rules.machine_code.why_unavailable", lambda: "no llvmlite")
    assert_declines(lambda x: jnp.sort(x), x, because="no llvmlite")


def everything(x):
    image = lax.conv(x.reshape(4, 16, 32, 32), x[:9].reshape(16, 16, 3, 3), (1, 1), "SAME")
    return jnp.sort(x), x.cumsum(0), image, jax.nn.logsumexp(jnp.tile(x, 4).reshape(-1, 32) * 2, 1)


NATIVE = {"radix_sort", "running_total", "direct_convolution", "block_fusion"}


def test_an_export_holds_no_machine_code():
    x = normal(256, 256)
    assert set(fired(everything, x)) >= NATIVE
    artifact = tracer.export(tracer.compile(everything), x)
    assert "tracer_native" not in artifact.as_text()
    assert_close(artifact(x), jax.jit(everything)(x), ulps=64)


@pytest.mark.eight_devices
@pytest.mark.slow
def test_inside_a_shard_map():
    mesh = jax.make_mesh((8,), ("d",))
    x = jax.device_put(normal(2048, 256), jax.NamedSharding(mesh, jax.P("d")))

    def with_dropout(x):
        return everything(x), x * jax.random.uniform(jax.random.key(0), x.shape)

    fn = jax.shard_map(with_dropout, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert set(fired(assert_like_jit(fn, x, rtol=1e-5), x)) >= NATIVE


@pytest.mark.parametrize("sums_rows", [True, False])
def test_streamed_products_stay_within_their_buffers(guarded, sums_rows, monkeypatch):
    monkeypatch.setattr(streaming, "_ELEMENTS_WORTH_A_TASK", 64)
    for count, shape in [(1, (37, 49)), (3, (5, 3)), (2, (16, 67))]:
        matrix = jnp.round(normal(*shape))
        vectors = jnp.round(normal(count, shape[not sums_rows], seed=1))
        expected = vectors @ (matrix if sums_rows else matrix.T)
        assert_close(streaming.times_matrix(vectors, matrix, sums_rows), expected)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bk,kn->bn", [(2, 24), (24, 19)]),
        ("nk,k->n", [(19, 24), (24,)]),
        ("kn,kb->nb", [(24, 19), (24, 3)]),
        ("bhd,dhe->be", [(2, 3, 7), (7, 3, 19)]),
        ("hde,eab->hdab", [(3, 7, 19), (19, 2, 2)]),
        ("bk,hkd->bhd", [(1, 24), (3, 24, 7)]),
    ],
)
def test_a_thin_product_in_any_order_of_axes(subscripts, shapes, monkeypatch):
    fire_wherever_legal(monkeypatch, routines=True)
    args = [jnp.round(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    product, others = partial(jnp.einsum, subscripts), ["unroll_short_product"]
    assert fired(assert_like_jit(product, *args, disable_rewrites=others), *args) == [
        "thin_product"
    ]


def test_a_matrix_times_one_vector_is_left_to_xla_unless_it_is_one_of_many():
    def repeated(matrix, x):
        return lax.fori_loop(0, 3, lambda _, x: matrix @ x / 32, x)

    args = normal(1100, 1100), normal(1100)
    assert fired(jnp.matmul, *args) == []
    assert fired(assert_like_jit(repeated, *args, rtol=1e-5), *args) == ["thin_product"]
