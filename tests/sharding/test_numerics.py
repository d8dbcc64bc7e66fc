"""Scatters whose results depend on the order of updates, or on the sign of a zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import tracer

pytestmark = pytest.mark.eight_devices

REORDERING = ["routed", "ring", "index_passthrough"]
PLACES = np.arange(32, dtype=np.int32)
NOWHERE = 99  # beyond the table


def scattered(method, strategy, table, ids, rows, numerics="relaxed", **options):
    """The result with everything split by rows, the strategy that was taken, and the report."""

    def update(table, ids, rows):
        return getattr(table.at[ids], method)(rows, **options)

    config = tracer.SpmdConfig({"x": 8}, {"table|ids|rows": P("x")}, scatter=strategy)
    step = tracer.compile(update, spmd=config, numerics=numerics)
    report = tracer.explain(step, table, ids, rows)
    return np.asarray(step(table, ids, rows)), report.sites[0].strategy, str(report)


@pytest.mark.parametrize("strategy", REORDERING)
@pytest.mark.parametrize(("start", "factor"), [(2.0**-100, 2.0**6), (2.0**100, 2.0**-6), (0, 1e9)])
def test_a_product_stays_in_order(strategy, start, factor):
    table, rows = np.full(64, start, np.float32), np.full(32, factor, np.float32)
    result, taken, text = scattered("multiply", strategy, table, 0 * PLACES + 40, rows)
    assert result[40] == start * factor**32
    assert taken == "trivial_sliced_operand"
    assert f"{strategy} is ruled out: ids may repeat, and in another order a product" in text


@pytest.mark.parametrize(
    ("dtype", "method"),
    [(np.float16, "add"), (jnp.bfloat16, "add"), (np.float32, "subtract"), (np.complex64, "add")],
)
@pytest.mark.parametrize("strategy", REORDERING)
def test_a_sum_does_not_overflow_in_another_order(strategy, dtype, method):
    large = 2.0 ** (jnp.finfo(dtype).maxexp - 1)
    table, ids, rows = np.ones(64), np.full(32, NOWHERE, np.int32), np.zeros(32)
    table[40], ids[:2], rows[:2] = -large, 40, large  # one device's share overflows on its own
    table[9], ids[[4, 8]], rows[[4, 8]] = large, 9, (-large, large)  # so does this, backwards
    rows = -rows if method == "subtract" else rows
    result, taken, text = scattered(method, strategy, table.astype(dtype), ids, rows.astype(dtype))
    table[40] = large
    np.testing.assert_array_equal(result.astype(complex), table)
    assert (taken == strategy) == (dtype != np.float16)
    assert ("a sum could overflow float16" in text) == (dtype == np.float16)


@pytest.mark.parametrize("numerics", ["relaxed", "strict"])
@pytest.mark.parametrize("strategy", REORDERING)
def test_a_sum_keeps_the_signs_of_zeros_and_idle_subnormals(strategy, numerics):
    table = np.full(64, -0.0, np.float32)
    table[1] = 1e-42
    rows = np.where(PLACES % 2, -0.0, 0.0).astype(np.float32)
    options = {"numerics": numerics, "unique_indices": numerics == "strict"}
    result, taken, _ = scattered("add", strategy, table, 63 - PLACES, rows, **options)
    table[63 - PLACES] = rows
    assert result.tobytes() == table.tobytes()
    assert taken == strategy


def test_a_complex_product_leaves_idle_infinities_alone():
    table, rows = np.full(64, complex(np.inf, 1), np.complex64), np.full(32, 2, np.complex64)
    result, _, text = scattered(
        "multiply", "index_passthrough", table, PLACES, rows, unique_indices=True
    )
    np.testing.assert_array_equal(result[32:], table[32:])
    assert "index_passthrough is ruled out: it pads with ones" in text


@pytest.mark.filterwarnings("ignore:.*does not split evenly")
@pytest.mark.parametrize("strategy", ["auto", "routed"])
def test_uneven_splits_along_two_axes_are_planned(strategy):
    def update(table, rows, columns):
        return table.at[rows, columns].add(1.0 * rows)

    rules = {"table": P("a", "b"), "rows": P(("b", "a")), "columns": P(("a", "b"))}
    step = tracer.compile(update, spmd=tracer.SpmdConfig({"a": 2, "b": 4}, rules, scatter=strategy))
    args = np.ones((12, 10), np.float32), PLACES % 12, PLACES % 10
    np.testing.assert_array_equal(step(*args), jax.jit(update)(*args))
    assert step(*args).sharding.spec == P("a")
    assert len(tracer.explain(step, *args).sites) == 1


@pytest.mark.filterwarnings("ignore:.*does not split evenly")
def test_uneven_unsigned_ids_can_be_left_to_xla():
    def update(table, ids, rows):
        numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        return jax.lax.scatter_add(table, ids[:, None], rows, numbers, mode="drop")

    config = tracer.SpmdConfig({"x": 8}, {"ids|rows": P("x")}, scatter="xla")
    ids = np.array([*range(12), 2**32 - 1], np.uint32)
    result = tracer.compile(update, spmd=config)(np.zeros(16), ids, np.ones(13))
    np.testing.assert_array_equal(result, np.arange(16) < 12)
