"""A NaN that XLA drops behind a boolean mask must not come back after a rewrite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import tracer
from tests.support import assert_like_jit, fired, normal

A, B = normal(512, 16).at[0].set(np.nan), normal(16, 256, seed=1)  # the first row is padding
ROWS, COLUMNS = (jnp.arange(512) % 7).at[0].set(-1), jnp.arange(256) % 7

PRODUCTS = {
    "a boolean": lambda y, mask: y * mask,
    "a reshaped cast": lambda y, mask: y * mask.ravel().astype(float).reshape(y.shape),
    "times one": lambda y, mask: (mask * 1.0) * y,
    "a stopped gradient": lambda y, mask: y * lax.stop_gradient(mask.astype(float)),
    "a cast in a call": lambda y, mask: y * jax.jit(lambda m: m.astype(float))(mask),
    "into a checkpoint": lambda y, mask: jax.checkpoint(jnp.multiply)(y, mask.astype(float)),
    "a named cast": lambda y, mask: y * checkpoint_name(mask.astype(float), "mask"),
    "a placed cast": lambda y, mask: y * jax.device_put(mask.astype(float)),
    "stacked and cut": lambda y, mask: y * jnp.stack([mask.astype(float), y])[0],
    "reversed twice": lambda y, mask: y * mask.astype(float)[::-1][::-1],
    "both broadcast": lambda y, mask: jnp.tanh(jnp.broadcast_to(y[:, :1], y.shape)) * mask[:, :1],
    "an einsum": lambda y, mask: jnp.einsum("ij,ij->i", y, mask),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("use", [jnp.sum, lambda y: y[:2]], ids=["summed", "sliced"])
def test_it_stays_hidden(name, use):
    def fn(a, b, rows, columns):
        masked = PRODUCTS[name](a @ b, rows[:, None] == columns)
        return use(masked), (a[1:] @ b)[-1]

    step = assert_like_jit(fn, A, B, ROWS, COLUMNS, rtol=1e-4)
    assert fired(step, A, B, ROWS, COLUMNS)
    assert np.isfinite(step(A, B, ROWS, COLUMNS)[0]).all()


def test_it_stays_hidden_under_a_one_hot_that_is_not_picked():
    def fn(a, b, rows):
        return ((a @ b) * jax.nn.one_hot(rows, 256)).sum(0) @ b.T

    assert np.isfinite(assert_like_jit(fn, A, B, ROWS, rtol=1e-4)(A, B, ROWS)).all()


def test_the_stage_is_reported_and_kept_only_beside_another_rule():
    def masked(a, b):
        return (a @ b) * (a[:, :1] > b[0])

    report = tracer.explain(lambda a, b: masked(a, b)[-1], A, B)
    assert [each.rule for each in report.prepared] == ["mask_as_select"]
    assert "Prepared:\n  mask_as_select at test_masking.py" in str(report)
    assert not tracer.explain(masked, A, B).prepared
    texts = [each(masked).lower(A, B).as_text() for each in (tracer.compile, jax.jit)]
    assert texts[0] == texts[1]
