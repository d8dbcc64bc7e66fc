"""The gradient of max and min pooling."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from lowering.cpu.windows import Position, fold_taps, strided_view
from lowering.registry import Context, Unsuitable, lowers

_NO_TAP = -1
_MAX_CONTESTED_TAPS = 16


@lowers(primitives.select_and_scatter_add_p, platform="cpu", exact=True)
def max_pool_gradient(
    context: Context,
    source: jax.Array,
    operand: jax.Array,
    *,
    select_prim: Primitive,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> jax.Array:
    """Find each window's winning tap, then let each element collect from the windows it won.

    XLA builds an index array per axis and scatters one element at a time.
    """
    if not jnp.issubdtype(operand.dtype, jnp.floating):
        raise Unsuitable(f"the operand is {operand.dtype}, not a real float")
    if 0 in source.shape or 0 in operand.shape:
        raise Unsuitable("the operand or the result is empty")

    window = window_dimensions
    strides = effective_strides(source.shape, window, window_strides)
    overlapping = any(size > stride for size, stride in zip(window, strides, strict=True))

    # As in JAX's own CPU lowering, padding competes as an infinity, and what it wins is lost.
    worst = np.array(-np.inf if select_prim is lax.ge_p else np.inf, operand.dtype)
    padded = lax.pad(operand, worst, [(low, high, 0) for low, high in padding])
    by_reduction = not overlapping and math.prod(window) > _MAX_CONTESTED_TAPS
    find_winners = _winners_by_reduction if by_reduction else _winners_by_contest
    winners = find_winners(padded, source.shape, select_prim, window, strides)
    # Without the barrier XLA finds a window's winner again for each element of the window.
    spread = _collect(source, lax.optimization_barrier(winners), window, strides)
    crop = [
        (-low, size + low - covered, 0)
        for (low, _), size, covered in zip(padding, operand.shape, spread.shape, strict=True)
    ]
    return lax.pad(spread, np.zeros((), spread.dtype), crop)


def effective_strides(
    counts: Sequence[int], window: Sequence[int], strides: Sequence[int]
) -> list[int]:
    """A lone window's stride is arbitrary: take the one that makes it a tile."""
    axes = zip(counts, window, strides, strict=True)
    return [size if count == 1 else stride for count, size, stride in axes]


def _tap_number(position: Position, window: Sequence[int]) -> Any:
    return sum(at * math.prod(window[axis + 1 :]) for axis, at in enumerate(position))


def _winners_by_contest(
    padded: jax.Array,
    shape: Sequence[int],
    keeps_lead: Primitive,
    window: Sequence[int],
    strides: Sequence[int],
) -> jax.Array:
    """The number of the tap that each window selects.

    The leader stays while it compares true against the next tap. So the first of equal values
    wins, and a NaN takes the lead and loses it to whatever follows, exactly as in XLA.
    """
    dtype = np.min_scalar_type(-math.prod(window))
    Entry = tuple[jax.Array, jax.Array]

    def entry(position: Position) -> Entry:
        value = strided_view(padded, position, shape, strides)
        return value, lax.full_like(value, _tap_number(position, window), dtype)

    def contest(leader: Entry, rival: Entry) -> Entry:
        stays = keeps_lead.bind(leader[0], rival[0])
        return lax.select(stays, leader[0], rival[0]), lax.select(stays, leader[1], rival[1])

    return fold_taps(window, entry, contest)[1]


def _winners_by_reduction(
    padded: jax.Array,
    shape: Sequence[int],
    keeps_lead: Primitive,
    window: Sequence[int],
    strides: Sequence[int],
) -> jax.Array:
    """The same for large windows that do not overlap: the first best tap after the last NaN."""
    fit = [(0, n * s - size, 0) for n, s, size in zip(shape, strides, padded.shape, strict=True)]
    tiles = lax.pad(padded, np.zeros((), padded.dtype), fit).reshape(_interleave(shape, strides))
    tiles = lax.slice(tiles, [0] * tiles.ndim, _interleave(shape, window))
    tiles = tiles if keeps_lead is lax.ge_p else -tiles
    axes = tuple(range(1, tiles.ndim, 2))
    last = math.prod(window) - 1
    tap = lax.iota(np.int32, last + 1).reshape(_interleave([1] * len(window), window))

    eligible = tap > jnp.where(jnp.isnan(tiles), tap, _NO_TAP).max(axes, keepdims=True)
    best = jnp.where(eligible, tiles, -np.inf).max(axes, keepdims=True)
    return jnp.where(eligible & (tiles == best), tap, last).min(axes)


def _interleave(outer: Sequence[int], inner: Sequence[int]) -> list[int]:
    return [size for pair in zip(outer, inner, strict=True) for size in pair]


def _collect(
    source: jax.Array, winners: jax.Array, window: Sequence[int], strides: Sequence[int]
) -> jax.Array:
    """Give each element of the padded operand the sum of `source` over the windows that it won.

    Along one axis, element `block * stride + phase` is tap `phase + back * stride` of window
    `block - back`. With blocks and phases on axes of their own, each `back` is a plain shift.
    """
    reach = [-(-size // stride) for size, stride in zip(window, strides, strict=True)]
    blocks = [count + far - 1 for count, far in zip(source.shape, reach, strict=True)]
    margins = [(far - 1, far - 1, 0) for far in reach]
    source = lax.pad(source, np.zeros((), source.dtype), margins)
    winners = lax.pad(winners, np.zeros((), winners.dtype), margins)
    split_shape = _interleave(blocks, strides)
    block_axes, phase_axes = range(0, len(split_shape), 2), range(1, len(split_shape), 2)

    def share(shift: Position) -> jax.Array:
        def shifted(x: jax.Array) -> jax.Array:
            view = strided_view(x, shift, blocks, [1] * x.ndim)
            return lax.broadcast_in_dim(view, split_shape, block_axes)

        backs = [far - 1 - at for far, at in zip(reach, shift, strict=True)]
        taps = _taps_by_phase(backs, window, strides).astype(winners.dtype)
        won = shifted(winners) == lax.broadcast_in_dim(taps, split_shape, phase_axes)
        return jnp.where(won, shifted(source), 0)

    covered = [count * stride for count, stride in zip(blocks, strides, strict=True)]
    return fold_taps(reach, share, lax.add).reshape(covered)


def _taps_by_phase(backs: Position, window: Sequence[int], strides: Sequence[int]) -> jax.Array:
    """For each phase, which tap it is of the window that starts `backs` blocks earlier."""
    traced = any(isinstance(back, jax.Array) for back in backs)
    xp: Any = jnp if traced else np
    phases = np.indices(strides, dtype=np.int32)
    position = [phases[axis] + back * strides[axis] for axis, back in enumerate(backs)]
    inside = xp.all(xp.stack([at < size for at, size in zip(position, window, strict=True)]), 0)
    return xp.where(inside, _tap_number(position, window), _NO_TAP)
