"""Short sums and products, pooling, filters and cumulative sums."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def short_sums(p):
    shape, dtype = p.shape(1, 2, 3), p.pick(np.float32, np.float32, np.float32, jnp.bfloat16)
    a, b = (p.array([p.pick(1, n, n) for n in shape], dtype) for _ in range(2))
    terms = p.pick(
        lambda a: (a - b) ** 2,
        lambda a: jnp.where(a > b, a, 1.5),
        lambda a: jnp.clip(a, -1, b),
        lambda a: a * jnp.arange(shape[-1]),
    )
    axis = p.pick(-1, -1, -1, 0)
    return p.somewhere(lambda a: terms(a).sum(axis), a)


def short_products(p):
    return _contraction(p, p.shape(0, 0, 1, 2), (p.pick(1, 2, 3, 3, 8, 8, 9),))


def weight_gradients(p):
    return _contraction(p, p.shape(0, 0, 0, 1), p.shape(1, 2, 2, 3))


def _contraction(p, batch, summed):
    """Any product, with a leaning towards those that sum the leading axes."""
    dtype, is_shuffled = p.pick(*[np.float32] * 4, np.int32, jnp.bfloat16), p.chance(0.4)
    operands, numbers = [], []
    for _ in range(2):
        shape = (*summed, *batch, *p.shape(0, 1, 1, 1, 2))
        order = p.random.permutation(len(shape)) if is_shuffled else np.arange(len(shape))
        operands.append(p.array([shape[each] for each in order], dtype))
        places = np.argsort(order).tolist()
        numbers.append((places[: len(summed)], places[len(summed) :][: len(batch)]))
    numbers = tuple(zip(*numbers, strict=True))
    return p.somewhere(lambda a: lax.dot_general(a, operands[1], numbers), operands[0])


def pools(p):
    x = p.array([n + 4 for n in p.shape(1, 2, 3)])
    window, strides = ([p.pick(1, 2, 3, 4) for _ in x.shape] for _ in range(2))
    padding = p.pick("VALID", "SAME", [(p.pick(0, 1, 3), p.pick(0, 2)) for _ in x.shape])
    result, pull = jax.vjp(
        lambda x: lax.reduce_window(x, 0.0, lax.add, window, strides, padding), x
    )
    return pull(p.array(result.shape))[0]


def filters(p):
    signal = p.array((p.length(), 1, p.pick(9, 20)))
    taps = p.array((p.pick(1, 1, 1, 2), 1, p.pick(1, 2, 5)))
    padding = [(p.pick(0, 2, -1), p.pick(0, 3))]
    stride, spread, gaps = ([p.pick(1, 1, 2)] for _ in range(3))
    return p.somewhere(
        lambda x: lax.conv_general_dilated(x, taps, stride, padding, spread, gaps), signal
    )


def running_sums(p):
    x = p.array([p.pick(n, 37) for n in p.shape(1, 2, 3)], p.pick(*[np.float32] * 3, np.int32))
    axis, reverse = p.axis(x) % x.ndim, p.chance(0.4)
    return p.somewhere(lambda x: lax.cumsum(x, axis, reverse), x)
