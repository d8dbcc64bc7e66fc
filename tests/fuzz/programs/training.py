"""Optimiser steps, losses and the gradients of layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import tracer


def _optimiser(p):
    scale = lambda fn: optax.stateless_with_tree_map(lambda g, _: fn(g))  # noqa: E731
    first = p.pick(
        *[optax.identity()] * 3,
        optax.clip_by_global_norm(p.pick(0.5, 1e3)),
        optax.clip(0.5),
        optax.zero_nans(),
        optax.add_decayed_weights(0.5),
        scale(jnp.sign),
        scale(jnp.exp),
        scale(lambda g: jnp.exp(g) - 1),
        scale(lambda g: g / (jnp.abs(g) + 0.5)),
        scale(lambda g: g / (jnp.abs(g).max() + 1)),
        scale(lambda g: g * (g.min() + 2 * (g + 1).sum())),
        scale(lambda g: g * g.sum(-1, keepdims=True)),
        scale(lambda g: g * g.sum(0, keepdims=True)),
        scale(lambda g: jnp.where(g > 0, g, -1.0)),
        scale(lambda g: jnp.maximum(g, 0.25)),
    )
    then = p.pick(
        *[optax.adagrad(0.5)] * 3,
        optax.adam(0.5, eps=0.1),
        optax.adamw(0.5, eps=0.1),
        optax.rmsprop(0.5, eps=0.1),
        optax.sgd(0.5),
        optax.sgd(0.5, 0.5, nesterov=p.chance(0.5)),
    )
    chain = optax.chain(first, then)
    return tracer.optim.lazy_rows(chain) if p.chance(0.3) else chain


def optimisers(p):
    """The table and the state are donated."""
    shape = [p.pick(20, 33), *(max(n, 1) for n in p.shape(0, 1, 1, 2))]  # some take a maximum
    axis = p.pick(0, 0, 0, len(shape) - 1)
    shape[0], shape[axis] = shape[axis], shape[0]
    table, optimiser = p.array(shape), _optimiser(p)
    kept = jax.eval_shape(optimiser.init, table)
    state = jax.tree.map(lambda x: p.array(x.shape, x.dtype, (1, 2, 3)), kept)
    ids = [p.array(p.shape(1, 1, 2), np.int32, range(-4, 23)) for _ in range(p.pick(1, 1, 2))]
    mode = p.pick(None, "clip", "fill")

    def loss(table):
        rows = (
            table.at[(*[slice(None)] * axis, each)].get(mode=mode, fill_value=1) for each in ids
        )
        return sum((each**2).sum() * (1 + at) for at, each in enumerate(rows))

    updates, state = optimiser.update(p.leak(jax.grad(loss)(table), 0.05), state, table)
    p.also += jax.tree.leaves(state)
    return optax.apply_updates(table, updates)


def _pulled_back(p, fn, x):
    result, pull = jax.vjp(fn, x)
    p.leak(result, 0.5)
    return pull(p.array(result.shape, result.dtype))[0]


def softmaxes(p):
    x = p.array(p.pick(p.shape(1, 2, 3), (3, 3), (2, 2, 2)))
    axis, other = p.pick(p.axis(x), tuple(range(x.ndim))), p.axis(x)
    top = lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf))
    fn = p.pick(
        lambda x: jax.nn.softmax(x, axis),
        lambda x: (e := jnp.exp(x)) / e.sum(axis, keepdims=True),
        *[lambda x: (e := jnp.exp(x - top)) / e.sum(axis, keepdims=True)] * 3,
        lambda x: (e := x * x + 1) / e.sum(axis, keepdims=True),
        lambda x: (e := jnp.exp(x)) / e.mean(axis, keepdims=True),
        lambda x: (e := jnp.exp(x)) / (e.sum(axis, keepdims=True) + 1),
        lambda x: (
            (e := jnp.exp(x))
            / (e.sum(0) if len(set(x.shape)) == 1 else e.sum(other, keepdims=True))
        ),
    )
    return _pulled_back(p, fn, x)


def variances(p):
    x = p.array(p.pick(p.shape(1, 2, 3), (3, 3), (2, 2, 2)))
    axis, other = p.pick(p.axis(x), tuple(range(x.ndim))), p.axis(x)

    def centred(x):
        return x - x.mean(axis, keepdims=True)

    fn = p.pick(
        lambda x: x.var(axis),
        *[lambda x: centred(x) * lax.rsqrt(x.var(axis, keepdims=True) + 1)] * 2,
        lambda x: centred(x) / jnp.sqrt(jnp.square(centred(x)).mean(axis, keepdims=True) + 1),
        lambda x: centred(x) * jnp.square(centred(x)),
        lambda x: jnp.square(x - x.mean(other, keepdims=True)).mean(axis),
        lambda x: jnp.square(x - x.sum(axis, keepdims=True) / 7).mean(axis),
        lambda x: jnp.square(x - x.mean(axis, keepdims=True)),
    )
    return _pulled_back(p, fn, x)


def _token_losses(p, logits, axis=-1):
    classes, dtype = logits.shape[axis], p.pick(np.int32, np.int8)
    labels = p.array(np.delete(logits.shape, axis).tolist(), dtype, range(-1, classes + 1))
    rows = jnp.expand_dims(labels, axis)
    return p.pick(
        lambda z: (
            -(jax.nn.one_hot(labels, classes, axis=axis) * jax.nn.log_softmax(z, axis)).sum(axis)
        ),
        lambda z: (
            (z * z * jax.nn.one_hot(labels, classes, axis=axis)).sum(axis)
            + jax.nn.logsumexp(z, axis)
        ),
        lambda z: (
            (jax.nn.one_hot(labels, classes, axis=axis) + 0.25) * jax.nn.log_softmax(z, axis)
        ).sum(axis),
        lambda z: -jnp.take_along_axis(jax.nn.log_softmax(z, axis), rows, axis, fill_value=0),
        lambda z: jnp.take_along_axis(jax.nn.log_softmax(z, axis), rows, axis, mode="clip"),
        lambda z: optax.softmax_cross_entropy_with_integer_labels(z, labels % classes, axis=axis),
    )


def losses(p):
    logits = p.array([n + 1 for n in p.shape(1, 2, 3)])
    return _pulled_back(p, _token_losses(p, logits, p.pick(-1, p.axis(logits))), logits)


def heads(p):
    tokens, shift = p.pick((16,), (4, 6), (8, 3), (3, 8), (17,), (13,)), p.pick(0, 0, 0, 1)
    h = p.array((*tokens[:-1], tokens[-1] + shift, 3))
    w, bias = p.array((13, 3)), p.array((13,))
    head = p.pick(
        lambda h, w: h @ w.T,
        lambda h, w: jnp.einsum("...d,vd->...v", h, w),
        lambda h, w: jnp.vectorize(lambda token: w @ token, signature="(d)->(v)")(h),
    )
    shape = p.pick((*tokens, 13), (int(np.prod(tokens)), 13))
    each = _token_losses(p, jax.ShapeDtypeStruct(shape, np.float32))
    weights = p.array(shape[:-1])
    total = p.pick(
        *[jnp.mean] * 3,
        lambda x: (x.reshape(weights.shape) * weights).sum() / (1 + jnp.abs(weights).sum()),
        lambda x: x.sum() ** 2,
        lambda x: (x - x.mean()).max(initial=-jnp.inf),
    )
    shown = p.pick(*[lambda z: z.argmax(-1)] * 3, lambda z: z.sum(0), lambda z: z, lambda z: z[-1])

    def loss(h, w, bias):
        logits = (head(h, w) / 4 + bias)[..., shift:, :]
        return total(each(logits.reshape(shape))), shown(logits)

    (value, extra), gradients = jax.value_and_grad(loss, (0, 1, 2), has_aux=True)(h, w, bias)
    p.also += [extra, *gradients[: p.pick(0, 3, 3)]]
    return value
