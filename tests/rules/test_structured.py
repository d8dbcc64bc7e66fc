"""Batches with a shared matrix, and Kronecker and diagonal matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import assert_declines, assert_like_jit, fired, normal


def branches(a, b, xs):
    return jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: a @ x, lambda: b @ x))(xs)


def temporary_elements(step, *args):
    memory = step.lower(*args).compile().memory_analysis()
    return memory.temp_size_in_bytes // 4


def test_the_weights_of_branches_are_not_copied_for_each_example():
    args = [normal(64, 64, seed=seed) for seed in range(3)]
    gradients = jax.grad(lambda *args: jnp.sin(branches(*args)).sum(), (0, 1, 2))
    step = assert_like_jit(gradients, *args, rtol=1e-5)
    assert {"shared_operand", "sum_over_examples"} <= set(fired(step, *args))
    assert temporary_elements(step, *args) < 64**3 / 4


def test_a_nan_in_an_example_that_is_masked_out_stays_out():
    def total(a, b, mask):
        return jnp.where(mask[:, None, None], a @ b, 0).sum(0)

    a, b = normal(64, 64, 2).at[3].set(np.nan), normal(64, 2, 64).at[3].set(np.inf)
    args = a, b, jnp.arange(64) != 3
    step = assert_like_jit(total, *args, rtol=1e-5)
    assert "sum_over_examples" in fired(step, *args)
    assert np.isfinite(step(*args)).all()


def test_an_operand_that_differs_by_example_is_not_shared():
    def fn(w, xs):
        return (jnp.broadcast_to(w, (64, 64, 64)) + xs[:, :1, None]) @ xs[..., None]

    assert "shared_operand" not in fired(fn, normal(64, 64), normal(64, 64))


def test_traces_of_a_batch_of_products():
    a, b = normal(4, 160, 160), normal(4, 160, 160, seed=1)
    step = assert_like_jit(lambda a, b: jnp.trace(a @ b, axis1=1, axis2=2), a, b, rtol=1e-5)
    assert "dot_general" not in step.lower(a, b).as_text()


def definite(length):
    return normal(length, length, seed=length) + 8 * jnp.eye(length)


@pytest.mark.parametrize(
    ("rule", "fn"),
    [
        ("kronecker_product", lambda a, b, v: jnp.kron(a, b) @ v),
        ("kronecker_product", lambda a, b, v: v @ jnp.kron(a, b).T),
        ("kronecker_solve", lambda a, b, v: jnp.linalg.solve(jnp.kron(a, b), v)),
        ("diagonal_matrix", lambda a, b, v: jnp.linalg.solve(jnp.diag(v), v + 1)),
        ("diagonal_matrix", lambda a, b, v: jnp.linalg.slogdet(jnp.diag(v) + 9 * jnp.eye(len(v)))),
        (
            "diagonal_matrix",
            lambda a, b, v: jax.scipy.stats.multivariate_normal.logpdf(v, -v, jnp.diag(1 + v**2)),
        ),
    ],
)
def test_the_whole_matrix_is_never_made(rule, fn):
    args = definite(20), definite(16), normal(320)
    step = assert_like_jit(fn, *args, rtol=1e-5)
    assert rule in fired(step, *args)
    assert temporary_elements(step, *args) < 320**2 / 8


def test_a_diagonal_that_is_not_positive_has_no_cholesky_factor():
    d = jnp.ones(256).at[7].set(-1)
    assert fired(assert_like_jit(lambda d: jnp.linalg.cholesky(jnp.diag(d)), d), d)


@pytest.mark.parametrize(
    "matrix", [lambda d: jnp.diag(d[1:], 1), lambda d: jnp.diag(d) + 1, lambda d: jnp.diag(d)[::-1]]
)
def test_other_matrices_are_factorised(matrix):
    assert_declines(lambda d: jnp.linalg.solve(matrix(d), d), normal(256), because=None)
