"""The rules that change an algorithm: what they do, and the near misses that they leave."""

import re
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import tracer
from tests.support import (
    assert_declines,
    assert_like_jit,
    assert_same,
    fired,
    normal,
    reasons,
)

N = 256
A, B, V = normal(N, N), normal(N, N, seed=1), normal(N, seed=2)
IDS = jnp.arange(-2, 62) * 5  # some are out of range on each side


def products(step, *args):
    """The types of the results of the matrix products that XLA is given."""
    text = step.lower(*args).as_text()
    return set(re.findall(r"contracting_dims = \[\d.*-> tensor<(\w+)>", text))


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.var(x, -1, keepdims=True) + 1e-5)


def clipped_gradients(w, batch, _):
    each = jax.vmap(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), (None, 0))(w / 16, batch[:16])
    return (each / jnp.maximum(1, jnp.sqrt((each**2).sum((1, 2))))[:, None, None]).sum(0)


REWRITTEN = {
    "chain": ("reorder_products", lambda a, b, v: a @ b @ a @ v),
    "long chain": ("reorder_products", lambda a, b, v: reduce(jnp.matmul, [a, *[b / 16] * 12, v])),
    "trace": ("reorder_products", lambda a, b, v: jnp.trace(a @ b)),
    "mean": ("reorder_products", lambda a, b, v: (a @ b).mean(0)),
    "diagonal matrix": ("reorder_products", lambda a, b, v: jnp.diag(v) @ a),
    "normal equations": ("reorder_products", lambda a, b, v: a.T @ a @ v),
    "last row": ("slice_first", lambda a, b, v: (normalised(a @ b + a) @ b + v)[-1]),
    "some row": ("slice_first", lambda a, b, v: jax.nn.softmax(a @ b / 16)[v.argmax()]),
    "some rows": ("gather_first", lambda a, b, v: normalised(a @ b + v)[jnp.array([3, -1, 999])]),
    "a row of each batch": (
        "gather_first",
        lambda a, b, v: (a.reshape(4, -1, N) @ b)[IDS[:4] % 4, IDS[:4]],
    ),
    "diagonal": ("sampled_product", lambda a, b, v: jnp.diag(a @ b)),
    "low rank": ("low_rank_update", lambda a, b, v: v @ (a + 2 * (b[:, :4] @ b[:4]))),
    "lookup": ("one_hot_product", lambda a, b, v: jax.nn.one_hot(IDS, N) @ a),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_no_square_product_is_left(name):
    rule, fn = REWRITTEN[name]
    assert rule in fired(assert_like_jit(fn, A, B, V, rtol=2e-5), A, B, V)
    large = {f"{N}x{N}xf32", f"{len(IDS)}x{N}xf32", f"4x{N // 4}x{N}xf32"}
    assert large & products(jax.jit(fn), A, B, V)
    assert not large & products(tracer.compile(fn), A, B, V)
    assert fired(tracer.compile(fn, numerics="strict"), A, B, V) == []


def test_per_example_gradients_are_never_built():
    assert_like_jit(clipped_gradients, A, B, V, rtol=1e-5)
    assert f"16x{N}x{N}xf32" not in tracer.compile(clipped_gradients).lower(A, B, V).as_text()


def test_the_gradient_of_a_one_hot_product_is_a_scatter():
    gradient = jax.grad(lambda a: jnp.sin(jax.nn.one_hot(IDS // 20, N) @ a).sum())
    assert_like_jit(gradient, A, rtol=1e-6)
    assert not products(tracer.compile(gradient), A)


def in_a_loop(step):
    return lambda a, b, v: lax.fori_loop(0, 9, lambda at, v: step(a @ b, v, at), v)


def checkpointed_loop(a, b, v):
    return lax.scan(jax.checkpoint(lambda v, _: (a @ b @ v, None)), v, length=9)[0]


LEFT_ALONE = {
    "the best order": (lambda a, b, v: a @ (b @ v), None),
    "a product that is returned": (lambda a, b, v: (a @ b @ v, (a @ b)[0], a @ b), None),
    "the square of a sum": (lambda a, b, v: ((a[:, :2] @ b[:2]) ** 2).sum(), None),
    "a plain trace": (lambda a, b, v: jnp.trace(a), None),
    "a chosen algorithm": (
        lambda a, b, v: jnp.dot(a, b, precision=lax.DotAlgorithm(*[np.float32] * 3)) @ v,
        None,
    ),
    "16 bits": (lambda *args: reduce(jnp.matmul, (x.astype(jnp.bfloat16) for x in args)), None),
    "what XLA hoists from a loop": (in_a_loop(lambda ab, v, at: ab @ v), None),
    "or from a checkpoint in one": (checkpointed_loop, None),
    "its slices": (in_a_loop(lambda ab, v, at: ab[at] + v), None),
    "a slice across a sum": (lambda a, b, v: (a @ b).cumprod(0)[-1], None),
    "most rows": (lambda a, b, v: (a @ b)[1:], "too little"),
    "a small chain": (lambda a, b, v: a[:9, :9] @ b[:9, :9] @ v[:9], "too little"),
    "a Gram matrix": (lambda a, b, v: b[:, :4] @ a[:4] @ a[:4].T, "by itself"),
    "a batch of one-hots": (
        lambda a, b, v: jnp.einsum("bi,bij->bj", jax.nn.one_hot(IDS, N), a.reshape(64, N, 4)),
        "neither over the classes",
    ),
    "a long sum by class": (
        lambda a, b, v: jax.nn.one_hot(jnp.tile(IDS, 512), N).T @ a.reshape(-1, 2),
        "less accurate",
    ),
    "a long weighted sum": (
        lambda a, b, v: (jnp.tile(a[:, :4], (N, 1)) @ b[:4] * a.reshape(-1, 1)).sum(0),
        "65536 terms in sequence",
    ),
    "much of a sort": (lambda a, b, v: jnp.sort(a)[:, :100], "100 of 256"),
    "a sort that is returned": (lambda a, b, v: (jnp.sort(a)[:, 0], jnp.sort(a)), "elsewhere"),
    "an unstable sort": (lambda a, b, v: jnp.argsort(a, stable=False)[:, 0], "ties"),
    "wide keys": (lambda a, b, v: jnp.sort(a.astype(int))[:, 0], "int32"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_near_misses(name):
    fn, reason = LEFT_ALONE[name]
    assert_declines(fn, A, B, V, because=reason)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("end", [slice(20), slice(-20, None)])
def test_the_top_of_a_sort_keeps_ties_zeros_and_nans(end, descending):
    odd = np.array([np.nan, -np.nan, 0, -0.0, 1, -1], np.float32)
    shares = [0.02, 0.02, 0.46, 0.46, 0.02, 0.02]
    x = np.random.default_rng(0).choice(odd, (16, N), p=shares)

    def both(x):
        bits = lax.bitcast_convert_type(jnp.sort(x, descending=descending)[:, end], np.int32)
        return bits, jnp.argsort(x, descending=descending)[:, end]

    assert fired(assert_like_jit(both, x, numerics="strict"), x) == ["top_of_sort"] * 2


def test_a_gradient_around_a_sort_keeps_its_ties():
    def largest(x):
        return jnp.sort(x)[-1]

    x = jnp.zeros(4096)
    assert fired(largest, x) == ["top_of_sort"]
    assert_same(jax.grad(tracer.compile(largest))(x), jax.grad(largest)(x))


def test_an_unused_nan_vanishes_and_a_used_one_shows():
    def lookup(table):
        return jax.nn.one_hot(IDS, N) @ table

    table = A.at[1].set(np.nan).at[5, 0].set(np.nan)
    assert np.argwhere(np.isnan(tracer.compile(lookup)(table))).tolist() == [[3, 0]]
    tracer.verify(lookup, table)


def test_a_loop_around_the_compiled_function_keeps_what_xla_hoists():
    step = tracer.compile(lambda a, b, v: a @ b @ v)
    loop = jax.jit(lambda a, b, v: lax.fori_loop(0, 9, lambda _, v: step(a, b, v), v))
    assert f"{N}x{N}xf32" in products(loop, A, B, V)


def test_a_rule_may_fire_for_each_link_of_a_long_chain():
    def layers(x, a, b):
        for scale in range(70):
            x = jnp.tanh(x @ ((a[:, :16] + scale) @ b[:16]))
        return x[-1]

    assert len(fired(layers, A, A, B)) > 70


def test_low_rank_factors_get_their_gradients_without_the_full_one():
    def loss(factors, w, x):
        return jnp.tanh(x @ (w + factors[0] @ factors[1]) / N).sum()

    args = (A[:, :4], B[:4]), A, jnp.concatenate([A, B])
    step = assert_like_jit(jax.grad(loss), *args, rtol=1e-5)
    full = f"(tensor<{2 * N}x{N}xf32>, tensor<{2 * N}x{N}xf32>) -> tensor<{N}x{N}xf32>"
    assert full in jax.jit(jax.grad(loss)).lower(*args).as_text()
    assert full not in step.lower(*args).as_text()
    # The full gradient is wanted too, so it is built anyway.
    assert "reorder_products" not in fired(jax.grad(loss, (0, 1)), *args)


def test_an_inverse_is_not_formed():
    args = A + 32 * jnp.eye(N), V
    for fn in (lambda a, v: jnp.linalg.inv(a) @ v, lambda a, v: v @ jnp.linalg.inv(a)):
        step = assert_like_jit(fn, *args, rtol=1e-5)
        assert fired(step, *args) == ["solve_for_inverse"]
        assert f"{N}xf32" in products(jax.jit(fn), *args)
        assert not products(step, *args)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda a, b, v: ((i := jnp.linalg.inv(a)) @ v, i), "the inverse is needed elsewhere"),
        (lambda a, b, v: jnp.linalg.solve(a, jnp.eye(N, k=1)) @ v, None),
        (lambda a, b, v: jnp.tile(a, (8, 1)) @ (b + a[:, :4] @ a[:4]), "too little"),
        (lambda a, b, v: (v @ (w := b + a[:, :4] @ a[:4]), w), None),
        (lambda a, b, v: ((y := a @ b)[IDS[:4]], y), None),
        (lambda a, b, v: (a @ b).cumprod(0)[IDS[:4]], None),
        (lambda a, b, v: (a @ b)[jnp.tile(IDS, 99), jnp.tile(IDS, 99)], "too little"),
    ],
)
def test_near_misses_of_matrices_and_gathers(fn, reason):
    assert_declines(fn, A, B, V, because=reason)


def test_rules_fire_on_values_that_vary_in_a_shard_map():
    def local(a, b, ids):
        return (a @ b)[ids], (b @ a)[ids, ids], jnp.linalg.inv(a) @ b[0]

    mesh, split = Mesh(jax.devices()[:1], ("x",)), PartitionSpec("x")
    fn = jax.shard_map(local, mesh=mesh, in_specs=split, out_specs=split)
    args = A + 32 * jnp.eye(N), B, IDS[-16:]
    step = assert_like_jit(fn, *args, rtol=1e-5)
    assert fired(step, *args) == ["gather_first", "sampled_product", "solve_for_inverse"]


def test_a_product_that_names_its_layout_may_change_its_rank():
    def fn(a, b):
        whole, x = PartitionSpec(), a.reshape(4, 16, 32, 32)
        gradient = lax.dot_general(x, x, (((0, 1), (0, 1)), ((), ())), out_sharding=whole)
        return gradient, jnp.dot(a, b, out_sharding=whole)[IDS, IDS]

    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])):
        assert sorted(fired(fn, A, B)) == ["flatten_weight_gradient", "sampled_product"]


