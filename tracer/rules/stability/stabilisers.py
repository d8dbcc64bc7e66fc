"""Forms of log and exp that overflow or underflow needlessly, and equal forms that do not.

Gradients differentiate the replacements, so each is smooth wherever the original is: a `select`
between two exact expressions, never a `max` or an `abs`, whose derivatives at zero are a choice.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tracer.rewrites.patterns import op, var
from tracer.rewrites.rule import rewrite
from tracer.rewrites.site import Site
from tracer.rules.stability import exponentials
from tracer.rules.stability.exponentials import Exponentials, PickedSoftmax

_LOGARITHMS = ("log", "log1p")


@rewrite(op(_LOGARITHMS, var("x", exponentials.softplus_argument)))
def log_one_plus_exp(x: Array, site: Site) -> Array:
    """log(1 + exp(x)) = x + log(1 + exp(-x)), of which one side has a small exponent."""
    return _fit(_softplus(x), site)


@rewrite(op(_LOGARITHMS, var("found", exponentials.log_sigmoid_argument)))
def log_of_sigmoid(found: tuple[Array, int], site: Site) -> Array:
    """log(sigmoid(x)) = -log(1 + exp(-x)), and 1 - sigmoid(x) = sigmoid(-x)."""
    x, sign = found
    return _fit(-_softplus(-x if sign > 0 else x), site)


@rewrite(op("div", var("_"), var("found", exponentials.written_sigmoid)))
def sigmoid_by_hand(found: tuple[Array, int, Array | None], site: Site) -> Array:
    """1 / (1 + exp(-x)) = exp(x) / (1 + exp(x)), of which one side has a small exponent.

    Not `lax.logistic`: its derivative is s * (1 - s), which cancels to nothing for large x.
    """
    x, sign, numerator = found
    negative, small = _exp_of_folded(x if sign > 0 else -x)
    sigmoid = lax.select(negative, small, jnp.ones_like(x)) / (1 + small)
    return _fit(sigmoid if numerator is None else numerator * sigmoid, site)


@rewrite(op("integer_pow", var("found", exponentials.written_sigmoid), y=-1))
def sigmoid_by_reciprocal(found: tuple[Array, int, None], site: Site) -> Array:
    """`sigmoid_by_hand`, written with `jnp.reciprocal` or a power of -1."""
    return sigmoid_by_hand.replacement(found, site)


@rewrite(op("div", var("_"), var("found", exponentials.unshifted_softmax)), partitionable=False)
def softmax_by_hand(found: Exponentials, site: Site) -> Array:
    """Subtracting the largest exponent divides the numerator and the sum alike."""
    terms = lax.exp(found.x - _largest(found))
    return _fit(terms / terms.sum(found.axes, keepdims=True), site)


@rewrite(op("log", var("found", exponentials.picked_softmax)), partitionable=False)
def log_of_softmax(found: PickedSoftmax, site: Site) -> Array:
    """log(exp(x) / sum) = x - log(sum), and picking elements commutes with the logarithm."""
    softmax = found.softmax
    x = softmax.x if softmax.shifted else softmax.x - _largest(softmax)
    result: Any = x - lax.log(lax.exp(x).sum(softmax.axes, keepdims=True))
    result = result.astype(site.node.outputs[0].dtype)
    for pick, indices in found.picks:
        result = pick.primitive.bind(result, *indices, **pick.params)
    return result


@rewrite(op("log", var("found", exponentials.unshifted_sum)), partitionable=False)
def log_sum_exp(found: Exponentials, site: Site) -> Array:
    """log(sum(exp(x))) = m + log(sum(exp(x - m))) for any m. So too for a mean."""
    largest = _largest(found)
    total = lax.exp(found.x - largest).sum(found.axes, keepdims=True)
    result = lax.log(total if found.divisor == 1 else total / found.divisor) + largest
    return _fit(result.reshape(site.node.outputs[0].shape), site)


@rewrite(op("log", var("found", exponentials.two_exponentials)))
def log_add_exp(found: tuple[Array, Array], site: Site) -> Array:
    """`log_sum_exp` for two terms that are added."""
    a, b = found
    larger = _as_offset(jnp.maximum(*lax.stop_gradient(found)))
    return _fit(lax.log(lax.exp(a - larger) + lax.exp(b - larger)) + larger, site)


STABILISERS = (
    log_one_plus_exp,
    log_of_sigmoid,
    sigmoid_by_hand,
    sigmoid_by_reciprocal,
    softmax_by_hand,
    log_of_softmax,
    log_sum_exp,
    log_add_exp,
)


def _exp_of_folded(x: Array) -> tuple[Array, Array]:
    """Whether x < 0, and exp(-|x|)."""
    negative = x < 0
    return negative, lax.exp(lax.select(negative, x, lax.neg(x)))


def _softplus(x: Array) -> Array:
    negative, small = _exp_of_folded(x)
    return lax.select(negative, jnp.zeros_like(x), x) + lax.log1p(small)


def _largest(terms: Exponentials) -> Array:
    largest = lax.reduce_max(lax.stop_gradient(terms.x), terms.axes)
    return _as_offset(lax.expand_dims(largest, terms.axes))


def _as_offset(largest: Array) -> Array:
    """Subtracting an infinity from itself would turn a right Inf into NaN."""
    return lax.select(lax.is_finite(largest), largest, jnp.zeros_like(largest))


def _fit(result: Array, site: Site) -> Array:
    (replaced,) = site.node.outputs
    return jnp.broadcast_to(result.astype(replaced.dtype), replaced.shape)
