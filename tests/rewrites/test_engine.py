"""The matcher and the driver, through rules such as a user would write."""

import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from tests.support import (
    assert_like_jit,
    assert_same,
    cancel_negations,
    fired,
    lookup_step,
    normal,
    pool_gradient,
    reasons,
)
from tracer import op, var
from tracer.compiler import pipeline
from tracer.rules import LOWERINGS

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def twice_negated(x):
    return lax.neg(-x)


def using(fn, *rules, **options):
    return tracer.compile(fn, extra_rewrites=rules, **options)


@tracer.rewrite(op("div", var("x"), var("x")))
def cancel_division(x):
    return jnp.ones_like(x)


class TestPatterns:
    def test_params_bind(self):
        inner = op("transpose", var("x"), permutation=var("p"))

        @tracer.rewrite(op(lax.transpose_p, inner, permutation=var("q")), exact=True)
        def merge_transposes(x, p, q):
            return x.transpose([p[i] for i in q])

        def fn(x):
            return x.transpose(1, 2, 0).transpose(0, 2, 1)

        step = assert_like_jit(fn, normal(2, 3, 4), extra_rewrites=[merge_transposes])
        assert step.lower(normal(2, 3, 4)).as_text().count("stablehlo.transpose") == 1

    @pytest.mark.parametrize(
        ("fn", "count"),
        [
            (lambda x: x * 2, 1),
            (lambda x: 2 * x, 1),
            (lambda x: jnp.full(x.shape, 2.0) * x, 1),
            (lambda x: x * 3, 0),
        ],
    )
    def test_numbers_and_commutativity(self, fn, count):
        @tracer.rewrite(op("mul", var("x"), 2))
        def double(x):
            return x + x

        assert len(fired(assert_like_jit(fn, X, extra_rewrites=[double]), X)) == count

    def test_rounded_numbers_and_broadcast_operands(self):
        @tracer.rewrite(op("div", op("mul", var("x"), 0.1), 0.1))
        def there_and_back(x):
            return x

        @tracer.rewrite(op("mul", var("x"), 1))
        def times_one(x):
            return x

        def fn(x):
            return x * 0.1 / 0.1 + x[:1] * jnp.ones(x.shape)

        step = assert_like_jit(fn, X, rtol=1e-6, extra_rewrites=[there_and_back, times_one])
        assert fired(step, X) == ["there_and_back", "times_one"]

    def test_a_repeated_name_needs_the_same_value(self):
        @tracer.rewrite(op("max", var("x"), var("x")), exact=True)
        def idempotent(x):
            return x

        assert fired(using(lambda x: lax.max(jnp.sin(x), jnp.sin(x)), idempotent), X)
        assert not fired(using(lambda x: lax.max(jnp.sin(x), jnp.cos(x)), idempotent), X)

    def test_several_results(self):
        @tracer.rewrite(op("top_k", var("x"), k=1))
        def top_one(x):
            return x.max(-1, keepdims=True), x.argmax(-1, keepdims=True)

        @tracer.rewrite(op("neg", op("top_k", var("x")).result(1)))
        def only_looks(x):
            raise tracer.Decline("saw the indices")

        assert fired(assert_like_jit(lambda x: lax.top_k(x, 1), X, extra_rewrites=[top_one]), X)
        assert reasons(using(lambda x: -lax.top_k(x, 2)[1], only_looks), X) == "saw the indices"
        assert not reasons(using(lambda x: -lax.top_k(x, 2)[0], only_looks), X)

    def test_mistakes_are_caught_at_definition(self):
        with pytest.raises(ValueError, match="Near matches: transpose"):
            op("transpos", var("x"))
        with pytest.raises(TypeError, match=r"no tracer\.var\('y'\)"):
            tracer.rewrite(op("neg", var("x")))(lambda y: y)
        with pytest.raises(TypeError, match="not a pattern"):
            tracer.rewrite(lambda x: x)
        with pytest.raises(ValueError, match="2 rewrites are named"):
            using(abs, cancel_negations, cancel_negations)


@pytest.mark.parametrize(
    "nest",
    [
        lambda f: lambda x: lax.map(f, x),
        lambda f: lambda x: lax.while_loop(lambda x: f(x).sum() < 50, lambda x: x + 1, x),
        lambda f: lambda x: lax.switch(1, [jnp.sin, f], x),
        jax.checkpoint,
        jax.jit,
        jax.custom_jvp,
        lambda f: jax.jit(f, out_shardings=jnp.zeros(()).sharding),
    ],
)
def test_nested_graphs_are_reached(nest):
    fn = nest(twice_negated)
    if isinstance(fn, jax.custom_jvp):
        fn.defjvps(lambda tangent, *_: tangent)
    step = assert_like_jit(fn, X, extra_rewrites=[cancel_negations])
    assert "stablehlo.negate" not in step.lower(X).as_text()


