"""Unrolled loops become scans, and matrix products leave scans."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from tests.support import assert_like_jit, fired, normal, reasons, with_constants
from tracer.rules.loops import repetition

STEPS = 12
W, XS, H = normal(4, 4) / 2, normal(STEPS, 4, seed=1), normal(4, seed=2)


@pytest.fixture
def short_loops(monkeypatch):
    """Long ones are slow to compile under `jax.jit`."""
    with_constants(
        monkeypatch, least_loop_nodes=16, least_nodes_to_stack=16, least_tiny_loop_nodes=0
    )


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(each, np.float32) for each in shapes]


def unrolled(step, steps=STEPS):
    def run(h, *others):
        for t in range(steps):
            h = step(t, h, *others)
        return h

    return run


def recurrent(w, xs, h):
    states = [h := jnp.tanh(h @ w + xs[t]) for t in range(STEPS)]
    return (jnp.stack(states) ** 2).sum()


def over_parts(w, xs, h):
    for x in jnp.split(xs.reshape(2, -1), STEPS, 1)[::-1]:
        h = jnp.tanh(h @ w + x.ravel())
    return h


def two_back(w, xs, h):
    before = -h
    for t in range(STEPS):
        before, h = h, jnp.tanh(h * (t / 9) - before)
    return before, h


def remembers_a_step(w, xs, h):
    for t in range(2 * STEPS):
        y = jnp.tanh(h)
        if t < 3:
            kept = y
        h = y + kept
    return h


def widened(w, xs, h):
    with jax.enable_x64(True):
        run = unrolled(lambda t, h: jnp.tanh(h * (1 + t / 7)) + 1e-9 * t)
        return run(h.astype(np.float64)).astype(np.float32)


def sharded(w, xs, h):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "i")
    run = unrolled(lambda t, h: jnp.tanh(h * 2) + t / 9)
    return jax.shard_map(run, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(h)


ROLLED = {
    "gradient": jax.value_and_grad(recurrent, (0, 1)),
    "parts of a split": over_parts,
    "two steps back": two_back,
    "one step's value in all later ones": remembers_a_step,
    "weak type": lambda w, xs, h: unrolled(lambda t, s: jnp.tanh(s * 2) + t / 9)(0.5),
    "x64 within": widened,
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", ROLLED)
def test_alike_steps_become_a_scan(name, short_loops):
    assert_like_jit(ROLLED[name], W, XS, H, rtol=1e-5)
    text = tracer.compile(ROLLED[name]).lower(W, XS, H).as_text()
    assert text.count("stablehlo.while") == (2 if name == "gradient" else 1)
    assert text.count("stablehlo.tanh") <= STEPS // 2


def test_a_carried_key_gives_the_same_bits(short_loops):
    run = unrolled(lambda t, key: jax.random.wrap_key_data(jax.random.key_data(key) * 3 + t))
    key = jax.random.key(1)
    assert fired(assert_like_jit(run, key), key) == ["reroll_loop"]


def test_effects_between_steps_keep_their_order(short_loops):
    seen = []

    def step(t, h):
        if t % STEPS == 0:
            jax.debug.callback(lambda h: seen.append((t, h.item())), h, ordered=True)
        return h * 3 + t & 255

    run = unrolled(step, 2 * STEPS + 1)
    assert fired(assert_like_jit(run, jnp.int32(1)), jnp.int32(1)) == ["reroll_loop"] * 2
    jax.effects_barrier()
    assert seen[:3] == seen[3:]


def test_many_short_loops_are_each_compared_once(monkeypatch, short_loops):
    compare, calls = repetition.Repetitions._sources, []
    monkeypatch.setattr(
        repetition.Repetitions, "_sources", lambda *args: calls.append(1) or compare(*args)
    )
    run = unrolled(lambda t, h, ws: lax.sin(lax.mul(h, ws[t // 9])), 9 * 30)
    fired(run, H, [H] * 30)
    assert len(calls) < 2 * 9 * 30


@pytest.mark.parametrize(
    ("step", "shapes", "reason"),
    [
        (lambda t, h, *ws: jnp.sin(h @ ws[t]) + 1, [(4,), *[(4, 4)] * STEPS], "arrays of its own"),
        (lambda t, h: jnp.sin(h * 2) + 1, [(20_000,)], "no faster in a loop"),
        (lambda t, h, x: (h * x + t) * x, [(1000,), (1000,)], "one pass over memory"),
        (lambda t, h, k: jnp.convolve(h, k, "same") * 2 + 1, [(9,), (3,)], "convolutions"),
    ],
)
def test_a_loop_that_would_not_gain_says_why(step, shapes, reason, short_loops):
    assert "reroll_loop" not in fired(unrolled(step), *shaped(*shapes))
    assert reason in reasons(unrolled(step), *shaped(*shapes))


@pytest.mark.parametrize(
    ("rows", "steps", "is_rolled"),
    [(8, 30, False), (8, 120, True), (40, 120, False), (40, 400, True)],
)
@pytest.mark.slow
def test_a_gradient_of_products_is_rolled_only_if_it_is_long(monkeypatch, rows, steps, is_rolled):
    monkeypatch.undo()
    run = unrolled(lambda t, h, w: h + 0.1 * jnp.tanh(h @ w), steps)
    gradient = jax.grad(lambda h, w: run(h, w).sum(), 1)
    report = tracer.explain(gradient, *shaped((rows, 24), (24, 24)))
    assert any(each.rule == "reroll_loop" for each in report.rewrites) == is_rolled
    assert any("so short a loop" in each.reason for each in report.declined) != is_rolled


def test_few_or_unlike_steps_are_left():
    assert fired(unrolled(lambda t, h: jnp.sin(h) + 1, 5), H) == []
    assert fired(unrolled(lambda t, h: jnp.sin(h**t) + 1), H) == []


def test_independent_branches_are_no_loop():
    def branches(w, xs):
        first, *rest = jnp.unstack(xs)
        return [jnp.sin(first), *(jnp.sin(x @ w) for x in rest), rest[0] @ w.T]

    assert fired(branches, W, XS) == []


N, LENGTH = 128, 9
RNN = (normal(N, N) / 12, normal(N, N, seed=1) / 12, normal(LENGTH, 2, N, seed=2))


def scanned(into, within, xs, watch=lambda h: None, **options):
    def step(carry, x):
        h, count = carry
        watch(h)
        h = jnp.tanh(x @ into + h @ within)
        return (h, count + 1), (h, x)

    return lax.scan(step, (xs[0], 0), xs, **options)


def fused_gates(into, within, xs):
    """As flax's OptimizedLSTMCell, which joins its kernels in every step."""

    def step(h, x):
        a, b = jnp.split((x + 1) @ jnp.concatenate([into, within], 1), 2, 1)
        return jnp.tanh(a + b * h), None

    return lax.scan(step, xs[0], xs)[0].sum()


