"""Linear algebra and selection, written in the way that reads best."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.case import NO_SLOWER, Case, Data, function_case, program

_SIDE, _VOCABULARY = 1024, 32_000


@program(speed=20)
def la_chain(data: Data) -> Case:
    args = data.normal(_SIDE, _SIDE), data.normal(_SIDE, _SIDE), data.normal(_SIDE)
    return function_case(lambda a, b, v: a @ b @ v, *args)


@program(speed=6)
def la_trace(data: Data) -> Case:
    args = data.normal(_SIDE, _SIDE), data.normal(_SIDE, _SIDE)
    return function_case(lambda a, b: jnp.trace(a @ b), *args)


@program(speed=NO_SLOWER)
def la_sum(data: Data) -> Case:
    args = data.normal(_SIDE, _SIDE), data.normal(_SIDE, _SIDE)
    return function_case(lambda a, b: (a @ b).sum(), *args)


@program(speed=NO_SLOWER)
def la_diag_times(data: Data) -> Case:
    return function_case(
        lambda v, m: jnp.diag(v) @ m, data.normal(_SIDE), data.normal(_SIDE, _SIDE)
    )


@program(speed=NO_SLOWER)
def la_inv(data: Data) -> Case:
    args = data.normal(_SIDE, _SIDE) + 100 * jnp.eye(_SIDE), data.normal(_SIDE)
    return function_case(lambda a, b: jnp.linalg.inv(a) @ b, *args)


@program(speed=1.3)
def la_lora_grad(data: Data) -> Case:
    def loss(factors: tuple[Array, Array], weights: Array, x: Array) -> Array:
        return jnp.tanh(x @ (weights + factors[0] @ factors[1])).sum()

    down, up, weights = (
        data.normal(*x, scale=0.03) for x in ((_SIDE, 8), (8, _SIDE), (_SIDE,) * 2)
    )
    return function_case(data.grad(loss), (down, up), weights, data.normal(2048, _SIDE))


@program(speed=20)
def la_last_token(data: Data) -> Case:
    args = data.normal(4, 128, 256), data.normal(256, _VOCABULARY)
    return function_case(lambda hidden, head: (hidden @ head)[:, -1], *args)


@program()
def flax_last_token(data: Data) -> Case:
    model = nn.Sequential([nn.Dense(768), nn.gelu, nn.Dense(192), nn.LayerNorm(), nn.Dense(20_000)])
    hidden = data.normal(3, 200, 192)
    params = model.init(jax.random.key(0), hidden)
    return function_case(lambda params, hidden: model.apply(params, hidden)[:, -1], params, hidden)


@program(speed=50)
def la_per_example_grad_norm(data: Data) -> Case:
    def clipped_sum(weights: Array, batch: Array) -> Array:
        each = jax.vmap(data.grad(lambda w, x: jnp.tanh(x @ w).sum()), (None, 0))(weights, batch)
        norms = jnp.sqrt((each * each).sum((1, 2)))
        return (each / jnp.maximum(1, norms)[:, None, None]).sum(0)

    return function_case(clipped_sum, data.normal(512, 512, scale=0.04), data.normal(128, 512))


@program(speed=40)
def onehot_matmul_grad(data: Data) -> Case:
    def loss(table: Array, ids: Array) -> Array:
        return jnp.tanh(jax.nn.one_hot(ids, _VOCABULARY) @ table).sum()

    args = data.normal(_VOCABULARY, 128), data.integers(_VOCABULARY, 512)
    return function_case(data.grad(loss), *args)


@program(speed=20)
def sort_slice(data: Data) -> Case:
    return function_case(lambda x: jnp.sort(x)[:, -10:], data.normal(16, _VOCABULARY))


@program(speed=20)
def argsort_slice(data: Data) -> Case:
    return function_case(lambda x: jnp.argsort(x)[:, :10], data.normal(256, 2000))


def _gaussian_process(data: Data, log_density: Callable[[Array, Array], Array]) -> Case:
    def loss(scales: Array, x: Array, y: Array) -> Array:
        kernel = scales[0] * jnp.exp(-scales[1] * (x[:, None] - x) ** 2)
        return -log_density(kernel + scales[2] * jnp.eye(len(x)), y)

    return function_case(data.grad(loss), jnp.ones(3), data.normal(_SIDE), data.normal(_SIDE))


@program(speed=1.5)
def gp_likelihood_grad(data: Data) -> Case:
    def log_density(covariance: Array, y: Array) -> Array:
        factor = jnp.linalg.cholesky(covariance)
        weights = jax.scipy.linalg.cho_solve((factor, True), y)
        return -y @ weights / 2 - jnp.log(jnp.diag(factor)).sum()

    return _gaussian_process(data, log_density)


@program(speed=1.5)
def normal_logpdf_grad(data: Data) -> Case:
    def log_density(covariance: Array, y: Array) -> Array:
        return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros_like(y), covariance)

    return _gaussian_process(data, log_density)


@program(speed=1.5)
def hessian_diagonal(data: Data) -> Case:
    def curvatures(x: Array, weights: Array) -> Array:
        return jnp.diag(jax.hessian(lambda x: jnp.tanh(weights @ x).sum())(x))

    return function_case(curvatures, data.normal(512), data.normal(512, 512, scale=0.04))


@program(speed=20)
def jacobian_entry(data: Data) -> Case:
    def entry(x: Array, weights: Array) -> Array:
        return jax.jacfwd(lambda x: jnp.tanh(weights @ jnp.tanh(weights @ x)))(x)[3, 5]

    return function_case(entry, data.normal(512), data.normal(512, 512, scale=0.04))