THINNED = {
    "slice_first": lambda dot, a, b: dot(a, b)[3],
    "gather_first": lambda dot, a, b: dot(a, b)[:, IDS[:1]],
    "low_rank_update": lambda dot, a, b: dot(a[:2], b + b[:, :1] @ b[:1]),
    "sampled_product": lambda dot, a, b: dot(a, b)[IDS, IDS],
}


@pytest.mark.parametrize("rule", THINNED)
def test_a_product_is_made_thinner_only_if_it_keeps_its_digits(rule):
    def thinned(depth, precision=None):
        shapes = (jax.ShapeDtypeStruct(x, np.float32) for x in ((N, depth), (depth, N)))
        return lambda a, b: THINNED[rule](partial(jnp.dot, precision=precision), a, b), *shapes

    assert fired(*thinned(2**14)) == [rule]
    assert "names an algorithm" in reasons(*thinned(N, "BF16_BF16_F32"))
    # XLA adds the terms of a single entry pairwise.
    assert ("in sequence" in reasons(*thinned(2**17))) == (rule != "sampled_product")


def test_sampling_a_product_takes_no_more_memory_than_forming_it():
    def sampled(a, ids):
        return (a @ a)[ids, ids[::-1]]

    a = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    assert fired(sampled, a, jax.ShapeDtypeStruct((4096,), np.int32)) == ["sampled_product"]
    assert "more memory" in reasons(sampled, a, jax.ShapeDtypeStruct((60_000,), np.int32))


