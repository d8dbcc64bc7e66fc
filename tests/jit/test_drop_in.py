"""Promise 1: what runs under jax.jit runs under @compile. Most functions here have a rule fire."""

import copy
import functools
import gc
import inspect
import pickle
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

import tracer
from tests.support import (
    assert_like_jit,
    assert_same,
    fired,
    lookup_step,
    max_pool,
    normal,
    pool_gradient,
    run_python,
)

X = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)


@tracer.compile
def decorated(x):
    """Has a docstring."""
    return pool_gradient(x)


def test_the_fixture_is_rewritten():
    assert fired(decorated, X) == ["max_pool_gradient"]


def test_an_untouched_program_gets_the_stablehlo_of_jit():
    def fn(params, x):
        return jax.grad(lambda p: jax.nn.relu(x @ p["w"]).var())(params)

    args = ({"w": normal(6, 2)}, X)
    assert tracer.compile(fn).lower(*args).as_text() == jax.jit(fn).lower(*args).as_text()


def test_so_does_a_long_one():
    def fn(x, unused):
        for power in range(300):  # no two steps are alike, or they would be rolled up
            x = jnp.sin(x) ** power
        return x

    ours, theirs = (c(fn, donate_argnums=0).lower(X, X) for c in (tracer.compile, jax.jit))
    assert ours.as_text() == theirs.as_text()


def test_pytrees_and_keywords():
    def fn(tree, *rest, zeta, alpha):
        return {"b": pool_gradient(tree["x"]) * zeta - alpha, "a": (None, rest, tree["x"], 3)}

    args, kwargs = ({"x": X, "y": None}, 1, [2.0]), {"zeta": 5.0, "alpha": 7.0}
    assert_same(tracer.compile(fn)(*args, **kwargs), jax.jit(fn)(*args, **kwargs))


def test_keywords_may_share_names_with_ours():
    step = tracer.compile(lambda self, fn: self + fn)
    assert step(self=1, fn=2) == 3
    assert not tracer.explain(step, self=1, fn=2).rewrites
    tracer.verify(step, self=1, fn=2)