def products_in_scans(step, *args):
    """The types of the results of the products that take one step's rows or make a gradient."""
    found = re.findall(r"dot_general .*: \((.*)\) -> tensor<(\w+)>", step.lower(*args).as_text())
    return [result for operands, result in found if f"<{LENGTH}x" not in operands]


def test_the_input_product_leaves_a_scan():
    def fn(*args):
        return scanned(*args, reverse=True)

    assert fired(assert_like_jit(fn, *RNN, rtol=1e-5), *RNN) == ["hoist_from_scan"]
    assert len(products_in_scans(tracer.compile(fn), *RNN)) == 1


@pytest.mark.parametrize("loss", [lambda *args: scanned(*args)[1][0].sum(), fused_gates])
def test_weight_gradients_leave_the_backward_scan(loss):
    fn = jax.grad(loss, (0, 1))
    assert {"hoist_from_scan", "sink_from_scan"} <= set(fired(fn, *RNN))
    assert any(not each.startswith("2x") for each in products_in_scans(jax.jit(fn), *RNN))
    assert all(each.startswith("2x") for each in products_in_scans(tracer.compile(fn), *RNN))


def summed(xs, shown=lambda total, rest: None):
    def step(total, x):
        first, rest = jnp.split(x.T @ x, 2)
        return total + first, shown(total, rest)

    return lax.scan(step, jnp.zeros((xs.shape[-1] // 2, xs.shape[-1])), xs)


def test_a_product_that_the_steps_need_stays():
    assert fired(assert_like_jit(summed, RNN[2], rtol=1e-5), RNN[2]) == ["sink_from_scan"]
    assert fired(lambda xs: summed(xs, lambda total, rest: total), RNN[2]) == []
    assert fired(lambda xs: summed(xs, lambda total, rest: rest), RNN[2]) == []


def test_a_small_product_of_few_rows_leaves_too():
    xs = normal(LENGTH, 8, 32)
    assert fired(assert_like_jit(summed, xs, rtol=1e-5), xs) == ["sink_from_scan"]
    for rows, width in ((1, 32), (32, 32), (8, 4)):
        assert fired(summed, normal(LENGTH, rows, width)) == []


def test_a_short_scan_or_one_with_effects_is_left():
    assert fired(scanned, *RNN[:2], RNN[2][:4]) == []
    assert fired(lambda *args: scanned(*args, lambda h: jax.debug.print("{}", h)), *RNN) == []


def two_inputs(a, b, xs):
    return lax.scan(lambda h, x: (h * (x @ a) + x @ b, None), xs[0], xs)


@pytest.mark.parametrize(
    ("fn", "shapes", "reason"),
    [
        (scanned, [(N, N), (N, N), (LENGTH, 64, N)], "rows enough"),
        (scanned, [(N, N), (N, N), (10**5, 1, N)], "would keep"),
        (two_inputs, [(N, N), (N, N), (30_000, 1, N)], "would keep"),  # either alone would fit
        (summed, [(LENGTH, 64, N)], "rows enough"),
        (summed, [(600, 16, N)], "rows enough"),  # its stack would outgrow the cache
        (summed, [(20_000, 1, N)], "too many terms"),
    ],
)
def test_a_product_that_should_stay_says_why(fn, shapes, reason):
    assert fired(fn, *shaped(*shapes)) == []
    assert reason in reasons(fn, *shaped(*shapes))


def test_elementwise_steps_on_tiny_arrays_stay_one_kernel():
    def step(t, x):
        return jnp.where(x == 0, 1e-30, jnp.nextafter(x, np.inf))

    assert fired(unrolled(step, 300), H) == ["reroll_loop"]
    assert "so few steps" in reasons(unrolled(step, 100), H)
    assert "inside another loop" in reasons(lambda xs: lax.map(unrolled(step, 300), xs), XS)
