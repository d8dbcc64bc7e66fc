"""Seeded random losses, each against a plain twin that `jax.grad` gets right.

The twin writes each mask with `where`, has no NaN behind it, and runs under JAX's own defaults.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
from tests.ir.settings import PRESENT, switched_on
from tests.support import assert_same, normal, seeds

SIZE = 3


def pick(random, options):
    return options[random.integers(len(options))]


# What happens to a mask between its boolean and its product. None of it changes an element.
MASK_STEPS = [
    lambda m: m.astype(np.float32),
    lambda m: m.astype(np.int32),
    lambda m: m.astype(jnp.bfloat16),
    lambda m: jnp.broadcast_to(m, (SIZE, SIZE)),
    lambda m: m.reshape(-1).reshape(m.shape),
    lambda m: jnp.concatenate([m, m])[SIZE:],
    lambda m: m[jnp.arange(SIZE)[::-1]][::-1],
    lambda m: m * m,
    lambda m: jax.jit(lambda y: y.T)(m).T,
    lambda m: lax.map(lambda row: row, m),
    lax.stop_gradient,
]

# Ways to call `fn(x, mask)`.
CALLS = [
    lambda fn, x, m: fn(x, m),
    lambda fn, x, m: jax.jit(fn)(x, m),
    lambda fn, x, m: jax.jit(lambda y: fn(y, m))(x),
    lambda fn, x, m: jax.checkpoint(fn)(x, m),
    lambda fn, x, m: jax.vmap(fn)(x, m),
    lambda fn, x, m: lax.map(lambda row: fn(*row), (x, m)),
    lambda fn, x, m: lax.cond(x[0, 0] > 0, fn, lambda y, k: 2 * fn(y, k), x, m),
    lambda fn, x, m: lax.scan(
        lambda y, s: (s * fn(y, m), None), x, jnp.array([0.5, 2]), reverse=True
    )[0],
]


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda xs, ts: (wrapped(*xs), ts[0] * jnp.cos(xs[0])))
    return wrapped


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x) + 0 * x, x), lambda x, g: (g * jnp.cos(x),))
    return wrapped


def custom_layer(random, settings):
    """A custom derivative under vmap, which may batch the function and its rule differently."""
    wrap = pick(random, [with_custom_jvp, with_custom_vjp])
    functions = [jnp.sin, lambda x: x.reshape(1, -1)[0]]
    if not any("custom" in name for name in settings):  # with these, jax.grad refuses it too
        functions.append(lambda x: jnp.ones(x.shape))
    fn = pick(random, functions)
    axis = int(random.integers(2))

    def layer(x, plain):
        if plain:
            return lax.stop_gradient(jax.vmap(fn)(x) - jnp.sin(x)) + jnp.sin(x)
        return jax.vmap(wrap(fn), axis, axis)(x)

    return layer


def masked_layer(random):
    keep = random.random(pick(random, [(SIZE, SIZE), (SIZE, 1)])) < 0.6
    sign = np.where(keep, 1, -1).astype(np.float32)
    steps = [pick(random, MASK_STEPS) for _ in range(random.integers(4))]
    call = pick(random, CALLS)
    is_computed, is_left = random.random(2) < 0.5

    def product(x, mask):
        return mask * jnp.sqrt(x) if is_left else jnp.sqrt(x) * mask

    def selection(x, mask):
        return jnp.where(mask, jnp.sqrt(jnp.where(mask, x, 1)), 0)

    def layer(x, plain):
        x = (1 + x * x) * sign  # negative wherever the mask drops it
        if plain:
            return call(selection, x, jnp.asarray(keep))
        mask = x[:, : keep.shape[1]] > 0 if is_computed else jnp.asarray(keep)
        for step in steps:
            mask = step(mask)
        return call(product, x, mask)

    return layer


@pytest.mark.parametrize("seed", seeds(12))
@pytest.mark.slow
def test_a_random_loss_agrees_with_its_plain_twin(seed):
    random = np.random.default_rng(seed)
    settings = [name for name in PRESENT if random.random() < 0.3]
    layers = [masked_layer(random) for _ in range(random.integers(1, 3))]
    layers.insert(random.integers(3), custom_layer(random, settings))
    mode = pick(random, [lambda fn: fn, jax.jit, tracer.compile])

    def loss(w, x, plain=False):
        for layer in layers:
            x = layer(x, plain) @ w
        return (x * x).sum()

    args = normal(SIZE, SIZE, seed=seed) / 2, normal(SIZE, SIZE, seed=seed + 1)
    expected = jax.jit(jax.value_and_grad(lambda *args: loss(*args, plain=True), (0, 1)))(*args)
    with switched_on(settings):
        found = mode(tracer.value_and_grad(loss, (0, 1)))(*args)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(expected))
    assert_same(found, expected, rtol=1e-3)
