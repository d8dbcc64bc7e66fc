from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import tracer
from tests.support import assert_same, normal, run_python
from tracer.ir.checker import InvalidGraph, check_pass
from tracer.ir.cleanup import merge_duplicates, remove_dead_code
from tracer.ir.graph import Graph, Value
from tracer.ir.inlining import inline_calls
from tracer.ir.jaxprs import as_function


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def nested(x):
    x = lax.scan(lambda carry, row: (carry + row, jax.nn.relu(carry)), x[0], x)[1]
    x = lax.while_loop(lambda x: x.sum() > 100, lambda x: x / 2, x)
    x = lax.cond(x[0, 0] > 0, jnp.sin, jax.checkpoint(jnp.cos), halve_gradient(x))
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("d",))
    return jax.shard_map(jnp.exp, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(x)


def ops(graph):
    return [node.op for node in graph.nodes]


def test_printed_form():
    def double_sum(x):
        return jnp.sum(x * 2)

    line = double_sum.__code__.co_firstlineno + 1
    assert str(tracer.capture(double_sum, jnp.ones(3))) == (
        "graph @double_sum(%0: f32[3]):\n"
        f"    %1: f32[3] = mul(%0, 2.0)  # test_graphs.py:{line}\n"
        f"    %2: f32[] = reduce_sum(%1, axes=[0])  # test_graphs.py:{line}\n"
        "    return %2"
    )


def test_every_kind_of_nesting_is_a_graph():
    graph = tracer.capture(nested, normal(3, 2))
    holders = {node.op for each in graph.walk() for node in each.nodes if node.graphs()}
    kinds = {"scan", "while", "cond", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map"}
    assert holders == {*kinds, "jit"}


@pytest.mark.slow
def test_printing_is_the_same_in_every_process():
    code = "from tests.ir.test_graphs import *; print(tracer.capture(nested, normal(3, 2)))"
    first, second = (run_python("-c", code, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert "scan(" in first
    assert first == second


def test_effects_are_shown():
    def noisy(ref):
        jax.debug.print("{}", ref[...])

    text = str(tracer.capture(lambda ref: (noisy(ref), 1)[1], jax.new_ref(1.0)))
    assert "!ReadEffect" in text
    assert "!DebugEffect" in text


def test_a_graph_is_called_like_its_function():
    def scale(tree, power, *, by):
        return {"out": tree["x"] ** power * by}

    tree = {"x": normal(3)}
    graph = tracer.capture(tracer.compile(scale, static_argnums=1), tree, 2, by=3.0)
    assert_same(graph(tree, 2, by=4.0), scale(tree, 2, by=4.0))
    with pytest.raises(TypeError, match="static 2, not 3"):
        graph(tree, 3, by=4.0)
    with pytest.raises(TypeError, match=r"captured for float32\[3\]"):
        graph({"x": normal(4)}, 2, by=4.0)


def test_a_rebuilt_graph_runs_with_array_constants_at_every_depth():
    table = normal(2, seed=1)
    shift = jax.jit(lambda x: x + table)

    def fn(x):
        return nested(lax.map(jax.checkpoint(shift), shift(x)))

    x = normal(3, 2)
    graph = tracer.capture(fn, x)
    flat = inline_calls(graph)
    check_pass(graph, flat)
    assert "jit" not in {node.op for each in flat.walk() for node in each.nodes}
    assert_same(jax.jit(as_function(flat))(x)[0], jax.jit(fn)(x))


def test_dead_code_goes_but_effects_stay():
    def fn(x):
        jax.debug.callback(lambda _: None, jnp.cos(x))
        return jnp.sin(x), jnp.exp(x)

    graph = tracer.capture(fn, 1.0)
    trimmed = remove_dead_code(graph.with_body(graph.nodes, graph.outputs[:1]))
    assert ops(trimmed) == ["cos", "debug_callback", "sin"]


def test_duplicates_merge():
    graph = tracer.capture(lambda x: jnp.sin(x * 2) + jnp.sin(x * 2), normal(2))
    assert ops(merge_duplicates(graph)) == ["mul", "sin", "add"]


def draw(key, partitionable):
    with jax.threefry_partitionable(partitionable):
        return jax.random.bits(key, (4,))


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: (x * 0.0, x * -0.0), "mul"),
        (lambda x: (lax.rng_uniform(x[0], 1.0, ()), lax.rng_uniform(x[0], 1.0, ())), "rng_uniform"),
        (lambda x: [jax.pure_callback(abs, x, x) for _ in "ab"], "pure_callback"),
        (lambda x: [draw(jax.random.key(0), each) for each in (True, False)], "random_bits"),
        (
            lambda x: [x.at[jnp.arange(5)].get(mode="fill", fill_value=v) for v in (0.0, -0.0)],
            "gather",
        ),
    ],
)
def test_lookalikes_do_not_merge(fn, name):
    assert ops(merge_duplicates(inline_calls(tracer.capture(fn, normal(2))))).count(name) == 2


class TestChecker:
    @pytest.fixture
    def graph(self):
        def fn(x, y):
            jax.debug.print("first {}", x, ordered=True)
            return jnp.cos(jnp.sin(x)), y

        return tracer.capture(fn, normal(2), normal(3))

    def test_use_before_definition_is_marked(self, graph):
        with pytest.raises(InvalidGraph, match=r"before it is defined(?s:.*)--> .* = cos"):
            check_pass(graph, graph.with_body(graph.nodes[::-1], graph.outputs))

    def test_second_definition(self, graph):
        with pytest.raises(InvalidGraph, match="defined twice"):
            check_pass(graph, graph.with_body([*graph.nodes, graph.nodes[-1]], graph.outputs))

    def test_output_type(self, graph):
        with pytest.raises(InvalidGraph, match=r"output 0 was f32\[2\] and is f32\[3\]"):
            check_pass(graph, graph.with_body(graph.nodes, graph.outputs[::-1]))

    def test_lost_effect(self, graph):
        with pytest.raises(InvalidGraph, match="effects"):
            check_pass(graph, graph.with_body(graph.nodes[1:], graph.outputs))

    def test_reordered_effects(self):
        def fn(x):
            jax.debug.print("one", ordered=True)
            jax.debug.print("two", ordered=True)
            return x

        graph = tracer.capture(fn, 1.0)
        with pytest.raises(InvalidGraph, match="effects"):
            check_pass(graph, graph.with_body(graph.nodes[::-1], graph.outputs))

    def test_operand_type(self, graph):
        mistyped = graph.nodes[-1].with_inputs([graph.inputs[1]])
        with pytest.raises(InvalidGraph, match="cos"):
            check_pass(graph, graph.with_body([*graph.nodes[:-1], mistyped], graph.outputs))

    def test_nested_graph(self):
        graph = tracer.capture(lambda x: lax.map(jnp.sin, x), normal(2))

        def stray_output(body: Graph):
            return replace(body, outputs=(Value(body.outputs[0].type),), origin=None)

        with pytest.raises(InvalidGraph, match="does not define"):
            check_pass(
                graph, graph.with_body([graph.nodes[0].map_graphs(stray_output)], graph.outputs)
            )
