import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tracer
from tests.support import (
    assert_declines,
    assert_like_jit,
    assert_same,
    fire_wherever_legal,
    fired,
    lookup_step,
    normal,
    seeds,
)

ROWS, WIDTH = 20_000, 8
IDS = np.array([5, 7, 5, -1, ROWS - 1, ROWS + 3, -ROWS - 2, 0], np.int32)
DONATED = {"donate_argnums": 0}


def gradient(table, look_up):
    return jax.grad(lambda t: jnp.sum(jnp.sin(look_up(t).astype("f4"))))(table)


def assert_sparse(fn, *args, rtol=1e-6):
    """It agrees with jax.jit, and nothing of the table's size is made but the result."""
    step = assert_like_jit(fn, *args, rtol=rtol, jit=DONATED)
    assert "sparse_update" in fired(step, *args)
    memory = step.lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ROWS * WIDTH


def test_before_and_after():
    args = (normal(ROWS, WIDTH), IDS)
    dense = f"stablehlo.multiply .*tensor<{ROWS}x{WIDTH}xf32>"
    texts = [c(lookup_step, **DONATED).lower(*args).as_text() for c in (jax.jit, tracer.compile)]
    assert [bool(re.search(dense, text)) for text in texts] == [True, False]


@pytest.mark.parametrize(
    "look_up",
    [
        lambda t, i: t[i],
        lambda t, i: t[i.reshape(2, 4)],
        lambda t, i: jnp.take(t, i, axis=0, fill_value=0),
        lambda t, i: t.at[i].get(mode="clip"),
        lambda t, i: t[i.astype(np.uint8)],
        lambda t, i: jax.vmap(lambda one: t[one])(i),
        lambda t, i: t[i[0]],
        lambda t, i: t[i, 2:5],
        lambda t, i: t[i, i % WIDTH],
        lambda t, i: jnp.take_along_axis(t, i[None], axis=0, mode="clip"),
        lambda t, i: jax.vmap(lambda start: lax.dynamic_slice_in_dim(t, start, 3))(i),
        lambda t, i: t[i] * t[i[::-1]] + t[3] - t[i[1]],
        lambda t, i: t[i] * t[i, 1:2],
    ],
)
def test_ways_to_look_up(look_up):
    def step(table, ids):
        return table - 0.1 * gradient(table, lambda t: look_up(t, ids))

    assert_sparse(step, normal(ROWS, WIDTH), IDS)


def test_lookup_along_a_later_axis():
    assert_sparse(lambda t, i: t - gradient(t, lambda t: t[:, i]), normal(WIDTH, ROWS), IDS)


@pytest.mark.parametrize(
    "update",
    [
        lambda t, g, rate: t + -rate * g(),
        lambda t, g, rate: g() * rate + t,
        lambda t, g, rate: t - g() / 8 * rate,
        lambda t, g, rate: t + (-g()),
        lambda t, g, rate: t - jnp.full(t.shape, rate) * g(),
        lambda t, g, rate: t - g() * jnp.arange(WIDTH),
        lambda t, g, rate: t - g() * jnp.linspace(0, 1, ROWS)[:, None],
        lambda t, g, rate: t - rate * (2 * g() - g(1) / 3),
        lambda t, g, rate: t - rate * g() - rate * g(1),
        lambda t, g, rate: t * 0.99 - rate * g(),
        lambda t, g, rate: t - g().astype(jnp.float16).astype(t.dtype),
    ],
)
def test_ways_to_update(update):
    def step(table, ids, rate):
        return update(table, lambda shift=0: gradient(table, lambda t: t[ids + shift]), rate)

    assert_sparse(step, normal(ROWS, WIDTH), IDS, 0.1)


