"""A product with a boolean, or with a cast of one, is a mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import array, nan, sqrt

import tracer

modes = pytest.mark.parametrize("mode", [lambda fn: fn, jax.jit], ids=["eager", "jit"])

X = array([-1.0, 0, 4])
KEEP = np.array([False, False, True])


def cast(mask):
    return jnp.asarray(mask).astype(float)


def summed_by_scan(x, masks):
    return lax.scan(lambda total, row: (total + sqrt(row[0]) * row[1], None), 0.0, (x, masks))[0]


def closed_over(around):
    def fn(x):
        mask = cast(x > 0)
        return around(lambda y: sqrt(y) * mask)(x)

    return fn


def carried(x):
    def step(carry, _):
        total, mask = carry
        return (total + sqrt(x) * mask / 2, mask * (x > -5)), None

    return lax.scan(step, (jnp.zeros(3), cast(x > 0)), length=2)[0][0]


MASKED = {
    "comparison": lambda x: sqrt(x) * (x > 0),
    "on the left": lambda x: (x > 0) * sqrt(x),
    "numpy": lambda x: KEEP * sqrt(x),
    "concrete": lambda x: sqrt(x) * jnp.asarray(KEEP),
    "cast": lambda x: sqrt(x) * cast(x > 0),
    "through integers": lambda x: sqrt(x) * (x > 0).astype(np.int8).astype(np.float16),
    "new axis": lambda x: sqrt(x)[:, None] * jnp.full((3, 2), 0.5) * cast(KEEP)[:, None],
    "moved": lambda x: sqrt(x) * jnp.tile(cast(KEEP), 2).reshape(2, 3).T[::-1, 1][::-1],
    "taken": lambda x: sqrt(x) * jnp.take(cast(KEEP), array([1, 0, 2])),
    "two masks": lambda x: sqrt(x) * (cast(x >= 0) * cast(x != 0)),
    "one-hot": lambda x: sqrt(x) * jax.nn.one_hot(2, 3),
    "held": lambda x: sqrt(x) * lax.stop_gradient(cast(x > 0)),
    "scalars": lambda x: sum(sqrt(each) * (each > 0) for each in x),
    "scalar casts": lambda x: sum(sqrt(each) * cast(each > 0) for each in x),
    "python booleans": lambda x: sum(sqrt(x[at]) * keep for at, keep in enumerate(KEEP.tolist())),
    "dot": lambda x: cast(KEEP) @ sqrt(x),
    "weights": lambda x: jnp.average(sqrt(x), weights=x > 0),
    "used afterwards": lambda x: sqrt((sqrt(x) * (x > 0)).sum() ** 2),
    "compared afterwards": lambda x: sqrt(x) * ((sqrt(x) * cast(x > 0)).sum() * x > 0),
    "compared after a call": lambda x: (
        sqrt(x) * ((sqrt(x) * (mask := jax.jit(lambda y: cast(y > 0))(x))).sum() * mask > 0)
    ),
    "held after a call": lambda x: sqrt(x) * lax.stop_gradient(jax.jit(lambda y: cast(y > 0))(x)),
    "plain data": lambda x: sqrt(x) * KEEP + (array([[nan, nan, 0]] * 2) * cast(KEEP)).sum(0),
    "into a call": lambda x: jax.jit(lambda y, mask: sqrt(y) * mask)(x, cast(x > 0)),
    "out of a call": lambda x: sqrt(x) * jax.jit(lambda y: cast(y > 0))(x),
    "out of a branch": lambda x: sqrt(x) * lax.cond(x[0] < 0, cast, lambda m: cast(~m), KEEP),
    "closed over by jit": closed_over(jax.jit),
    "closed over by remat": closed_over(jax.checkpoint),
    "closed over by a branch": closed_over(lambda fn: lambda x: lax.cond(x[0] < 0, fn, jnp.sin, x)),
    "scanned": lambda x: summed_by_scan(x, cast(KEEP)),
    "carried": carried,
    "mapped": jax.vmap(lambda x: sqrt(x) * (x > 0)),
}


@modes
@pytest.mark.parametrize("name", MASKED)
def test_a_boolean_factor_drops_elements(name, mode):
    value, gradient = mode(tracer.value_and_grad(lambda x: jnp.sum(MASKED[name](x))))(X)
    np.testing.assert_allclose(gradient, [0, 0, 0.25], rtol=1e-6)
    np.testing.assert_allclose(value, 2, rtol=1e-6)


def scaled_at_each_step(x):
    def step(carry, _):
        total, weights = carry
        return (total + sqrt(x) * weights, weights * 3), None

    return lax.scan(step, (jnp.zeros(3), cast(KEEP)), length=2)[0][0] / 4


NOT_MASKED = {
    "floats": lambda x: sqrt(x) * array([0, 0, 1.0]),
    "scaled": lambda x: sqrt(x) * (cast(KEEP) * 2) / 2,
    "scaled in a loop": scaled_at_each_step,
}


@modes
@pytest.mark.parametrize("name", NOT_MASKED)
def test_other_zeros_drop_nothing(name, mode):
    gradient = mode(tracer.grad(lambda x: NOT_MASKED[name](x).sum()))(X)
    np.testing.assert_allclose(gradient, [nan, nan, 0.25])


@modes
def test_a_gate_with_a_custom_derivative_keeps_its_gradient(mode):
    gate = jax.custom_jvp(lambda y: cast(y > 0))
    gate.defjvp(lambda ys, ts: (gate(*ys), ts[0]))
    assert mode(tracer.grad(lambda y, x: x * gate(y)))(-1.0, 3.0) == 3


@modes
def test_the_nan_that_an_index_fills_in_stays(mode):
    value, _ = mode(tracer.value_and_grad(lambda x: x * jnp.take(cast(KEEP), array(7))))(1.0)
    assert np.isnan(value)


def test_a_mask_in_a_while_loop():
    def total(x):
        mask = cast(x > 0)
        return lax.while_loop(lambda y: y < 1, lambda y: y + (sqrt(x) * mask).sum(), 0.0)

    np.testing.assert_array_equal(jax.jacfwd(tracer.differentiable(total))(X), [0, 0, 0.25])


def test_a_mask_in_a_shard_map():
    mesh = jax.make_mesh((1,), ("x",))
    masked = jax.shard_map(lambda x, mask: sqrt(x) * mask, out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("x"))
        gradient = jax.jit(tracer.grad(lambda x: masked(x, cast(x > 0)).sum()))(x)
    np.testing.assert_array_equal(gradient, [0, 0, 0.25])


def test_second_derivatives():
    second = tracer.grad(tracer.grad(lambda x: x * jnp.log(x) * (x > 0)))
    np.testing.assert_allclose([second(x) for x in X], [0, 0, 0.25])


@pytest.mark.parametrize("name", ["comparison", "new axis", "scanned"])
def test_the_checkers_agree(name):
    def loss(x):
        return jnp.sum(MASKED[name](x))

    assert tracer.find_nan(loss, X) is None
    tracer.check_gradients(loss, array([-1.0, -2, 4]))


def test_find_nan_still_reports_what_the_mask_keeps():
    assert tracer.find_nan(lambda x: (sqrt(x) * (x < 1)).sum(), X).op == "sqrt"
