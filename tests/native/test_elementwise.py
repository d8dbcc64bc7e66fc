"""Each elementwise operation against XLA, over types and the values at their edges."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.native.support import assert_close, natively

FLOATS = [np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


@pytest.fixture(autouse=True)
def with_64_bits():
    with jax.enable_x64(True):
        yield


def edges(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if np.issubdtype(dtype, np.integer):
        info = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 100, -1, -2, -7]
        return np.array([x for x in near if x >= info.min] + [info.min, info.max], dtype)
    info = np.finfo(dtype)
    sizes = [0, info.tiny / 4, info.tiny, 1e-20, 0.5, 1, 1.5, 2, 2.5, 3, 90, 2**31, 2**63]
    sizes = np.array([*sizes, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def pairs(dtype):
    return map(np.array, zip(*itertools.product(edges(dtype), repeat=2), strict=True))


def all_of(functions):
    return lambda *args: {name: function(*args) for name, function in functions.items()}


def named(names):
    return {name: getattr(lax, name) for name in names.split()}


def assert_agree(functions, *args, ulps=0, signed_zeros=True):
    ours, theirs = natively(all_of(functions), *args)(*args), jax.jit(all_of(functions))(*args)
    for name in functions:
        try:
            assert_close(ours[name], theirs[name], ulps, of_largest=False)
            zeros = np.asarray(theirs[name]) == 0
            signs = [np.signbit(np.asarray(each[name], float))[zeros] for each in (ours, theirs)]
            assert not signed_zeros or (signs[0] == signs[1]).all(), "signs of zeros differ"
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_identical(dtype):
    binary = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor eq ne lt le gt ge"
    shifts = " shift_left shift_right_logical shift_right_arithmetic"
    assert_agree(named(binary + shifts), *pairs(dtype))
    unary = named("neg sign bitwise_not population_count clz") | {"abs": jnp.abs}
    assert_agree(unary | {"cube": lambda x: x**3}, edges(dtype))


def test_booleans_are_identical():
    functions = named("max min bitwise_and bitwise_or bitwise_xor eq ne lt le gt ge")
    assert_agree(functions | {"not": lambda x, y: ~x, "add": jnp.add}, *pairs(np.bool_))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_operations_are_identical(dtype):
    assert_agree(named("add sub mul div max min eq ne lt le gt ge"), *pairs(dtype))
    functions = named("neg abs sign floor ceil round sqrt is_finite") | {"even": jnp.round}
    assert_agree(functions | {"clamp": lambda x: lax.clamp(dtype(-1), x, dtype(2))}, edges(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_agree_at_the_edges(dtype):
    assert_agree(named("exp expm1 log log1p tanh logistic rsqrt cos"), edges(dtype), ulps=8)
    assert_agree(named("rem nextafter"), *pairs(dtype))
    # Whether XLA flushes a denormal on its way to the C library differs between its versions.
    x, y = (np.where(np.abs(each) < np.finfo(dtype).tiny, 0, each) for each in pairs(dtype))
    assert_agree(
        named("cbrt sin tan exp2") | {"log2": jnp.log2, "root": lambda x: x**0.5}, x, ulps=8
    )
    assert_agree(named("pow atan2"), x, y, ulps=4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_functions_agree(dtype):
    inverses = "asin acos atan asinh acosh atanh sinh cosh erf erfc erf_inv bessel_i0e bessel_i1e"
    x = np.concatenate([np.linspace(-3, 3, 40), [0, 1, -1, np.inf, -np.inf, np.nan]]).astype(dtype)
    assert_agree(named(inverses), x, ulps=32, signed_zeros=False)
    wide = np.array([-7.3, -2, -0.2, 0, 0.1, 0.6, 3, 7.5, 40, 1e4, np.inf, np.nan], dtype)
    assert_agree(named("lgamma digamma"), wide, ulps=64)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "tan", "atan"]
)
def test_inline_functions_are_within_three_units_in_the_last_place(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.exp(rng.uniform(np.log(info.tiny), np.log(info.max), 20_000))
    sizes = np.concatenate([anywhere, rng.uniform(0, 2, 20_000), rng.uniform(0, 800, 20_000)])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    exact[np.abs(exact) < info.tiny] = 0
    assert_close(natively(getattr(lax, name), x)(x), exact, ulps=3, of_largest=False)


@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS])
def test_casts_are_identical(dtype):
    kinds = [np.bool_, *INTEGERS, *FLOATS]
    casts = {kind.__name__: lambda x, kind=kind: x.astype(kind) for kind in kinds}
    assert_agree(casts, edges(dtype))


def test_bits_are_regrouped_between_widths():
    x = np.random.default_rng(0).integers(0, 2**32, (5, 2), np.uint32)
    kinds = [np.uint8, np.int16, np.int32, np.uint64]
    casts = {k.__name__: lambda x, k=k: lax.bitcast_convert_type(x, k) for k in kinds}
    assert_agree(casts, x)


def test_it_overflows_and_hides_nan_where_xla_does():
    x, y = np.float32([200, 1e30, -3, 0]), np.float32([-199, 1e30, np.inf, np.nan])
    functions = {
        "log of exp": lambda x, y: jnp.log(jnp.exp(x)),
        "product of exps": lambda x, y: jnp.exp(x) * jnp.exp(y),
        "ratio of exps": lambda x, y: jnp.exp(x) / jnp.exp(-y),
        "root of square": lambda x, y: jnp.sqrt(x * x),
        "log of power": lambda x, y: jnp.log(x**30.0),
        "mask": lambda x, y: (x > 0) * y,
        "constant mask": lambda x, y: jnp.tri(4) * y,
        "one-hot product": lambda x, y: jax.nn.one_hot(x.argmax(), 4) @ y,
        "log of reshaped exp": lambda x, y: jnp.log(jnp.exp(jnp.outer(x, x[2:])).reshape(-1)),
        "divisions in a loop": lambda x, y: lax.fori_loop(0, 6, lambda _, z: z / (x[3] + 1e8), x),
    }
    for name, function in functions.items():
        assert_agree({name: function}, x, y, ulps=4, signed_zeros=False)


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_are_exact(dtype):
    rng = np.random.default_rng(0)
    y = rng.choice([0.1, 2 * np.pi, -3, 1e-3], 20_000).astype(dtype)
    near_multiples = y * rng.integers(-(10**7), 10**7, y.shape).astype(dtype)
    x = np.where(
        rng.random(y.shape) < 0.5, near_multiples, rng.normal(0, 50, y.shape).astype(dtype)
    )
    assert_agree(named("rem"), x, y)


def test_a_quotient_by_a_count_is_exact():
    x = np.arange(1, 200, dtype=np.float32)
    assert_agree({"quotient": lambda x: x / jnp.arange(1.0, 200, dtype=x.dtype)}, x)


def test_random_bits_are_identical():
    def draws(key):
        keys = jax.random.split(jax.random.fold_in(key, 7), 5)
        shaped = [jax.random.bits(keys[0], shape) for shape in [(), (3,), (40, 7)]]
        whole = jax.random.randint(keys[1], (70,), -5, 1000), jax.random.permutation(keys[2], 99)
        return shaped, whole, jax.random.uniform(keys[3], (33,)), jax.random.key_data(keys)

    key = jax.random.key(3)
    assert_close(natively(draws, key)(key), jax.jit(draws)(key))
