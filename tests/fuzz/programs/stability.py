"""Logs and exponentials through casts, and NaN behind boolean masks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.numpy import exp, log

NARROW = (jnp.bfloat16, np.float16)


def _exponentials(p, shape):
    """x, and a spelling of exp that casts its result. Narrow x lie where their digits are few."""
    dtype = p.pick(np.float32, np.float32, *NARROW)
    middle = {jnp.bfloat16: 20, np.float16: 4}.get(dtype, 0)
    far = (-95, -88, 88, 95) if dtype is np.float32 and p.chance(0.4) else ()
    x = p.array(shape, dtype, among=(*np.arange(middle - 2, middle + 2, 0.25), *far))
    cast = p.pick(x.dtype, x.dtype, np.float32, np.float32)
    if dtype is not np.float32:
        p.tolerance = 4e-2

    def cast_exp(x):
        if x.dtype.itemsize >= 4:
            return exp(x)
        if cast != x.dtype:  # a program that never casts rounds each step to the narrow type
            p.tolerance = 5e-4 if dtype is jnp.bfloat16 else 3e-4
        return exp(x).astype(cast)

    return x, cast_exp


def sigmoids(p):
    x, e = _exponentials(p, p.shape(0, 1, 2))
    y = p.array(x.shape, among=(-1e30, -2, 0, 1, 1e30)).astype(x.dtype if x.itemsize > 2 else "f")
    whole = lambda x: exp(jnp.clip(x, -2, 2)).astype(np.int32)  # noqa: E731
    form = p.pick(
        lambda x: log(1 + e(x)),
        lambda x: jnp.log1p(e(-x)),
        lambda x: log(jax.nn.sigmoid(jnp.maximum(x, -80))),
        lambda x: log(1 - jax.nn.sigmoid(jnp.minimum(x, 2))),
        lambda x: jnp.log1p(-1 / (1 + e(jnp.maximum(x, -2)))),
        lambda x: 1 / (1 + e(-x)),
        lambda x: (1 + e(x)) ** -1,
        lambda x: e(x) / (1 + e(x)),
        lambda x: y / (1 + exp(-jnp.maximum(x, -88).astype(y.dtype))),
        lambda x: log(e(x) + e(-x)),
        lambda x: lax.div(np.int32(100), 1 + whole(x)),
        lambda x: log(1 + whole(x)),
    )
    return p.somewhere(form, x)


def sums_of_exponentials(p):
    x, e = _exponentials(p, p.shape(1, 2, 3))
    x = jnp.maximum(x, -80)  # a sum that is about to underflow has few digits
    axis = p.axis(x)

    def softmax(x):
        # Dividing by a sum near its overflow, jax.jit gives zero for a term that is not small.
        x = jnp.where((x > 80) & (x < 90), 80, x)
        return e(x) / e(x).sum(axis, keepdims=True)

    form = p.pick(
        lambda x: log(e(x).sum(axis)),
        lambda x: log(e(x).mean(axis, keepdims=True)),
        lambda x: log(e(x[..., None] - jnp.floor(x[..., None, :] / 4)).sum(-1)),  # exactly
        softmax,
        lambda x: log(jnp.flip(e(x / 4) / e(x / 4).sum(axis, keepdims=True))),
        lambda x: log(jax.nn.softmax(x.astype(e(x).dtype) / 4, axis)),
        lambda x: log(exp(jnp.clip(x, 0, 2)).astype(np.int32).sum(axis)),
    )
    return p.somewhere(form, x)


def masked_products(p):
    """One row of the data is NaN, and a mask that XLA can see hides it."""
    rows, depth, columns = (p.pick(3, 5, 8) for _ in range(3))
    a, b = p.array((rows, depth)), p.array((depth, columns))
    labels, others = p.array((rows,), np.int32, (0, 1, 2)), p.array((columns,), np.int32, (0, 1, 2))
    a, labels = a.at[0].set(p.pick(np.nan, np.inf)), labels.at[0].set(-1)
    mask = p.pick(
        lambda: labels[:, None] == others,
        lambda: labels[:, None] >= others,
        lambda: jax.nn.one_hot(labels, columns),
        lambda: jax.jit(lambda i, j: (i[:, None] == j).astype(a.dtype))(labels, others),
    )()
    mask = p.pick(
        lambda m: m,
        lambda m: m * 1.0,
        lambda m: lax.stop_gradient(m + 0.0),
        lambda m: (m * 1.0)[::-1][::-1],
    )(mask)
    if p.chance(0.2):
        return p.pick(jnp.vdot, lambda x, m: jnp.einsum("ij,ij->i", x, m))(a @ b, mask)
    times = p.pick(*[jnp.multiply] * 3, jax.checkpoint(lambda x, m: m * x))
    reduce = p.pick(
        jnp.sum,
        lambda y: y.sum(1),
        lambda y: y[:1],
        lambda y: y[labels[:1] + 1],
        lambda y: y @ b.T @ b[:, 0],
    )
    return p.pick(lambda: reduce(times(a @ b, mask)), lambda: times((a @ b), mask)[0].sum())()
