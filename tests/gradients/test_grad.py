"""`tracer.grad` is a drop-in for `jax.grad`, and has options of its own."""

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.numpy import array, nan, sqrt, where

import tracer
from tests.support import assert_same, fired, max_pool, normal

xent = optax.softmax_cross_entropy_with_integer_labels
modes = pytest.mark.parametrize("mode", [lambda fn: fn, tracer.compile], ids=["eager", "compile"])


def complex_normal(*shape, seed=0):
    return normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)


def pulled_back(fn, cotangent, *args):
    return jax.vjp(tracer.differentiable(fn), *args)[1](cotangent)


def test_add_exp_and_relu_under_a_non_unit_cotangent():
    x, y, g = normal(2, 3), normal(3, seed=1), normal(2, 3, seed=2)
    assert_same(pulled_back(jnp.add, g, x, y), (g, g.sum(0)), rtol=1e-6)
    assert_same(pulled_back(jnp.exp, g, x), (g * jnp.exp(x),), rtol=1e-6)
    assert_same(pulled_back(jax.nn.relu, g, x), (g * (x > 0),))


@pytest.mark.parametrize("draw", [normal, complex_normal])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_matmul_in_every_transposition(draw, flip_a, flip_b):
    a, b, g = draw(2, 3), draw(3, 4, seed=1), draw(2, 4, seed=2)

    def stored(x, y):
        return x.T if flip_a else x, y.T if flip_b else y

    def loss(x, y):
        product = lax.dot_general(x, y, (([int(not flip_a)], [int(flip_b)]), ([], [])))
        return (g.conj() * product).real.sum()

    found = tracer.grad(loss, (0, 1), conjugate=True)(*stored(a, b))
    assert_same(found, stored(g @ b.conj().T, a.conj().T @ g), rtol=1e-5)
    tracer.check_gradients(loss, *stored(a, b))


def test_cross_entropy_under_a_non_unit_cotangent():
    logits, labels, g = normal(3, 4), array([1, 3, 0]), array([2.0, -1, 0.5])
    expected = g[:, None] * (jax.nn.softmax(logits) - jax.nn.one_hot(labels, 4))
    assert_same(pulled_back(lambda z: xent(z, labels), g, logits), (expected,), rtol=1e-6)


@modes
def test_a_small_network(mode):
    def loss(w1, w2, x, labels):
        losses = xent(jax.nn.relu(x @ w1) @ w2, labels)
        return losses.sum(), losses

    weights = array([[-1, 10], [0.5, 1]]), array([[0.1, 0.2], [0.3, -0.5]])
    step = mode(tracer.grad(loss, (0, 1), has_aux=True))
    (dw1, dw2), losses = step(*weights, array([[1.0, 2], [3, 4]]), array([1, 1]))
    np.testing.assert_allclose(losses, [9.6, 27.2], atol=1e-3)
    np.testing.assert_allclose(dw1, [[0, 3.2], [0, 4.8]], atol=1e-3)
    np.testing.assert_allclose(dw2, [[0, 0], [46, -46]], atol=1e-3)


def test_complex_conventions():
    def power(z):
        return (z * z.conj()).real

    assert tracer.grad(power)(1 + 2j) == 2 - 4j
    assert tracer.grad(power, conjugate=True)(1 + 2j) == 2 + 4j
    assert tracer.grad(jnp.square, holomorphic=True)(1 + 2j) == 2 + 4j


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

LIKE_JAX = {
    "pytrees": lambda grad: grad(lambda p, k=1: k * p["a"] @ p["b"][0])(
        {"a": normal(3), "b": [normal(3, seed=1), 2.0]}, k=3
    ),
    "argnums": lambda grad: grad(lambda x, n, y: x**n * y, (-1, 0))(2.0, 3, 5.0),
    "aux": lambda grad: grad(lambda x: (x * x, {"x": x, "n": array(3)}), has_aux=True)(2.0),
    "identity": lambda grad: grad(lambda x: x)(2.0),
    "constant": lambda grad: grad(lambda x: 1.0)(2.0),
    "bfloat16": lambda grad: grad(lambda x: where(x > 0, x * x, x).sum())(
        normal(4, dtype=jnp.bfloat16)
    ),
    "empty": lambda grad: grad(lambda x: where(x > 0, x * x, x)[::2].sum())(normal(0, 3)),
    "stop_gradient": lambda grad: grad(lambda x: x * lax.stop_gradient(x))(2.0),
    "custom_vjp": lambda grad: grad(lambda x: where(x > 0, halved_gradient(x) ** 2, 0))(2.0),
    "closure": lambda grad: grad(lambda x: x * grad(lambda y: x * y * y)(x))(2.0),
    "vmap": lambda grad: jax.vmap(grad(lambda w, x: where(x > 0, w * x, w)), (None, 0))(
        2.0, normal(4)
    ),
    "named axis": lambda grad: jax.vmap(grad(lambda x: lax.psum(x * x, "i")), axis_name="i")(
        normal(4)
    ),
    "hessian": lambda grad: jax.jacfwd(grad(lambda x: jax.nn.logsumexp(x[1:])))(normal(3)),
    "ties": lambda grad: grad(lambda x: x.max() + jnp.maximum(x, 1).sum())(jnp.ones(3)),
    "random": lambda grad: grad(lambda x, k: where(jax.random.bernoulli(k, 0.5, (8,)), x, 0).sum())(
        normal(8), jax.random.key(0)
    ),
    "fori_loop": lambda grad: grad(lambda x: lax.fori_loop(0, 3, lambda i, y: jnp.sin(y) * i, x))(
        2.0
    ),
    "linalg": lambda grad: grad(
        lambda a: (
            jnp.linalg.eigh(a @ a.T)[0][-1] + jnp.linalg.slogdet(a)[1] + jnp.linalg.inv(a)[0, 1]
        )
    )(normal(3, 3)),
}


@modes
@pytest.mark.parametrize("name", LIKE_JAX)
def test_agrees_with_jax(name, mode):
    ours, theirs = (mode(lambda g=g: LIKE_JAX[name](g))() for g in (tracer.grad, jax.grad))
    assert_same(ours, theirs, rtol=1e-5)


def test_eager_calls_may_branch_on_values():
    def piecewise(x, y):
        while x > 2:
            x = x / 2
        return where(jnp.isnan(y), 0, x * y).sum() if x > 0 else -x

    gradient = tracer.grad(piecewise)
    found = [gradient(x, array([3, nan])) for x in (1.0, 8.0, -1.0, 1.5, 7.0)]
    np.testing.assert_array_equal(found, [3, 0.75, -1, 3, 0.75])


def test_repeated_eager_calls_see_what_changed():
    scale = [np.float32(1)]
    gradient = tracer.grad(lambda x: lax.scan(lambda c, _: (c * scale[0], None), x, length=2)[0])
    for factor in (1, 2, 2, 3):
        scale[0] = np.float32(factor)
        assert gradient(1.0) == factor**2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda grad: grad(jnp.sin)(normal(3)),
        lambda grad: grad(jnp.sin)(1),
        lambda grad: grad(jnp.sin, 1)(1.0),
        lambda grad: grad(lambda x: x @ x.T @ x.T)(normal(2, 3)),
        lambda grad: grad(lambda x: lax.while_loop(lambda y: y < 9, jnp.square, x))(2.0),
        lambda grad: grad(3),
    ],
)
def test_mistakes_give_the_errors_of_jax(mistake):
    with pytest.raises((TypeError, ValueError)) as expected:
        mistake(jax.grad)
    with pytest.raises(expected.type) as found:
        mistake(tracer.grad)
    assert str(found.value)[:60] == str(expected.value)[:60]


@modes
@pytest.mark.parametrize("order", [1, 2])
def test_effects_run_once(mode, order):
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, x)
        return where(x > 0, sqrt(x), 0)

    for _ in range(order):
        fn = tracer.grad(fn)
    assert mode(fn)(-1.0) == 0
    jax.effects_barrier()
    assert seen == [-1.0]


@modes
def test_refs_work_without_masks_and_say_so(mode):
    def fn(x):
        ref = jax.new_ref(x)
        ref[...] *= x
        return ref[...]

    with pytest.warns(tracer.PassSkippedWarning, match="refs"):
        assert mode(tracer.grad(fn))(3.0) == 6


X_WITH_GAPS = array([[1, 2], [nan, nan], [3, 4]])
PRESENT = array([True, False, True])


@modes
def test_flax_with_missing_rows(mode):
    model = nn.Sequential([nn.Dense(4), nn.LayerNorm(), nn.gelu, nn.Dense(1)])
    params = model.init(jax.random.key(0), X_WITH_GAPS)
    found = mode(tracer.grad(lambda p: model.apply(p, X_WITH_GAPS)[:, 0].mean(where=PRESENT)))
    expected = jax.grad(lambda p: model.apply(p, X_WITH_GAPS[PRESENT]).mean())
    assert_same(found(params), expected(params), rtol=1e-4)


@pytest.mark.parametrize("mode", [lambda fn: fn, eqx.filter_jit], ids=["eager", "jit"])
def test_equinox_with_missing_rows(mode):
    model = eqx.nn.MLP(2, "scalar", 4, 2, jnp.tanh, key=jax.random.key(0))
    loss = tracer.differentiable(lambda m: jax.vmap(m)(X_WITH_GAPS).mean(where=PRESENT))
    expected = eqx.filter_grad(lambda m: jax.vmap(m)(X_WITH_GAPS[PRESENT]).mean())(model)
    assert_same(mode(eqx.filter_grad(loss))(model), expected, rtol=1e-5)


