"""What is left of tracer when JAX moves a private module, or renames something in it."""

import inspect
import json
import re

import jax
import jax.numpy as jnp
import pytest

from tests.support import ROOT, succeed
from tracer.ir import compat

# JAX keeps its own modules. Only tracer's imports of them fail, or find them empty.
SCRIPT = """
import builtins, importlib, json, sys, tempfile, types, warnings
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import checkify

how, hidden = sys.argv[1], tuple(f"jax._src.{each}" for each in sys.argv[2:])
real_statement, real_function = builtins.__import__, importlib.import_module

def stand_in(name):
    if sys._getframe(2).f_globals.get("__name__", "").startswith("tracer") and name in hidden:
        if how == "moved":
            raise ModuleNotFoundError(name)
        return types.ModuleType(name)

def statement(name, globals=None, locals=None, fromlist=(), level=0):
    for full in (name, *(f"{name}.{each}" for each in fromlist or ())):
        if stand_in(full):
            raise ImportError(full)
    return real_statement(name, globals, locals, fromlist, level)

builtins.__import__ = statement
importlib.import_module = lambda name, *rest: stand_in(name) or real_function(name, *rest)
jax.config.update("jax_num_cpu_devices", 2)

import tracer
warnings.simplefilter("error", tracer.PassSkippedWarning)
x = jnp.array([-1.0, 4.0])
mesh = jax.make_mesh((2,), ("x",))

@tracer.rewrite(tracer.op("neg", tracer.op("neg", tracer.var("x"))), exact=True)
def cancel(x):
    return x

def compiled(fn, **options):
    return tracer.compile(fn, extra_rewrites=[cancel], **options)

def rewriting():
    step = compiled(lambda x: -(-x))
    assert step(x).tolist() == [-1, 4] and "negate" not in step.lower(x).as_text()

def checking():
    error, _ = checkify.checkify(compiled(lambda x: jnp.log(-(-x))), checkify.nan_checks)(x)
    assert "nan" in error.get()

def masked(x):
    return jnp.where(x > 0, jax.jit(jnp.sqrt)(x), 0).sum()

def gradients():
    assert tracer.grad(masked)(x).tolist() == [0, 0.25]

def batching():
    batched = jax.vmap(tracer.differentiable(masked))
    assert jax.grad(lambda x: batched(x).sum())(x[None]).tolist() == [[0, 0.25]]

def shard_map():
    fn = jax.shard_map(lambda x: -(-x), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always")
        assert compiled(fn)(split).tolist() == [-1, 4]
    if skipped:
        raise skipped[0].message

def partitioning():
    with jax.set_mesh(jax.sharding.Mesh(mesh.devices, ("x",))):
        step = tracer.compile(lambda x: x + 1, spmd=tracer.SpmdConfig(partition={"x": jax.P("x")}))
        assert step(np.ones(2)).sharding.spec == jax.P("x")

def caching():
    with tempfile.TemporaryDirectory() as folder:
        tracer.enable_cache(folder)
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        for _ in range(2):
            assert tracer.compile(lambda x: x * 3)(x).tolist() == [-3, 12]
        assert any(hits)

lost = {}
for feature in (rewriting, checking, gradients, batching, shard_map, partitioning, caching):
    try:
        feature()
    except (tracer.ir.compat.MissingInternalError, tracer.PassSkippedWarning) as error:
        lost[feature.__name__] = str(error)
print(json.dumps(lost))
"""

LOSSES = {
    "checkify": {"checking"},
    "compilation_cache": {"caching"},
    "config": {"shard_map"},
    "core": {"shard_map"},
    "interpreters.ad": {"gradients", "batching"},
    "interpreters.batching": {"batching"},
    "interpreters.partial_eval": {"gradients", "batching"},
    "lib": set(),
    "mesh": set(),
    "sharding_impls": set(),  # only a mask that crosses a kept call needs it
    "traceback_util": set(),
}


@pytest.mark.slow
@pytest.mark.parametrize("module", LOSSES)
def test_a_moved_module_takes_only_its_own_feature_with_it(module):
    lost = json.loads(succeed("-c", SCRIPT, "moved", module))
    assert lost.keys() == LOSSES[module]
    assert all(f"needs jax._src.{module}." in each for each in lost.values())


def test_programs_are_optimised_with_every_private_name_gone():
    lost = json.loads(succeed("-c", SCRIPT, "emptied", *LOSSES))
    assert lost.keys() == set().union(*LOSSES.values())
    assert "Skipped cancel" in lost["shard_map"]
    assert "enable_cache needs" in lost["caching"]


def test_this_version_of_jax_has_every_private_name():
    """Some features do without theirs in silence, so nothing else would tell."""
    names = re.findall(r'_internal\(\s*"([\w.]+)",\s*"([\w.]+)"', inspect.getsource(compat))
    assert {module for module, _ in names} >= LOSSES.keys()
    for module, name in names:
        compat._internal(module, name, "This test")


def test_no_private_module_is_imported_outright():
    sources = (x for top in ("tracer", "lowering", "sharding") for x in (ROOT / top).rglob("*.py"))
    imports = re.compile(r"^\s*(from|import) jax\._src", re.MULTILINE)
    assert not [each for each in sources if imports.search(each.read_text())]


def test_a_jit_that_does_not_count_its_executables():
    assert compat.dispatch_counter(object())() == 0


def test_hints_become_options_that_xla_accepts():
    options = compat.xla_options(iter(["of_a_later_version", "in_place"]), "cpu")
    assert bool(options) == (jax.__version_info__ < (0, 12))
    assert compat.jit(jnp.negative, compiler_options=options)(1) == -1
    assert compat.xla_options(["in_place"], "tpu") == {}
    assert compat.xla_options(["of_a_later_version"], "cpu") == {}
