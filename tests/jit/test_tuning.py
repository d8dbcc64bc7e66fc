"""`autotune=True`, with a clock that favours whichever program the test chooses."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracer
from tests.support import assert_same, fired, normal, reasons
from tracer import op, var
from tracer.jit import tuning

SURE, DOUBTFUL = normal(8, 4), normal(20, 4)  # most of the second goes unused


def rows(x):
    return sum(jnp.tanh(x[n]) for n in range(8))


def autotuned(fn=rows, **options):
    """With no trace in memory, as in a new process."""
    return tracer.compile(lambda *args, **kwargs: fn(*args, **kwargs), autotune=True, **options)


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    """Hoisting takes `hoisted` seconds, against 1. With `runs`, each trial also really runs."""
    monkeypatch.setenv("TRACER_CACHE_DIR", str(tmp_path))
    clock, real = SimpleNamespace(hoisted=0.5, timers=0, runs=False), tuning._timer

    def timer(plan, **others):
        clock.timers += 1
        if clock.runs:
            assert real(plan, **others)() > 0
        is_changed = sum(node.op == "tanh" for node in plan.graph.nodes) < 8
        return lambda: clock.hoisted if is_changed else 1.0

    monkeypatch.setattr(tuning, "_timer", timer)
    return clock


def is_hoisted(step, x):
    return step.lower(x).as_text().count("stablehlo.tanh") == 1


@pytest.mark.parametrize(
    ("x", "seconds", "hoists"),
    [(DOUBTFUL, 0.5, True), (DOUBTFUL, 0.99, False), (SURE, 1.01, True), (SURE, 2, False)],
)
def test_only_a_clear_gain_overturns_the_cost_model(clock, x, seconds, hoists):
    clock.hoisted, step = seconds, autotuned()
    assert is_hoisted(step, x) == (x is SURE)
    assert "not autotuned yet" in str(tracer.explain(step, x))
    assert clock.timers == 0
    np.testing.assert_allclose(step(x), np.tanh(x)[:8].sum(0), rtol=1e-5)
    assert clock.timers == 2  # no program is timed under two names
    assert is_hoisted(step, x) == bool(fired(step, x)) == hoists
    assert "It is autotuned." in str(tracer.explain(step, x))
    assert ("faster without it" in reasons(step, x)) == (seconds == 2)


def test_the_outcome_is_remembered_on_disk(clock):
    autotuned()(DOUBTFUL)
    tuning._UNWRITTEN.clear()
    autotuned()(DOUBTFUL)
    assert clock.timers == 2
    assert is_hoisted(autotuned(), DOUBTFUL)
    assert not is_hoisted(autotuned(), normal(21, 4))
    assert not is_hoisted(autotuned(numerics="strict"), DOUBTFUL)
    assert not is_hoisted(tracer.compile(rows), DOUBTFUL)


def test_a_damaged_entry_is_a_miss(tmp_path):
    autotuned()(DOUBTFUL)
    (path,) = tmp_path.glob("tuning/*")
    for damage in (b"", b"\xff{", b"[]", b'{"forced": 1}', b'{"forced": "abc", "slower": []}'):
        path.write_bytes(damage)
        assert "not autotuned yet" in str(tracer.explain(autotuned(), DOUBTFUL))
    autotuned()(DOUBTFUL)
    assert json.loads(path.read_text())["forced"] == ["hoist_over_split"]


def test_an_unwritable_directory_loses_neither_run_nor_outcome(clock, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRACER_CACHE_DIR", str(tmp_path / "file"))
    np.testing.assert_allclose(autotuned()(DOUBTFUL), np.tanh(DOUBTFUL)[:8].sum(0), rtol=1e-5)
    assert is_hoisted(autotuned(), DOUBTFUL)


def test_trials_take_any_argument_and_use_up_none(clock):
    held = normal(4)

    def fn(name, x, key, scale, *, extra, unused):
        return x + rows(x) * held * scale * len(name) * extra["a"], key

    clock.runs, options = True, {"static_argnums": 0, "donate_argnums": (1, 2)}
    results = []
    for step in (autotuned(fn, **options), jax.jit(fn, **options)):
        x, key = DOUBTFUL.copy(), jax.random.key(1)
        results.append(step("abc", x, key, 2.0, extra={"a": np.ones(4)}, unused=jax.new_ref(held)))
        assert x.is_deleted()
    assert clock.timers == 2
    assert_same(*results, rtol=1e-6)


@pytest.mark.parametrize("kind", ["debug", "io", "pure"])
def test_callbacks_run_once(clock, kind):
    seen, clock.runs = [], True
    call = {
        "debug": lambda x: jax.debug.callback(seen.append, x),
        "io": lambda x: jax.experimental.io_callback(seen.append, None, x),
        "pure": lambda x: jax.pure_callback(lambda x: seen.append(x) or x, x, x),
    }[kind]
    step = autotuned(lambda x: (rows(x), call(x)))
    jax.block_until_ready(step(DOUBTFUL))
    jax.effects_barrier()
    assert (len(seen), clock.timers) == (1, 2 * (kind == "debug"))
    assert ("side effects" in str(tracer.explain(step, DOUBTFUL))) == (kind != "debug")


def test_nothing_is_timed_under_an_outer_transformation(clock):
    jax.jit(jax.vmap(autotuned())).lower(DOUBTFUL[None])
    assert clock.timers == 0


def test_threads_share_one_search(clock):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda step: step(DOUBTFUL), [autotuned() for _ in range(2)]))
    assert_same(*results)
    assert clock.timers == 2


def test_verify_checks_the_tuned_program():
    step = autotuned()
    tracer.verify(step, DOUBTFUL)
    assert fired(step, DOUBTFUL) == ["hoist_over_split"]


@tracer.rewrite(op("tanh", var("x")), cpu_only=True)
def without_tanh(x):
    return 2 * jax.nn.sigmoid(2 * x) - 1


@pytest.mark.parametrize(("platforms", "seconds"), [(("cpu",), 2), (("cuda",), 0.5)])
def test_a_users_rule_is_timed_too(clock, platforms, seconds):
    """Where it is at home it may be dropped, and elsewhere it may be taken."""
    rule, clock.hoisted = replace(without_tanh, platforms=platforms), seconds
    step = autotuned(extra_rewrites=[rule], disable_rewrites="hoist_over_split")
    assert bool(fired(step, SURE)) == (seconds > 1)
    step(SURE)
    assert bool(fired(step, SURE)) == (seconds < 1)


def test_a_rule_just_under_its_floor_is_tried(clock):
    def seven(x):
        return sum(jnp.tanh(row) for row in x[:7]) + jnp.tanh(x.sum())

    step = autotuned(seven)
    assert "there are 7 branches, and it is measured to pay from 8" in reasons(step, SURE)
    step(SURE)
    assert fired(step, SURE) == ["hoist_over_split"]
