"""Batches that `vmap` makes, and matrices with a structure."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _branching(p):
    count, rows, columns = (p.pick(2, 3, 5, 8) for _ in range(3))
    xs, a, b = p.array((count, columns)), p.array((rows, columns)), p.array((columns, rows))
    other = p.pick(
        lambda x, a, b: x @ b, lambda x, a, b: (a * b.T) @ x, lambda x, a, b: b[0] * x[0]
    )

    def example(x, a, b):
        return lax.cond(x[0] > 0, lambda x, a, b: a @ x, other, x, a, b)

    return jax.vmap(example, (0, None, None)), xs, a, b


def shared_weights(p):
    if p.chance(0.5):
        fn, *args = _branching(p)
        return fn(*args)
    batch, (rows, depth, columns) = p.shape(1, 2), p.shape(3)
    weights = p.array(
        (*(p.pick(1, 1, n) for n in batch), rows, depth), p.pick(np.float32, np.int32)
    )
    x = p.array((*batch, depth, columns), weights.dtype)
    weights = jnp.broadcast_to(weights, (*batch, rows, depth))
    weights = p.leak(
        p.pick(
            weights, -weights, weights * x.sum((-2, -1), keepdims=True), weights + jnp.arange(depth)
        )
    )
    return p.pick(lambda: weights @ x, lambda: x.mT @ weights.mT)()


def summed_examples(p):
    if p.chance(0.5):
        fn, xs, a, b = _branching(p)
        return jax.grad(lambda a: (fn(xs, a, b) ** 2).sum())(a)
    batch, (rows, depth, columns) = p.shape(1, 2), p.shape(3)
    terms = [p.array((*batch, rows, depth)) @ p.array((*batch, depth, columns)) for _ in range(2)]
    mask = p.array((*batch, p.pick(1, 1, 1, rows), 1)) > 0
    first = p.pick(jnp.where(mask, terms[0], 0), jnp.where(mask, 0, terms[0]), terms[0])
    return p.leak(first + terms[1]).sum(p.pick(0, tuple(range(len(batch))), -1))


def kroneckers(p):
    matrix = p.array(p.shape(2))
    for _ in range(p.pick(1, 1, 2)):
        matrix = jnp.kron(matrix, p.array((p.pick(1, 2, 3), p.pick(2, 3))))
    matrix = p.leak(matrix.T if p.chance(0.3) else matrix)
    if p.chance(0.5):
        return matrix @ p.array((matrix.shape[1], *p.shape(0, 1)))
    return p.array((*p.shape(0, 1, 2), len(matrix))) @ matrix


def kronecker_systems(p):
    p.is_spoilt = False  # where LAPACK puts a NaN depends on its pivots
    a, b = (
        p.array((n, n)) + 12 * jnp.eye(n, dtype=np.float32) for n in (p.pick(2, 3), p.pick(2, 5))
    )
    matrix = p.pick(jnp.kron(a, b), jnp.kron(a, b).T, jnp.kron(a, b) + 1)
    return 100 * jnp.linalg.solve(matrix, p.array((len(matrix), *p.shape(0, 1))))


def diagonals(p):
    p.is_spoilt = False
    batch, length = p.shape(0, 0, 1), p.pick(2, 4, 5, 8)
    d, eye = p.array((*batch, length), among=(1, 2, 3)), jnp.eye(length, dtype=np.float32)
    built = jnp.vectorize(jnp.diag, signature="(n)->(n,n)")(d)
    near_miss = built + jnp.eye(length, k=1, dtype=np.float32) / 4
    matrix = p.pick(built, d[..., None] * eye, built + 2 * eye, built.mT / 2, near_miss)
    b = p.array((*batch, length, p.pick(1, 3)))
    return p.pick(
        lambda: jnp.linalg.solve(matrix, b),
        lambda: jnp.linalg.inv(matrix),
        lambda: jnp.stack(jnp.linalg.slogdet(-matrix)),
        lambda: jnp.linalg.cholesky(matrix - p.pick(0, 0, 1.25) * eye),
        lambda: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), b),
        lambda: lax.linalg.triangular_solve(matrix, b.mT, unit_diagonal=p.chance(0.3)),
    )()
