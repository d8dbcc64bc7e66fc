"""Operations that move or combine elements, against XLA and between guard pages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.native.support import assert_close, assert_like_xla, between_guards

# In registers; with a batch in the lanes; in rows that no vector divides; cut into tiles.
SHAPES = [(2, 3, 4), (17, 3, 2), (3, 5, 37), (70, 2, 3)]
WILD = [0, 1, 2, -1, -2, 5, 36, 37, 1000, -1000, 2**31 - 1, -(2**31)]


def numbers(shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    drawn = np.random.default_rng(seed).integers(-4, 5, shape)
    return drawn > 0 if dtype is np.bool_ else drawn.astype(dtype)


def wild_indices(*shape, seed=0):
    return np.random.default_rng(seed).choice(WILD, shape).astype(np.int32)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
@pytest.mark.parametrize("shape", SHAPES)
def test_shape_operations(shape, dtype):
    def fn(x):
        zero = jnp.zeros((), x.dtype)
        return [
            x.transpose(2, 0, 1),
            x[::-1, 1:, ::2],
            x.reshape(-1),
            x.reshape(shape[0], -1)[:, 1:],
            x.transpose(1, 0, 2).reshape(shape[2], -1),
            jnp.broadcast_to(x[:, :1], (2, *shape)).reshape(-1, shape[2]),
            [jnp.concatenate([x, x[::-1], x], axis) for axis in range(3)],
            jnp.concatenate([x, x[:, :0], x[:, ::-1]], 1)[:, shape[1] + 1 :],
            jnp.stack([x[..., 0], x[..., 1]], -1),
            lax.pad(x, zero, [(1, 0, 0), (-1, 2, 1), (2, -1, 2)]),
            lax.pad(x[:0], zero, [(1, 1, 1), (0, 0, 0), (0, 0, 0)]),
            jnp.roll(x, 2, 0),
            jnp.tril(x),
            x[:, :0],
        ]

    assert_like_xla(fn, numbers(shape, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("shape", [*SHAPES, (2, 3, 9000)])
def test_reductions(shape, dtype):
    def fn(x):
        axes = [0, 1, 2, (0, 2), (1, 2), None]
        return [
            [(x.sum(axis), x.max(axis), (x > 3).any(axis), (x > -4).all(axis)) for axis in axes],
            [(x.argmax(axis), x.argmin(axis)) for axis in (0, 2)],
            x[:2, :, :2].prod((0, 1)),
            x[:, :0].sum(1),
            lax.reduce(x, dtype(2), lax.min, (2,)),
        ]

    assert_like_xla(fn, numbers(shape, dtype))


def test_a_running_log_of_summed_exponentials():
    assert_like_xla(lambda x: lax.cumlogsumexp(x, 1), numbers((3, 70)), ulps=8)


def test_reductions_carry_nan():
    x = numbers((20, 40))
    x[3, 39] = x[4, 0] = np.nan
    assert_like_xla(lambda x: [f(x, a) for f in (jnp.max, jnp.min, jnp.argmax) for a in (0, 1)], x)


def test_a_long_sum_is_accurate():
    assert_like_xla(lambda x: (x.sum(), x.sum(0)), np.full((300_000, 3), 0.1, np.float32), ulps=40)


@pytest.mark.parametrize("shape", SHAPES)
def test_windows(shape):
    def fn(x):
        edges = [(0, 0), (1, 1), (2, 0)]
        return [
            [(lax.cumsum(x, a), lax.cummax(x, a, reverse=True)) for a in range(3)],
            lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2), (1, 1, 2), "SAME"),
            lax.reduce_window(x, 0.0, lax.add, (2, 2, 2), (1, 2, 1), edges, (1, 2, 1), (1, 1, 2)),
        ]

    assert_like_xla(fn, numbers(shape))


@pytest.mark.parametrize(
    "sizes", [(1, 4, 4, 4), (33, 3, 2, 3), (2, 7, 19, 70), (1, 64, 300, 1), (3, 1, 1, 5)]
)
def test_products(sizes):
    batch, rows, depth, columns = sizes

    def fn(x, y):
        turned = lax.optimization_barrier((x.mT, y.mT))
        whole = jnp.einsum("bik,bkj->ij", x, y), x.astype(int) @ y.astype(int)
        return x @ y, turned[0].mT @ y, y.mT @ x.mT, x @ x.mT, x[0] @ y[0, :, 0], whole

    assert_like_xla(fn, numbers((batch, rows, depth)), numbers((batch, depth, columns), seed=1))


@pytest.mark.parametrize("shape", SHAPES)
def test_no_index_reads_outside(shape):
    def fn(x, i, per_row):
        return [
            [x.at[i].get(mode=mode, fill_value=9) for mode in ("clip", "fill")],
            x.at[:, :, i].get(mode="promise_in_bounds"),
            x[i, :, i[::-1]],
            (x + 1)[:, i[0]],
            x[np.array([1, 0, 1]), 1],
            x[i.astype(jnp.uint32)],
            x[i.astype(jnp.int8)],
            jax.vmap(lambda row, at: row[:, at])(x, per_row),
            jax.vmap(lambda row, at: lax.dynamic_slice(row, (at, at), (2, 1)))(x, per_row),
            [lax.dynamic_slice(x, (i[k], i[k + 1], i[k + 2]), (1, 2, 2)) for k in range(4)],
        ]

    assert_like_xla(fn, numbers(shape), wild_indices(19), wild_indices(shape[0], seed=1))


@pytest.mark.parametrize("shape", SHAPES)
def test_no_index_writes_outside(shape):
    def fn(x, i, per_row):
        rows = jnp.arange(19.0)[:, None, None] + x[0]
        return [
            [x.at[i].add(rows, mode=mode) for mode in ("clip", "drop", "promise_in_bounds")],
            x.at[i].set(rows),
            x.at[:, :, i].max(1.0),
            x.at[i, :, i[::-1]].multiply(-1.0),
            x.at[:, i[0]].set(7.0),
            x.at[1:, 1].add(x[:-1, 0]),
            x.at[np.array([1, 1, 0])].add(1.0),
            x.at[np.array([1, 1])].add(1.0),
            x.at[::-1].set(x),
            jax.vmap(lambda row, at: row.at[:, at].add(row[:, 0]))(x, per_row),
            jax.vmap(lambda row, at: lax.dynamic_update_slice(row, row[:2, :1] + 1, (at, at)))(
                x, per_row
            ),
            [lax.dynamic_update_slice(x, x[:1, :2] * 2, (i[k], i[k + 1], 0)) for k in range(4)],
        ]

    assert_like_xla(fn, numbers(shape), wild_indices(19), wild_indices(shape[0], seed=1))


@pytest.mark.parametrize("shape", SHAPES)
def test_sorts_are_stable_and_order_nan_last(shape):
    x = numbers(shape)
    x.flat[::7], x.flat[::11] = np.nan, -0.0

    def fn(x, y):
        by_two_keys = lax.sort((y, x, y * 2), num_keys=2)
        return [(jnp.sort(x, a), jnp.argsort(x, a)) for a in (0, 2)], by_two_keys, lax.top_k(y, 2)

    assert_like_xla(fn, x, numbers(shape, np.int32, seed=1))


@pytest.mark.parametrize("length", [3, 100])
def test_loops_and_branches(length):
    def fn(x, y, choices):
        def step(state, choice):
            x, y, seen = state
            branches = [lambda: (y, x), lambda: (x.at[choice].add(y[1]), y), lambda: (x[::-1], x)]
            x, y = lax.switch(choice, branches)
            count, y = lax.while_loop(
                lambda s: s[0] < choice, lambda s: (s[0] + 1, jnp.roll(s[1], 1)), (0, y)
            )
            return (y, x, seen.at[choice].add(x[0] + seen[0])), (count, x)

        return lax.scan(step, (x, y, jnp.zeros_like(x)), choices), x

    choices = np.random.default_rng(0).integers(-1, 4, 20).astype(np.int32)
    assert_like_xla(fn, numbers(length, np.int32), numbers(length, np.int32, 1), choices)


@pytest.mark.parametrize("batch", [5, 100])
def test_a_batched_loop_runs_each_member_for_its_own_time(batch):
    def collatz(n):
        def step(state):
            n, steps = state
            return jnp.where(n % 2, 3 * n + 1, n // 2), steps + 1

        return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

    assert_like_xla(lambda x: jax.vmap(collatz)(x + jnp.arange(batch)), np.ones(batch, np.int32))


def test_a_loop_that_only_looks_batched_runs_every_member_to_the_end():
    def fn(x):
        return lax.while_loop(lambda x: (x < 100).any(), lambda x: x + 1, x)

    def by_one_column(x):
        return lax.while_loop(
            lambda x: (x < 99)[:, 0].any(), lambda x: lax.select(x < 99, x + 1, x), x
        )

    counting = np.arange(100, dtype=np.int32)
    assert_like_xla(fn, counting)
    assert_like_xla(by_one_column, np.stack([counting, counting * 0], 1))


@pytest.mark.slow
def test_a_long_body_is_cut_into_functions():
    def fn(x, y):
        def step(_, state):
            values = list(state)
            for k in range(500):
                values.append((values[-1] ^ values[k // 2]) + values[-2][::-1])
            return values[-1], values[250]

        return lax.fori_loop(0, 9, step, (x, y))

    args = numbers(4, np.int32), numbers(4, np.int32, 1)
    with jax.disable_jit():  # XLA fuses this into work that grows exponentially
        expected = fn(*args)
    assert_close(between_guards(fn, *args), expected)


@pytest.mark.parametrize("size", [4, 20])
def test_an_updated_diagonal_is_only_the_diagonal(size):
    def fn(a):
        diagonal = jnp.diag_indices(size)
        updated = a.at[diagonal].add(10.0), a.at[diagonal[0], diagonal[1][::-1]].set(a[0])
        return [(x.T, x[0], x[1:3, 1:3], x @ a) for x in updated]

    assert_like_xla(fn, numbers((size, size)))


@pytest.mark.slow
def test_a_long_chain_of_updates():
    def fn(x):
        for k in range(600):
            x = x.at[k % 7].set(k)
        return x[9], x[3]

    x = numbers(10)
    assert_close(between_guards(fn, x), fn(jnp.asarray(x)))
