"""Everyday operations: attention, filters, sorts, random numbers and structured matrices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.case import Case, Data, function_case, program


@program(speed=2.2, memory=10)
def attention_grad(data: Data) -> Case:
    def loss(queries: Array, keys: Array, values: Array) -> Array:
        scores = queries @ keys.mT / 8
        is_past = jnp.tril(jnp.ones(scores.shape[-2:], bool))
        return ((jax.nn.softmax(jnp.where(is_past, scores, -jnp.inf)) @ values) ** 2).sum()

    return function_case(data.grad(loss, (0, 1, 2)), *(data.normal(4, 2048, 64) for _ in range(3)))


@program(speed=7)
def transposed_conv_grad(data: Data) -> Case:
    def loss(kernel: Array, x: Array) -> Array:
        return jnp.tanh(lax.conv_transpose(x, kernel, (2, 2), "SAME") / 32).sum()

    return function_case(data.grad(loss), data.normal(4, 4, 64, 32), data.normal(8, 32, 32, 64))


@program(speed=25)
def blur_image(data: Data) -> Case:
    args = data.normal(768, 768), data.normal(5, 5)
    return function_case(
        lambda image, taps: jax.scipy.signal.convolve2d(image, taps, "same"), *args
    )


@program(speed=30)
def vmap_of_cond(data: Data) -> Case:
    def routed(xs: Array, a: Array, b: Array) -> Array:
        return jax.vmap(lambda x: lax.cond(x.sum() > 0, lambda: a @ x, lambda: b @ x))(xs)

    return function_case(routed, *(data.normal(256, 256) for _ in range(3)))


@program(speed=10)
def sort_vector(data: Data) -> Case:
    return function_case(lambda x: jnp.sort(x), data.normal(300_000))


@program(speed=5)
def argsort_vector(data: Data) -> Case:
    return function_case(lambda x: jnp.argsort(x), data.normal(300_000))


@program(speed=10)
def median_long(data: Data) -> Case:
    return function_case(lambda x: jnp.median(x), data.normal(300_001))


@program(speed=8)
def cumsum_integers(data: Data) -> Case:
    return function_case(lambda x: x.cumsum(0), data.integers(1000, 4096, 1024).astype("uint32"))


@program(speed=2)
def dropout(data: Data) -> Case:
    def dropped(key: Array, x: Array) -> Array:
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    return function_case(dropped, jax.random.key(0), data.normal(16, 64, 768))


@program(speed=4)
def traces_of_products(data: Data) -> Case:
    args = data.normal(16, 256, 256), data.normal(16, 256, 256)
    return function_case(lambda a, b: jnp.trace(a @ b, axis1=1, axis2=2), *args)


@program(speed=15)
def kron_times_vector(data: Data) -> Case:
    args = data.normal(48, 48), data.normal(48, 48), data.normal(48 * 48)
    return function_case(lambda a, b, v: jnp.kron(a, b) @ v, *args)


@program(speed=50)
def solve_diagonal(data: Data) -> Case:
    args = 1 + data.normal(800) ** 2, data.normal(800, 8)
    return function_case(lambda d, b: jnp.linalg.solve(jnp.diag(d), b), *args)


def _search(data: Data, method: str, length: int, queries: int) -> Case:
    args = jnp.sort(data.normal(length)), data.normal(queries)
    return function_case(lambda table, x: jnp.searchsorted(table, x, method=method), *args)


@program(speed=4)
def searchsorted(data: Data) -> Case:
    return _search(data, "scan", 1000, 1_000_000)


@program(speed=8)
def searchsorted_by_sort(data: Data) -> Case:
    return _search(data, "sort", 1000, 100_000)


@program(speed=20)
def searchsorted_by_comparing(data: Data) -> Case:
    return _search(data, "compare_all", 100, 100_000)


@program(speed=3)
def interpolate(data: Data) -> Case:
    args = data.normal(1_000_000), jnp.sort(data.normal(1000)), data.normal(1000)
    return function_case(lambda x, knots, values: jnp.interp(x, knots, values), *args)


@program(speed=3)
def histogram(data: Data) -> Case:
    return function_case(lambda x: jnp.histogram(x, 100), data.normal(1_000_000))


@program(speed=3)
def histogram_2d(data: Data) -> Case:
    args = data.normal(1_000_000), data.normal(1_000_000)
    return function_case(lambda x, y: jnp.histogram2d(x, y, 50), *args)
