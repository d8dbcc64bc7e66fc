"""Small programs and comparisons that several test files share."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from tracer import op, var
from tracer.rewrites.machines import CPU, MACHINES

ROOT = Path(__file__).parent.parent
EFFORT = int(os.environ.get("EFFORT", 1))


def seeds(count):
    """Those of a property test. EFFORT=10 makes them ten times as many."""
    return range(count * EFFORT)


def fire_wherever_legal(patch, native=False, routines=False, **constants):
    """Have every rule fire whatever it costs, so that small arrays can test it.

    Native kernels would then swallow every program, so they are left out unless `native` is set.
    So are the `routines` for large operations, which would hide the rules that come after them.
    """
    limits = {} if native else {"least_native_share": math.inf}
    blocks = {"tokens_per_chunk": 4, "has_routines": routines}
    patch.setitem(
        MACHINES, "cpu", replace(CPU, ignores_costs=True, **(blocks | limits | constants))
    )


def with_constants(patch, **constants):
    patch.setitem(MACHINES, "cpu", replace(MACHINES["cpu"], **constants))


@pytest.fixture(autouse=True)
def without_native_kernels(monkeypatch):
    """For the tests of other rules, whose small loops would all become kernels."""
    with_constants(monkeypatch, least_native_share=math.inf, has_routines=False)


def normal(*shape, seed=0, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID")


def pool_gradient(x):
    """A small function in which a built-in rule fires."""
    return jax.grad(lambda x: jnp.sum(max_pool(x) ** 2))(x)


def lookup_step(table, ids):
    return table - 0.1 * jax.grad(lambda t: jnp.sum(jnp.tanh(t[ids])))(table)


@tracer.rewrite(op("neg", op("neg", var("x"))), exact=True)
def cancel_negations(x):
    return x


def fired(fn, /, *args, **kwargs):
    report = tracer.explain(fn, *args, **kwargs)
    assert not report.faults, report.faults
    return [each.rule for each in report.rewrites]


def reasons(fn, /, *args):
    return " | ".join(each.reason for each in tracer.explain(fn, *args).declined)


def assert_reason(report, reason, rule=None):
    """`reason` is part of why `rule`, or any rule, declined. None: it has nothing to say."""
    given = [each.reason for each in report.declined if rule in (None, each.rule)]
    assert reason != ""
    assert given == [] if reason is None else any(reason in each for each in given), given


def assert_declines(fn, /, *args, because):
    assert fired(fn, *args) == []
    assert_reason(tracer.explain(fn, *args), because)


def assert_same(actual, expected, rtol=0.0):
    """Same tree, types and values; `rtol` is relative to each leaf's largest finite magnitude."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        if jnp.issubdtype(theirs.dtype, jax.dtypes.prng_key):
            ours, theirs = jax.random.key_data(ours), jax.random.key_data(theirs)
        if not jnp.issubdtype(theirs.dtype, jnp.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = (np.asarray(each).astype(np.complex128) for each in (ours, theirs))
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=rtol * scale)


def assert_like_jit(fn, *args, rtol=0.0, jit=None, **options):
    """`jit` holds the arguments that both compilers get. Donated arguments are copied."""
    compiled = tracer.compile(fn, **(jit or {}), **options)
    results = [each(*jax.tree.map(_copy, args)) for each in (compiled, jax.jit(fn, **(jit or {})))]
    assert_same(*results, rtol=rtol)
    return compiled


def run_python(*args, cwd=ROOT, **env):
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    command = [sys.executable, *map(str, args)]
    limit = 500 * EFFORT
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=limit)


def succeed(*args, **env):
    done = run_python(*args, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _copy(leaf):
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf
