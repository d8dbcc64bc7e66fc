"""Where a function is locally flat its gradient is zero, and a NaN that matters still shows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import logsumexp, relu
from jax.numpy import array, exp, inf, log, logaddexp, maximum, minimum, nan, sqrt, where

import tracer
from tests.ir.settings import PRESENT, switched_on
from tests.support import assert_same, normal, seeds

EYE = np.eye(2, dtype=np.float32)


def summed(fn):
    return lambda *args: jnp.sum(fn(*args))


def root_of_clamped(x):
    return sqrt(maximum(x, 0))


def floored_in_loop(x):
    return lax.scan(lambda c, row: (c + maximum(row @ EYE, 1), None), jnp.zeros(2), sqrt(x))[0]


FLAT = {
    "root of a maximum": (root_of_clamped, [-1e-6, 4], [0, 0.25]),
    "root of a minimum": (lambda x: sqrt(-minimum(x, 0)), [1.0, -4], [0, -0.25]),
    "root of a clip": (lambda x: sqrt(jnp.clip(x, 0, 9)), [-1.0, 4, 10], [0, 0.25, 0]),
    "root after a layer": (lambda x: root_of_clamped(x @ EYE), [-1.0, 4], [0, 0.25]),
    "floored log": (lambda x: maximum(log(x), -100), [0.0, 4], [0, 0.25]),
    "capped overflow": (lambda x: minimum(exp(x @ EYE), 2), [100.0, 0], [0, 1]),
    "clamp": (lambda x: lax.clamp(1.0, sqrt(x), 3.0), [0.0, 4], [0, 0.25]),
    "bounds": (lambda x: lax.clamp(sqrt(x[0]), array([1.0, 3]), sqrt(x[1])), [0.0, 4], [0, 0.25]),
    "relu": (lambda x: relu(log(x)), [0.0, 4], [0, 0.25]),
    "relu under vmap": (jax.vmap(lambda x: relu(log(x))), [0.0, 4], [0, 0.25]),
    "relu6": (lambda x: jax.nn.relu6(1 / x), [0.0, 1], [0, -1]),
    "largest": (lambda x: sqrt(x).max(), [0.0, 4, 4], [0, 0.125, 0.125]),
    "smallest": (lambda x: (1 / x).min(), [0.0, 2], [0, -0.25]),
    "root of the largest": (lambda x: sqrt(x.max()), [-1.0, 0], [0, inf]),
    "broadcast": (lambda x: sqrt(maximum(x, array([5.0, 0])) - array([5, 0])), 4.0, 0.25),
    "infinite data": (lambda w: (w * array([-inf, 2])).max(), 1.0, 2),
    "through a layer": (
        lambda x: relu(sqrt(x) @ EYE - 1),
        [[0.0, 0], [4, 4]],
        [[0, 0], [0.25] * 2],
    ),
    "hinge on a wide network": (
        lambda x: relu(relu(sqrt(x) @ jnp.ones((2, 32))) @ jnp.ones(32) - 1),
        [[0.0, 0], [4, 4]],
        [[0, 0], [8, 8]],
    ),
    "largest of a wide layer": (
        lambda x: maximum((sqrt(x) @ jnp.ones((2, 32))).mean(1), 1),
        [[0.0, 0], [4, 4]],
        [[0, 0], [0.25] * 2],
    ),
    "root in a wide layer": (lambda x: relu(sqrt(x @ jnp.eye(2, 32)) - 1), [0.0, 4], [0, 0.25]),
    "into a loop": (floored_in_loop, [[0.0, 0], [4, 4]], [[0, 0], [0.25, 0.25]]),
    "checkpoint": (jax.checkpoint(root_of_clamped), [-1.0, 4], [0, 0.25]),
    "std": (jnp.std, [1.0, 1], [0, 0]),
    "std of rows": (lambda x: x.std(1), [[1.0, 1], [0, 2]], [[0, 0], [-0.5, 0.5]]),
    "sample std": (lambda x: x.std(ddof=1, keepdims=True), [1.0, 1], [0, 0]),
    "std of some": (lambda x: x.std(where=array([True, True, False])), [1.0, 1, 5], [0, 0, 0]),
    "half std": (lambda x: x.astype(jnp.bfloat16).std(), [1.0, 1], [0, 0]),
    "nanstd": (jnp.nanstd, [1.0, 1, nan], [0, 0, 0]),
    "empty sum": (lambda x: exp(logsumexp(x, 1)), [[-inf, -inf], [0, 0]], [[0, 0], [1, 1]]),
    "empty pair": (lambda x: exp(logaddexp(x[0], x[1])), [-inf, -inf], [0, 0]),
    "fixed weights": (lambda x: exp(log(exp(x) @ array([[0.0, 1], [0, 2]]))), [0.0, 0], [1, 2]),
    "base two": (lambda x: 2 ** jnp.logaddexp2(*x), [[-inf, 0], [-inf, 0]], [[0, np.log(2)]] * 2),
    "a pair of infinities": (lambda x: exp(-logaddexp(x + inf, x + inf)) + x, 1.0, 1),
    "pairs under vmap": (
        lambda x: exp(jax.vmap(logaddexp)(x, array([-inf, 0]))),
        [[-inf, 0], [0, 0]],
        [[0, 1], [1, 1]],
    ),
    "log2": (lambda x: 2 ** jnp.log2((2**x).sum(1)), [[-inf], [0]], [[0], [np.log(2)]]),
    "Python's sum": (lambda x: exp(log(sum(map(exp, x.T)))), [[-inf], [0]], [[0], [1]]),
    "segments": (
        lambda x: exp(log(jax.ops.segment_sum(exp(x)[::-1], array([0, 1]), 3))),
        [-inf, 0],
        [0, 1],
    ),
    "saturated sigmoid": (
        lambda x: maximum(log(2 * jax.nn.sigmoid(x @ EYE)), -50),
        [-200.0, 0],
        [0, 0.5],
    ),
    "infinite data after a layer": (
        lambda x: jnp.min((x @ EYE - array([inf, 1])) ** 2),
        [0.0, 2],
        [0, 2],
    ),
    "large empty sum": (lambda x: exp(log(exp(jnp.full((512, 2048), -inf) + x).sum(1))), 1.0, 0),
}
# Nothing here is flat, so that a zero would be wrong.
STEEP = {
    "tie": (root_of_clamped, [0.0], [inf]),
    "relu at its kink": (lambda x: relu(sqrt(x)) ** 2, [0.0], [nan]),
    "NaN never loses": (lambda x: maximum(sqrt(x), 1), [-1.0], [nan]),
    "nothing loses to NaN": (lambda x: sqrt(maximum(x, nan)), [1.0], [nan]),
    "NaN as the largest": (lambda x: sqrt(x).max(), [-1.0], [nan]),
    "loser with another use": (lambda x: maximum(y := sqrt(x), 1) + y, [0.0], [inf]),
    "std of NaN": (jnp.std, [nan, 1], [nan, nan]),
    "root of a quotient": (lambda x: sqrt(x / 2), [0.0], [inf]),
    "infinite loss": (logsumexp, [-inf, -inf], [nan, nan]),
    "scaled infinite loss": (lambda x: 1e-30 * logaddexp(*x), [-inf, -inf], [nan, nan]),
    "NaN in a sum": (lambda x: exp(logsumexp(x)), [-inf, nan], [nan, nan]),
    "probabilities of zero": (lambda p: exp(logsumexp(log(p))), [0.0, 0], [nan, nan]),
    "a pair of them": (lambda p: exp(logaddexp(*log(p))), [0.0, 0], [nan, nan]),
    "weights of zero": (lambda w: exp(log(exp(jnp.zeros(2)) @ w)), [0.0, 0], [nan, nan]),
    "cancelling terms": (lambda x: exp(log(exp(x) @ array([1.0, -1]))), [0.0, 0], [nan, nan]),
}
CASES = FLAT | STEEP


@pytest.mark.parametrize("name", CASES)
def test_right_values(name):
    fn, x, expected = CASES[name]
    found = jax.jit(tracer.grad(summed(fn)))(array(x))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["relu6", "fixed weights", "weights of zero", "empty sum", "std"])
def test_right_values_eagerly_and_compiled_under_coming_defaults(name):
    fn, x, expected = CASES[name]
    np.testing.assert_allclose(tracer.grad(summed(fn))(array(x)), expected, rtol=1e-6)
    with switched_on(PRESENT):
        found = tracer.compile(tracer.grad(summed(fn)))(array(x))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "ties", "expected"),
    [
        (lambda x: sqrt(maximum(0, x)), "first", [0, 0, 0.25]),
        (root_of_clamped, "first", [0, inf, 0.25]),
        (root_of_clamped, "all", [0, inf, 0.25]),
        (lambda x: maximum(1, sqrt(x)), "first", [nan, 0, 0.25]),
        (lambda x: sqrt(maximum(x, nan)), "all", [nan, nan, nan]),
        (lambda x: sqrt(x + 1).max(), "all", [0, 0, 0.5 / 5**0.5]),
    ],
)
def test_what_a_tie_rule_gives_nothing_is_dropped(fn, ties, expected):
    x, ours = array([-1.0, 0, 4]), tracer.differentiable(fn, ties=ties)
    np.testing.assert_allclose(jax.jit(jax.grad(summed(ours)))(x), expected, rtol=1e-6)
    batched = jax.jit(jax.grad(summed(jax.vmap(ours, 1))))(jnp.stack([x, x], 1))
    np.testing.assert_allclose(batched[:, 1], expected, rtol=1e-6)


def test_a_rule_for_max_still_reaches_the_loser():
    rules = {"max": tracer.gradients.straight_through}
    assert tracer.grad(lambda x: maximum(sqrt(x), 3), gradients=rules)(4.0) == 0.25


def shifted_by_hand(x):
    largest = where(jnp.isfinite(x.max(0)), x.max(0), 0)
    return largest + log(exp(x - largest).sum(0))


TOTALS = {
    "logsumexp": lambda x: logsumexp(x, 0),
    "weighted": lambda x: jax.scipy.special.logsumexp(x, 0, b=jnp.full(x.shape, 0.5)),
    "some terms": lambda x: logsumexp(x, 0, where=jnp.ones(x.shape, bool)),
    "logaddexp": lambda x: functools.reduce(logaddexp, x),
    "ufunc": lambda x: logaddexp.reduce(x, 0),
    "unshifted": lambda x: log(exp(x).sum(0)),
    "pairs by hand": lambda x: functools.reduce(lambda a, b: log(exp(a) + exp(b)), x),
    "shifted by hand": shifted_by_hand,
    "matmul": lambda x: log(jnp.ones(len(x)) @ exp(x)),
}


def chain(total, floor):
    """A left-to-right hidden Markov model, whose later states cannot be reached at first."""
    allowed = np.eye(4, dtype=bool) | np.eye(4, k=1, dtype=bool)

    def likelihood(scores):
        def step(alpha, score):
            return total(alpha[:, None] + where(allowed, -0.7, floor)) + score, None

        return total(lax.scan(step, array([0, floor, floor, floor]) + scores[0], scores[1:])[0])

    return likelihood


@pytest.mark.slow
@pytest.mark.parametrize("name", TOTALS)
def test_unreachable_states(name):
    scores = normal(2, 5, 4)
    ours, floored = (summed(jax.vmap(chain(TOTALS[name], floor))) for floor in (-inf, -30.0))
    assert_same(jax.jit(tracer.grad(ours))(scores), jax.jit(jax.grad(floored))(scores), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "derivative"),
    [
        ("logaddexp", jax.jacfwd),
        ("logaddexp", jax.hessian),
        ("logsumexp", jax.hessian),
        ("matmul", lambda fn: jax.jacrev(jax.grad(fn))),
    ],
)
def test_unreachable_states_in_other_modes(name, derivative):
    ours, scores = tracer.differentiable(chain(TOTALS[name], -inf)), normal(4, 4)
    expected = jax.jit(derivative(chain(TOTALS[name], -30.0)))(scores)
    np.testing.assert_allclose(jax.jit(derivative(ours))(scores), expected, atol=1e-5)


def test_a_weight_of_zero_is_harmless_until_it_is_differentiated():
    def loss(x, weights):
        return exp(log(exp(x) @ weights))

    both, zeros = tracer.value_and_grad(loss), jnp.zeros(2)
    np.testing.assert_array_equal(jax.jit(both)(zeros, zeros)[1], [0, 0])
    for part in (0, 1):
        outer = jax.jit(jax.grad(lambda weights, at=part: both(zeros, weights)[at].sum()))
        assert np.isnan(outer(zeros)).all()


@pytest.mark.parametrize("name", ["relu", "fixed weights"])
def test_inside_shard_map(name):
    fn, x, expected = FLAT[name]
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    np.testing.assert_allclose(jax.jit(tracer.grad(summed(mapped)))(array(x)), expected)


PAIRWISE = {
    "logaddexp": logaddexp,
    "logaddexp2": jnp.logaddexp2,
    "maximum": lambda a, b: maximum(sqrt(a), b),
    "clip": lambda a, b: relu(log(a)).clip(0.1, b),
    "weighted": lambda a, b: logsumexp(a, -1, b=b, keepdims=True),
    "product": lambda a, b: log(exp(a) * b),
}


@pytest.mark.parametrize("name", PAIRWISE)
def test_operands_that_vmap_or_shard_map_lines_up_keep_the_gradient_of_jax(name):
    fn, mesh = PAIRWISE[name], jax.sharding.Mesh(jax.devices()[:2], ("data",))
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}

    def loss(a, b):
        results = [
            jax.vmap(fn, (0, 1))(a, b),
            jax.vmap(fn, (1, None))(a, b[0]),
            jax.vmap(lambda row, one: fn(row, one[None]))(a, b[0]),
            jax.shard_map(fn, mesh=mesh, **specs)(a, b[0]),
        ]
        return sum(jnp.square(each).sum() for each in results)

    args = exp(normal(4, 4)), exp(normal(4, 4, seed=1))
    found, expected = (jax.jit(grad(loss, (0, 1)))(*args) for grad in (tracer.grad, jax.grad))
    assert_same(found, expected, rtol=1e-5)


def test_an_empty_sum_that_is_known_while_compiling():
    gradient = tracer.grad(lambda x: logaddexp(logaddexp(x[0] - inf, x[1] - inf), x[2] * x[1]))
    np.testing.assert_allclose(jax.jit(lambda: gradient(array([1.0, 2, 3])))(), [0, 3, 2])


def test_learnt_transitions_that_a_scan_closes_over():
    allowed = np.eye(4, dtype=bool) | np.eye(4, k=1, dtype=bool)

    def likelihood(logits, scores, floor):
        moves = jax.nn.softmax(where(allowed, logits, floor))
        first = array([0, floor, floor, floor])
        return logsumexp(lax.scan(lambda a, s: (log(exp(a) @ moves) + s, None), first, scores)[0])

    args = normal(4, 4), normal(5, 4)
    found = jax.jit(lambda *x: tracer.grad(likelihood, (0, 1))(*x, -inf))(*args)
    assert_same(found, jax.jit(jax.grad(likelihood, (0, 1)))(*args, -30.0), rtol=1e-4)


def test_a_pullback_stays_linear():
    fn = tracer.differentiable(lambda x: exp(logsumexp(x, 1)))
    result, pull_back = jax.vjp(fn, array([[-inf, -inf], [0, 0]]))
    (pushed,) = jax.linear_transpose(pull_back, result)((jnp.ones((2, 2)),))
    np.testing.assert_allclose(pushed, [0, 2], rtol=1e-6)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd, tracer.grad])
def test_second_derivatives(outer):
    def second(fn, x):
        return jax.jit(jax.vmap(outer(tracer.grad(fn))))(array(x))

    np.testing.assert_allclose(second(root_of_clamped, [-1.0, 4]), [0, -1 / 32])
    np.testing.assert_allclose(second(lambda x: relu(log(x)), [0.0, 4]), [0, -1 / 16])
    assert np.isnan(second(lambda x: jnp.std(array([x, 1])) ** 2, [1.0]))


@pytest.mark.slow
def test_the_checkers_agree():
    for name in ("empty sum", "root of a maximum"):
        fn, x, _ = FLAT[name]
        assert tracer.find_nan(fn, array(x)) is None
        tracer.check_gradients(fn, array(x))
    assert tracer.find_nan(jnp.std, jnp.ones(2)) is None
    found = tracer.find_nan(root_of_clamped, array([-1.0, 0]))
    assert (found.op, found.backward) == ("sqrt", True)
    found = tracer.find_nan(lambda p: exp(logsumexp(log(p))), jnp.zeros(2))
    assert (found.op, found.backward) == ("log", True)


@pytest.mark.parametrize("activation", [relu, lambda x: maximum(x, 0), lambda x: x.clip(0, 6)])
def test_an_ordinary_network_gains_no_operation(activation):
    def loss(w, x):
        for _ in range(2):
            x = jax.nn.softmax(x @ x.T) @ x @ w
            x = activation(w[0] * jax.nn.standardize(x))
        return optax.softmax_cross_entropy(x @ w, jnp.eye(4)).mean()

    def counts(grad):
        text = jax.jit(grad(loss)).lower(normal(4, 4), normal(4, 4)).compile().as_text()
        return [text.count(f" {op}(") for op in ("select", "compare", "reduce")]

    assert all(a <= b for a, b in zip(counts(tracer.grad), counts(jax.grad), strict=True))


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: relu(relu(sqrt(x * w[0]) @ w) @ w),
        lambda w, x: minimum(exp((jnp.tanh(x @ w) @ w).sum(1)), 2),
    ],
    ids=["wide layers behind a root", "a capped ratio"],
)
def test_a_mask_stays_out_of_the_layers_in_which_it_mends_nothing(layer):
    def large_selects(grad):
        text = jax.jit(grad(summed(layer))).lower(normal(16, 16), normal(4, 16)).as_text()
        return sum("select" in line and "4x16xf32" in line for line in text.splitlines())

    assert large_selects(tracer.grad) == large_selects(jax.grad)


# Each with a twin that is written with `where`. Both take positive values and give some that lose.
CONTESTS = [
    (lambda y: maximum(y, 0.5), lambda y: where(y < 0.5, 0.5, y)),
    (lambda y: jnp.clip(y, 0.5, 1.5), lambda y: where(y < 0.5, 0.5, where(y > 1.5, 1.5, y))),
    (lambda y: relu(y - 0.5), lambda y: where(y < 0.5, 0, y - 0.5)),
    (lambda y: y.max(-1, keepdims=True), lambda y: jnp.sort(y)[..., -1:]),
]
AROUND = [
    lambda fn: fn,
    jax.vmap,
    jax.checkpoint,
    lambda fn: lambda y: lax.map(fn, y),
    lambda fn: lambda y: lax.cond(y[0, 0] >= 0, fn, lambda z: 2 * fn(z), y),
]


@pytest.mark.parametrize("seed", seeds(6))
def test_a_random_contest_agrees_with_its_twin(seed):
    random = np.random.default_rng(seed)
    contests = CONTESTS[random.integers(len(CONTESTS))]
    inner, outer = (AROUND[at] for at in random.integers(len(AROUND), size=2))
    x = np.abs(normal(4, 3, seed=seed)) * (np.arange(3) != random.integers(3))

    def gradient(contest):
        return jax.jit(tracer.grad(summed(lambda x: outer(contest)(inner(sqrt)(x)) ** 2)))(x)

    found, expected = map(gradient, contests)
    assert np.isfinite(expected).all()
    assert_same(found, expected, rtol=1e-5)


@pytest.mark.parametrize("mode", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("body", [jax.nn.relu, jax.nn.relu.fun, jax.nn.relu6.fun])
def test_a_users_derivative_for_jaxs_relu_is_kept(mode, body):
    x = jnp.array([-1.0, 0.5, 2.0])
    straight = jax.custom_jvp(body)
    straight.defjvps(lambda tangent, output, x: tangent)
    for fn in (straight, jax.nn.relu, straight, jax.nn.relu):
        for loss in (lambda x, fn=fn: fn(x).sum(), lambda x, fn=fn: fn(jnp.cbrt(x)).sum()):
            np.testing.assert_allclose(mode(tracer.grad(loss))(x), jax.grad(loss)(x), rtol=1e-6)


def test_a_users_derivative_for_jaxs_logaddexp_is_kept():
    summed = jax.custom_jvp(jnp.logaddexp)
    summed.defjvp(lambda operands, tangents: (summed(*operands), 5 * sum(tangents)))
    assert tracer.grad(summed, (0, 1))(1.0, 2.0) == (5, 5)
