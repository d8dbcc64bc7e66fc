"""An element that the result does not depend on contributes exactly zero; a real NaN stays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.numpy import array, inf, isnan, nan, sqrt, where

import tracer
from tests.support import normal

xent = optax.softmax_cross_entropy_with_integer_labels
MODES = {"eager": lambda fn: fn, "jit": jax.jit, "compile": tracer.compile}


def summed(fn):
    return lambda *args: jnp.sum(fn(*args))


def entropy_terms(x):
    return where(x > 0, x * jnp.log(x), 0)


def skipping_sum(w, xs):
    return lax.scan(lambda c, x: (where(isnan(x), c, c + w * x), None), 0.0, xs)[0]


RIGHT_VALUES = {
    "sqrt": (lambda x: where(x > 0, sqrt(x), 0), [[-1.0, 0, 4]], [0, 0, 0.25]),
    "second": (tracer.grad(summed(entropy_terms)), [[-1.0, 0, 4]], [0, 0, 0.25]),
    "missing": (lambda w, y: where(isnan(y), 0, (w - y) ** 2), [3.0, [1, nan]], 4),
    "dead row": (
        lambda w, x: jnp.sum(x @ w, where=array([True, False])),
        [[1.0, 1], [[2, 5], [nan, nan]]],
        [2, 5],
    ),
    "scan": (skipping_sum, [1.0, [2, nan, 5]], 7),
    "attention": (
        lambda w, s, m: jax.nn.softmax(w * s + where(m, 0, -inf))[0, 0],
        [0.0, [[1.0, 0], [1, 0]], [[True, True], [False, False]]],
        0.25,
    ),
    "labels": (
        lambda z, y: where(array([True, False]), xent(z, y), 0),
        [[[0, 0], [nan, nan]], [0, 0]],
        [[-0.5, 0.5], [0, 0]],
    ),
    "squared norm": (lambda v: jnp.linalg.norm(v - 1) ** 2, [[1.0, 1]], [0, 0]),
    "log softmax": (lambda z: jnp.log(jax.nn.softmax(z))[1], [[120.0, 0]], [-1, 1]),
    "softplus": (lambda x: jnp.log(1 + jnp.exp(x)), [100.0], 1),
    "real NaN": (lambda x: where(x < 1, sqrt(x), 0), [[-1.0, 0, 4]], [nan, inf, 0]),
    "zero times inf": (lambda x: sqrt(x) ** 2, [0.0], nan),
    "relu hides nothing": (lambda x: jax.nn.relu(sqrt(x)), [[-1.0, 4]], [nan, 0.25]),
    "a zero weight is no mask": (lambda x: sqrt(x) * array([0, 1.0]), [[-1.0, 4]], [nan, 0.25]),
    "own NaN as predicate": (lambda x: jnp.nansum(sqrt(x)), [[-1.0, 4]], [0, 0.25]),
    "one live use": (lambda x: where(x > 0, y := sqrt(x), 0) + y[0], [[0.0, -1]], [inf, 0]),
    "overwritten": (lambda x, i: sqrt(x).at[i].set(0), [[-1.0, 4], [0, 0]], [0, 0.25]),
    "three ways": (
        lambda x: jnp.select([x > 0, x < 0], [sqrt(x), sqrt(-x)]),
        [[-4.0, 0]],
        [-0.25, 0],
    ),
    "branch": (lambda x: lax.cond(x > 0, lambda y: y, jnp.zeros_like, sqrt(x)), [-1.0], 0),
    "carry that nothing reads": (
        lambda w: lax.scan(lambda c, _: ((c[0] * w, sqrt(c[1] * w)), None), (w, -w), length=2)[0][
            0
        ],
        [2.0],
        12,
    ),
    "singular": (
        lambda a: where(a[0, 0] != 0, jnp.linalg.solve(a, jnp.ones(1)), 0),
        [[[0.0]]],
        [[0]],
    ),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", RIGHT_VALUES)
def test_right_values(name, mode):
    fn, args, expected = RIGHT_VALUES[name]
    found = MODES[mode](tracer.grad(summed(fn)))(*map(array, args))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd, tracer.grad])
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd, tracer.grad])
def test_every_mode_and_order(outer, inner):
    second = outer(inner(tracer.differentiable(entropy_terms)))
    xs = array([-1.0, 0, 4])
    np.testing.assert_allclose(jax.jit(jax.vmap(second))(xs), [0, 0, 0.25])
    np.testing.assert_allclose([outer(second)(x) for x in xs], [0, 0, -1 / 16])


@pytest.mark.parametrize(
    "around",
    [
        jax.vmap,
        jax.jit,
        jax.checkpoint,
        tracer.compile,
        lambda fn: lambda xs: lax.map(fn, xs),
        lambda fn: lambda xs: lax.cond(xs[0] < 0, fn, jnp.sin, xs),
        lambda fn: lambda xs: jax.vmap(tracer.value_and_grad(fn))(xs)[0],
    ],
)
def test_differentiable_keeps_its_masks_under(around):
    fn = around(tracer.differentiable(lambda x: where(x > 0, sqrt(x), 0)))
    np.testing.assert_array_equal(jax.grad(summed(fn))(array([-1.0, 0, 4])), [0, 0, 0.25])


def pool(x, start, op):
    return lax.reduce_window(x, start, op, (1, 2, 1), (1, 2, 1), "SAME")


def convolve(x, w, groups=1, **options):
    kernel = jnp.stack([w, w.T])[:, : 4 // groups]
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(
        x, kernel, dimension_numbers=layout, feature_group_count=groups, **options
    )


def recur(x, w, **options):
    def step(state, row):
        state = jnp.tanh(0.5 * state + row @ w)
        return state, state * row

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), **options)[1].swapaxes(0, 1)


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * g * x**2,))
ROWS = array([2, 0, 0, 3])

# Each takes an array of shape [batch, time, 4] and a [4, 4] weight, and keeps that form.
LAYERS = {
    "elementwise": lambda x, w: jnp.sin(x) * w[0] / (2 + jnp.cos(x)),
    "custom_jvp": lambda x, w: jax.nn.softplus(x * w[1, 1]),
    "custom_vjp": lambda x, w: cube(jnp.tanh(x)),
    "matmul": lambda x, w: x @ w,
    "matmul from the left": lambda x, w: jnp.einsum("ij,btj->ibt", w, x).transpose(1, 2, 0),
    "flat matmul": lambda x, w: (x.reshape(-1, 4) @ w.T).reshape(x.shape),
    "attention": lambda x, w: jax.nn.softmax(x @ w @ x.mT) @ x,
    "norm": lambda x, w: x * lax.rsqrt(1 + x.var(-1, keepdims=True)),
    "maximum": lambda x, w: x * x.max(-1, keepdims=True),
    "slice": lambda x, w: x[:, ::2] * w[2],
    "pad": lambda x, w: lax.pad(x, w[0, 0], [(0, 0, 0), (1, -1, 1), (0, 0, 0)]),
    "rotate": lambda x, w: jnp.concatenate([-x[..., 2:], x[..., :2]], -1) * w[3],
    "split": lambda x, w: jnp.concatenate(jnp.split(x, [1], -1)[::-1], -1),
    "stack": lambda x, w: jnp.stack(jnp.unstack(x * x, axis=2)[::-1], 2),
    "tile": lambda x, w: jnp.tile(x[..., :2], (1, 2, 2)),
    "flip": lambda x, w: jnp.flip(x, (0, 2)),
    "regroup": lambda x, w: x.swapaxes(0, 1).reshape(-1, 2, 2).mT.reshape(x.shape),
    "cumsum": lambda x, w: jnp.tanh(jnp.cumsum(x, 1)),
    "gather": lambda x, w: x[:, ROWS % x.shape[1]],
    "gather elements": lambda x, w: x[ROWS[:, None] % len(x), ROWS % x.shape[1], ROWS][None],
    "gather in rows": lambda x, w: jnp.take_along_axis(x, jnp.broadcast_to(ROWS, x.shape), -1),
    "scatter": lambda x, w: x.at[:, :, ROWS].add(x * w[0]),
    "overwrite": lambda x, w: x.at[ROWS[1:3]].set(1.0).at[:, 0].set(w[0]),
    "window": lambda x, w: lax.dynamic_slice_in_dim(x, ROWS[0], -(-x.shape[1] // 2), 1),
    "update": lambda x, w: lax.dynamic_update_slice(x, w[None, :1], (ROWS[0], ROWS[3], 0)),
    "sort": lambda x, w: jnp.sort(x, -1),
    "convolution": lambda x, w: convolve(x, w, window_strides=[1], padding="SAME"),
    "strided": lambda x, w: convolve(
        x, w, 2, window_strides=[2], padding=[(2, 1)], rhs_dilation=[2]
    ),
    "average pool": lambda x, w: pool(x, 0.0, lax.add),
    "max pool": lambda x, w: pool(x, -inf, lax.max),
    "fft": lambda x, w: jnp.fft.fft(x).real,
    "solve": lambda x, w: lax.linalg.triangular_solve(
        jnp.broadcast_to(w, (len(x), 4, 4)), x, unit_diagonal=True
    ),
    "where": lambda x, w: where(x > 0.5, jnp.log(x), x * w[0]),
    "jit": lambda x, w: jax.jit(lambda x: jnp.tanh(x @ w))(x),
    "placed jit": lambda x, w: jax.jit(lambda x: jnp.tanh(x @ w), out_shardings=ROWS.sharding)(x),
    "remat": lambda x, w: jax.checkpoint(lambda x: where(x > 0.5, jnp.log(x), x) @ w)(x),
    "cond": lambda x, w: lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: x[::-1] * w[0]),
    "scan": recur,
    "reverse scan": lambda x, w: recur(x, w, reverse=True),
    "scan over layers": lambda x, w: lax.scan(lambda x, r: (jnp.sin(x * r), None), x, w)[0],
}


def check_against_forward_mode(names, seed):
    """Spoil a few elements, and mask every result that they spoil, with some others."""
    random = np.random.default_rng(seed)
    x, w = normal(3, 6, 4, seed=seed), 0.5 * normal(4, 4, seed=seed + 1)
    spoilt = np.zeros(x.shape, np.float32)
    spoilt[random.integers(3), random.integers(6), random.choice([slice(None), 1])] = nan

    def loss(x, w, layers=LAYERS):
        y = jnp.sin(x * w[0] + spoilt)
        for name in names:
            y = layers[name](y, w)
        shape = [size if keep else 1 for size, keep in zip(y.shape, varying, strict=True)]
        dead = isnan(y).any([axis for axis in range(3) if not varying[axis]], keepdims=True)
        dropped = np.random.default_rng(seed).random(shape) < 0.2
        return jnp.sum(where(dead | dropped, 0, jnp.cos(y)))

    varying = [True, random.random() < 0.8, random.random() < 0.5]
    forward = {**LAYERS, "custom_vjp": lambda x, w: jnp.tanh(x) ** 3}
    expected = jax.jit(jax.jacfwd(lambda x, w: loss(x, w, forward), (0, 1)))(x, w)
    found = jax.jit(tracer.grad(loss, (0, 1)))(x, w)
    for ours, theirs in zip(found, expected, strict=True):
        # Forward mode has NaNs of its own where a live result sorts or pools past a NaN.
        sound = np.isfinite(theirs)
        np.testing.assert_allclose(ours[sound], theirs[sound], rtol=1e-3, atol=1e-4)
    return all(np.isfinite(each).all() for each in expected)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.slow
def test_each_layer_against_forward_mode(layer):
    assert check_against_forward_mode([layer], seed=len(layer))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_random_programs_against_forward_mode(seed):
    check_against_forward_mode(np.random.default_rng(seed).choice(list(LAYERS), 3), seed)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, w: jax.nn.elu(jnp.sin(x) @ w).sum(),
        lambda x, w: xent(jax.nn.relu(x @ w) @ w, ROWS).mean(),
        lambda x, w: jax.nn.softmax(where(jnp.tri(4, dtype=bool), x @ w, -1e9)).var(),
        lambda x, w: ((y := jnp.sin(x @ w))[:, ::2] * y[:, 1::2]).sum(),
    ],
)
def test_masks_that_kill_no_row_cost_nothing_upstream(loss):
    def selects(depth):
        def deep(x, w):
            for _ in range(depth):
                x = jnp.tanh(x @ w)
            return loss(x, w)

        text = jax.jit(tracer.grad(deep, (0, 1))).lower(normal(4, 4), normal(4, 4)).as_text()
        return text.count("stablehlo.select") + text.count("call @_where")

    assert selects(3) == selects(0)


@pytest.mark.parametrize("how", ["add", "set"])
def test_an_update_whose_index_is_out_of_range_is_dropped(how):
    def loss(x):
        return getattr(jnp.zeros(2).at[array([0, 2, 1])], how)(sqrt(x), mode="drop").sum()

    found = jax.jit(tracer.grad(loss))(array([4, -1.0, -1]))
    np.testing.assert_array_equal(found, [0.25, 0, nan])


def test_a_scan_of_symbolic_length():
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(tracer.grad(skipping_sum)))(1.0, xs)
    assert exported.call(1.0, array([2, nan, 5])) == 7


@pytest.mark.parametrize(
    "cast",
    [lambda m: m * 1.0, lambda m: m + 0.0],
    ids=["times one", "plus zero"],
)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_other_ways_to_write_the_cast_of_a_mask(cast, wrap):
    gradient = wrap(tracer.grad(lambda x: (jnp.sqrt(x) * cast(x > 0)).sum()))
    np.testing.assert_array_equal(gradient(jnp.array([-1.0, 0.0, 4.0])), [0, 0, 0.25])