def test_a_pytree_that_computes_when_it_is_rebuilt():
    @jax.tree_util.register_pytree_node_class
    class Matrix:
        def __init__(self, data):
            self.data = jnp.atleast_2d(data)

        def tree_flatten(self):
            return (self.data,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    assert_like_jit(lambda m: Matrix(pool_gradient(m.data)), Matrix(X))


@pytest.mark.parametrize("fn", [lambda: None, lambda: 3, lambda: (), lambda: jnp.arange(3)])
def test_trivial_functions(fn):
    assert_like_jit(fn)


@pytest.mark.parametrize(
    "make_options",
    [
        lambda: {"static_argnums": 1},
        lambda: {"static_argnums": [-1]},
        lambda: {"static_argnums": np.array([1])},
        lambda: {"static_argnames": {"mode": 0}.keys()},
        lambda: {"static_argnames": "mode"},
        lambda: {"static_argnames": iter(["mode"])},
    ],
)
def test_static_arguments(make_options):
    def fn(x, mode):
        return pool_gradient(x) * len(mode)

    step = tracer.compile(**make_options())(fn)
    assert_same(step(X, "ab"), pool_gradient(X) * 2)
    assert_same(step(X, "abc"), pool_gradient(X) * 3)


@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnames": "table"}])
def test_donation(options):
    table, ids = normal(5000, 8), jnp.array([3, 4, 3])
    expected = lookup_step(table, ids)
    assert_same(tracer.compile(lookup_step, **options)(table, ids), expected, rtol=1e-6)
    assert table.is_deleted()


@pytest.mark.parametrize("keep_unused", [False, True])
def test_unused_arguments(keep_unused):
    def parameters(compiler):
        step = compiler(lambda x, unused: pool_gradient(x), keep_unused=keep_unused)
        return "tensor<7xf32>" in step.lower(X, jnp.ones(7)).as_text()

    assert parameters(tracer.compile) == parameters(jax.jit) == keep_unused


@pytest.mark.filterwarnings("ignore:backend and device argument")
def test_remaining_arguments_of_jit():
    here = jnp.zeros(()).sharding
    for options in (
        {"inline": True},
        {"backend": "cpu"},
        {"device": jax.devices()[0]},
        {"in_shardings": [here], "out_shardings": here},
        {"compiler_options": {"xla_embed_ir_in_executable": True}},
    ):
        step = assert_like_jit(pool_gradient, X, jit=options)
        assert fired(step, X) == ["max_pool_gradient"]


def test_weak_types():
    def fn(x, scalar):
        return pool_gradient(x), scalar * 2, jnp.full((2,), 1.0) + scalar, 1.5

    step = assert_like_jit(fn, X, 3.0)
    assert [each.weak_type for each in step(X, 3.0)] == [False, True, True, True]


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_random_numbers(make_key):
    def fn(key):
        with jax.threefry_partitionable(False):
            legacy = jax.random.normal(key, (4, 4))
        return pool_gradient(legacy), jax.random.normal(key, (4, 4)), jax.random.split(key)

    assert_like_jit(fn, make_key(1))


def test_effects_keep_their_count_and_order():
    log = []

    def fn(x):
        io_callback(lambda: log.append("first"), None, ordered=True)
        for _ in range(2):
            jax.jit(lambda v: io_callback(lambda _: log.append("twin"), None, v, ordered=True))(x)
        x = pool_gradient(x)
        lax.map(
            lambda i: io_callback(lambda i: log.append(int(i)), None, i, ordered=True),
            jnp.arange(2),
        )
        return jax.pure_callback(np.sin, x, x)

    assert fired(fn, X)
    assert not log
    assert_like_jit(fn, X)
    jax.effects_barrier()
    assert log == ["first", "twin", "twin", 0, 1] * 2


class TestRefs:
    @staticmethod
    def accumulate(ref, x):
        ref[...] += pool_gradient(x)
        lax.fori_loop(
            0, 2, lambda _, __: jax.ref.addupdate(ref, ..., pool_gradient(ref[...])), None
        )
        return pool_gradient(ref[...] * x).sum()

    def test_as_argument(self):
        refs = [jax.new_ref(jnp.ones((4, 6))) for _ in range(2)]
        assert fired(self.accumulate, refs[0], X) == ["max_pool_gradient"] * 3
        ours = tracer.compile(self.accumulate)(refs[0], X), refs[0][...]
        assert_same(ours, (jax.jit(self.accumulate)(refs[1], X), refs[1][...]), rtol=1e-6)

    def test_closed_over(self):
        ref = jax.new_ref(jnp.zeros((4, 6)))
        step = tracer.compile(lambda x: jax.ref.addupdate(ref, ..., pool_gradient(x)))
        step(X), step(X)
        assert_same(ref[...], 2 * pool_gradient(X))

    def test_made_inside_and_differentiated(self):
        def fn(x):
            return self.accumulate(jax.new_ref(x), x)

        assert_like_jit(fn, X, rtol=1e-6)
        assert_same(jax.grad(tracer.compile(fn))(X), jax.grad(jax.jit(fn))(X), rtol=1e-6)


@pytest.mark.parametrize("nest", [jax.jit, lambda f: lambda x: lax.map(f, x[None])[0]])
def test_a_ref_made_in_a_nested_graph(nest):
    def bump(x):
        ref = jax.new_ref(x)
        ref[0] += 1
        return pool_gradient(ref[...])

    step = assert_like_jit(lambda x: pool_gradient(nest(bump)(x)), X)
    assert len(fired(step, X)) == 2


def test_annotations_stay_on_their_own_operations():
    def fn(x):
        with set_xla_metadata(tag="first"):
            x = jnp.sin(x)
        return pool_gradient(x)

    assert tracer.compile(fn).lower(X).as_text().count('tag = "first"') == 1


def test_closed_over_tracers():
    def outer(compiler, scale):
        return compiler(lambda x: pool_gradient(x * scale).sum())(X)

    for transform in (jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f))):
        results = [transform(functools.partial(outer, c))(2.0) for c in (tracer.compile, jax.jit)]
        assert_same(*results, rtol=1e-6)