@pytest.mark.parametrize(
    "make", [lambda: optax.sgd(0.1), lambda: optax.sgd(optax.linear_schedule(0.1, 0, 9))]
)
def test_optax_sgd_on_several_tables(make):
    optimiser = make()

    def step(state, ids):
        grads = gradient(state[0], lambda p: p["a"][ids] * p["b"][ids // 2] + p["a"][ids + 1])
        updates, schedule = optimiser.update(grads, state[1])
        return optax.apply_updates(state[0], updates), schedule

    params = {"a": normal(ROWS, WIDTH), "b": normal(ROWS, WIDTH, seed=1)}
    assert_sparse(step, (params, optimiser.init(params)), IDS)


def test_other_reads_of_the_table_do_not_force_a_copy():
    def step(table, ids):
        return lookup_step(table, ids), table[ids + 1].sum()

    assert_sparse(step, normal(ROWS, WIDTH), IDS)


def test_a_weakly_typed_table():
    assert_sparse(lookup_step, jnp.full((ROWS, WIDTH), 0.5), IDS)


def test_a_loop_carry_needs_no_donation():
    def epoch(table, batches):
        return lax.scan(lambda t, ids: (lookup_step(t, ids), None), table, batches)[0]

    args = (normal(ROWS, WIDTH), IDS.reshape(2, 4))
    assert fired(assert_like_jit(epoch, *args, rtol=1e-6), *args) == ["sparse_update"]


def test_small_duplicates_are_not_rounded_away():
    def step(table, ids):
        return table + jnp.zeros_like(table).at[ids].add(1e-8)

    compiled, table, ids = (
        tracer.compile(step, **DONATED),
        jnp.ones((ROWS, WIDTH)),
        np.zeros(500, int),
    )
    assert fired(compiled, table, ids)
    assert compiled(table, ids)[0, 0] == pytest.approx(1 + 5e-6, abs=2e-7)


def test_nan_shows_in_the_rows_that_hold_it():
    table = normal(ROWS, WIDTH).at[5, 0].set(np.nan).at[6, 1].set(np.inf)
    assert_sparse(lookup_step, table, IDS)


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (lookup_step, {}, "use donate_argnums"),
        (lookup_step, {**DONATED, "numerics": "strict"}, "strict"),
        (lambda t, i: lookup_step(t, jnp.tile(i, 1000)), DONATED, "cost more than one pass"),
        (lambda t, i: t - gradient(t, lambda t: t[i] * t[i + 1]), {}, "use donate_argnums"),
        (lambda t, i: t - gradient(t, lambda t: t[:, :3]), DONATED, "cost more"),
        (lambda t, i: t - gradient(t, lambda t: t[:, i[:2]]), DONATED, "cost more"),
        (
            lambda t, i: lax.fori_loop(0, 9, lambda _, t: lookup_step(t, i), t[:256]),
            {},
            "cost more",
        ),
        (lambda t, i: lookup_step(t, i[:0]), DONATED, None),
        (lambda t, i: (t - (g := gradient(t, lambda t: t[i])), g), DONATED, "needed elsewhere"),
        (lambda t, i: jnp.sin(t) - gradient(t, lambda t: t[i]), DONATED, "comes from sin"),
        (lambda t, i: t - (gradient(t, lambda t: t[i]) + 1), DONATED, None),
        (lambda t, i: t - gradient(t, lambda t: t[i]) / (t * 0), DONATED, None),
        (lambda t, i: t - jnp.ones_like(t).at[i].add(1), DONATED, None),
        (lambda t, i: t - jnp.zeros_like(t).at[i].set(1), DONATED, None),
        (lambda t, i: gradient(t, lambda t: t[i]) - t, DONATED, None),
        (lambda t, i: t - jnp.zeros((ROWS, 1)).at[i].add(1), DONATED, None),
    ],
)
def test_near_misses(fn, options, reason):
    step, args = tracer.compile(fn, **options), (normal(ROWS, WIDTH), IDS)
    assert_declines(step, *args, because=reason)


def random_scatter(rng, shape, dtype):
    """Any scatter-add into zeros: index components, windows, batching dimensions and mode."""
    roles = rng.choice(["indexed", "window", "batch"], len(shape), p=[0.6, 0.25, 0.15])
    roles[rng.integers(len(shape))] = "indexed"
    axes = {role: np.flatnonzero(roles == role).tolist() for role in ("indexed", "batch")}
    block = [
        1 if r == "batch" else rng.choice([1, n, rng.integers(1, n + 1)])
        for r, n in zip(roles, shape, strict=True)
    ]
    inserted = [axis for axis in axes["indexed"] if block[axis] == 1 and rng.random() < 0.7]
    window = [block[a] for a in range(len(shape)) if a not in inserted + axes["batch"]]

    batch = [shape[axis] for axis in axes["batch"]] + rng.integers(1, 4, rng.integers(3)).tolist()
    order = rng.permutation(len(batch))
    batch = [batch[at] for at in order]
    rank = len(batch) + len(window)
    window_dims = sorted(rng.choice(rank, len(window), replace=False).tolist())
    sizes = {True: iter(window), False: iter(batch)}
    updates = rng.integers(-4, 5, [next(sizes[axis in window_dims]) for axis in range(rank)])
    numbers = lax.ScatterDimensionNumbers(
        tuple(window_dims),
        tuple(inserted),
        tuple(rng.permutation(axes["indexed"]).tolist()),
        tuple(axes["batch"]),
        tuple(np.argsort(order)[: len(axes["batch"])].tolist()),
    )
    indices = rng.choice([-2, -1, 0, 0, 0, 0, 1, 1, 2, 3, 9], (*batch, len(axes["indexed"])))
    mode = str(rng.choice(["clip", "drop", "promise_in_bounds"]))

    def scatter(indices, updates):
        return lax.scatter_add(jnp.zeros(shape, dtype), indices, updates, numbers, mode=mode)

    index_dtype = rng.choice(["int32", "int8", "uint8", "uint32"])
    return scatter, (indices.astype(index_dtype), updates.astype(dtype))


def test_random_scatters(monkeypatch):
    """Small whole numbers, so that every dtype must agree exactly. The cost model is set aside."""
    fire_wherever_legal(monkeypatch)
    cases, firings = seeds(20), 0
    for seed in cases:
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(2, 6, rng.integers(1, 4)).tolist())
        dtype = jnp.dtype(rng.choice(["float32", "int32", "uint8", "float16", "complex64"]))
        terms = [random_scatter(rng, shape, dtype) for _ in range(rng.integers(1, 4))]

        def step(table, operands, terms=terms):
            first, *rest = (fn(*each) for (fn, _), each in zip(terms, operands, strict=True))
            return table - 2 * sum(rest, first)

        args = (rng.integers(0, 9, shape).astype(dtype), [operands for _, operands in terms])
        compiled = tracer.compile(step, **DONATED)
        firings += bool(fired(compiled, *args))
        assert_same(compiled(*args), jax.jit(step)(*args))
    assert firings > 0.6 * len(cases)  # the rest cover the whole table
