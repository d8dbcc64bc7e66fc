"""Which parts of a program become kernels, and what `explain` says of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from lowering.native import machine_code
from tests.native.programs import OBSERVATIONS, filtering, kernels_in
from tests.support import assert_declines, assert_like_jit, fired, normal, reasons


def test_a_loop_of_small_operations_is_one_kernel_at_its_line():
    (region,) = tracer.explain(filtering, OBSERVATIONS).rewrites
    assert region.rule == "native_kernel"
    assert "programs.py" in region.source
    compiled = assert_like_jit(filtering, OBSERVATIONS, rtol=1e-5)
    text = compiled.lower(OBSERVATIONS).as_text()
    assert kernels_in(text) == 1
    assert "while" not in text


def test_a_large_batch_of_tiny_solves_is_one_kernel_and_its_sum_is_not():
    def total(a, b):
        return jnp.linalg.solve(a + 5 * jnp.eye(3), b).sum(0)

    args = normal(20_001, 3, 3), normal(20_001, 3, 1, seed=1)
    text = assert_like_jit(total, *args, rtol=1e-3).lower(*args).as_text()
    assert kernels_in(text) == 1
    assert "lapack" not in text


@pytest.mark.slow
def test_an_optimiser_over_many_small_leaves_is_one_kernel():
    def clipped_step(params, grads):
        return [p - g / jnp.sqrt((g * g).sum()) for p, g in zip(params, grads, strict=True)]

    args = [[normal(5 + k, seed=k + extra) for k in range(120)] for extra in (0, 1000)]
    compiled = assert_like_jit(clipped_step, *args, rtol=1e-6)
    assert kernels_in(compiled.lower(*args).as_text()) == 1


def test_large_operations_stay_with_xla():
    def network(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=10)[0]

    assert fired(network, *[jax.ShapeDtypeStruct((512, 512), np.float32)] * 2) == []


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("i,ij->ij", [(1024,), (1024, 1024)]),
        ("bi,bj->bij", [(256, 64), (256, 64)]),
        ("bik,bkj->bij", [(4096, 8, 1), (4096, 1, 8)]),
    ],
)
def test_a_batch_of_products_with_nothing_to_sum_stays_with_xla(subscripts, shapes):
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    assert "native_kernel" not in fired(lambda a, b: jnp.einsum(subscripts, a, b), *args)


def test_a_loop_that_xla_compiles_whole_is_left_alone():
    def halving(x):
        return lax.fori_loop(0, 100_000, lambda _, x: x / 2 + 1, x)

    assert fired(halving, jnp.float32(1)) == []


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (lambda x: jnp.linalg.eigvalsh(x)[0], "eigh"),
        (lambda x: jnp.fft.rfft(x).real[0, 0], "holds fft"),
        (lambda x: x.astype(jnp.bfloat16).sum().astype(x.dtype), "bf16"),
        (lambda x: lax.reduce_precision(x, 8, 20).sum(), "reduce_precision"),
    ],
)
def test_what_keeps_a_loop_with_xla_is_named_and_the_stretches_around_it_are_taken(other, name):
    def fn(ys):
        return filtering(ys, lambda covariance: covariance + 1e-3 * other(covariance))

    assert name in reasons(fn, OBSERVATIONS)
    text = assert_like_jit(fn, OBSERVATIONS, rtol=1e-3).lower(OBSERVATIONS).as_text()
    assert "while" in text
    assert kernels_in(text) >= 1


@pytest.mark.parametrize(
    ("options", "because"),
    [({"numerics": "strict"}, "strict"), ({"disable_rewrites": "native_kernel"}, "disable")],
)
def test_it_can_be_switched_off(options, because):
    compiled = tracer.compile(filtering, **options)
    assert_declines(compiled, OBSERVATIONS, because=because)
    assert (
        compiled.lower(OBSERVATIONS).as_text() == jax.jit(filtering).lower(OBSERVATIONS).as_text()
    )


def test_without_llvmlite_the_program_is_plain(monkeypatch):
    def missing():
        raise ImportError("No module named 'llvmlite'")

    monkeypatch.setattr(machine_code, "_llvm", missing)
    machine_code.why_unavailable.cache_clear()
    try:
        compiled = assert_like_jit(lambda ys: filtering(ys), OBSERVATIONS)
        assert_declines(compiled, OBSERVATIONS, because="llvmlite does not work here")
    finally:
        machine_code.why_unavailable.cache_clear()


def test_an_empty_array_does_not_cost_the_kernel():
    def fn(xs, empty):
        def step(carry, x):
            matrix, empty = carry
            return (jnp.linalg.solve(jnp.eye(4) + matrix @ matrix.T, x), 2 * empty), None

        return lax.scan(step, (xs[0], empty), xs)[0]

    args = normal(200, 4, 4), normal(0)
    text = assert_like_jit(fn, *args, rtol=1e-3).lower(*args).as_text()
    assert kernels_in(text) == 1


def test_a_loop_with_a_callback_in_every_branch_stays_with_xla():
    def logged(covariance):
        lax.cond(
            covariance[0, 0] > 1,
            lambda: jax.debug.print("wide"),
            lambda: jax.debug.print("narrow"),
        )
        return covariance

    assert "called on every step" in reasons(lambda ys: filtering(ys, logged), OBSERVATIONS)


def test_a_large_constant_is_an_operand():
    table = np.asarray(normal(100, 500))

    def fn(ys):
        return filtering(ys + jnp.asarray(table)[:, :2]), filtering(ys * table[0, :2])

    assert_like_jit(fn, OBSERVATIONS, rtol=1e-5)
    assert fired(fn, OBSERVATIONS) == ["native_kernel"]


@pytest.mark.parametrize(
    "quicker_in_xla",
    [lambda x: lax.top_k(x.ravel(), 4)[0].sum(), lambda x: jnp.linalg.inv(x).sum()],
)
def test_a_loop_whose_time_goes_to_what_xla_does_better_stays_there(quicker_in_xla):
    def fn(x):
        return lax.scan(lambda x, _: (x + quicker_in_xla(x), None), x, length=100)[0]

    assert "while" in tracer.compile(fn).lower(normal(30, 30)).as_text()


def test_functions_that_jax_expands_only_when_it_lowers_them():
    def fn(ys):
        return filtering(
            ys, lambda c: c + jnp.interp(c[0, 0], jnp.arange(5.0), jnp.arange(5.0) / 9)
        )

    assert "while" not in assert_like_jit(fn, OBSERVATIONS, rtol=1e-5).lower(OBSERVATIONS).as_text()
