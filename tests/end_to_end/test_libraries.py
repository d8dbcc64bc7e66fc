"""Real training steps against jax.jit, in the libraries that people write them in."""

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import tracer
from tests.support import assert_like_jit, assert_same, fired, normal

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
LABELS = jnp.array([0, 1, 2, 1])
SGD = optax.sgd(0.1)


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def descend(params, grads):
    return optax.apply_updates(params, SGD.update(grads, SGD.init(params))[0])


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, images, words):
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3, 3))(images)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = nn.remat(nn.Conv)(8, (3, 3), strides=2, feature_group_count=8)(x)
        x = nn.Dropout(0.2, deterministic=False)(x.reshape(len(x), -1))
        return nn.Dense(3)(x) + nn.Embed(40_000, 3)(words).sum(1)


def test_linen_epoch():
    def step(variables, batch):
        def loss(params):
            logits, changed = LinenNet().apply(
                {**variables, "params": params}, *batch, mutable="batch_stats", rngs=KEY
            )
            return cross_entropy(logits), changed

        (value, changed), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        return {**changed, "params": descend(variables["params"], grads)}, value

    batches = (normal(2, 4, 8, 8, 3), jnp.arange(16).reshape(2, 4, 2) % 5)
    variables = jax.jit(LinenNet().init)(KEY, batches[0][0], batches[1][0])
    variables["params"]["Conv_0"]["bias"] += 1  # its true gradient is zero: give the leaf a scale
    epoch = assert_like_jit(lambda v, b: lax.scan(step, v, b), variables, batches, rtol=1e-4)
    assert set(fired(epoch, variables, batches)) >= {
        "sparse_update",
        "max_pool_gradient",
        "grouped_convolution",
        "channels_last_convolution",
    }
    tracer.verify(epoch, variables, batches)


class EquinoxNet(eqx.Module):
    layers: list
    words: eqx.nn.Embedding

    def __call__(self, x, word):
        for layer in self.layers:
            x = layer(x)
        return x + self.words(word)


def test_equinox():
    layers = [
        eqx.nn.Conv2d(4, 8, 3, groups=2, dilation=2, padding=2, key=KEY),
        jax.nn.gelu,
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.ConvTranspose2d(8, 8, 3, stride=2, groups=8, key=KEY),
        jnp.ravel,
        eqx.nn.Linear(8 * 9 * 9, 3, key=KEY),
    ]
    params, static = eqx.partition(
        EquinoxNet(layers, eqx.nn.Embedding(9000, 3, key=KEY)), eqx.is_array
    )

    def step(params, images):
        grads = eqx.filter_grad(lambda net: cross_entropy(jax.vmap(net)(images, LABELS)))
        return descend(params, grads(eqx.combine(params, static)))

    args = (params, normal(4, 4, 8, 8))
    compiled = assert_like_jit(step, *args, rtol=1e-4, jit={"donate_argnums": 0})
    assert set(fired(compiled, *args)) >= {
        "sparse_update",
        "max_pool_gradient",
        "grouped_convolution",
    }


def test_diffrax():
    def field(time, y, kernel):
        order = ("NWC", "WIO", "NWC")
        return jnp.tanh(lax.conv_general_dilated(y, kernel, (1,), "SAME", None, None, order, 8))

    def loss(kernel, start):
        term, control = diffrax.ODETerm(field), diffrax.PIDController(1e-3, 1e-4)
        solution = diffrax.diffeqsolve(
            term,
            diffrax.Tsit5(),
            0,
            1,
            0.1,
            start,
            kernel,
            stepsize_controller=control,
            max_steps=64,
        )
        return jnp.mean(solution.ys**2)

    args = (normal(3, 1, 8) / 3, normal(2, 10, 8))
    step = assert_like_jit(lambda k, y: descend(k, jax.grad(loss)(k, y)), *args, rtol=1e-4)
    assert "grouped_convolution" in fired(step, *args)
    assert_same(jax.grad(tracer.compile(loss))(*args), jax.grad(jax.jit(loss))(*args), rtol=1e-5)