@pytest.mark.parametrize(
    ("rows", "kept", "doubtful"),
    [(N, slice(100), True), (N, slice(90, 170), False), (4, slice(3), True), (1, slice(3), False)],
)
def test_a_sort_near_the_break_even_point_is_left_to_the_autotuner(rows, kept, doubtful):
    (declined,) = tracer.explain(lambda a: jnp.sort(a)[:, kept], A[:rows]).declined
    assert (declined.rule, declined.doubtful) == ("top_of_sort", doubtful)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, mask, w: (x.reshape(1, -1, 4) * mask.reshape(-1, 4)).sum(-1),
        lambda x, mask, w: (((x * (shared := mask.astype(float))) @ w)[-1], shared),
        lambda x, mask, w: (((x * (shared := mask.astype(float))) @ w)[jnp.arange(2)], shared),
        lambda x, mask, w: ((x * mask) @ w).sum(0) @ w[0],
    ],
)
def test_a_nan_behind_a_boolean_mask_vanishes_as_it_does_in_xla(fn):
    mask = normal(256, 256) > 0
    args = jnp.where(mask, normal(256, 256, seed=1), jnp.nan), mask, normal(256, 256, seed=2)
    assert fired(fn, *args)
    assert np.isfinite(jax.tree.leaves(assert_like_jit(fn, *args, rtol=1e-4)(*args))[0]).all()


@pytest.mark.parametrize(
    ("fn", "shapes", "reason"),
    [
        (lambda x, w: (x @ w)[jnp.arange(512) * 7], [(1024,), (1024, 4096)], "too little"),
        (lambda a, b, c: ((a @ b) * c).sum(), [(4096, 16), (16, 512), (4096, 512)], "nearly as"),
    ],
)
def test_forms_that_only_look_cheaper(fn, shapes, reason):
    assert_declines(fn, *(jax.ShapeDtypeStruct(x, np.float32) for x in shapes), because=reason)
