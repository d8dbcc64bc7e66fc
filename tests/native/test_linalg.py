"""Factorisations and solves against the LAPACK routines that XLA calls."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.native.support import assert_close, assert_like_xla, natively

SIZES = [((), 1), ((), 4), ((), 9), ((40,), 3), ((2, 3), 7)]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def definite(batch, size, dtype=np.float32):
    x = normal(*batch, size, size, dtype=dtype)
    return x @ x.swapaxes(-1, -2) + size * np.eye(size, dtype=dtype)


@pytest.mark.parametrize(("batch", "size"), SIZES)
def test_factorisations(batch, size):
    def fn(a, tall):
        square = jnp.linalg.cholesky(a), jnp.linalg.solve(a, tall.mT), jnp.linalg.slogdet(a)
        return square, [(lax.linalg.lu(x), jnp.linalg.qr(x)) for x in (tall, tall.mT)]

    assert_like_xla(fn, definite(batch, size), normal(*batch, size + 2, size), ulps=64)


def test_in_64_bits():
    def fn(a):
        return jnp.linalg.inv(a), jnp.linalg.cholesky(a), jnp.linalg.qr(a[..., :2], "complete")

    with jax.enable_x64(True):
        assert_like_xla(fn, definite((33,), 4, np.float64), ulps=64)


@pytest.mark.parametrize(("batch", "size"), SIZES[1:4])
def test_triangular_solves_read_only_their_triangle(batch, size):
    def fn(a, b):
        solutions = []
        for left, lower, turned, unit in itertools.product([True, False], repeat=4):
            is_read = jnp.tri(size, k=-unit, dtype=bool)
            poisoned = jnp.where(is_read if lower else is_read.T, a / size, jnp.nan)
            options = {"lower": lower, "transpose_a": turned, "unit_diagonal": unit}
            right = b if left else b.mT
            solutions += [lax.linalg.triangular_solve(poisoned, right, left_side=left, **options)]
        return solutions

    assert_like_xla(fn, definite(batch, size), normal(*batch, size, 2), ulps=64)


AWKWARD = {
    "zero": [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
    "singular": [[1, 2, 4], [2, 4, 8], [4, 8, 1]],
    "ones": [[1, 1, 1], [1, 1, 1], [1, 1, 1]],
    "no first column": [[0, 1, 2], [0, 4, 1], [0, 2, 8]],
    "indefinite": [[1, 2, 0], [2, 1, 0], [0, 0, 1]],
    "negative": [[-1, 0, 0], [0, -2, 0], [0, 0, -4]],
    "huge": [[1e30, 1e29, 0], [1e29, 1e30, 0], [0, 0, 1e30]],
    "tiny": [[1e-30, 1e-31, 0], [1e-31, 1e-30, 0], [0, 0, 1e-30]],
    "nan": [[2, 0, 0], [0, 2, 0], [0, 0, np.nan]],
}


def cholesky_or_nan(a):
    """Some builds of OpenBLAS go on past a NaN, where LAPACK stops and JAX gives only NaN."""
    factor = lax.linalg.cholesky(a)
    return jnp.where(jnp.isnan(factor).any(), jnp.nan, factor)


def test_a_nan_on_the_diagonal_fails_the_whole_factor():
    matrix = np.float32(AWKWARD["nan"])
    factor = natively(jnp.linalg.cholesky, matrix)(matrix)
    np.testing.assert_array_equal(np.isnan(factor), np.tri(3, dtype=bool))


def solve_where_finite(a):
    """Whether a zero pivot gives an infinity or a NaN turns on the last bit of a residual."""
    x = jnp.linalg.solve(a, jnp.arange(1.0, 4))
    return jnp.where(jnp.isfinite(x), x, jnp.nan)


def qr_multiplied_out(a):
    """Past the rank of the matrix, any orthogonal columns will do."""
    q, r = jnp.linalg.qr(a)
    return q @ r, q.T @ q, q[:, 0], r[0]


@pytest.mark.parametrize(
    "fn",
    [cholesky_or_nan, lax.linalg.lu, jnp.linalg.slogdet, solve_where_finite, qr_multiplied_out],
)
def test_singular_and_indefinite_matrices(fn):
    ours, theirs = natively(fn, np.eye(3, dtype=np.float32)), jax.jit(fn)
    for matrix in map(np.float32, AWKWARD.values()):
        assert_close(ours(matrix), theirs(matrix), ulps=16)
