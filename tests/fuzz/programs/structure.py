"""Branches of splits and joins, unrolled loops and scans."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _unary(p):
    return p.pick(
        *(jnp.negative, jnp.abs, jax.nn.relu, jnp.sign, jnp.square, jnp.floor),
        lambda x: x * 2,
        lambda x: 1 - x,
        lambda x: x * x,
        lambda x: jnp.where(x > 0, x, 3),
        lambda x: x.astype(jnp.bfloat16),
        lambda x: (x > 0).astype(np.int32),
        lambda x: x.astype(np.float32),
    )


def _reshape(p):
    return p.pick(
        jnp.ravel,
        lambda x: x.reshape(x.shape[::-1]),
        lambda x: x.reshape(math.prod(x.shape[:1]), math.prod(x.shape[1:])),
        lambda x: x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:])),
        lambda x: x[None],
        lambda x: x[..., None],
        jnp.transpose,
    )


def _through_chain(p, branches):
    for _ in range(p.pick(1, 2, 3, 4)):
        link, odd = p.pick(_unary, _unary, _reshape)(p), _unary(p)
        odd_at = p.random.integers(len(branches)) if p.chance(0.15) else None
        branches = [(odd if at == odd_at else link)(x) for at, x in enumerate(branches)]
        p.leak(branches[-2])
    return branches


def _joined(p, branches):
    """Along any axis that their shapes allow."""
    if len({x.shape for x in branches}) == 1 and (p.chance(0.4) or not branches[0].ndim):
        rank = branches[0].ndim + 1
        return jnp.stack(branches, int(p.random.integers(-rank, rank)))
    for axis in p.random.permutation(branches[0].ndim).tolist():
        if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in branches}) == 1:
            return jnp.concatenate(branches, axis - p.pick(0, branches[0].ndim))
    return jnp.concatenate([x.ravel() for x in branches])


def _cut(p):
    """An array, and a function that cuts it into branches."""
    shape, count = list(p.shape(1, 2, 3)), p.pick(3, 9, 10, 12)
    axis = int(p.random.integers(-len(shape), len(shape)))
    sizes = p.pick([1] * count, [2] * count, p.random.choice([0, 1, 1, 2, 3], count).tolist())
    shape[axis], ends = sum(sizes), np.cumsum([0, *sizes]).tolist()
    cut = p.pick(
        lambda x: jnp.split(x, ends[1:-1], axis),
        lambda x: [lax.slice_in_dim(x, *ends[n : n + 2], axis=axis) for n in range(count)],
        lambda x: list(jnp.unstack(x, axis=axis)) if sum(sizes) > 2 else [x, x, x],
    )
    arrange = p.pick(*[list] * 4, lambda xs: xs[::-1], lambda xs: xs[1:], lambda xs: [xs[0], *xs])
    return p.array(shape, p.pick(np.float32, np.float32, np.int32)), lambda x: arrange(cut(x))


def splits(p):
    x, cut = _cut(p)
    branches = _through_chain(p, cut(x))
    p.also += branches * p.chance(0.2)
    return _joined(p, branches)


def joins(p):
    x, cut = _cut(p)
    inputs = [p.array(each.shape, x.dtype) for each in jax.eval_shape(cut, x)]
    inputs[1] = inputs[0] if p.chance(0.2) else inputs[1]
    if p.chance(0.1):
        inputs = [jnp.full(each.shape, 2.0) * (at % 3) for at, each in enumerate(inputs)]
    return _joined(p, _through_chain(p, inputs))


def round_trips(p):
    x, cut = _cut(p)
    reshape = _reshape(p) if p.chance(0.4) else lambda x: x
    if p.chance(0.5):
        return _joined(p, list(map(reshape, cut(x))))
    whole = _joined(p, [p.array(each.shape) for each in jax.eval_shape(cut, x)])
    parts = cut(whole) if whole.shape == x.shape else jnp.array_split(whole, 3)
    p.also += [each for each in parts if each.size]  # an empty one aborts XLA 0.10, under jit too
    return whole.sum()


def unrolled_loops(p):
    p.needs_whole_numbers = True
    steps, n = p.pick(7, 12, 13, 17), p.pick(1, 3, 4)
    dtype = p.pick(np.float32, np.float32, np.float32, np.int32, jnp.bfloat16)
    x, w, xs = p.array((2, n), dtype), p.array((n, n), dtype), p.array((steps, 2, n), dtype)
    own = [p.array((n,), dtype) for _ in range(steps)]
    parts = p.pick(jnp.unstack, lambda xs: jnp.split(xs.reshape(2, -1), steps, 1))(xs)
    terms = [
        lambda t, past: past[-1] @ w,
        lambda t, past: past[-2],
        lambda t, past: past[-4] if len(past) > 3 else past[0],
        lambda t, past: xs[t],
        lambda t, past: xs[steps - 1 - t, ::-1],
        lambda t, past: t % 3,
        lambda t, past: jnp.roll(past[-1], 1),
        lambda t, past: past[-1].sum(0) * 2,
        lambda t, past: w[0] * (t == 5),
        lambda t, past: own[t],
        lambda t, past: parts[t].reshape(2, n),
        lambda t, past: parts[-1 - t].reshape(2, n),
        lambda t, past: past[min(t, 3) + 1],
        lambda t, past: jnp.pad(past[-1], ((0, 0), (t, steps - t)))[:, 4 : 4 + n],
    ]
    chosen, odd_at = [p.pick(*terms) for _ in range(p.pick(1, 2, 3))], p.pick(-1, -1, -1, 2, 9)
    kept = p.pick(slice(0), slice(0), slice(None), slice(5, 6), slice(-2, None), slice(2, None, 2))

    def run(x):
        past, clock = [x, -x], jnp.asarray(0.5)
        for t in range(steps):
            total = sum(term(t, past) for term in chosen) + past[-1]
            past.append((-total if t == odd_at else total) % 5 - 2)
            clock += 1
        return jnp.stack([*past[kept], past[-1]]) * clock

    return p.somewhere(run, x)


def scans(p):
    p.needs_whole_numbers = True
    steps, batch, n, m = p.pick(3, 8, 9), p.shape(0, 1, 1, 2), p.pick(2, 3), p.pick(2, 5)
    xs, h = p.array((steps, *batch, m)), p.array((*batch, n))
    into, within, first = p.array((m, n)), p.array((n, n)), p.array((n, m))
    axes = [list(range(len(batch)))] * 2
    before = p.pick(lambda x, h: x, lambda x, h: jnp.abs(x) + 1, lambda x, h: x * h.sum())
    term = p.pick(
        lambda x, h: jnp.tensordot(h, x, axes),
        lambda x, h: jnp.tensordot(x + 1, h, axes).T,
        lambda x, h: jnp.tensordot(h, jnp.ones_like(x), axes),
        lambda x, h: jnp.split(jnp.tensordot(h, jnp.concatenate([-x, x], -1), axes), 2, 1)[1],
    )
    shown = p.pick(*[lambda h, z, total: h] * 3, lambda h, z, total: z, lambda h, z, total: total)
    options = {"reverse": p.chance(0.4), "unroll": p.pick(1, 1, 2)}

    def step(carry, x):
        h, total, count = carry
        z = before(x, h) @ into
        following = (z + h @ within) % 3 - 1
        return (following, total + term(x, following), count + 1), shown(h, z, total)

    def run(h):
        (h, total, count), ys = lax.scan(step, (h, first, 0), xs, **options)
        return jnp.concatenate([h.ravel(), total.ravel(), ys.ravel()]) + count

    return p.somewhere(run, h)
