"""Products, slices, sorts and lookups. Values are small whole numbers, exact in any order."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _operation(p, x, linear):
    """Draws an operation on arrays like `x`."""
    shape, dtype = x.shape, x.dtype
    axis, n = p.axis(x) if shape else 0, p.length()
    partly = tuple(size if p.chance(0.6) else 1 for size in shape)[p.random.integers(x.ndim + 1) :]
    kinds = ["dot"] * 4 + [
        "transpose",
        "times",
        "sum",
        "outer",
        "diag",
        "mask",
        "divide",
        "batched",
    ]
    kinds += ["square", "spread"] if linear else ["plus", "centre", "relu", "reshape", "cumsum"] * 2
    match p.pick(*kinds) if shape else "outer":
        case "dot":
            other = p.array((shape[axis], n), dtype)
            return p.pick(
                lambda x: jnp.tensordot(x, other, ([axis], [0])),
                lambda x: jnp.tensordot(other, x, ([0], [axis])),
            )
        case "batched" if x.ndim > 1:
            other = p.array((n, shape[0], shape[-1]), dtype)
            return lambda x: lax.dot_general(x, other, (([x.ndim - 1], [2]), ([0], [1])))
        case "outer" if x.ndim < 3:
            other = p.array((n,), dtype)
            return lambda x: jnp.tensordot(x, other, 0)
        case "times" | "plus" as kind:
            other = p.array(partly, dtype) if p.chance(0.8) else 2
            return lambda x: x * other if kind == "times" else x + other
        case "divide" if dtype != np.int32:
            other = p.array(partly, dtype, (-2, 1, 4))
            return lambda x: x / other
        case "sum":
            keepdims = p.chance(0.3)
            return lambda x: x.sum(axis, keepdims=keepdims)
        case "diag" if shape[-1]:
            other, offset = p.array(shape[-1:], dtype), p.pick(0, 0, 0, 1)
            return lambda x: x @ jnp.diag(other[offset:], offset)
        case "mask" if x.ndim > 1:
            offset = p.pick(0, 0, 0, 1)
            return p.pick(
                lambda x: jnp.trace(x, offset, -2, -1),
                lambda x: x * jnp.eye(*shape[-2:], offset, dtype),
            )
        case "square":
            return p.pick(lambda x: x * x, jnp.square, lambda x: x**2)
        case "spread":
            return lambda x: jnp.broadcast_to(x, (n, *shape))
        case "centre":
            return lambda x: x - x.sum(axis, keepdims=True)
        case "relu":
            return jax.nn.relu
        case "cumsum":
            return lambda x: x.cumsum(axis)
        case "reshape":
            merged = (*shape[:-2], int(np.prod(shape[-2:])))
            target = p.pick(shape[::-1], merged, (*shape, 1), (1, *shape))
            return lambda x: x.reshape(target)
    order = p.random.permutation(x.ndim).tolist()
    return lambda x: x.transpose(order)


def _chain(p, linear):
    """An input, a function of it, and the type of its result."""
    dtype = p.pick(*[np.float32] * 5, np.complex64 if linear else np.float32, np.int32)
    like = x = p.array([p.length() for _ in range(p.pick(2, 2, 3))], dtype)
    steps = []
    for _ in range(p.pick(2, 3, 4, 5)):
        steps.append(_operation(p, like, linear))
        like = jax.eval_shape(steps[-1], like)

    def fn(x):
        for step in steps:
            x = step(x)
        return x

    cut = p.random.integers(len(steps))
    if p.chance(0.15):
        for step in steps[:cut]:
            x = step(x)
        p.also.append(x)
        del steps[:cut]
    return x, fn, like


def products(p):
    x, fn, like = _chain(p, linear=True)
    if like.shape and p.chance(0.5):
        vector = p.array(like.shape[-1:], like.dtype)
        return p.somewhere(lambda x: fn(x) @ vector, x)
    axes = tuple(axis for axis in range(like.ndim) if p.chance(0.7))
    return p.somewhere(lambda x: fn(x).sum(axes), x)


def _static_slice(p, shape):
    def one(n):
        low, high = sorted(p.random.integers(-n - 1, n + 2, 2).tolist())
        ends = [-1, 0, slice(2), slice(-3, None), slice(1, 4), slice(-4, -1)] if n else []
        return p.pick(*[slice(None)] * 4, slice(low, high, p.pick(1, 2)), *ends)

    return tuple(map(one, shape))


def slices(p):
    x, fn, like = _chain(p, linear=False)
    if like.shape and p.chance(0.4):
        starts = p.array((like.ndim,), p.pick(np.int32, np.int8), range(-15, 15))
        sizes = [p.pick(n, min(n, 1), n // 2) for n in like.shape]
        return p.somewhere(lambda x: lax.dynamic_slice(fn(x), list(starts), sizes), x)
    where = _static_slice(p, like.shape)
    return p.somewhere(lambda x: fn(x)[where], x)


def sorts(p):
    dtype = p.pick(np.float32, np.float32, jnp.bfloat16, np.float16, np.int8, np.uint16, np.int32)
    odd = (np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-40, -1e-40, 1e-7, -1e-7)
    among = (0, 1, 2, -1, -128, *(odd if jnp.issubdtype(dtype, np.floating) else ()))
    shape = p.random.permutation([p.pick(9, 20, 40), *(p.length() for _ in range(p.pick(0, 1, 2)))])
    x = p.array(shape.tolist(), dtype, among)
    axis = int(shape.argmax()) if p.chance(0.8) else p.axis(x)
    options = {"descending": p.chance(0.5), "stable": p.chance(0.9)}
    carried = p.array(x.shape, among=range(99))
    sort = p.pick(
        lambda x: jnp.sort(x, axis, **options),
        lambda x: jnp.argsort(x, axis, **options),
        lambda x: lax.sort_key_val(x, carried, axis)[1],
        lambda x: lax.sort((x, carried), axis, num_keys=2)[1],
        lambda x: jnp.flip(jnp.argsort(x, axis), 0),
    )
    where = _static_slice(p, x.shape)
    return p.somewhere(lambda x: sort(x)[where], x)


def one_hots(p):
    dtype = p.pick(np.float32, np.float32, jnp.bfloat16, np.int32, np.int8, np.complex64)
    classes = p.pick(p.length(), p.length(), p.length(), 300)
    shape = [p.length() for _ in range(p.pick(0, 1, 1, 2))]
    ids = p.array(shape, p.pick(np.int32, np.int32, np.uint8, np.int8, np.uint32), range(-2, 14))
    hot = p.pick(
        lambda: jax.nn.one_hot(ids, classes, dtype=dtype, axis=p.pick(0, -1)),
        lambda: jax.nn.one_hot(ids, classes),
        lambda: ids[..., None] == jnp.arange(classes, dtype=ids.dtype),
        lambda: (jnp.arange(classes) == ids[..., None]).astype(dtype),
        lambda: (ids[..., None] == jnp.arange(1, classes + 1)).astype(dtype),
    )()
    hot = hot.transpose(p.random.permutation(hot.ndim).tolist()) if p.chance(0.3) else hot
    p.also += [hot] * p.chance(0.1)
    order = p.random.permutation(hot.ndim).tolist()
    own = p.pick(order[:1], order[1:], [hot.ndim - 1], [a for a in order if a < hot.ndim - 1])
    sizes = [*(hot.shape[axis] for axis in own), *(p.length() for _ in range(p.pick(0, 1, 2)))]
    moved = p.random.permutation(len(sizes))
    other = p.array([sizes[each] for each in moved], dtype)
    theirs = np.argsort(moved)[: len(own)].tolist()
    if p.chance(0.5):
        return jnp.tensordot(hot, other, (own, theirs))
    return jnp.tensordot(other, hot, (theirs, own))


def gathers(p):
    x, fn, like = _chain(p, linear=False)
    if not (like.shape and like.size):
        return fn(x)
    axis, count = p.axis(like) % like.ndim, p.pick(1, 1, 2)
    narrow = np.int8 if max(like.shape) < 128 else np.int16  # JAX needs the lengths to fit
    ids = p.array(
        p.pick((count,), (count,), (), (1, count)), p.pick(np.int32, narrow), range(-9, 15)
    )
    options = p.pick({}, {"mode": "clip"}, {"mode": "fill"}, {"mode": "fill", "fill_value": 7})
    rows = p.array(
        [1 if a == axis or p.chance(0.7) else n for a, n in enumerate(like.shape)],
        np.int32,
        range(-2, 6),
    )
    take = p.pick(
        lambda y: y.at[(*[slice(None)] * axis, ids)].get(**options),
        lambda y: jnp.take_along_axis(y, rows, axis, **options),
        lambda y: y.at[(ids, ids + 1)[: y.ndim]].get(**options),
        lambda y: y.at[(ids, ..., 1 - ids)[: 2 * y.ndim - 1]].get(**options),
    )
    return p.somewhere(lambda x: take(fn(x)), x)


def entries(p):
    dtype = p.pick(np.float32, np.float32, np.int32, jnp.bfloat16)
    a, b = (
        p.array((p.length() + 1, depth := p.length()), dtype),
        p.array((p.length() + 1, depth), dtype),
    )
    ids = p.array((2, *p.shape(0, 1, 2)), np.int32, range(-4, 9))
    take = p.pick(
        lambda y: jnp.diagonal(y, p.pick(0, 0, 1, -2)),
        lambda y: y.at[ids[0], ids[1]].get(mode=p.pick("clip", "fill")),
    )
    product = p.pick(
        lambda: a @ b.T, lambda: jnp.inner(a, b), lambda: jnp.tensordot(a.T, b, (0, 1))
    )
    return take(p.leak(product()))


def low_ranks(p):
    rows, columns, rank = p.pick(16, 24), p.pick(16, 24), p.pick(1, 2, 2, 9)
    w, a, b = p.array((rows, columns)), p.array((rows, rank)), p.array((rank, columns))
    update = p.pick(
        lambda: a @ b, lambda: 2 * (a @ b), lambda: (a @ b) * w[0, 0], lambda: (a @ b) * w
    )()
    matrix = p.leak(p.pick(jnp.add, jnp.subtract)(*p.pick((w, update), (w, update), (update, w))))
    axis = p.pick(0, 1)
    x = p.array((*p.shape(0, 1, 2), matrix.shape[axis]))
    return p.pick(
        lambda: jnp.tensordot(x, matrix, (-1, axis)), lambda: jnp.tensordot(matrix, x, (axis, -1))
    )()


def inverses(p):
    batch, n = p.shape(0, 0, 1), p.pick(2, 3, 5)
    matrix = jnp.nan_to_num(p.array((*batch, n, n)), posinf=1, neginf=1) + 16 * jnp.eye(n)
    other = p.array((*batch, n, n))
    inverse = p.pick(
        *[jnp.linalg.inv] * 4,
        lambda m: jnp.linalg.solve(m, jnp.broadcast_to(jnp.eye(n, k=1), m.shape)),
        lambda m: jnp.linalg.inv(m).mT,
    )(matrix)
    p.leak(inverse)
    spelling = p.pick("ij,...jk->...ik", "ji,...kj->...ik", "ij,...ki->...kj", "ij,...ij->...")
    if p.chance(0.3):
        return p.pick(lambda: other @ inverse, lambda: inverse @ jnp.ones(n))()
    return jnp.einsum("..." + spelling, inverse, other)
