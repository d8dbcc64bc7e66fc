"""An artifact answers for the static values that it was exported with, and for no others."""

import collections
import dataclasses
import enum
import functools
import re
import threading
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import tracer
from tests.fixtures.programs import Layer, Mode, Opaque, Settings, scaler
from tests.support import succeed
from tracer.artifacts.fingerprints import fingerprint

FIRST, SECOND = object(), object()
Pair = collections.namedtuple("Pair", "left right")


class Misleading:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale

    def __repr__(self):
        return "Misleading()"

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0

    def __getstate__(self):
        return None


class Table(dict):
    def __init__(self, default):
        self.default = default


class Lazy(Opaque):
    @functools.cached_property
    def double(self):
        return 2 * self.shift


def with_class_attribute(value):
    class Config:
        _scale = value

    return Config


def with_global(value):
    return eval("lambda x: x * SCALE", {"SCALE": value})


def with_module(value):
    module = types.ModuleType("settings")
    module.scale = value
    return lambda x: x * module.scale


def holding_itself(value):
    node = Opaque(value)
    node.parent = [node]
    return node


def pairs():
    """Values that differ, each pair in one way. It makes new objects whenever it is called."""
    changed = np.zeros(5000)
    changed[2500] = 1
    return [
        (1, 1.0),
        (1, True),
        (0.0, -0.0),
        (2.0, np.float64(2)),
        ("a", b"a"),
        (None, "None"),
        ((1, (2, 3)), ((1, 2), 3)),
        ((1, 2), [1, 2]),
        ((1, 2), Pair(1, 2)),
        ({"a": (1,), "b": 2}, {"a": (1.0,), "b": 2}),
        (frozenset("abcd"), frozenset("abce")),
        (collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
        (Table(1), Table(2)),
        (Mode.TRAIN, Mode.EVAL),
        (frozenset(Mode), frozenset([Mode.EVAL])),
        (enum.Enum("Size", {"BIG": 8}).BIG, enum.Enum("Size", {"BIG": 9}).BIG),
        (enum.IntEnum("Size", "ONE").ONE, 1),
        (FIRST, SECOND),
        (np.zeros(5000), changed),
        (np.array([0.1]), np.array([0.1 + 1e-12])),
        (jnp.zeros(2), jnp.zeros(2, int)),
        (jax.random.key(0), jax.random.key(1)),
        (jnp.float32, jnp.bfloat16),
        (np.dtype("int8"), np.dtype("uint8")),
        (Opaque(2.0), Opaque(5.0)),
        (Misleading(2.0), Misleading(5.0)),
        (Settings(1.0, Mode.EVAL), Settings(1, Mode.EVAL)),
        (types.SimpleNamespace(a=1), types.SimpleNamespace(a=2)),
        (holding_itself(1), holding_itself(2)),
        (with_class_attribute(1), with_class_attribute(2)),
        (jnp.max, jax.lax.max),
        (jnp.add, jnp.multiply),
        (jax.nn.relu, jax.nn.relu6),
        (lambda x: x + 1, lambda x: x - 1),
        (lambda x, n=1: x + n, lambda x, n=2: x + n),
        (scaler(2), scaler(3)),
        (with_global(2), with_global(3)),
        (with_module(2), with_module(3)),
        (Opaque(1).__init__, Opaque(2).__init__),
        ([1].count, [2].count),
        (functools.partial(jax.nn.gelu, approximate=True), functools.partial(jax.nn.gelu)),
        (jax.jit(scaler(2)), jax.jit(scaler(3))),
        (tracer.compile(scaler(2)), tracer.compile(scaler(3))),
        (functools.cache(scaler(2)), functools.cache(scaler(3))),
        (jax.custom_jvp(scaler(2)), jax.custom_jvp(scaler(3))),
        (jax.vmap(jnp.sum, 0), jax.vmap(jnp.sum, 1)),
        (jax.tree.structure([1, 2]), jax.tree.structure([1, [2]])),
        (jax.P("x"), jax.P(None, "x")),
        (jax.make_mesh((1,), ("x",)), jax.make_mesh((1,), ("y",))),
        (jax.lax.Precision.HIGH, jax.lax.Precision.HIGHEST),
        (re.compile("a"), re.compile("b")),
        (optax.adam(0.1), optax.adam(0.2)),
        (linen.Dense(2).apply, linen.Dense(3).apply),
        (Network(2), Network(3)),
        (Activation(jnp.tanh), Activation(jnp.exp)),
    ]


class Network(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x):
        return linen.Dense(self.width)(x)


class Activation(eqx.Module):
    fn: object

    def __call__(self, x):
        return self.fn(x)


def digests(**options):
    return [fingerprint(value, **options) for pair in pairs() for value in pair]


@pytest.mark.parametrize("by_source", [False, True])
def test_values_that_differ_have_other_fingerprints(by_source):
    alike = [x for x in pairs() if fingerprint(x[0], by_source) == fingerprint(x[1], by_source)]
    assert not alike


def test_equal_values_have_the_same_fingerprint_in_another_process():
    script = "from tests.artifacts.test_statics import digests; print(*digests())"
    theirs = succeed("-c", script, PYTHONHASHSEED="7").split()
    values = [value for pair in pairs() for value in pair]
    assert not [x for x, a, b in zip(values, digests(), theirs, strict=True) if a != b]


def test_the_order_of_a_dict_and_a_property_that_is_set_count():
    assert fingerprint({"a": 1, "b": 2}) != fingerprint({"b": 2, "a": 1})
    computed, overridden = Lazy(1), Lazy(1)
    overridden.double = computed.double + 1
    assert fingerprint(computed) != fingerprint(overridden)


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: Opaque(2.0), Opaque(5.0)),
        (lambda: Misleading(2.0), Misleading(5.0)),
        (lambda: scaler(2), scaler(3)),
        (lambda: None, 2.0),
        (lambda: (1, 2), (1, 2, 3)),
        (lambda: (1,), (True,)),
        (lambda: Mode.TRAIN, Mode.EVAL),
    ],
)
def test_arguments_and_fields_are_checked(make, other, tmp_path):
    step = tracer.compile(lambda layer, option: layer.weight + 1, static_argnums=1)
    tracer.export(step, Layer(1.0, make()), make(), path=tmp_path / "step")
    loaded = tracer.load(tmp_path / "step")
    assert loaded(Layer(1.0, make()), make()) == loaded({"weight": 1.0}) == 2
    with pytest.raises(TypeError, match="exported for the static option="):
        loaded(Layer(1.0, make()), other)
    with pytest.raises(TypeError, match=r"layer was exported with .* static field"):
        loaded(Layer(1.0, other))


