"""Elementwise chains move across splits and joins, and splits cancel against joins.

Each rule's values are checked here once. The random programs check them for every variant.
"""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracer
from tests.support import assert_like_jit, fired, normal, reasons
from tracer.compiler.options import Options
from tracer.compiler.pipeline import Pipeline
from tracer.rewrites.scope import Scope

X = normal(4, 16)
XS = [normal(2, 3, seed=n) for n in range(8)]


def counts(fn, *args):
    """How often each operation is left once the rules have run."""
    graph = tracer.capture(fn, *args)
    result = Pipeline(Options()).optimise(graph, Scope.outermost(graph, graph.target))
    return Counter(node.op for each in result.walk() for node in each.nodes)


def chain(x):
    return jnp.tanh(x) * 2


def parts(x):
    return jnp.split(x, 8, -1)


OVER_SPLIT = {
    "plain": lambda x: [chain(p) for p in parts(x)],
    "slices": lambda x: [chain(x[:, n]) for n in range(3, 12)],
    "unequal": lambda x: [chain(p) for p in jnp.split(x, [1, 1, 2, 5, 6, 8, 9, 13], 1)],
    "reshaped": lambda x: [chain(p.reshape(2, 4)).ravel() for p in parts(x)],
    "reordered": lambda x: jnp.stack([chain(p) for p in parts(x)[::-1]], 1),
    "other dtype": lambda x: [chain(p).astype(jnp.bfloat16) for p in parts(x)],
    "shared prefix": lambda x: [jnp.tanh(p) * n for n, p in enumerate(parts(x))],
    "shared links": lambda x: [(y := jnp.tanh(p), -y) for p in parts(x)],
}


@pytest.mark.parametrize("name", OVER_SPLIT)
def test_a_chain_runs_once_before_the_split(name):
    fn = OVER_SPLIT[name]
    assert "hoist_over_split" in fired(fn, X)
    assert counts(fn, X)["tanh"] == 1


OVER_JOIN = {
    "last axis": lambda xs: jnp.concatenate([chain(x) for x in xs], -1),
    "stack": lambda xs: jnp.stack([chain(x) for x in xs], 1),
    "merged axes": lambda xs: jnp.concatenate([chain(x).ravel() for x in xs]),
    "moved axis": lambda xs: jnp.concatenate([chain(x).reshape(3, 2) for x in xs], 1),
    "twice, and empty": lambda xs: jnp.concatenate([chain(x) for x in (xs[0], xs[1][:0], *xs)]),
}


@pytest.mark.parametrize("name", OVER_JOIN)
def test_a_chain_runs_once_after_the_join(name):
    fn = OVER_JOIN[name]
    assert "hoist_over_concatenate" in fired(fn, XS)
    assert counts(fn, XS)["tanh"] == 1


def test_neither_split_nor_join_is_left_in_a_gradient():
    fn = jax.grad(lambda x: (jnp.concatenate([chain(p) for p in parts(x)], -1) * X).sum())
    assert_like_jit(fn, X, rtol=1e-6)
    left = counts(fn, X)
    assert (left["tanh"], left["split"], left["concatenate"]) == (1, 0, 0)


CANCELLED = {
    "cut, then joined": lambda x: jnp.concatenate(parts(x), 1),
    "neighbours": lambda x: jnp.concatenate(parts(x)[2:5], 1),
    "rows": lambda x: jnp.stack(list(x)),
    "joined, then cut": lambda x: jnp.split(jnp.concatenate([x, -x], 1), 2, 1),
    "keys": lambda x: jnp.stack(list(jax.random.wrap_key_data(x[:, :2].view(np.uint32)))),
}


@pytest.mark.parametrize("name", CANCELLED)
def test_a_split_cancels_against_a_join(name):
    fn = CANCELLED[name]
    assert "cancel_split" in fired(tracer.compile(fn, numerics="strict"), X)
    assert not {"split", "concatenate", "stack"} & set(counts(fn, X))


def test_values_are_those_of_jit():
    assert_like_jit(OVER_SPLIT["reordered"], X, rtol=1e-6)
    assert_like_jit(OVER_JOIN["moved axis"], XS, rtol=1e-6)
    assert_like_jit(CANCELLED["neighbours"], X)


UNMATCHED = {
    "few branches": lambda x: [chain(p) for p in jnp.split(x, 4)],
    "not elementwise": lambda x: [jnp.cumsum(p, 1) for p in parts(x)],
    "another order": lambda x: jnp.concatenate(parts(x)[::-1], 1),
    "another axis": lambda x: jnp.concatenate(parts(x), 0),
    "transposed": lambda x: jnp.concatenate([p.T for p in jnp.split(x[:, :8], 2, 1)], 1),
    "off the seams": lambda x: jnp.split(jnp.concatenate([x, -x], 1), [3], 1),
    "ends needed": lambda x: (ends := [jnp.tanh(x + n) for n in range(8)], jnp.stack(ends)),
}


@pytest.mark.parametrize("name", UNMATCHED)
def test_near_misses_are_left(name):
    assert fired(UNMATCHED[name], X) == []


def rows(x):
    return [jnp.tanh(x[n]) for n in range(8)]


def own(x):
    return [jnp.tanh(x + n) for n in range(8)]


@pytest.mark.parametrize(
    ("fn", "shape", "reason"),
    [
        (rows, (8, 5000), "gain nothing"),
        (rows, (20, 4), "less than half"),
        (lambda x: sum(rows(x)), (8, 1000), "XLA fuses"),
        (lambda x: jnp.stack(rows(x)).sum(0), (8, 1000), "XLA fuses"),
        (lambda x: jnp.stack(own(x)), (5000,), "gain nothing"),
        (lambda x: jnp.stack(own(x)).max(0), (1000,), "XLA fuses"),
        (tracer.compile(rows, numerics="strict"), (8, 4), "strict"),
    ],
)
def test_a_hoist_that_would_not_pay_says_why(fn, shape, reason):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    assert fired(fn, x) == []
    assert reason in reasons(fn, x)


def test_weak_types_survive():
    def fn(s):
        return jnp.stack([p * 2 for p in parts(jnp.broadcast_to(s, (2, 8)))][::-1])

    assert "hoist_over_split" in fired(assert_like_jit(fn, 1.5), 1.5)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_a_split_into_one_piece_does_not_hide_a_jacobians_products(derivative):
    def entry(x, weights):
        return derivative(lambda x: jnp.tanh(weights @ jnp.tanh(weights @ x)))(x)[3, 5]

    args = normal(256), normal(256, 256) / 16
    assert "slice_first" in fired(assert_like_jit(entry, *args, rtol=1e-4), *args)
