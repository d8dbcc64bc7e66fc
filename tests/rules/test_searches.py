"""`jnp.searchsorted` and what is built on it give exactly what they give under `jax.jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from tests.support import (
    assert_declines,
    assert_like_jit,
    assert_same,
    fired,
    normal,
    with_constants,
)

RULES = {
    "scan": "binary_search",
    "scan_unrolled": "binary_search",
    "compare_all": "count_comparisons",
    "sort": "radix_sort",
}
AWKWARD = np.float32([-np.inf, -1, -1e-40, -0.0, 0, 1e-40, 1, 2, np.inf, np.nan, -np.nan])
TABLE, QUERIES = jnp.sort(normal(50)), normal(5000, seed=1)


@pytest.fixture(autouse=True)
def with_routines(monkeypatch):
    with_constants(monkeypatch, has_routines=True)


@pytest.mark.parametrize("method", RULES)
def test_awkward_values_in_sorted_and_unsorted_tables(method):
    def both_sides(table, queries):
        return [jnp.searchsorted(table, queries, side, method=method) for side in ("left", "right")]

    table, queries = (np.random.default_rng(n).choice(AWKWARD, n) for n in (50, 5001))
    step, plain = tracer.compile(both_sides, numerics="strict"), jax.jit(both_sides)
    assert RULES[method] in fired(step, table, queries)
    for each in (table, np.sort(table)):
        assert_same(step(each, queries), plain(each, queries))


@pytest.mark.parametrize(
    "fn",
    [
        lambda table, x: jnp.histogram(x, table, weights=jnp.round(x)),
        lambda table, x: jax.grad(lambda x: jnp.interp(x, table, table**2).sum())(x),
        lambda table, x: jax.vmap(jnp.searchsorted, 1)(table.reshape(10, 5), x.reshape(-1, 5)),
    ],
    ids=["histogram", "gradient of interp", "batch"],
)
def test_what_is_built_on_a_search(fn):
    assert "binary_search" in fired(assert_like_jit(fn, TABLE, QUERIES), TABLE, QUERIES)


def test_derivatives_pass_around_a_search():
    def total(x):
        return jnp.interp(x, TABLE, TABLE**2).sum()

    x = QUERIES[:8]
    assert_same(tracer.grad(total)(x), jax.grad(total)(x), rtol=1e-6)


def by_hand(table, queries, low=0, high=50, parts=2, shift=0, steps=6, returned=1):
    def halve(bounds, _):
        low, high = bounds
        middle = low + lax.div(high - low, np.uint32(parts))
        probed = jax.vmap(partial(lax.dynamic_index_in_dim, table, keepdims=False))(
            middle + shift if shift else middle
        )
        goes_left = lax.le_to_p.bind(queries, probed)
        return (lax.select(goes_left, low, middle), lax.select(goes_left, middle, high)), None

    bounds = tuple(jnp.full(queries.shape, each, np.uint32) for each in (low, high))
    return lax.scan(halve, bounds, length=steps)[0][returned]


INTEGERS = [(10 * each).astype(np.int32) for each in (TABLE, QUERIES)]


def test_a_search_that_stops_early():
    step = assert_like_jit(partial(by_hand, steps=3), *INTEGERS)
    assert fired(step, *INTEGERS) == ["binary_search"]


@pytest.mark.parametrize(
    "change", [{"low": 1}, {"high": 49}, {"parts": 3}, {"shift": 1}, {"returned": 0}], ids=str
)
def test_other_loops_do_not_match(change):
    assert "binary_search" not in fired(partial(by_hand, **change), *INTEGERS)


def test_floats_that_are_compared_by_their_bits_do_not_match():
    assert "binary_search" not in fired(by_hand, TABLE, QUERIES)


@pytest.mark.parametrize(
    ("method", "table", "queries", "reason"),
    [
        ("scan", TABLE, QUERIES[:3000], "3,000 queries"),
        ("scan", TABLE[:1], QUERIES, "takes 1 steps"),
        ("scan", normal(100_000), QUERIES, "20 elements a query"),
        ("scan", TABLE.astype(jnp.bfloat16), QUERIES.astype(jnp.bfloat16), "not for bfloat16"),
        ("scan_unrolled", TABLE[:7], QUERIES, "unrolls 3 steps"),
        ("compare_all", TABLE, QUERIES[:900], "900 queries"),
    ],
)
def test_near_misses(method, table, queries, reason):
    step = tracer.compile(
        partial(jnp.searchsorted, method=method), disable_rewrites=["block_fusion"]
    )
    assert_declines(step, table, queries, because=reason)


@pytest.mark.parametrize("method", ["scan", "compare_all"])
def test_inside_a_shard_map(method):
    def search(table, queries):
        return jnp.searchsorted(table, queries, method=method)

    mesh = jax.make_mesh((1,), ("d",))
    fn = jax.shard_map(search, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    assert_like_jit(fn, TABLE, jax.device_put(QUERIES, jax.NamedSharding(mesh, jax.P("d"))))