def test_replacements_are_rewritten_in_turn():
    @tracer.rewrite(op("abs", var("x")))
    def obscure(x):
        return twice_negated(jnp.maximum(x, 0 - x))

    assert fired(using(jnp.abs, obscure, cancel_negations), X) == ["obscure", "cancel_negations"]


def test_weak_types_are_restored():
    @tracer.rewrite(op("neg", var("x")))
    def strengthen(x):
        return np.float32(-1) * x

    assert fired(assert_like_jit(lax.neg, 2.0, extra_rewrites=[strengthen]), 2.0)


def test_use_counts_follow_earlier_rewrites():
    seen = []

    @tracer.rewrite(op("cos", var("x")))
    def count_uses(site):
        seen.append(site.uses(site.node.inputs[0]))
        raise tracer.Decline

    def fn(x):
        same = twice_negated(x)
        return jnp.cos(same), jnp.sin(same), jnp.tan(x)

    tracer.explain(using(fn, cancel_negations, count_uses), X)
    assert seen == [3]


class TestCalls:
    @staticmethod
    @jax.jit
    def block(x):
        return jnp.tanh(x) + 1

    def test_untouched_repeated_calls_stay_calls(self):
        def fn(x):
            for _ in range(50):
                x = self.block(x)
            return twice_negated(x)

        options = {"extra_rewrites": [cancel_negations], "disable_rewrites": "reroll_loop"}
        text = assert_like_jit(fn, X, **options).lower(X).as_text()
        assert (text.count("stablehlo.tanh"), text.count("negate")) == (1, 0)

    def test_patterns_reach_across_repeated_calls(self):
        negate = jax.jit(lambda x: -x)
        step = using(lambda x: self.block(negate(negate(self.block(x)))), cancel_negations)
        text = step.lower(X).as_text()
        assert (text.count("stablehlo.tanh"), text.count("negate")) == (1, 0)

    def test_calls_that_would_explode_are_not_opened(self):
        fn = jax.jit(twice_negated)
        for _ in range(30):
            fn = jax.jit(lambda x, inner=fn: inner(inner(x)))
        assert set(fired(using(fn, cancel_negations), X)) == {"cancel_negations"}

    def test_an_inner_compile_takes_the_outer_options(self):
        inner = tracer.compile(pool_gradient)
        assert fired(lambda x: inner(x), normal(4, 4)) == ["max_pool_gradient"]
        outer = tracer.compile(lambda x: inner(x), disable_rewrites="max_pool_gradient")
        assert "select_and_scatter" in outer.lower(normal(4, 4)).as_text()

    def test_an_inner_compile_keeps_options_of_its_own(self):
        inner = tracer.compile(lambda x: x / x, numerics="strict")
        assert np.isnan(using(lambda x: inner(x), cancel_division)(0.0))
        assert np.isnan(using(jax.vmap(inner), cancel_division)(jnp.zeros(1)))


def count_python_calls(fn):
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        fn()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("kind", ["chain", "sum of lookups"])
@pytest.mark.slow
def test_work_is_linear_and_depth_is_no_limit(kind):
    def work(length):
        def chain(x):
            for _ in range(length):
                x = twice_negated(x) + 1.0
            return x

        def lookups(table):
            total = jnp.zeros_like(table).at[0, 0].add(1)
            for row in range(length):
                total = total + lax.pad(table[:1], 0.0, [(row, 99_999 - row, 0), (0, 0, 0)])
            return table - total

        fn = chain if kind == "chain" else lookups
        step = using(fn, cancel_negations, donate_argnums=0)
        spec = jax.ShapeDtypeStruct((100_000, 64), np.float32)
        tracer.capture(step, spec)
        return count_python_calls(lambda: fired(step, spec)[0])

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 250)
    try:
        small, large = work(30), work(300)
    finally:
        sys.setrecursionlimit(limit)
    assert large < 12 * small


class TestOptions:
    def test_strict_admits_only_exact_rules(self):
        def fn(x):
            return twice_negated(x / x)

        step = using(fn, cancel_division, cancel_negations, numerics="strict")
        assert fired(step, 0.0) == ["cancel_negations"]
        assert "strict" in reasons(step, 0.0)
        assert np.isnan(step(0.0))
        assert using(fn, cancel_division)(0.0) == 1

    def test_disabling(self):
        step = tracer.compile(pool_gradient, disable_rewrites=["max_pool_gradient"])
        x = normal(4, 4)
        assert "select_and_scatter" not in tracer.compile(pool_gradient).lower(x).as_text()
        assert step.lower(x).as_text() == jax.jit(pool_gradient).lower(x).as_text()
        assert "disable_rewrites" in reasons(step, x)

    def test_no_plan_outlives_donation(self):
        step = tracer.compile(lookup_step, donate_argnums=0)
        args = (normal(5000, 8), jnp.array([1, 2]))
        assert "stablehlo.sort" in step.lower(*args).as_text()
        assert "stablehlo.sort" not in jax.jit(lambda *a: step(*a)).lower(*args).as_text()
        assert "stablehlo.sort" in step.lower(*args).as_text()


