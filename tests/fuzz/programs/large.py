"""What routines and blocks take: convolutions, sorts, searches, solves, reductions and so on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def convolutions(p):
    rank = p.pick(1, 2, 2, 3)
    sides = (3, 4, 9, 20, 37)[: 6 - rank]
    inputs, outputs = p.pick(1, 2, 5, 8), p.pick(1, 2, 3, 8, 9, 17, 40)
    shapes = (
        (p.pick(1, 2, 3), inputs, *(p.pick(*sides) for _ in range(rank))),
        (outputs, inputs, *(p.pick(1, 2, 3, 4) for _ in range(rank))),
    )
    orders = [tuple(p.random.permutation(rank + 2).tolist()) for _ in range(3)]
    numbers = lax.ConvDimensionNumbers(*orders)
    image, kernel = (
        p.array([shape[at] for at in np.argsort(order)])
        for shape, order in zip(shapes, orders, strict=False)
    )
    # XLA's fallback skips the padding, where an infinite weight would otherwise give a NaN.
    kernel = jnp.nan_to_num(kernel, posinf=0, neginf=0)
    strides, spread, gaps = ([p.pick(1, 1, 1, 2, 3) for _ in range(rank)] for _ in range(3))
    padding = [_padding(p, length) for length in shapes[1][2:]]

    def convolved(x):
        return lax.conv_general_dilated(x, kernel, strides, padding, spread, gaps, numbers)

    return p.somewhere(convolved, image)


def _padding(p, kernel_length):
    edges = p.pick(0, 1, 2, 5, -2), p.pick(0, 1, 3)
    if jax.__version_info__ >= (0, 12):
        return edges
    # XLA can get a negative padding wrong. One as long as the kernel is negative in the gradient.
    return tuple(np.clip(edges, 0, kernel_length - 1).tolist())


def whole_sorts(p):
    shape = [p.pick(n, n, 70, 300) if axis == 0 else n for axis, n in enumerate(p.shape(1, 2, 3))]
    floats = (-2.5, -0.0, 0.0, 1e-40, 1, 1, 3e38, np.nan, -np.nan, np.inf, -np.inf)
    kinds = [(dtype, floats) for dtype in (np.float32, np.float32, jnp.bfloat16)]
    kinds += [(np.int32, (-(2**31), -1, 0, 7, 2**31 - 1)), (np.uint8, (0, 9, 255)), (bool, (0, 1))]
    keys = [p.array(shape, *p.pick(*kinds)) for _ in range(p.pick(1, 1, 2))]
    axis = p.pick(0, 0, p.axis(keys[0]))

    def in_order(first):
        places = lax.broadcasted_iota(np.int32, shape, axis % len(shape))
        return lax.sort((first, *keys[1:], places), axis, num_keys=len(keys))[-1]

    return p.somewhere(in_order, keys[0])


def running_totals(p):
    dtype = p.pick(np.float32, np.float32, np.int32, np.uint8)
    x = p.array([p.pick(n, n, 37) for n in p.shape(1, 2, 3)], dtype, among=(1, 1, 1, 0, 2, 3))
    kinds = [lax.cumsum, lax.cummax, lax.cummin]
    total = p.pick(*kinds, lax.cumlogsumexp if dtype == np.float32 else lax.cumprod)
    axis, reverse = p.axis(x) % x.ndim, p.chance(0.4)
    return p.somewhere(lambda x: total(x, axis, reverse), x)


def reductions(p):
    """Layers of rows and of columns, so that groups must wait for each other."""
    shape = [p.pick(2, 5, 16, 19, 37) for _ in range(p.pick(1, 2, 2, 3))]
    shape[p.random.integers(len(shape))] = p.pick(16, 23, 64)
    values = [
        p.array(shape),
        p.array([p.pick(n, n, 1) for n in shape]) + jnp.zeros(shape, np.float32),
    ]
    key = jax.random.key(p.array((), np.uint32, among=range(9)))
    for step in range(p.pick(1, 2, 4, 6)):
        x, y = values[-1], p.pick(*values)
        axes = tuple({p.axis(x) % x.ndim for _ in range(p.pick(1, 1, 2))})
        values.append(p.leak(_layer(p, x, y, axes, jax.random.fold_in(key, step))))
    # A whole sum of centred values would be nothing but rounding, so the mean stands in for it.
    return p.pick(lambda x: x, jnp.mean, lambda x: _largest(x, 0), lambda x: x.sum(-1))(values[-1])


def _largest(x, axis, keepdims=False):
    """XLA's library for large reductions can skip a NaN, so it is given none."""
    return jnp.nan_to_num(x, posinf=9, neginf=-9).max(axis, keepdims=keepdims)


def _layer(p, x, y, axes, key):
    along = {"axis": axes, "keepdims": True}
    places = lax.broadcasted_iota(np.int32, x.shape, axes[0])
    return p.pick(
        lambda: jax.nn.softmax(x + y, axes),
        lambda: x - jax.nn.logsumexp(x - y, **along),
        lambda: (x - x.mean(**along)) * lax.rsqrt((y * y).mean(**along) + 1),
        lambda: jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x, y),
        lambda: jnp.tanh(x) + jax.random.uniform(key, x.shape, np.float32),
        lambda: x + (jax.random.bits(key, x.shape, np.uint8) % 4).astype(x.dtype),
        lambda: jnp.where(places % 3 == 0, x, y).sum(**along) / x.size + y,
        lambda: jnp.where((places > 3).any(**along), x, 0) + _largest(-x, **along),
        lambda: jnp.flip(x, axes) - y.mean(**along),
        lambda: x[::-1].T.mean(0).T[..., None] + y,
    )()


