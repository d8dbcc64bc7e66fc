"""The gradient through a Cholesky factor."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

import tracer
from tests.support import assert_declines, assert_like_jit, fired, normal, with_constants

SIDE = 131
Y = normal(SIDE, 3)


@pytest.fixture(autouse=True)
def with_routines(monkeypatch):
    with_constants(monkeypatch, has_routines=True)


def covariance(noise=1.0, side=SIDE):
    x = np.linspace(0, 10, side)
    return (np.exp(-((x[:, None] - x) ** 2)) + noise * np.eye(side)).astype(np.float32)


def by_upper_factor(matrix):
    factor = linalg.cho_factor(matrix)
    return (Y * linalg.cho_solve(factor, Y)).sum() / 2 + jnp.log(jnp.diag(factor[0])).sum()


def by_density(matrix):
    return jax.scipy.stats.multivariate_normal.logpdf(Y.T, Y[:, 0], matrix).sum()


def square_products(step, *args):
    operands = rf"tensor<(\d+x)?{SIDE}x{SIDE}xf32>"
    return re.findall(rf"dot_general.*\({operands}, {operands}\)", step.lower(*args).as_text())


@pytest.mark.parametrize("loss", [by_upper_factor, by_density])
def test_a_batch_with_a_member_that_is_not_positive_definite(loss):
    matrices = np.stack([covariance(), covariance(-0.5), covariance(2)])
    gradient = jax.grad(lambda matrices: jax.vmap(loss)(matrices) @ jnp.array([1, 1, -30.0]))
    step = assert_like_jit(gradient, matrices, rtol=1e-5)
    assert "cholesky_gradient" in fired(step, matrices)
    assert not square_products(step, matrices)
    assert np.isnan(step(matrices)).any((1, 2)).tolist() == [False, True, False]


def test_an_ill_conditioned_matrix_keeps_its_digits():
    """The reference starts from the rounded factor, whose error would otherwise hide all else."""
    matrix, cotangent = covariance(1e-4), normal(SIDE, SIDE)

    def pulled_back(matrix, cotangent):
        factor, pull_back = jax.vjp(jnp.linalg.cholesky, matrix)
        return factor, pull_back(cotangent)[0]

    def error(jit):
        factor, found = (np.asarray(x, np.float64) for x in jit(pulled_back)(matrix, cotangent))
        inverse = np.linalg.inv(factor)
        exact = (
            inverse.T @ (np.tril(factor.T @ np.asarray(cotangent)) / (1 + np.eye(SIDE))) @ inverse
        )
        return np.linalg.norm(found - (exact + exact.T) / 2)

    assert "cholesky_gradient" in fired(pulled_back, matrix, cotangent)
    assert error(tracer.compile) < 1.5 * error(jax.jit)


def solves(factor, middle, other=None, **changes):
    solve = lax.linalg.triangular_solve
    halfway = solve(factor, middle, left_side=True, lower=True, transpose_a=True)
    second = factor if other is None else other
    return solve(second, halfway, **({"lower": True} | changes)), halfway


def test_the_solves_alone_read_only_the_lower_triangle():
    def fn(factor, x):
        return solves(factor, jnp.tril(x))[0]

    unread = np.triu(np.full((SIDE, SIDE), np.nan, np.float32), 1)
    args = np.linalg.cholesky(covariance()) + unread, normal(SIDE, SIDE) + unread
    assert fired(assert_like_jit(fn, *args, rtol=1e-5), *args) == ["cholesky_gradient"]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda a, x: solves(a, x)[0], None),
        (lambda a, x: solves(a, jnp.tril(x, 1))[0], None),
        (lambda a, x: solves(a, jnp.triu(x))[0], None),
        (lambda a, x: solves(a, jnp.tril(x), other=x)[0], None),
        (lambda a, x: solves(a, jnp.tril(x), unit_diagonal=True)[0], None),
        (lambda a, x: solves(a, jnp.tril(x), transpose_a=True)[0], None),
        (lambda a, x: solves(a, jnp.tril(x), lower=False)[0], None),
        (lambda a, x: solves(a, jnp.tril(x)), "needed elsewhere"),
        (lambda a, x: solves(a * 1j, jnp.tril(x * 1j))[0], "not for complex64"),
        (lambda a, x: solves(a[:99, :99], jnp.tril(x[:99, :99]))[0], "has 99 rows"),
    ],
)
def test_near_misses(fn, reason):
    assert_declines(fn, covariance(), covariance(), because=reason)


def test_one_factorisation_serves_a_solve_and_a_determinant():
    def log_density(matrix):
        return (Y * jnp.linalg.solve(matrix, Y)).sum() + jnp.linalg.slogdet(matrix)[1]

    text = tracer.compile(jax.value_and_grad(log_density)).lower(covariance()).compile().as_text()
    assert text.count('custom_call_target="lapack_sgetrf') == 1
