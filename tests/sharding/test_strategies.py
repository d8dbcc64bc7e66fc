"""Every strategy gives the single-device result, on random accesses and layouts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import tracer
from tests.support import assert_same, seeds

pytestmark = [
    pytest.mark.eight_devices,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*does not split evenly"),
]

MESHES = [{"a": 8}, {"a": 2, "b": 4}, {"a": 4, "b": 2}, {"a": 2, "b": 2, "c": 2}]
DTYPES = [np.float32, np.float32, np.float32, np.float16, jnp.bfloat16, np.complex64]
DTYPES += [np.int32, np.int8, np.uint8, bool]
ARITHMETIC = [lax.scatter_add, lax.scatter_add, lax.scatter_sub, lax.scatter_mul]
EXTREMA = [lax.scatter_min, lax.scatter_max]
STRATEGIES = [
    *("explicit_batch", "index_parallel", "operand_passthrough", "trivial_sliced_operand"),
    *("index_passthrough", "routed", "ring", "sparse_exchange", "auto"),
]


def applies(strategy, writes):
    return strategy != "auto" and (writes or strategy != "sparse_exchange")


class Case:
    """A gather or scatter whose operand has the dimensions paired, indexed, windowed and whole."""

    def __init__(self, seed, strategy, writes):
        self.seed = seed
        self.random = random = np.random.default_rng([seed, STRATEGIES.index(strategy), writes])
        sizes = self.pick(MESHES)
        self.explicit = random.random() < 0.25
        types = (AxisType.Explicit if self.explicit else AxisType.Auto,) * len(sizes)
        self.mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), types)
        self.writes, self.dtype = writes, self.pick(DTYPES)
        usable = {bool: EXTREMA, np.complex64: ARITHMETIC}.get(self.dtype, ARITHMETIC + EXTREMA)
        self.scatter = self.pick([lax.scatter, *usable])
        self.uneven_share = 0 if self.explicit else self.pick([0.2, 0.8])
        self.index_dtype = self.pick([np.int32, np.uint32, np.int8])
        self.mode = self.pick(["clip", "fill"])
        self.pairing = {"explicit_batch": "declared", "index_parallel": "iota"}.get(
            strategy, self.pick([None, None, "declared", "iota"])
        )
        roles = ["indexed", *(each for each in ("windowed", "whole") if random.random() < 0.4)]
        roles += ["whole"] * (strategy == "operand_passthrough") + ["paired"] * bool(self.pairing)
        self.roles = [str(each) for each in random.permutation(roles)]
        self.shape = tuple(self.size(16 if role == "indexed" else 8) for role in self.roles)
        self.batch = (self.size(24), *([self.pick([1, 3, 8])] if random.random() < 0.4 else []))
        if self.pairing:
            self.batch = (self.shape[self.roles.index("paired")], *self.batch[1:])
        self.window = tuple(
            {"whole": size, "windowed": self.pick([2, 3])}.get(role, 1)
            for role, size in zip(self.roles, self.shape, strict=True)
        )
        self.kept = self.having("windowed", "whole")
        self.indexed = tuple(map(int, random.permutation(self.having("indexed", "windowed"))))
        self.rows_shape = (*self.batch, *(self.window[each] for each in self.kept))
        self.specs = self.layouts(strategy)
        can_be_unique = writes and self.mode == "fill" and "windowed" not in self.roles
        self.unique = bool(can_be_unique and random.random() < 0.6)
        self.onto_zeros = writes and random.random() < 0.15
        self.by_rules = not self.explicit and random.random() < 0.4

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def size(self, even):
        is_uneven = self.random.random() < self.uneven_share
        return even + self.pick([-3, -2, 1, 2, 4, 5]) if is_uneven else even

    def having(self, *roles):
        return tuple(at for at, role in enumerate(self.roles) if role in roles)

    def layouts(self, strategy):
        """The first mesh axis suits the strategy, and the others lie at random."""
        shapes = (self.shape, self.batch, self.rows_shape)
        specs = operand, indices, rows = [[[] for _ in each] for each in shapes]
        first, *others = map(str, self.random.permutation(self.mesh.axis_names))
        role = dict.fromkeys(["routed", "ring", "trivial_sliced_operand", "auto"], "indexed")
        role |= {"operand_passthrough": "whole", "explicit_batch": "paired"}
        role |= {"index_parallel": "paired"}
        if strategy in role:
            operand[self.roles.index(role[strategy])].append(first)
        if strategy not in role or self.random.random() < 0.7:
            indices[0].append(first)
            rows[0].append(first)
        for axis in others:
            for spec, shape in zip(specs, shapes, strict=True):
                at = self.random.integers(len(spec))
                if self.random.random() < 0.6 and (shape[at] % 8 == 0 or not self.explicit):
                    spec[at].insert(self.random.integers(len(spec[at]) + 1), axis)
        return [P(*(tuple(axes) or None for axes in spec)) for spec in specs]

    def values(self, shape, kind):
        """Sums of floats of one kind are exact in any order, unless they overflow."""
        if self.dtype is bool:
            return self.random.random(shape) < 0.5
        if self.dtype is np.complex64:
            parts = self.floats((*shape, 2), kind, np.float32)
            return parts.view(np.complex64)[..., 0]
        if jnp.issubdtype(self.dtype, jnp.floating):
            return self.floats(shape, kind, self.dtype)
        limits = np.iinfo(self.dtype)
        wrapping = [limits.min, limits.max, limits.max - 2, 3]
        choices = wrapping if kind == "extreme" else [-1, 0, 1, 2]
        return self.random.choice(choices, shape).astype(self.dtype)

    def floats(self, shape, kind, dtype):
        large = 2.0 ** (jnp.finfo(dtype).maxexp - 1)
        choices = {
            "small": [-1, 0, 1, 1, 2, -2] * 8 + [np.nan, np.inf, -np.inf],
            "zeros": [-0.0] * 8 + [0.0, 1, -1],
            "extreme": [large, -large, 0],
        }[kind]
        if kind == "extreme" and self.scatter is lax.scatter_mul:
            choices += [4 / large] * 2
        return self.random.choice(choices, shape).astype(dtype)

    def arguments(self, kind):
        count = math.prod(self.batch)
        draw = self.pick(
            [
                lambda size: self.random.integers(-3, size + 3, count),
                lambda size: np.sort(self.random.integers(0, size, count))[::-1],
                lambda size: self.random.integers(0, 2, count),
                lambda size: np.full(count, size // 2),
            ]
        )
        if self.unique:
            draw = lambda size: self.random.permutation(max(size, count))[:count]  # noqa: E731
        indices = np.stack([draw(self.shape[each]) for each in self.indexed], -1)
        indices = indices.reshape(*self.batch, -1).astype(self.index_dtype)
        return self.values(self.shape, kind), indices, self.values(self.rows_shape, kind)

    def access(self, operand, indices, updates):
        paired, components = self.having("paired"), self.indexed
        collapsed = self.having("indexed", *["paired"] * (self.pairing == "iota"))
        if self.pairing == "iota":
            count = lax.broadcasted_iota(indices.dtype, (*self.batch, 1), 0)
            indices, components = jnp.concatenate([count, indices], -1), paired + components
        declared = (paired, (0,)) if self.pairing == "declared" else ((), ())
        offsets = tuple(range(len(self.batch), len(self.rows_shape)))
        numbers = (offsets, collapsed, components, *declared)
        if self.writes:
            numbers = lax.ScatterDimensionNumbers(*numbers)
            operand = jnp.zeros(self.shape, self.dtype) if self.onto_zeros else operand
            options = {"mode": self.mode, "unique_indices": self.unique}
            return self.scatter(operand, indices, updates, numbers, **options)
        numbers = lax.GatherDimensionNumbers(*numbers)
        return lax.gather(operand, indices, numbers, self.window, mode=self.mode)

    def on_the_mesh(self, *arrays):
        wanted = self.specs[0 if self.writes else 2]
        if self.explicit:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                arrays = map(jax.sharding.reshard, arrays, self.specs)
                return jax.sharding.auto_axes(self.access, out_sharding=wanted)(*arrays)

        def held(array, spec):
            return lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))

        return held(self.access(*map(held, arrays, self.specs)), wanted)

    def compiled(self, strategy, **options):
        """Partition rules place only the arguments, and leave the result's layout to XLA."""
        rules = dict(zip(("operand", "indices", "updates"), self.specs, strict=True))
        fn, rules = (self.access, rules) if self.by_rules else (self.on_the_mesh, None)
        config = tracer.SpmdConfig(self.mesh, rules, gather=strategy, scatter=strategy)
        if not (self.by_rules or self.explicit):  # jax 0.12 cannot return all uneven constraints
            options["out_shardings"] = NamedSharding(self.mesh, P())
        numerics = "strict" if self.unique else "relaxed"
        return tracer.compile(fn, spmd=config, numerics=numerics, **options)