def test_symbolic_shapes():
    def fn(table, ids, x):
        return lookup_step(table, ids), jax.vmap(pool_gradient)(x), pool_gradient(x[0, :, :4])

    rows, count, height = jax.export.symbolic_shape("rows, count, h", constraints=["h >= 2"])
    shapes = [((rows, 8), "f4"), ((count,), "i4"), ((count, 2 * height, 6), "f4")]
    specs = [jax.ShapeDtypeStruct(*each) for each in shapes]
    step = tracer.compile(fn, donate_argnums=0)
    assert "max_pool_gradient" in fired(step, *specs)
    args = (normal(50, 8), jnp.array([1, 1, 7]), normal(3, 4, 6))
    expected = jax.jit(fn)(*args)
    assert_same(jax.export.export(step)(*specs).call(*args), expected, rtol=1e-6)


def test_an_operation_that_jax_expands_late_inside_a_rewritten_loop():
    def body(x):
        return pool_gradient(x), jnp.searchsorted(jnp.arange(5.0), x)

    assert_like_jit(lambda x: lax.map(body, x[None]), X)


def test_an_unknown_primitive_passes_through():
    triple = jax.extend.core.Primitive("triple")
    triple.def_abstract_eval(lambda x: x)
    mlir.register_lowering(triple, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))
    assert_like_jit(lambda x: triple.bind(pool_gradient(triple.bind(x))), X)


@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        tracer.compile,
        jax.checkpoint,
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
        lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f: lambda x: lax.cond(x[0, 0] > 0, f, jnp.sin, x),
        lambda f: lambda x: checkify.checkify(f, checkify.float_checks)(x)[1],
        lambda f: lambda x: jax.pmap(f)(x[None]),
    ],
)
def test_under_and_around_transformations(around):
    expected = around(jax.jit(pool_gradient))(X)
    assert_same(around(tracer.compile(pool_gradient))(X), expected)
    assert_same(tracer.compile(around(pool_gradient))(X), jax.jit(around(pool_gradient))(X))