@pytest.mark.slow
def test_diffrax():
    def loss(rate):
        term, saved = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.SaveAt(ts=[0.5, 1])
        found = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, 1.0, saveat=saved).ys
        return jnp.nansum((found - array([nan, 0.3])) ** 2)

    expected = 2 * (np.exp(-2) - 0.3) * -np.exp(-2)
    assert tracer.compile(tracer.grad(loss))(2.0) == pytest.approx(expected, rel=0.05)


def test_speed_ups_survive():
    def step(table, ids):
        return table - tracer.grad(lambda t: where(ids > 0, jnp.tanh(t[ids]).sum(1), 0).sum())(
            table
        )

    compiled = tracer.compile(step, donate_argnums=0)
    assert fired(compiled, normal(10_000, 8), array([0, 5, 5])) == ["sparse_update"]
    tracer.verify(compiled, normal(10_000, 8), array([0, 5, 5]))
    pooled = tracer.grad(lambda x: max_pool(x)[1:].sum())
    assert fired(pooled, normal(8, 8)) == ["max_pool_gradient"]


TIED = array([[1.0, 3, 3], [3, 0, 3]])


@modes
@pytest.mark.parametrize(("reduce", "sign"), [(jnp.max, 1), (jnp.min, -1)])
@pytest.mark.parametrize(
    ("ties", "axis", "expected"),
    [
        ("split", None, [[0, 0.25, 0.25], [0.25, 0, 0.25]]),
        ("first", None, [[0, 1, 0], [0, 0, 0]]),
        ("first", (1, 0), [[0, 1, 0], [0, 0, 0]]),
        ("first", 0, [[0, 1, 1], [1, 0, 0]]),
        ("first", -1, [[0, 1, 0], [1, 0, 0]]),
        ("all", 0, [[0, 1, 1], [1, 0, 1]]),
    ],
)
def test_ties_in_reductions(mode, reduce, sign, ties, axis, expected):
    gradient = tracer.grad(lambda x: reduce(x, axis, keepdims=axis == 0).sum(), ties=ties)
    np.testing.assert_array_equal(mode(gradient)(sign * TIED), expected)


@pytest.mark.parametrize("pick", [jnp.maximum, jnp.minimum])
@pytest.mark.parametrize(
    ("ties", "expected"), [("split", (0.5, 1)), ("first", (1, 0)), ("all", (1, 2))]
)
def test_elementwise_ties(pick, ties, expected):
    a, b = tracer.grad(lambda a, b: pick(a, b).sum(), (0, 1), ties=ties)(jnp.ones(2), 1.0)
    assert (a[0], b) == expected


@pytest.mark.parametrize("ties", ["first", "all"])
def test_ties_change_nothing_that_is_smooth(ties):
    def smooth(x):
        pairs = jnp.hypot(*(x[:2] + 3)) + jax.scipy.special.betaln(*(x[1:] + 2))
        activations = jax.nn.softplus(x) + jax.nn.celu(x)
        return jax.nn.logsumexp(x) + activations.sum() + xent(x, array(1)) + pairs

    zeros = jnp.zeros(3)
    ours, theirs = jax.jit(tracer.grad(smooth, ties=ties)), jax.jit(jax.grad(smooth))
    assert_same(ours(zeros), theirs(zeros), rtol=1e-6)
    assert tracer.grad(jax.nn.celu, ties=ties)(0.0) == 1


def partly_used(params, x):
    return params["used"] * x + 0 * params["zero"] + lax.stop_gradient(params["held"])


PARAMS = {"used": 1.0, "zero": 1.0, "held": 1.0, "idle": [jnp.ones(2)]}


@modes
def test_unconnected_variables(mode):
    found = mode(tracer.grad(partly_used, unconnected="none"))(PARAMS, 2.0)
    assert found == {"used": 2, "zero": 0, "held": None, "idle": [None]}
    assert_same(mode(tracer.grad(partly_used))(PARAMS, 2.0)["idle"], [jnp.zeros(2)])
    with pytest.raises(ValueError, match=r"depend on params\['held'\], params\['idle'\]\[0\]"):
        mode(tracer.grad(partly_used, unconnected="error"))(PARAMS, 2.0)


@pytest.mark.parametrize("unconnected", ["none", "error"])
def test_integer_labels_need_no_gradient(unconnected):
    assert tracer.grad(xent, (0, 1), unconnected=unconnected)(normal(3), array(1))[1] is None


@pytest.mark.parametrize("option", ["ties", "unconnected"])
def test_an_unknown_setting_is_refused(option):
    with pytest.raises(ValueError, match=f"{option} must be .* not 'last'"):
        tracer.grad(jnp.sin, **{option: "last"})