class TestFaults:
    """Promise 5: a fault of ours does not stop a user's run."""

    @staticmethod
    def program(x):
        return pool_gradient(jnp.sin(x) + jnp.sin(2 * x))

    def run(self, step, message):
        with pytest.warns(tracer.PassSkippedWarning, match=message) as caught:
            results = [step(normal(4, 4)) for _ in range(2)]
        assert len(caught) == 1
        assert_same(results[0], self.program(normal(4, 4)), rtol=1e-6)

    @pytest.mark.parametrize(
        ("replacement", "message"),
        [
            (lambda x: 1 / 0, "ZeroDivisionError"),
            (lambda x: x[0], r"f32\[4\] in place of f32\[4,4\]"),
            (lambda x: x.astype(int), r"i32\[4,4\] in place of"),
            (lambda x: None, "0 results"),
            (lambda x: (jax.debug.print("hello"), x)[1], "side effects"),
            (lambda x: jnp.sin(x), "never settles"),
            (lambda x: (jnp.sin(x) + jnp.sin(x + 0)) / 2, "never settles"),
        ],
    )
    def test_a_broken_rule_is_named_and_the_rest_still_fire(self, replacement, message):
        step = using(self.program, tracer.rewrite(op("sin", var("x")), name="broken")(replacement))
        self.run(step, f"Skipped broken in the pass 'rewrite'.*{message}")
        assert "select_and_scatter" not in step.lower(normal(4, 4)).as_text()

    def test_a_cycle_names_all_its_rules(self):
        there = tracer.rewrite(op("sin", var("x")), name="there")(lambda x: jnp.cos(x - np.pi / 2))
        back = tracer.rewrite(op("cos", var("x")), name="back")(lambda x: jnp.sin(x + np.pi / 2))
        self.run(using(self.program, there, back), "Skipped back and there")

    @pytest.mark.parametrize(
        ("broken", "message"),
        [
            (lambda graph, *_: [][0], "IndexError"),
            (
                lambda graph, *_: (graph.with_body(graph.nodes[1:], graph.outputs), []),
                "InvalidGraph",
            ),
        ],
    )
    def test_a_broken_pass(self, monkeypatch, broken, message):
        stages = [
            pipeline.Stage("broken", broken, ()),
            pipeline.Stage("lower", pipeline.substitute_once, LOWERINGS),
        ]
        monkeypatch.setattr(pipeline, "stages", lambda options: stages)
        step = tracer.compile(lambda x: self.program(x))
        self.run(step, f"Skipped the pass 'broken': {message}")
        assert "select_and_scatter" not in step.lower(normal(4, 4)).as_text()


class TestViews:
    @staticmethod
    def rule(view):
        return tracer.rewrite(op("sin", var("x", view)), name="looks")(lambda x: x)

    def test_a_view_may_decline_with_a_reason(self):
        def view(value, site):
            if len(value.shape) > 1:
                raise tracer.Decline("it is no vector")
            return value

        step = using(lambda x: (jnp.sin(x), jnp.sin(x[0])), self.rule(view))
        assert (fired(step, X), reasons(step, X)) == (["looks"], "it is no vector")

    def test_a_disabled_rule_is_not_asked(self):
        asked = []
        step = using(jnp.sin, self.rule(lambda *_: asked.append(1) / 0), disable_rewrites="looks")
        assert_same(step(X), jnp.sin(X))
        assert not asked
        assert fired(step, X) == []

    def test_an_analysis_of_the_whole_operation(self):
        @tracer.rewrite(op("neg").seen_as("rank", lambda site: len(site.node.inputs[0].shape)))
        def says_rank(rank):
            raise tracer.Decline(f"rank {rank}")

        assert reasons(using(jnp.negative, says_rank), X) == "rank 2"


def test_a_users_rule_keeps_a_local_x64_and_only_where_it_holds():
    @tracer.rewrite(op("neg", var("x")))
    def subtract(x):
        return jnp.zeros(x.shape) - x

    def fn(x):
        with jax.enable_x64(True):
            wide = -(x.astype(np.float64) + 1e-10)
        return wide, -x

    assert fired(assert_like_jit(fn, X, extra_rewrites=[subtract]), X) == ["subtract"] * 2