def test_stages():
    assert decorated.eval_shape(X) == jax.jit(pool_gradient).eval_shape(X)
    assert decorated.trace(X).fun_name == "decorated"
    lowered = decorated.lower(jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert "select_and_scatter" not in lowered.as_text()
    assert_same(lowered.compile()(X), pool_gradient(X))


def test_it_looks_like_the_function():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Has a docstring.")
    assert list(inspect.signature(decorated).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for twin in (pickle.loads(pickle.dumps(tracer.compile(max_pool))), copy.deepcopy(decorated)):
        assert_same(twin(X), twin.__wrapped__(X))


def test_methods_and_callable_objects():
    class Model:
        scale = 2

        @tracer.compile(static_argnums=0)
        def apply(self, x):
            return self(x)

        def __call__(self, x):
            return self.scale * pool_gradient(x)

    model = Model()
    for fn in (model.apply, tracer.compile(model), tracer.compile(model.__call__)):
        assert_same(fn(X), model(X))
        assert fired(fn, X) == ["max_pool_gradient"]


def test_it_traces_once_until_the_cache_is_cleared():
    traces = []

    def fn(x):
        traces.append(x.shape)
        return pool_gradient(x)

    for _ in range(3):
        tracer.compile(fn)(X)
    step = tracer.compile(fn)
    step.lower(X), step.eval_shape(X), tracer.explain(step, X)
    assert (len(traces), step._cache_size()) == (1, 1)
    step.clear_cache()
    step(X)
    assert len(traces) == 2


def test_threads():
    step = tracer.compile(lambda x: pool_gradient(x))
    inputs = [normal(2 + 2 * (i % 3), 4, seed=i) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: (step(x), jax.vmap(step)(x[None])[0]), inputs))
    assert_same(results, [(pool_gradient(x),) * 2 for x in inputs])


@pytest.mark.parametrize("use", [lambda f: f, jax.jit, lambda f: jax.grad(lambda x: f(x).sum())])
def test_nothing_outlives_the_function(use):
    def make():
        captured = normal(4, 6)
        return (lambda x: pool_gradient(x * captured)), weakref.ref(captured)

    fn, captured = make()
    argument = normal(4, 6, seed=1)
    use(tracer.compile(fn))(argument)
    watched = [captured, weakref.ref(fn), weakref.ref(argument)]
    del fn, argument
    gc.collect()
    assert [each() for each in watched] == [None] * 3


def test_no_tracer_leaks():
    with jax.checking_leaks():
        jax.grad(lambda x: tracer.compile(lambda y: pool_gradient(x * y).sum())(x))(X)


def test_debugging_modes():
    seen = []
    with jax.disable_jit():
        tracer.compile(lambda x: seen.append(float(x)))(jnp.float32(2))
    assert seen == [2.0]
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        tracer.compile(lambda x: jnp.log(pool_gradient(x) - 100))(X)


def test_strict_promotion_and_x64():
    args = (normal(5000, 8), jnp.array([3, 4, 3]))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_like_jit(lookup_step, *args, rtol=1e-6, jit={"donate_argnums": 0})
    with jax.enable_x64(True):
        wide = (args[0].astype("f8"), args[1].astype("i8"))
        assert_like_jit(lookup_step, *wide, rtol=1e-14, jit={"donate_argnums": 0})
        assert_like_jit(pool_gradient, X.astype("f8"))


def branches_on_value(weights):
    return weights if weights.sum() > 0 else -weights


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (branches_on_value, (X,)),
        (lambda x: x @ x, (X,)),
        (branches_on_value, ("text",)),
        (branches_on_value, ()),
        (lambda x: "text", (X,)),
    ],
)
def test_mistakes_get_the_errors_of_jit(fn, args):
    def failure(compiler):
        with pytest.raises(Exception) as caught:
            compiler(fn)(*args)
        frames = traceback.extract_tb(caught.value.__traceback__)
        own = [frame.lineno for frame in frames if frame.filename == __file__]
        return type(caught.value), str(caught.value), own

    assert failure(tracer.compile) == failure(jax.jit)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"numerics": "fast"}, ValueError, '"relaxed" or "strict"'),
        ({"disable_rewrites": ["sparse_updates"]}, ValueError, "Did you mean 'sparse_update'"),
        ({"extra_rewrites": [abs]}, TypeError, "@tracer.rewrite"),
        ({"static_argnum": 0}, TypeError, "static_argnum"),
        ({"static_argnums": 0, "donate_argnums": 0}, ValueError, "cannot intersect"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        tracer.compile(pool_gradient, **options)


def test_importing_starts_no_backend_and_changes_no_setting():
    code = (
        "import jax; before = dict(jax.config.values)\n"
        "import tracer; tracer.compile(lambda x: x)\n"
        "assert before.items() <= jax.config.values.items()\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"  # refused once a backend has started
        "print(jax.device_count('cpu'))"
    )
    assert run_python("-c", code).stdout == "3\n"


@pytest.mark.parametrize("name", ["lowering.py", "sharding.py"])
def test_a_shadowed_package_is_named(tmp_path, name):
    (tmp_path / name).touch()
    assert str(tmp_path / name) in run_python("-c", "import tracer", cwd=tmp_path).stderr


def test_it_can_take_the_place_of_jit_by_assignment(monkeypatch):
    monkeypatch.setattr(jax, "jit", tracer.compile)
    step, x = jax.jit(lambda x: jnp.log(1 + jnp.exp(x))), jnp.array([100.0])
    assert step(x) == 100
    assert tracer.explain(step, x).rewrites
    tracer.verify(step, x)