def test_the_class_of_a_node_and_the_order_of_its_entries_are_static():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Other:
        weight: float

    with pytest.raises(TypeError, match="exported as a Layer, not a Other"):
        tracer.export(lambda layer: layer.weight, Layer(1.0, None))(Other(1.0))
    first = tracer.export(lambda x: next(iter(x.values())), collections.OrderedDict(a=1, b=2))
    with pytest.raises(TypeError, match="x was exported"):
        first(collections.OrderedDict(b=2, a=1))


def test_an_earlier_trace_for_a_value_that_only_compares_equal_is_not_exported():
    config = Opaque(1.0)
    step = tracer.compile(lambda x, config: x + config.shift, static_argnums=1)
    before = tracer.export(step, 0.0, config)
    config.shift = 5.0
    assert tracer.export(step, 0.0, config)(0.0, config) == 5
    with pytest.raises(TypeError, match="prints alike, but it differs"):
        before(0.0, config)


def test_a_value_whose_caches_tracing_fills():
    def fn(x, config):
        config.memo = config.double
        return x + config.memo

    config = Lazy(1.0)
    artifact = tracer.export(tracer.compile(fn, static_argnums=1), 0.0, config)
    assert artifact(0.0, config) == artifact(0.0, Lazy(1.0)) == 2


def test_what_cannot_be_looked_into_is_equal_only_to_itself():
    for make in (threading.Lock, object):
        value = make()
        artifact = tracer.export(tracer.compile(lambda x, _: x, static_argnums=1), 1.0, value)
        assert artifact(1.0, value) == 1
        with pytest.raises(TypeError, match="cannot be compared"):
            artifact(1.0, make())
