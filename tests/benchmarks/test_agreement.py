"""The corpus's check excuses what rounding decides, and nothing else."""

import jax
import jax.numpy as jnp
import optax
import pytest

from benchmarks.corpus.agreement import compare
from benchmarks.corpus.training import training_case
from tests.support import normal


def adam_step(total):
    """The bias shifts every logit alike, so its gradient is zero but for the rounding of a sum."""

    def loss(params, x):
        logits = x @ params["weights"] + params["bias"][:, None]
        return total(jax.nn.logsumexp(logits, axis=1) - logits[:, 0])

    params = {"bias": jnp.zeros(32), "weights": normal(8, 16)}
    case = training_case(loss, optax.adam(1e-2), params, normal(32, 8, seed=1))
    return jax.jit(case.fn), case.args


@pytest.fixture(scope="module")
def adam():
    """A step, its arguments, and the result of an equal step that rounds differently."""
    step, args = adam_step(jnp.sum)
    other, _ = adam_step(lambda losses: jnp.sum(losses * 1.0000004))
    return step, args, other(*args)


def test_adam_may_amplify_the_rounding_in_a_zero_gradient(adam):
    step, args, result = adam
    assert jnp.abs(result[0]["bias"] - step(*args)[0]["bias"]).max() > 1e-3
    agreement = compare(step, args, result)
    assert agreement.disagreement is None
    assert agreement.unchecked_outputs == 3  # the bias and its two moments
    assert agreement.error < 1e-5


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("weights", lambda weights: weights.at[3, 3].add(1e-2)),
        ("weights", lambda weights: weights.astype(jnp.bfloat16).astype(jnp.float32)),
        ("bias", lambda bias: bias.at[0].set(jnp.nan)),
    ],
)
def test_that_excuses_no_other_error(adam, name, spoil):
    step, args, (params, *others) = adam
    spoilt = (params | {name: spoil(params[name])}, *others)
    assert f"result[0]['{name}'] is off" in compare(step, args, spoilt).disagreement


@jax.jit
def logistic_map(start):
    return jax.lax.scan(lambda x, _: (4 * x * (1 - x), x), start, length=100)[1]


def test_a_chaotic_program_passes_only_if_enough_of_it_can_be_checked():
    start = jnp.linspace(0.1, 0.4, 8)
    nearby = jnp.nextafter(start, 1)

    def early_and_late(start):
        orbit = logistic_map(start)
        return orbit[3], orbit[14], orbit[-1]

    agreement = compare(early_and_late, (start,), early_and_late(nearby))
    assert (agreement.disagreement, agreement.unchecked_outputs) == (None, 1)
    assert compare(early_and_late, (start,), early_and_late(start + 1e-3)).disagreement
    assert "too few to check" in compare(logistic_map, (start,), logistic_map(nearby)).disagreement


@pytest.mark.parametrize(
    "wrong",
    [
        [jnp.array([10**6, 1]), jax.random.key(0)],
        [jnp.array([10**6, 0]), jax.random.key(1)],
        [jnp.array([1e6, 0]), jax.random.key(0)],
        [jnp.array([10**6, 0])],
    ],
)
def test_integers_keys_and_types_must_be_equal(wrong):
    right = [jnp.array([10**6, 0]), jax.random.key(0)]
    assert compare(lambda: right, (), right).disagreement is None
    assert compare(lambda: right, (), wrong).disagreement
