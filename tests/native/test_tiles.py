"""Loops over a batch: tiles that keep their own sums, and stacks that are written in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lowering.native.kernel import write_kernel
from lowering.native.reading import read
from lowering.native.stacks import is_unfilled
from tests.native.support import assert_like_xla, stablehlo

STEPS, WIDTH = 10, 64


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 4


def interface(fn, *args):
    return write_kernel(read(stablehlo(fn, *args)), 32).interface


def unfilled(fn, *args):
    return sum(is_unfilled(x) for op in read(stablehlo(fn, *args)).walk() for x in op.outputs)


def recurrence(weights, xs):
    def step(state, x):
        state = jnp.tanh(state @ weights + x)
        return state, (state, state.max(-1), state.argmax(-1))

    return lax.scan(step, jnp.zeros(xs.shape[1:]), xs)[1]


@pytest.mark.parametrize("batch", [32, 37])
def test_tiles_stack_in_the_results_unless_they_overlap(batch):
    args = numbers(WIDTH, WIDTH), numbers(STEPS, batch, WIDTH, seed=1)
    assert_like_xla(recurrence, *args, ulps=64)
    found = interface(recurrence, *args)
    stack_of_a_tile = args[1].nbytes // found.tiles
    assert found.tiles > 1
    assert (found.scratch_size < stack_of_a_tile) == (batch == 32)


def accumulating(start=0.0, inside=lambda total, state: state, after=lambda total: total):
    def fn(weights, xs):
        def step(carry, x):
            state, total = carry
            state = inside(total, jnp.tanh(state @ weights + x))
            return (state, total + state.T @ x), (state, state.sum())

        first = jnp.zeros(xs.shape[1:]), jnp.full((WIDTH, WIDTH), start)
        (_, total), stacks = lax.scan(step, first, xs)
        return after(total), stacks

    return fn


@pytest.mark.parametrize(("batch", "tiles"), [(32, 2), (50, 2), (96, 6), (37, 0)])
def test_each_tile_keeps_its_own_part_of_a_sum(batch, tiles):
    args = numbers(WIDTH, WIDTH), numbers(STEPS, batch, WIDTH, seed=1)
    fn = accumulating(after=lambda total: (total.T[1:], total.sum(), -total))
    found = interface(fn, *args)
    assert (found.tiles, len(found.summed)) == (tiles, 4 * bool(tiles))
    assert_like_xla(fn, *args, ulps=256)


@pytest.mark.parametrize(
    "fn",
    [
        accumulating(start=1.0),
        accumulating(after=lambda total: total + 1),
        accumulating(after=jnp.square),
        accumulating(after=lambda total: jnp.pad(total, 1, constant_values=2.0)),
        accumulating(inside=lambda total, state: state + total[0] / 64),
        accumulating(inside=lambda total, state: state - state.sum(0) / 64),
        accumulating(inside=lambda total, x: lax.cond(total[0, 0] > 0, jnp.sin, jnp.cos, x)),
    ],
)
def test_a_sum_that_is_needed_whole_keeps_the_batch_whole(fn):
    args = numbers(WIDTH, WIDTH), numbers(STEPS, 32, WIDTH, seed=1)
    assert not interface(fn, *args).summed
    assert_like_xla(fn, *args, ulps=256)


def filling(row_of, trips=16, reads=False, width=128):
    def fn(x):
        def step(count, stack):
            row = x[:width] * count + (stack[3, 0] if reads else 0)
            return lax.dynamic_update_slice(stack, row[None], (row_of(count), 0))

        def trip(carry):
            return carry[0] + 1, step(*carry)

        return lax.while_loop(lambda carry: carry[0] < trips, trip, (0, jnp.full((16, 128), 7.0)))

    return fn


@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (filling(lambda count: count), 1),
        (filling(lambda count: 15 - count), 1),
        (filling(lambda count: count, trips=15), 0),
        (filling(lambda count: count + 1), 0),
        (filling(lambda count: count & 14), 0),
        (filling(lambda count: count, reads=True), 0),
        (filling(lambda count: count, width=127), 0),
    ],
)
def test_only_a_stack_whose_every_row_is_written_starts_unfilled(fn, count):
    assert unfilled(fn, numbers(128)) == count
    assert_like_xla(fn, numbers(128), ulps=2)


def test_the_gradient_of_a_recurrence_fills_no_residual():
    def loss(weights, xs):
        return recurrence(weights, xs)[0].sum()

    args = numbers(WIDTH, WIDTH), numbers(STEPS, 32, WIDTH, seed=1)
    assert unfilled(jax.grad(loss, (0, 1)), *args) >= 2
    assert_like_xla(jax.grad(loss, (0, 1)), *args, ulps=256)
