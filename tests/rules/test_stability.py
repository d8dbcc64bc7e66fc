"""Each stabiliser: values and gradients where the written form overflows, and its near misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import array, exp, inf, log, nan

import tracer
from tests.support import assert_declines, assert_same, fired, normal

FAR = array([[-120.0, 0, 120], [100, 100, -3]])


def by_hand_softmax(x):
    return exp(x) / exp(x).sum(-1, keepdims=True)


CASES = [
    ("log_one_plus_exp", lambda x: log(1 + exp(x)), jax.nn.softplus),
    ("log_one_plus_exp", lambda x: jnp.log1p(exp(-x)), lambda x: jax.nn.softplus(-x)),
    ("log_of_sigmoid", lambda x: log(jax.nn.sigmoid(x)), jax.nn.log_sigmoid),
    ("log_of_sigmoid", lambda x: log(1 - jax.nn.sigmoid(x)), lambda x: jax.nn.log_sigmoid(-x)),
    ("log_of_sigmoid", lambda x: log(1 / (1 + exp(-x))), jax.nn.log_sigmoid),
    ("sigmoid_by_hand", lambda x: 1 / (exp(-x) + 1), jax.nn.sigmoid),
    ("sigmoid_by_hand", lambda x: exp(x) / (1 + exp(x)), jax.nn.sigmoid),
    ("sigmoid_by_hand", lambda x: x / (1 + exp(-x)), jax.nn.silu),
    ("sigmoid_by_reciprocal", lambda x: (1 + exp(-x)) ** -1, jax.nn.sigmoid),
    ("softmax_by_hand", by_hand_softmax, jax.nn.softmax),
    ("log_of_softmax", lambda x: log(by_hand_softmax(x)), jax.nn.log_softmax),
    ("log_of_softmax", lambda x: log(jax.nn.softmax(x, 0)), lambda x: jax.nn.log_softmax(x, 0)),
    (
        "log_of_softmax",
        lambda x: log(jax.nn.softmax(x)[jnp.arange(2), array([0, 2])]),
        lambda x: jax.nn.log_softmax(x)[jnp.arange(2), array([0, 2])],
    ),
    ("log_sum_exp", lambda x: log(exp(x).sum(1)), lambda x: jax.nn.logsumexp(x, 1)),
    ("log_sum_exp", lambda x: log(exp(x).mean()), lambda x: jax.nn.logsumexp(x, b=1 / x.size)),
    ("log_add_exp", lambda x: log(exp(x[0]) + exp(x[1])), lambda x: jnp.logaddexp(x[0], x[1])),
]


def weighted(fn):
    return lambda x: jnp.vdot(y := fn(x), normal(*y.shape, seed=5))


@pytest.mark.parametrize(("rule", "written", "stable"), CASES)
def test_agrees_with_the_library_form(rule, written, stable):
    assert rule in fired(written, FAR)
    assert not fired(tracer.compile(written, numerics="strict"), FAR)
    ours = tracer.compile(written), tracer.compile(tracer.value_and_grad(weighted(written)))
    for x in (FAR, normal(2, 3)):
        assert_same(ours[0](x), stable(x), rtol=1e-6)
        assert_same(ours[1](x), jax.value_and_grad(weighted(stable))(x), rtol=1e-5)
    tracer.verify(written, FAR)
    zeros = jnp.zeros((2, 3))  # where the replacements switch between their two sides
    hessian = jax.jit(jax.hessian(tracer.differentiable(weighted(written))))(zeros)
    np.testing.assert_allclose(hessian, jax.jit(jax.hessian(weighted(written)))(zeros), atol=1e-6)


@pytest.mark.parametrize(("rule", "written", "stable"), CASES)
def test_real_nans_stay(rule, written, stable):
    x = array([[nan, 1, 2], [-inf, 0, -inf]])
    assert_same(tracer.compile(written)(x), written(x), rtol=1e-6)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: log(2 + exp(x)),
        lambda x: log(1 - exp(x)),
        lambda x: exp(x) / exp(x).sum(1),  # without keepdims, it divides by other rows' sums
        lambda x: exp(x) / exp(2 * x).sum(1, keepdims=True),
        lambda x: log(jax.nn.softmax(x) + 1e-9),
        lambda x: log(1 + exp(x * 1j)),
        lambda x: jnp.log1p(exp(-abs(x))),
        *(jax.nn.softplus, jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp),
    ],
)
def test_near_misses_and_stable_forms_are_left(near_miss):
    assert not fired(near_miss, normal(3, 3))


def test_a_sum_that_overflows_alone_does_not_make_a_softmax_zero():
    x = jnp.full(4, 88, np.float32)
    assert not jax.jit(by_hand_softmax)(x).any()
    assert_same(tracer.compile(by_hand_softmax)(x), jnp.full_like(x, 0.25))
    tracer.verify(by_hand_softmax, x)


def test_the_value_is_stabilised_too():
    assert tracer.value_and_grad(lambda x: log(1 + exp(x)))(100.0) == (100, 1)
    assert tracer.differentiable(lambda x: log(1 + exp(x)))(100.0) == 100


@pytest.mark.parametrize(
    "norm",
    [
        jnp.linalg.norm,
        lambda v: jnp.linalg.norm(v, axis=1)[0],
        lambda v: jnp.sqrt((v**2).sum()),
        lambda v: jnp.mean(v * v) ** 0.5,
        lambda v: jnp.sqrt(v[0] @ v[0]),
        lambda v: jnp.sqrt(v[0, 0] ** 2 + v[1, 1] ** 2),
        lambda v: jnp.linalg.norm(v * 1j),
    ],
)
def test_norms_are_flat_at_zero(norm):
    zeros, x = jnp.zeros((2, 2)), normal(2, 2)
    assert_same(tracer.grad(norm)(zeros), zeros)
    assert_same(tracer.grad(norm)(x), jax.grad(norm)(x), rtol=1e-6)


def test_a_squared_norm_keeps_its_curvature_at_zero():
    squared = tracer.differentiable(lambda v: jnp.linalg.norm(v) ** 2)
    assert_same(jax.hessian(squared)(jnp.zeros(2)), 2 * jnp.eye(2))


def test_compile_alone_changes_no_derivative():
    assert jnp.isnan(jax.grad(tracer.compile(jnp.linalg.norm))(jnp.zeros(2))).all()


LARGE = jnp.tile(FAR, (1, 3000))


@pytest.mark.parametrize(("rule", "written", "stable"), CASES)
def test_large_arrays_get_right_values_from_the_quick_forms(rule, written, stable):
    if rule == "softmax_by_hand":  # it has none
        return assert_declines(written, LARGE, because="jax.nn.softmax is stable")
    step = tracer.compile(written)
    for x in (LARGE, -abs(LARGE) - 110, 6 * normal(*LARGE.shape)):
        assert_same(step(x), stable(x), rtol=2e-6)
    spoilt = LARGE.at[0, 0].set(nan)
    np.testing.assert_array_equal(np.isnan(step(spoilt)), np.isnan(stable(spoilt)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("written", "stable"),
    [
        (lambda x: log(1 + exp(x)), jax.nn.softplus),
        (lambda x: jnp.log1p(exp(x)), jax.nn.softplus),
        (lambda x: log(jax.nn.sigmoid(x)), jax.nn.log_sigmoid),
        (lambda x: jnp.log1p(-jax.nn.sigmoid(x)), lambda x: jax.nn.log_sigmoid(-x)),
    ],
)
def test_the_quick_forms_are_right_on_both_sides_of_an_overflow(written, stable, dtype):
    x = jnp.append(jnp.linspace(-128, 128, 8193), array([-inf, inf])).astype(dtype)
    ours = tracer.compile(written)(x).astype(np.float32)
    rounding = 2 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(ours, stable(x.astype(np.float32)), rtol=rounding, atol=rounding)


def test_the_logarithm_of_a_large_sigmoid_reuses_it_only_if_it_is_needed_anyway():
    def logarithms(x):
        return log(jax.nn.sigmoid(x)), log(1 - jax.nn.sigmoid(x))

    def with_sigmoid(x):
        return *logarithms(x), jax.nn.sigmoid(x)

    expected = jax.nn.log_sigmoid(LARGE), jax.nn.log_sigmoid(-LARGE)
    for fn, divisions in ((logarithms, 0), (with_sigmoid, 1)):
        step = tracer.compile(fn)
        assert_same(step(LARGE)[:2], expected, rtol=2e-6)
        assert step.lower(LARGE).as_text().count("stablehlo.divide") == divisions


def test_a_gradient_does_not_depend_on_the_size():
    slope = jax.jit(tracer.grad(lambda x: log(1 + exp(x)).sum()))(LARGE)
    assert_same(slope, jax.nn.sigmoid(LARGE), rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: log(exp(x).mean()), (normal(100_000) / 20).astype(np.float16)),
        (lambda x: log(exp(x).sum(dtype=np.float32)), np.zeros(70_000, np.float16)),
        (lambda x: log(exp(x).sum(-1, dtype=np.float32)), (20 + normal(4, 99)).astype("bfloat16")),
        (lambda x: log(1 + exp(x).astype(np.float32)), (9 + normal(99)).astype("bfloat16")),
        (lambda x: log(exp(x).astype(np.float32) + exp(x / 2)), normal(99).astype(np.float16)),
        (lambda x: exp(x) / exp(x).sum(dtype=np.float32), normal(999).astype(np.float16)),
    ],
)
def test_narrow_inputs_are_computed_as_widely_as_the_program_does(fn, x):
    with jax.enable_x64(True):
        exact = np.asarray(fn(np.asarray(x, np.float64)), np.float64)
    ours = tracer.compile(fn)(x)
    assert fired(fn, x)
    np.testing.assert_allclose(np.float64(ours), exact, rtol=1e-5, atol=jnp.finfo(ours.dtype).eps)
    tracer.verify(fn, x)


@pytest.mark.parametrize("dtype", [np.int32, jnp.float8_e4m3fn])
def test_a_cast_that_is_there_to_round_stays(dtype):
    def rounded(x):
        return exp(x).astype(dtype).astype(np.float32)

    assert not fired(lambda x: (log(1 + rounded(x)), log(rounded(x).sum())), normal(9))
    assert not fired(lambda x: 100 // (1 + exp(x).astype(int)), normal(9))


def test_a_large_numerator_does_not_meet_an_underflow():
    quotient = tracer.compile(lambda y, x: y / (1 + exp(-x)))(1e30, jnp.array([-88.0, -100]))
    np.testing.assert_allclose(quotient, 1e30 * np.exp([-88.0, -100]), rtol=1e-5)


def test_exponents_that_are_never_stored_are_not_stored_for_us():
    def density(x):
        return log(exp(-((x[:, None] - x) ** 2)).mean(1))

    assert fired(density, jnp.zeros(1000)) == ["log_sum_exp"]
    assert_declines(density, jnp.zeros(10_000), because="would store the exponents")


def test_an_exponential_is_not_taken_for_each_pair():
    assert_declines(
        lambda x: log(exp(x[:, None]) + exp(x[None])), jnp.zeros(999), because="each pair"
    )


def test_they_fire_inside_a_shard_map():
    mesh, split = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.P("i")
    fn = jax.shard_map(lambda x: log(1 + exp(x)), mesh=mesh, in_specs=split, out_specs=split)
    np.testing.assert_allclose(tracer.compile(fn)(FAR), jax.nn.softplus(FAR), rtol=1e-6)


def test_a_large_float16_sigmoid_keeps_its_tail():
    x = jnp.full(8192, -12, np.float16)
    np.testing.assert_allclose(
        tracer.compile(lambda x: exp(x) / (1 + exp(x)))(x), np.exp(-12), 1e-2
    )
