"""Whole programs under an SpmdConfig: what is chosen, what moves, and what comes out."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import flagsaver
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import tracer
from tests.support import assert_same, fired, lookup_step, normal
from tracer import SpmdConfig
from tracer.compiler.partitioning.operation import Operation

pytestmark = [pytest.mark.eight_devices, pytest.mark.slow]

MESH = Mesh(jax.devices(), ("x",))
BY_ROWS = {"table": P("x"), "ids": P("x")}
TABLE = np.asarray(normal(32_768, 32))
IDS = np.random.default_rng(0).integers(-5, 32_800, 4096, np.int32)


def lookup(table, ids):
    return table[ids]


def on_rows(fn, partition=BY_ROWS, mesh=MESH, jit=None, **config):
    return tracer.compile(fn, spmd=SpmdConfig(mesh, partition, **config), **(jit or {}))


def assert_like_one_device(step, *args, rtol=0.0):
    found = jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), step(*args))
    assert_same(found, jax.jit(step.fn)(*args), rtol)


def strategies(step, *args):
    return [(each.op, each.strategy) for each in tracer.explain(step, *args).sites]


def test_a_lookup_is_routed_and_moves_a_fraction():
    step = on_rows(lookup)
    assert_like_one_device(step, TABLE, IDS)
    assert step(TABLE, IDS).sharding.spec == P("x")
    report = tracer.explain(step, TABLE, IDS)
    assert [(each.op, each.strategy) for each in report.sites] == [("gather", "routed")]
    assert report.traffic[0] < 0.15 * report.traffic[1]
    tracer.verify(step, TABLE, IDS)


def test_explain_shows_the_line_the_layouts_and_every_candidate():
    text = str(tracer.explain(on_rows(lookup), TABLE, IDS))
    assert "| return table[ids]" in text
    assert re.search(r"operand \[32768, 32\] as .*x", text)
    for name in ("* routed", "ring", "trivial_sliced_operand", "index_passthrough", "xla"):
        assert re.search(rf"{re.escape(name)} +moves +[\d.]+ .iB, holds +[\d.]+ .iB", text)
    assert "In the compiled HLO" in text


def test_without_a_config_xla_partitions():
    args = jax.device_put((TABLE, IDS), NamedSharding(MESH, P("x")))
    assert strategies(tracer.compile(lookup), *args) == []
    texts = (each(lookup).lower(*args).as_text() for each in (tracer.compile, jax.jit))
    assert next(texts) == next(texts)


def test_an_empty_config_follows_the_arguments():
    step = tracer.compile(lookup, spmd=SpmdConfig())
    for spec in (P("x"), P(), P("x")):
        table = jax.device_put(TABLE, NamedSharding(MESH, spec))
        ids = jax.device_put(IDS, NamedSharding(MESH, P("x")))
        assert ("all_to_all" in step.lower(table, ids).as_text()) == (spec == P("x"))
        assert step(table, ids).sharding == jax.jit(lookup)(table, ids).sharding
        np.testing.assert_array_equal(step(table, ids), jax.jit(lookup)(TABLE, IDS))
    assert_like_one_device(step, TABLE, IDS)


@pytest.mark.parametrize(
    ("table", "expected"), [(P("x"), "routed"), (P(), "sparse_exchange")], ids=["rows", "whole"]
)
def test_a_sparse_update_builds_no_dense_gradient(table, expected):
    step = on_rows(lookup_step, {"table": table, "ids": P("x")}, jit={"donate_argnums": 0})
    args = np.tile(TABLE, (4, 1)), IDS * 4
    assert "sparse_update" in fired(step, *args)
    assert ("scatter-add", expected) in strategies(step, *args)
    assert_like_one_device(step, *args, rtol=1e-6)
    held = args[0].nbytes // (8 if table else 1)
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < held / 2


def test_intermediates_inside_scan():
    def run(table, ids):
        def step(table, ids):
            rows = jnp.tanh(table)[ids]
            return table.at[ids].max(rows), rows.max()

        return lax.scan(step, table, ids)

    step = on_rows(run, {"table": P("x"), "ids": P(None, "x")})
    ids = np.stack([IDS, IDS[::-1]])
    assert strategies(step, TABLE, ids) == [("gather", "routed"), ("scatter-max", "routed")]
    assert_like_one_device(step, TABLE, ids, rtol=1e-6)


@pytest.mark.parametrize("grad", [jax.grad, tracer.grad])
def test_gradients_inside_and_around(grad):
    def loss(table, ids):
        return jnp.sum(table[ids] ** 3)

    inside = on_rows(grad(loss), {**BY_ROWS, "result": P("x")})
    assert {each for _, each in strategies(inside, TABLE, IDS)} == {"routed"}
    assert_like_one_device(inside, TABLE, IDS, rtol=1e-6)
    around = grad(on_rows(loss))(TABLE, IDS)
    np.testing.assert_allclose(around, jax.grad(loss)(TABLE, IDS), rtol=1e-5)


def test_an_explicit_mesh():
    def step(table, ids):
        rows = table.at[ids].get(out_sharding=P("x"))
        return rows, table.at[ids].add(rows, out_sharding=P("x"))

    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Explicit,))):
        args = jax.device_put((TABLE, IDS), P("x"))
        compiled = tracer.compile(step, spmd=SpmdConfig())
        assert strategies(compiled, *args) == [("gather", "routed"), ("scatter-add", "routed")]
        assert_same(compiled(*args), jax.jit(step)(*args), rtol=1e-6)


def test_strategies_combine_across_axes():
    layouts = {"table": P("rows", "columns"), "ids": P("rows")}
    step = on_rows(lookup, layouts, {"rows": 4, "columns": -1}, gather="routed")
    assert strategies(step, TABLE, IDS) == [("gather", "routed+operand_passthrough")]
    assert_like_one_device(step, TABLE, IDS)


def test_an_iota_index_needs_no_traffic():
    def write(cache, at, new):
        return cache.at[jnp.arange(len(cache)), at].set(new)

    args = normal(16, 32, 4), np.arange(16, dtype=np.int32), normal(16, 4, seed=1)
    step = on_rows(write, {".": P("x")})
    assert strategies(step, *args) == [("scatter", "index_parallel")]
    assert tracer.explain(step, *args).traffic[0] == 0
    assert_like_one_device(step, *args)


def test_a_preference_that_does_not_apply_gives_way():
    report = tracer.explain(on_rows(lookup, gather=["ExplicitBatch", "ring"]), TABLE, IDS)
    assert [each.strategy for each in report.sites] == ["ring"]
    assert "explicit_batch does not apply: it needs a declared batching" in str(report)


def test_xla_leaves_the_site_alone():
    report = tracer.explain(on_rows(lookup, gather="xla"), TABLE, IDS)
    assert [each.strategy for each in report.sites] == ["xla"]
    assert report.traffic[0] == report.traffic[1]


def test_preferences_by_site():
    def three(table, ids):
        first = table[ids]
        with jax.named_scope("tower"):
            second = table[ids + 1]
        return first, second, table[ids + 2]

    line = inspect.getsourcelines(three)[1] + 1
    by_site = {"*": "trivial_sliced_operand", f"test_planning.py:{line}": "ring", "tow.r": "xla"}
    found = strategies(on_rows(three, gather=by_site), TABLE, IDS)
    assert [each for _, each in found] == ["ring", "xla", "trivial_sliced_operand"]


def test_the_topology_changes_the_choice():
    def chosen(**topology):
        return strategies(on_rows(lookup, topology=topology), TABLE, IDS)[0][1]

    assert chosen(x={"kind": "switch"}) == "routed"
    assert chosen(x={"kind": "switch", "bandwidth": 1e15, "latency": 1e-3}) != "routed"
    assert chosen(memory_budget=1) == "ring"


def test_strict_numerics_leave_sums_of_floats_to_xla():
    def both(table, ids):
        return table.at[ids].add(table[ids])

    step = tracer.compile(both, numerics="strict", spmd=SpmdConfig(MESH, BY_ROWS))
    assert strategies(step, TABLE, IDS) == [("gather", "routed"), ("scatter-add", "xla")]


def test_a_plan_for_devices_that_are_not_there():
    table = jax.ShapeDtypeStruct((2**26, 128), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((2**20,), np.int32)
    step = on_rows(lookup, mesh={"x": 1024})
    report = tracer.explain(step, table, ids)
    assert [each.strategy for each in report.sites] == ["routed"]
    assert report.traffic is None
    assert "without devices" in str(report)
    with pytest.raises(ValueError, match=r"mesh=.*1024 devices, which does not fit the 8"):
        step(TABLE, IDS)


def test_rules_by_path_by_shape_and_for_results():
    def step(params, ids):
        return {"rows": params["embed"]["table"][ids], "same": params["bias"]}

    rules = {"params/embed/table": P("x"), (4096,): P("x"), "result/rows": P(None, "x")}
    params = {"embed": {"table": TABLE}, "bias": np.ones(8, np.float32)}
    result = on_rows(step, rules)(params, IDS)
    assert result["rows"].sharding.spec == P(None, "x")
    assert result["same"].sharding.is_fully_replicated


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'tabel' matches no argument.*table \[32768, 32\]"):
        on_rows(lookup, {"tabel": P("x")})(TABLE, IDS)


def test_uneven_arguments():
    with pytest.warns(UserWarning, match="does not split evenly"):
        assert_like_one_device(on_rows(lookup, gather="routed"), TABLE[:1001], IDS[:99] % 1100)


def test_a_fault_in_a_strategy_leaves_the_program_to_xla(monkeypatch):
    monkeypatch.setattr(Operation, "run", lambda *_: 1 / 0)
    with pytest.warns(tracer.PassSkippedWarning, match="partition.*ZeroDivisionError"):
        assert_like_one_device(on_rows(lambda table, ids: table[ids], gather="ring"), TABLE, IDS)


@pytest.mark.parametrize(
    "make_mesh",
    [
        lambda: jax.make_mesh((2, 4), ("a", "b"), (AxisType.Auto,) * 2),
        lambda: jax.make_mesh((8,), ("x",), (AxisType.Explicit,)),
        lambda: Mesh(MESH.devices[::-1], ("x",)),
    ],
    ids=["axes", "types", "order"],
)
def test_an_argument_on_another_mesh_is_moved(make_mesh):
    other = make_mesh()
    step = on_rows(lambda table, ids, scale: table[ids] * scale, gather="trivial_sliced_operand")
    scale = jax.device_put(TABLE[0], NamedSharding(other, P(other.axis_names[0])))
    assert strategies(step, TABLE, IDS, scale) == [("gather", "trivial_sliced_operand")]
    np.testing.assert_array_equal(step(TABLE, IDS, scale), jnp.asarray(TABLE)[IDS] * TABLE[0])


def test_sizes_stand_for_the_mesh_that_is_set():
    def explicit(table, ids):
        return table.at[ids].get(out_sharding=P("x"))

    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Explicit,))):
        step = on_rows(explicit, mesh={"x": -1}, gather="ring")
        assert strategies(step, TABLE, IDS) == [("gather", "ring")]
        with pytest.raises(ValueError, match=r"SpmdConfig\(mesh=\).*jax.set_mesh has set"):
            on_rows(explicit, mesh={"x": 4, "y": 2})(TABLE, IDS)


def test_a_mesh_that_is_set_beats_one_from_flags():
    args = jax.device_put((TABLE, IDS), NamedSharding(MESH, P("x")))
    given = flagsaver.as_parsed(spmd_mesh="a=2,b=4", spmd_gather=["ring"])
    with given, jax.set_mesh(MESH):
        assert strategies(tracer.compile(lookup), *args) == [("gather", "ring")]


@pytest.mark.parametrize("scatter", ["auto", "xla"])
def test_a_slice_update_that_starts_out_of_range_is_moved_inside(scatter):
    def write(table, at):
        row = jnp.ones_like(table[:1])
        return [lax.dynamic_update_slice(table, row, (each, 0)) for each in (at, 40)]

    step = on_rows(write, {"table": P("x")}, scatter=scatter)
    for at in (-40, -1, 5, 32):
        assert_like_one_device(step, TABLE[:32], at)


@pytest.mark.parametrize("second", [AxisType.Explicit, AxisType.Auto])
def test_rules_for_results_hold_on_explicit_axes(second):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Explicit, second))
    step = on_rows(lambda table: table * 2, {"table": P("x"), "result": P("y", "x")}, mesh)
    assert step(TABLE[:8]).sharding.spec == P("y", "x")
    assert_like_one_device(step, TABLE[:8])


@pytest.mark.parametrize("split", [P("y"), P()], ids=["planned", "left to xla"])
def test_a_sparse_update_on_an_explicit_mesh(split):
    def step(table, ids):
        return table - jax.grad(lambda x: (x.at[ids].get(out_sharding=split) ** 2).sum())(table)

    with jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        args = jax.device_put((TABLE, IDS[:64]), (P("x"), split))
        expected = jax.jit(step)(*args)
        found = tracer.compile(step, spmd=SpmdConfig(), donate_argnums=0)(*args)
        assert_same(found, expected, rtol=1e-6)


def test_a_config_has_no_say_inside_a_shard_map():
    mapped = jax.shard_map(on_rows(lookup), mesh=MESH, in_specs=(P(), P("x")), out_specs=P("x"))
    np.testing.assert_array_equal(jax.jit(mapped)(TABLE, IDS), jax.jit(lookup)(TABLE, IDS))


@pytest.mark.parametrize("loop", [lax.map, lambda read, starts: [read(each) for each in starts]])
@pytest.mark.parametrize(("count", "expected"), [(2, "trivial_sliced_operand"), (8, "xla")])
def test_many_reads_share_one_gathered_operand(loop, count, expected):
    def batches(table, starts):
        return loop(lambda start: lax.dynamic_slice_in_dim(table, start, 4096), starts)

    report = tracer.explain(on_rows(batches, {"table": P("x")}), TABLE, IDS[:count])
    assert {each.strategy for each in report.sites} == {expected}
    assert report.traffic[0] <= report.traffic[1]


def test_where_layouts_compete_the_result_lies_as_under_jit():
    def both(table, other, ids):
        return table[ids] + other[ids]

    rules = {**BY_ROWS, "other": P(None, "x")}
    tracer.verify(on_rows(both, rules, gather="trivial_sliced_operand"), TABLE, TABLE, IDS)