def attentions(p):
    batch, heads, groups, width = p.pick(1, 2), p.pick(1, 2, 3), p.pick(1, 1, 2), p.pick(2, 4)
    queries, keys = p.pick(4, 8, 11), p.pick(3, 8, 11)
    q = p.array((batch, queries, heads * groups, width))
    k, v = (p.array((batch, keys, heads, width)) for _ in range(2))
    bias = p.array((p.pick(1, batch), p.pick(1, heads * groups), p.pick(1, queries), keys))
    is_causal, has_bias, has_dropout = (p.chance(0.5) for _ in range(3))

    def by_hand(q, k, v, bias):
        k, v = (jnp.repeat(each, groups, 2) for each in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2 + (bias if has_bias else 0)
        if is_causal:
            scores = jnp.where(jnp.tril(jnp.ones((queries, keys), bool)), scores, -jnp.inf)
        weights = p.leak(jax.nn.softmax(scores), 0.1 * (layer is attend))
        if has_dropout:
            weights = jnp.where(
                jax.random.bernoulli(jax.random.key(1), 0.8, scores.shape), weights, 0
            )
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    def by_jax(q, k, v, bias):
        return jax.nn.dot_product_attention(
            q, k, v, bias if has_bias else None, is_causal=is_causal
        )

    def twice(q, k, v, bias):
        return attend(attend(q, k, v, bias), v, k, bias)

    def gradients(*args):
        layers = twice if p.chance(0.2) else attend
        found = jax.grad(lambda *args: jnp.sin(layers(*args)).sum(), range(4))(*args)
        return jnp.concatenate([each.ravel() for each in found])

    attend = by_hand if p.in_x64 else p.pick(by_hand, by_hand, by_jax)
    layer = p.pick(attend, attend, twice, gradients)
    return layer(q, k, v, bias)


def thin_products(p):
    keys, depth = p.pick(5, 16, 37), p.pick(3, 16, 19)
    lengths = dict(zip("bhkdq", (*p.shape(2), keys, depth, p.pick(1, 1, 3)), strict=True))
    large, small = ("".join(p.random.permutation(list(axes))) for axes in ("bhkd", "bhqd"))
    cache, rows = (p.array([lengths[axis] for axis in axes]) for axes in (large, small))
    return p.somewhere(lambda rows: jnp.einsum(f"{large},{small}->bhqk", cache, rows), rows)


def _search(p, methods):
    floats = (-2.5, -1e-40, -0.0, 0.0, 1e-40, 1, 1, 3e38, np.nan, -np.nan, np.inf, -np.inf)
    kinds = [(np.float32, floats)] * 3 + [(np.int32, (-(2**31), -1, 0, 7, 2**31 - 1))]
    kinds += [(np.uint32, (0, 9, 2**31, 2**32 - 1)), (np.int8, (-128, 0, 5)), (np.uint8, (0, 255))]
    kind, side, method = p.pick(*kinds), p.pick("left", "right"), p.pick(*methods)
    table, queries = [p.pick(1, 2, 7, 16, 17, 33, 70)], [p.pick(n, 70) for n in p.shape(0, 1, 1, 2)]
    is_sorted = p.chance(0.5)

    def search(table, queries):
        return jnp.searchsorted(
            jnp.sort(table) if is_sorted else table, queries, side, method=method
        )

    for _ in range(p.pick(0, 0, 1, 2)):
        count, axes = p.pick(1, 2, 3), [p.pick(0, len(shape)) for shape in (table, queries)]
        axes = p.pick(axes, axes, [axes[0], None], [None, axes[1]])
        for shape, axis in zip((table, queries), axes, strict=True):
            if axis is not None:
                shape.insert(axis, count)
        search = jax.vmap(search, tuple(axes))
    table, queries = p.array(table, *kind), p.array(queries, *kind)
    return p.somewhere(lambda queries: search(table, queries), queries)


def bisections(p):
    return _search(p, ["scan", "scan", "scan_unrolled"])


def counted_searches(p):
    return _search(p, ["compare_all"])


def cholesky_gradients(p):
    p.is_spoilt = False  # where LAPACK puts a NaN depends on its build
    batch, length = p.pick((), (), (2,)), p.pick(7, 7, 50)
    x, y = p.array((*batch, length, length)), p.array((*batch, length, p.pick(1, 3)))
    matrix = x / length + p.pick(3, 3, 3, 3, -3) * jnp.eye(length, dtype=x.dtype)
    lower, scale = p.chance(0.5), p.pick(1, -0.5, 100)

    def by_solves(matrix):
        factor = jax.scipy.linalg.cholesky(matrix, lower)
        squares = (y * jax.scipy.linalg.cho_solve((factor, lower), y)).sum()
        return squares / 2 + jnp.log(jnp.diagonal(factor, 0, -2, -1)).sum()

    def by_density(matrix):
        return jax.scipy.stats.multivariate_normal.logpdf(y[..., 0], x[..., 0], matrix).sum()

    loss = p.pick(by_solves, by_density, lambda matrix: (jnp.linalg.cholesky(matrix) * x).sum())
    return p.somewhere(jax.grad(lambda matrix: scale * loss(matrix)), matrix)