def assert_same_numbers(found, expected, may_heal, message):
    """Zeros are compared by their signs. With `may_heal`, an overflow may vanish."""
    assert found.dtype == expected.dtype
    for part in (np.real, np.imag):
        ours, theirs = (part(each.astype(complex)) for each in (found, expected))
        if may_heal:
            ours = np.where(np.isinf(theirs), theirs, ours)
        np.testing.assert_array_equal(ours, theirs, message)
        zeros = theirs == 0
        np.testing.assert_array_equal(np.signbit(ours[zeros]), np.signbit(theirs[zeros]), message)


def returns_by_summing(at):
    """XLA collects a result that is split more ways than it is long by a sum, without -0.0."""
    access = at.access
    shape, layout = (access.shape, at.operand) if access.writes else (access.rows_shape, at.rows)
    parts = [math.prod(at.sizes[axis] for axis in axes) for axes in layout]
    return any(size < count for size, count in zip(shape, parts, strict=True))


def checked_strategies(case, strategy):
    """Compare one case with a single device, and return the strategies that it took."""
    step = case.compiled(strategy)
    sites = tracer.explain(step, *case.arguments("small")).sites
    used = [each.strategy for each in sites]
    is_sum = case.writes and case.scatter in (lax.scatter_add, lax.scatter_sub)
    # XLA's own methods lose signs and overflow, so a site that is left to it must only match it.
    reference = jax.jit(case.access)
    if set(used) <= {"xla"}:
        reference = case.compiled(strategy, disable_rewrites=["partition"])
    for kind in ("small", "zeros", "extreme") * 2:
        operand, indices, updates = case.arguments(kind)
        found = np.asarray(step(operand, indices, updates))
        # XLA's own partitioner may abort on indices of other types.
        indices = np.minimum(indices.astype(np.int64), 2**30).astype(np.int32)
        expected = np.asarray(reference(operand, indices, updates))
        if any(returns_by_summing(each.situation) for each in sites):
            found, expected = (x + np.zeros_like(x) for x in (found, expected))
        if case.dtype is np.complex64 and case.scatter is lax.scatter_mul and kind == "extreme":
            # Whether a complex overflow is an infinity or a NaN depends on fused multiply-adds.
            found, expected = (np.where(np.isfinite(x), x, np.nan) for x in (found, expected))
        may_heal = is_sum and kind == "extreme"
        assert_same_numbers(found, expected, may_heal, f"seed {case.seed}, {kind} values")
    return used


