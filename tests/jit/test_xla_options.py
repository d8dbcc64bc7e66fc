"""The compiler options that a plan asks for."""

import jax.numpy as jnp
import pytest

import tracer
from tests.support import lookup_step
from tracer.ir import compat
from tracer.jit import decorator, tuning

OPTION = {"xla_cpu_enable_fast_min_max": False}  # any that every XLA knows
IDS = jnp.array([1, 2])


@pytest.fixture
def seen(monkeypatch):
    """The options of each jit that is called, and a count of the plans that are made."""
    seen, plan, jit = {"options": [], "plans": 0}, tuning.plan, decorator.jit

    def counted(*args):
        seen["plans"] += 1
        return plan(*args)

    def watched(fn, **options):
        jitted = jit(fn, **options)

        def call(*args):
            result = jitted(*args)
            seen["options"].append(options.get("compiler_options"))
            return result

        return call

    monkeypatch.setattr(compat, "IN_PLACE_OPTIONS", OPTION)
    monkeypatch.setattr(tuning, "plan", counted)
    monkeypatch.setattr(decorator, "jit", watched)
    return seen


@pytest.mark.parametrize("rows", [(5000, 4, 5000, 4), (4, 5000, 4, 5000)])
def test_each_shape_gets_its_own_options_and_is_planned_once(seen, rows):
    step = tracer.compile(lambda table, ids: lookup_step(table, ids), donate_argnums=0)
    for count in rows:
        step(jnp.zeros((count, 8)), IDS)
    assert seen == {"options": [OPTION if count > 4 else None for count in rows], "plans": 2}


def test_a_static_argument_may_decide(seen):
    def fn(table, updates):
        return lookup_step(table, IDS) if updates else -table

    step = tracer.compile(fn, donate_argnums=0, static_argnums=1)
    for updates in (True, False, True, False):
        step(jnp.zeros((5000, 8)), updates)
    assert seen == {"options": [OPTION, None] * 2, "plans": 2}


def test_explain_shows_them(monkeypatch):
    monkeypatch.setattr(compat, "IN_PLACE_OPTIONS", OPTION)
    report = tracer.explain(
        tracer.compile(lookup_step, donate_argnums=0), jnp.zeros((5000, 8)), IDS
    )
    assert report.xla_options == OPTION
