"""`check_gradients` and `find_nan`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import array, exp, inf, log, nan, sqrt, where

import tracer
from tests.support import max_pool, normal, seeds


def switched(a, b):
    return where(a > b, 2 * a, b - 1)


def test_no_false_alarm_on_random_values():
    for seed in seeds(100):
        a, b = np.random.default_rng(seed).random((2, 256), np.float32)
        tracer.check_gradients(switched, a, b)


@pytest.mark.parametrize(
    "fn", [switched, jnp.maximum, lambda a, b: jax.nn.relu(a - b), lambda a, b: max_pool(a - b)]
)
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5])
@pytest.mark.slow
def test_a_kink_within_the_nudge_is_no_failure(fn, gap):
    a = normal(4, 4)
    tracer.check_gradients(fn, a, normal(4, 4, seed=1).at[0].set(a[0] + gap))


@pytest.mark.parametrize("size", [1, 256, 20_000])
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_a_rule_that_is_one_percent_off_is_caught(size, scale):
    def fn(a, b):
        return switched(jnp.sin(a), b - 9)

    args = scale * normal(size), normal(size, seed=1)
    tracer.check_gradients(fn, *args, gradients={"sin": lambda g, y, x: g * jnp.cos(x)})
    with pytest.raises(AssertionError, match=r"of fn by args\[0\] is wrong"):
        tracer.check_gradients(fn, *args, gradients={"sin": lambda g, y, x: 1.01 * g * jnp.cos(x)})


def test_a_missing_conjugate_is_caught():
    z = normal(3) + 1j * normal(3, seed=1)
    tracer.check_gradients(lambda z: {"a": abs(exp(z)), "b": z * z.conj()}, z)
    with pytest.raises(AssertionError, match="is wrong"):
        tracer.check_gradients(exp, z, gradients={"exp": lambda g, y, z: g * y.conj()})


def test_the_check_takes_what_grad_takes():
    def fn(params, x, labels, *, depth):
        x = lax.scan(lambda x, _: (jnp.tanh(x @ params["w"]), None), x, length=depth)[0]
        return jnp.nansum(jax.nn.log_softmax(x)[jnp.arange(2), labels])

    x = normal(2, 3).at[1].set(nan)
    tracer.check_gradients(fn, {"w": normal(3, 3)}, x, array([0, 2]), argnums=0, depth=2)
    tracer.check_gradients(lambda x: x * x if x > 0 else -x, 2.0)
    assert jnp.ones(1).dtype == jnp.float32


def test_the_check_never_passes_in_silence():
    with pytest.raises(AssertionError, match="not finite"):
        tracer.check_gradients(sqrt, 0.0)
    with pytest.raises(ValueError, match="Nothing to check"):
        tracer.check_gradients(jnp.negative, array(1))
    with pytest.warns(UserWarning, match="not checked"):
        tracer.check_gradients(jax.nn.relu, 0.0)


def after_a_masked_one(x):
    masked = where(x > 0, sqrt(x), 0)
    return masked + log(x)  # here


def in_a_loop(x):
    def step(carry, _):
        return sqrt(carry) - 1.5, carry  # here

    return lax.scan(step, x, length=4)[1]


def in_a_while_loop(x):
    return lax.while_loop(lambda y: y < inf, lambda y: exp(y), x)  # here


def in_a_branch(x):
    divide = jax.jit(lambda y: 1 / y)  # here
    return jnp.sin(lax.cond(x[0] > 0, divide, log, x))


def in_the_gradient(x):
    root = sqrt(x)  # here
    return 2 * root


def in_the_gradient_of_a_loop(x):
    def step(total, each):
        return total + jnp.arccos(each), None  # here

    return lax.scan(step, 0.0, x)[0]


def after_a_deliberate_infinity(x):
    scores = x + where(x > 5, 0, -inf)
    return scores - scores.max()  # here


@pytest.mark.parametrize(
    ("fn", "x", "op", "backward"),
    [
        (after_a_masked_one, [-1.0, 1], "log", False),
        (in_a_loop, 4.0, "sqrt", False),
        (in_a_while_loop, 1.0, "exp", False),
        (in_a_branch, [1.0, 0], "div", False),
        (in_the_gradient, [1.0, 0], "sqrt", True),
        (in_the_gradient_of_a_loop, [0.5, 1], "acos", True),
        (after_a_deliberate_infinity, [1.0, 2], "sub", False),
    ],
)
def test_find_nan_names_the_operation_and_the_line(fn, x, op, backward):
    lines, first = inspect.getsourcelines(fn)
    line = first + next(at for at, text in enumerate(lines) if "# here" in text)
    found = tracer.find_nan(fn, array(x))
    assert (found.op, found.source, found.backward) == (op, f"{__file__}:{line}", backward)


def test_find_nan_passes_over_what_is_masked():
    assert tracer.find_nan(lambda x: where(x > 0, sqrt(x), 0), array([-1.0, 0, 4])) is None
    assert tracer.find_nan(lambda w, y: jnp.nansum((w - y) ** 2), 3.0, array([1, nan])) is None
    assert tracer.find_nan(lambda x: jax.nn.softmax(where(x > 0, x, -inf)), normal(5)) is None


def test_find_nan_names_a_spoilt_argument():
    found = tracer.find_nan(lambda w, batch: w * batch["y"], 3.0, {"y": array([1, nan])})
    assert str(found) == "A NaN or Inf comes in with args[1]['y']."


@pytest.mark.filterwarnings("error")
def test_masked_infinities_do_not_hide_a_wrong_rule():
    logits = jnp.full(200, -jnp.inf).at[:2].set(jnp.array([1.0, 2]))
    tracer.check_gradients(jnp.exp, logits)
    with pytest.raises(AssertionError, match="is wrong"):
        tracer.check_gradients(jnp.exp, logits, gradients={"exp": lambda g, y, x: 1.01 * g * y})
