"""Unchanged optax optimisers touch only the rows of a table that are looked up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tracer
from tests.support import (
    assert_reason,
    assert_same,
    fire_wherever_legal,
    fired,
    normal,
)
from tracer.optim import lazy_rows

ROWS = 4096
TABLE = np.asarray(normal(ROWS, 32))
IDS = np.array([1, 5, 5, 5, -1, ROWS - 1, -ROWS, ROWS, -ROWS - 3], np.int32)
DONATED = {"donate_argnums": (0, 1)}
CLIP = optax.clip_by_global_norm(1.0)
ADAGRAD = optax.chain(CLIP, optax.adagrad(0.1))


def lookups(params, ids):
    rows = (x.at[ids].get(mode="fill", fill_value=0) for x in jax.tree.leaves(params))
    return sum(jnp.sin(each).sum() for each in rows)


def stepper(tx, loss=lookups):
    def step(params, state, ids):
        updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    return step


def compared(fn, *args, rtol=1e-6):
    """Our temporary memory and jax.jit's, in tables, once the results are seen to agree."""
    steps = [each(fn, **DONATED).lower(*args).compile() for each in (tracer.compile, jax.jit)]
    assert_same(*(step(*jax.tree.map(np.copy, args)) for step in steps), rtol=rtol)
    return [step.memory_analysis().temp_size_in_bytes / TABLE.nbytes for step in steps]


def warm_state(tx, params):
    """Not zero, so that idle rows have something to lose."""
    return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(tx.init, params))


@pytest.mark.parametrize(
    "tx", [optax.adam(0.1), lazy_rows(optax.adamw(0.1))], ids=["adam", "lazy adamw"]
)
def test_no_dense_gradient_or_copy_is_made(tx):
    table = TABLE.copy()
    table[5, 0] = np.nan  # it must show in the state too
    ours, theirs = compared(stepper(tx), table, warm_state(tx, table), IDS)
    assert ours < 0.05 and theirs >= 1


def test_two_tables_share_a_norm_in_a_loop_over_batches():
    def loss(params, ids):
        return lookups(params, ids) + params[0][ids[:4] + 4].sum()

    def epoch(params, state, batches):
        step = stepper(ADAGRAD, loss)
        return lax.scan(lambda held, ids: (step(*held, ids), None), (params, state), batches)[0]

    params = TABLE, -TABLE
    ours, theirs = compared(epoch, params, warm_state(ADAGRAD, params), np.stack([IDS, IDS + 1]))
    assert ours < 0.05 and theirs >= 2


def test_a_16_bit_table_is_not_widened():
    tx, table = optax.adagrad(0.1), TABLE.astype(jnp.bfloat16)
    ours, theirs = compared(stepper(tx), table, warm_state(tx, table), IDS, rtol=1e-2)
    assert ours < theirs


def test_the_idle_rows_count_in_a_maximum_only_if_there_are_any(monkeypatch):
    def step(table, _, ids):
        gradient = jax.grad(lambda table: -table[ids].sum())(table)
        return table + gradient * gradient.max()

    fire_wherever_legal(monkeypatch)
    compiled = tracer.compile(step, **DONATED)
    assert fired(compiled, TABLE, None, IDS) == ["sparse_optimiser"]
    np.testing.assert_array_equal(compiled(TABLE.copy(), None, IDS), TABLE)
    np.testing.assert_array_equal(compiled(TABLE.copy(), None, np.arange(ROWS)), TABLE + 1)


def returning_the_gradient(table, state, ids):
    return stepper(ADAGRAD)(table, state, ids), jax.grad(lookups)(table, ids)


def two_steps(table, state, ids):
    return stepper(ADAGRAD)(*stepper(ADAGRAD)(table, state, ids), ids + 1)


NEAR_MISSES = {
    "not donated": (stepper(ADAGRAD), {}, IDS, "use donate_argnums"),
    "strict": (stepper(ADAGRAD), {**DONATED, "numerics": "strict"}, IDS, "strict"),
    "many ids": (stepper(ADAGRAD), DONATED, np.arange(1000), "1000 ids into 4096 rows"),
    "a returned gradient": (returning_the_gradient, DONATED, IDS, "is needed whole"),
    "two steps": (two_steps, DONATED, IDS, "before all of its gradient is known"),
    "every row has a gradient": (
        stepper(ADAGRAD, lambda table, ids: (table[ids] @ table.T).sum()),
        DONATED,
        IDS,
        None,
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    fn, options, ids, reason = NEAR_MISSES[name]
    report = tracer.explain(tracer.compile(fn, **options), TABLE, warm_state(ADAGRAD, TABLE), ids)
    assert not report.faults
    assert "sparse_optimiser" not in [each.rule for each in report.rewrites]
    assert_reason(report, reason, rule="sparse_optimiser")


def test_a_divisor_that_may_be_zero_keeps_the_gradient_dense():
    def step(table, divisor, ids):
        return table - jnp.tanh(jax.grad(lookups)(table, ids)) / divisor

    assert not fired(tracer.compile(step, **DONATED), TABLE, TABLE, IDS)


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: {"table": x, "static": None}])
def test_lazy_rows_leaves_idle_rows_alone(pack):
    inner, params = optax.chain(CLIP, optax.adamw(0.1)), pack(TABLE[:4, :2])
    gradient = pack(np.array([[0, 0], [0, 0.5], [-0.0, 0], [0.25, 0.25]], np.float32))
    state, used = warm_state(inner, params), np.array([[False], [True], [False], [True]])
    updates, after = jax.jit(inner.update)(gradient, state, params)
    expected = (
        jax.tree.map(lambda x: np.where(used, x, 0), updates),
        jax.tree.map(lambda new, old: np.where(used, new, old) if new.ndim else new, after, state),
    )
    assert_same(jax.jit(lazy_rows(inner).update)(gradient, state, params), expected, rtol=1e-6)


def test_to_lazy_rows_a_nan_is_a_gradient_and_a_scalar_has_no_rows():
    tx = lazy_rows(optax.sgd(1.0, momentum=0.5))
    gradient = {"rows": np.float32([[np.nan], [0]]), "scalar": np.float32(0)}
    updates, _ = jax.jit(tx.update)(gradient, warm_state(tx, gradient))
    np.testing.assert_array_equal(updates["rows"], [[np.nan], [0]])
    assert float(updates["scalar"]) == -0.5
