"""Random chains of array operations in nested loops and branches, for native kernels.

The values are small whole numbers, so every order of summing gives the same bits.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LENGTHS = (1, 2, 3, 3, 4, 5, 8, 16, 17, 33, 70)
MOST_ELEMENTS = 6000


def loops_and_branches(p):
    p.needs_whole_numbers = True
    p.is_spoilt = False  # a NaN that becomes an index is not portable
    pool = [p.array(_shape(p), p.pick(np.float32, np.int32)) for _ in range(p.pick(1, 2, 3))]
    if p.chance(0.3):
        batch = p.pick(3, 16, 40, 70)
        pool = [p.array((batch, *x.shape[:2]), x.dtype) if x.size < 80 else x for x in pool]
        axes = [0 if x.ndim and x.shape[0] == batch else None for x in pool]
        if 0 in axes:
            return _joined(p, jax.vmap(lambda *xs: _steps(p, list(xs), 2)[-3:], axes)(*pool))
    return _joined(p, _steps(p, pool, 2)[-3:])


def _joined(p, results):
    p.also += results[:-1]
    return results[-1].astype(np.float32)


def _shape(p):
    shape = tuple(p.pick(*LENGTHS) for _ in range(p.pick(0, 1, 1, 2, 2, 3)))
    return shape if math.prod(shape) <= MOST_ELEMENTS else shape[:2]


def _steps(p, pool, depth):
    pool = list(pool)
    for _ in range(p.pick(2, 4, 7)):
        if depth and p.chance(0.3):
            pool += p.pick(_scan, _while, _switch)(p, pool, depth - 1)
            continue
        x = p.pick(pool[-1], p.pick(*pool))
        operations = _ON_ANY + _ON_ARRAYS * (x.ndim > 0)
        result = p.pick(*operations)(p, x, pool)
        pool.append(result if result.size <= MOST_ELEMENTS else x)
    return pool


def _small(x):
    """From -3 to 3."""
    return lax.rem(x, jnp.asarray(4, x.dtype)) if x.dtype == np.int32 else jnp.clip(x, -3, 3)


def _like(p, model, pool):
    """Something from the pool, in the shape and type of `model`."""
    x = p.pick(pool[-1], p.pick(*pool)).astype(model.dtype)
    if x.shape == model.shape:
        return x
    if p.chance(0.5):
        shape = [size if p.chance(0.5) else 1 for size in model.shape]
        return jnp.broadcast_to(jnp.resize(x, tuple(shape)), model.shape)
    return jnp.resize(x, model.shape)


def _index(p, pool, shape=()):
    spread = p.pick(1, 1, 5, 40)
    return _like(p, jax.ShapeDtypeStruct(shape, np.int32), pool) * spread + p.pick(0, 1, 3)


def _arithmetic(p, x, pool):
    combine = p.pick(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda x, y: x * x - y)
    return _small(combine(x, _like(p, x, pool)))


def _choice(p, x, pool):
    return jnp.where(_like(p, x, pool) > 0, x, _like(p, x, pool))


def _cast(p, x, pool):
    return x.astype(p.pick(np.int8, np.bool_, np.float32)).astype(p.pick(np.float32, np.int32))


def _broadcast(p, x, pool):
    axis = int(p.random.integers(x.ndim + 1))
    wide = jnp.expand_dims(x, axis).repeat(p.pick(*LENGTHS), axis)
    return _small(wide + lax.broadcasted_iota(x.dtype, wide.shape, axis)) if x.ndim < 4 else x


def _rearrange(p, x, pool):
    axis = p.axis(x)
    return p.pick(
        lambda: x.transpose(p.random.permutation(x.ndim)),
        lambda: jnp.flip(x, axis),
        lambda: x.reshape(p.pick((-1,), (x.shape[-1], -1), (-1, x.shape[0]))),
        lambda: lax.slice_in_dim(x, x.shape[axis] // 3, None, p.pick(1, 1, 2), axis % x.ndim),
        lambda: jnp.concatenate([x, _like(p, x, pool)], axis),
        lambda: jnp.pad(x, [(p.pick(0, 1), p.pick(0, 2)) for _ in x.shape], constant_values=1),
        lambda: jnp.roll(x, _index(p, pool), axis),
    )()


def _reduce(p, x, pool):
    axis = p.axis(x)
    return _small(
        p.pick(
            lambda: x.sum(p.pick(axis, None)),
            lambda: x - x.max(axis, keepdims=True),
            lambda: x.argmin(axis).astype(np.int32),
            lambda: lax.cummax(x, axis % x.ndim),
            lambda: jnp.sort(x, axis),
        )()
    )


def _product(p, x, pool):
    shape = (*p.pick((), x.shape[:-2]), x.shape[-1], p.pick(*LENGTHS))
    other = _like(p, jax.ShapeDtypeStruct(shape, x.dtype), pool)
    return _small(x @ x.mT if x.ndim > 1 and p.chance(0.3) else x @ other)


def _place(p, x, pool):
    if p.chance(0.25):
        counting = np.arange(min(x.shape[-2:]))
        lines = [p.pick(counting, counting[::-1], counting * 0, counting**2) for _ in x.shape[-2:]]
        return (..., *lines)
    index = _index(p, pool, p.pick((), (), (3,), (20,)))
    return (*[slice(None)] * (p.axis(x) % x.ndim), index)


def _read(p, x, pool):
    return x.at[_place(p, x, pool)].get(mode=p.pick("clip", "fill"), fill_value=2)


def _write(p, x, pool):
    place = _place(p, x, pool)
    updates = _like(p, jax.eval_shape(lambda: x[place]), pool)
    # Which of several updates of one place stays is not defined.
    method = p.pick("add", "max", "add" if place[-1].ndim else "set")
    return _small(getattr(x.at[place], method)(updates, mode=p.pick("clip", "drop")))


def _update_slice(p, x, pool):
    part = jax.ShapeDtypeStruct(tuple(p.pick(1, size, size // 2 + 1) for size in x.shape), x.dtype)
    return lax.dynamic_update_slice(x, _like(p, part, pool), [_index(p, pool) for _ in x.shape])


_ON_ANY = (_arithmetic, _arithmetic, _choice, _cast, _broadcast)
_ON_ARRAYS = (_rearrange, _rearrange, _reduce, _product, _read, _write, _update_slice)


def _next(p, state, pool, depth):
    """New values for `state`: changed in place, swapped, kept or replaced."""
    pool = _steps(p, [*pool, *state], depth)

    def following(x):
        in_place = [lambda: _write(p, x, pool), lambda: _update_slice(p, x, pool)] * (x.ndim > 0)
        others = [lambda: x, lambda: _like(p, x, state), lambda: _arithmetic(p, x, pool)]
        return p.pick(lambda: _like(p, x, pool), *in_place, *others)()

    return [following(x) for x in state], pool[-1]


def _state(p, pool):
    return [p.pick(*pool) for _ in range(p.pick(1, 2, 3))]


def _scan(p, pool, depth):
    def step(state, x):
        return _next(p, state, [*pool, x], depth)

    xs = _index(p, pool, (p.pick(2, 9, 12),)) % 4
    state, stacked = lax.scan(step, _state(p, pool), xs, reverse=p.chance(0.3))
    return [*state, stacked if stacked.size <= MOST_ELEMENTS else stacked[-1]]


def _while(p, pool, depth):
    def step(counted):
        count, state = counted
        return count + 1, _next(p, state, [*pool, count], depth)[0]

    last = _index(p, pool) % 4
    return lax.while_loop(lambda counted: counted[0] < last, step, (last * 0, _state(p, pool)))[1]


def _switch(p, pool, depth):
    branches = [lambda state: _next(p, state, pool, depth)[0] for _ in range(p.pick(2, 3))]
    return lax.switch(_index(p, pool), branches, _state(p, pool))