@pytest.mark.parametrize("writes", [False, True], ids=["gather", "scatter"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_result_is_that_of_one_device(strategy, writes):
    cases = [Case(seed, strategy, writes) for seed in seeds(5 if writes else 3)]
    used = [each for case in cases for each in checked_strategies(case, strategy)]
    assert any(strategy in each for each in used) == applies(strategy, writes)


def rare_case(mesh, roles, shape, batch, window, specs, **others):
    """A case that a random draw once found, written out so that it outlives the generator."""
    case = Case(0, "auto", writes="scatter" in others)
    vars(case).update(roles=roles.split(), shape=shape, batch=batch, window=window, specs=specs)
    vars(case).update(dtype=np.int32, mode="clip", pairing=None, explicit=False, unique=False)
    vars(case).update(onto_zeros=False, by_rules=False, **others)
    case.mesh = Mesh(np.reshape(jax.devices(), list(mesh.values())), tuple(mesh))
    case.kept, case.indexed = case.having("windowed", "whole"), case.having("indexed", "windowed")
    case.rows_shape = (*batch, *(window[each] for each in case.kept))
    return case


def test_a_lone_row_is_dropped_from_a_slice():
    shapes = (16, 8, 8, 8), (8,), (1, 8, 1, 3)
    roles, specs = "indexed whole paired windowed", [P("a"), P(), P()]
    case = rare_case({"a": 8}, roles, *shapes, specs, scatter=lax.scatter_mul, pairing="iota")
    assert checked_strategies(case, "ring") == ["ring"]


def test_a_whole_dimension_is_padded():
    shapes = (13, 21), (25, 3), (13, 1)
    specs = [P("c", ("a", "b")), P(("a", "b")), P("a", "c")]
    mesh = {"a": 2, "b": 2, "c": 2}
    case = rare_case(mesh, "whole indexed", *shapes, specs, scatter=lax.scatter_min)
    assert checked_strategies(case, "routed") == ["index_passthrough+routed"]


def test_a_window_is_split_more_ways_than_it_is_long():
    shapes = (8, 17, 5), (8,), (1, 1, 2)
    roles, specs = "paired indexed windowed", [P(None, ("a", "b")), P(("a", "b")), P("a", "b")]
    others = {"scatter": lax.scatter, "pairing": "declared", "dtype": np.complex64}
    assert checked_strategies(rare_case({"a": 2, "b": 4}, roles, *shapes, specs, **others), "auto")


def test_xla_cannot_compile_its_own_plan():
    shapes = (16, 8), (25, 1), (1, 8)
    specs = [P(None, "b"), P(None, "a"), P("a")]
    others = {"dtype": np.uint8, "index_dtype": np.uint32}
    case = rare_case({"a": 4, "b": 2}, "indexed whole", *shapes, specs, **others)
    assert "operand_passthrough" in checked_strategies(case, "operand_passthrough")[0]


MESH = Mesh(jax.devices(), ("x",))
ROWS, WHOLE = NamedSharding(MESH, P("x")), NamedSharding(MESH, P())
SLICES = {
    "static read": lambda t, u, at: t[5:8],
    "static write": lambda t, u, at: t.at[5:8].set(u),
    "static add": lambda t, u, at: t.at[510:513].add(u),
    "one row": lambda t, u, at: t[at],
    "dynamic read": lambda t, u, at: lax.dynamic_slice(t, (at, 2), (3, 4)),
    "dynamic write": lambda t, u, at: lax.dynamic_update_slice(t, u[:, :5], (at, at)),
    "gradient": lambda t, u, at: jax.grad(lambda t: (t[511:514] * u).sum())(t),
}


@pytest.mark.parametrize("name", SLICES)
def test_slices_of_a_split_axis(name):
    fn, shardings = SLICES[name], (ROWS, WHOLE, WHOLE)
    table, update = np.arange(4096 * 64.0).reshape(-1, 64), -np.arange(192.0).reshape(3, 64)
    out = ROWS if len(jax.eval_shape(fn, table, update, 0)) == len(table) else WHOLE
    step = tracer.compile(fn, in_shardings=shardings, out_shardings=out, spmd=tracer.SpmdConfig())
    for at in (0, 511, 4095, -2, -5000, 9999):
        expected = jax.jit(fn)(table, update, at)
        assert_same(jnp.asarray(np.asarray(step(table, update, at))), expected)
    ours, plain = tracer.explain(step, table, update, 0).traffic
    assert ours <= min(plain, 0 if name == "static write" else 4096)
