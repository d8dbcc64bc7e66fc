"""Liveness through operations that move or add up elements in a way that is fixed in advance."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from tracer.gradients.liveness.interpreter import carries
from tracer.gradients.liveness.masks import (
    Fact,
    Mask,
    State,
    Tracked,
    any_along,
    as_mask,
    combine,
    is_zero,
    widen,
)
from tracer.ir.graph import Node
from tracer.ir.ops import JOINS, joined_axis


def moved(state: State, move: Callable[[Any, Any], Any]) -> State:
    return combine(move, state) if isinstance(state, Mask) else state


def alike(states: Sequence[State]) -> State | None:
    """The state of an array that is pieced together from these, if they are all of one kind."""
    if all(map(is_zero, states)):
        return Fact.DEAD
    return Fact.LIVE if all(each in (Fact.LIVE, Fact.COEFFICIENT) for each in states) else None


@carries("broadcast_in_dim")
def _broadcast(node: Node, x: Tracked) -> State:
    kept = node.params["broadcast_dimensions"]
    new = [axis for axis in range(len(node.outputs[0].shape)) if axis not in kept]
    return moved(x.state, lambda xp, mask: xp.expand_dims(mask.transpose(np.argsort(kept)), new))


@carries("reduce_sum", "squeeze")
def _drop_axes(node: Node, x: Tracked) -> State:
    axes = tuple(node.params["axes" if node.op == "reduce_sum" else "dimensions"])
    return moved(any_along(x.state, axes), lambda _, mask: mask.squeeze(axes))


@carries("transpose")
def _transpose(node: Node, x: Tracked) -> State:
    return moved(x.state, lambda _, mask: mask.transpose(node.params["permutation"]))


@carries("rev")
def _reverse(node: Node, x: Tracked) -> State:
    return moved(x.state, lambda xp, mask: xp.flip(mask, tuple(node.params["dimensions"])))


@carries("reshape")
def _reshape(node: Node, x: Tracked) -> State:
    order = node.params["dimensions"] or range(len(node.inputs[0].shape))
    old, new = [node.inputs[0].shape[axis] for axis in order], node.outputs[0].shape
    if 0 in old:
        return Fact.LIVE

    def move(xp: Any, mask: Any) -> Any:
        mask, sizes = mask.transpose(tuple(order)), [1] * len(new)
        for before, after in _regrouped_axes(old, new):
            if any(mask.shape[axis] != 1 for axis in before):
                mask = widen(xp, mask, old, before)
                sizes[after.start : after.stop] = new[after.start : after.stop]
        return mask.reshape(sizes)

    return moved(x.state, move)


def _regrouped_axes(old: Sequence[int], new: Sequence[int]) -> list[tuple[range, range]]:
    """The shortest runs of axes, before and after a reshape, that hold the same elements."""
    cuts = [
        (i, j)
        for i in range(len(old) + 1)
        for j in range(len(new) + 1)
        if math.prod(old[:i]) == math.prod(new[:j])
        and old[i : i + 1] != [1]
        and list(new[j : j + 1]) != [1]
    ]
    return [(range(i, k), range(j, m)) for (i, j), (k, m) in itertools.pairwise(cuts)]


@carries("slice")
def _slice(node: Node, x: Tracked) -> State:
    starts, limits = node.params["start_indices"], node.params["limit_indices"]
    return _cut(
        x.state, list(map(slice, starts, limits, node.params["strides"] or [1] * len(starts)))
    )


@carries("split")
def _split(node: Node, x: Tracked) -> list[State]:
    before = [slice(None)] * node.params["axis"]
    bounds = itertools.pairwise(itertools.accumulate(node.params["sizes"], initial=0))
    return [_cut(x.state, [*before, slice(*each)]) for each in bounds]


@carries("unstack")
def _unstack(node: Node, x: Tracked) -> list[State]:
    axis = node.params["axis"]
    parts = ([*[slice(None)] * axis, slice(at, at + 1)] for at in range(len(node.outputs)))
    return [moved(_cut(x.state, each), lambda _, mask: mask.squeeze(axis)) for each in parts]


def _cut(state: State, parts: Sequence[slice]) -> State:
    def move(_: Any, mask: Any) -> Any:
        pairs = zip(parts, mask.shape, strict=False)
        return mask[tuple(slice(None) if size == 1 else part for part, size in pairs)]

    return moved(state, move)


@carries(*JOINS)
def _join(node: Node, *pieces: Tracked) -> State:
    states = [each.state for each in pieces]
    if (state := alike(states)) is not None:
        return state
    stacks, rank = node.op == "stack", len(node.inputs[0].shape)
    axis = joined_axis(node)
    lengths = [1 if stacks else value.shape[axis] for value in node.inputs]

    def move(xp: Any, *masks: Any) -> Any:
        parts = [xp.expand_dims(each, axis) if stacks else each for each in masks]
        varying = {at for each in parts for at, size in enumerate(each.shape) if size != 1}
        whole = node.outputs[0].shape
        widened = []
        for part, length in zip(parts, lengths, strict=True):
            shape = (*whole[:axis], length, *whole[axis + 1 :])
            widened.append(widen(xp, part, shape, {axis, *varying}))
        return xp.concatenate(widened, axis)

    return combine(move, *(as_mask(each, rank) for each in states))


@carries("tile")
def _tile(node: Node, x: Tracked) -> State:
    def move(xp: Any, mask: Any) -> Any:
        pairs = zip(node.params["reps"], mask.shape, strict=True)
        return xp.tile(mask, [1 if size == 1 else count for count, size in pairs])

    return moved(x.state, move)


@carries("pad")
def _pad(node: Node, x: Tracked, filler: Tracked) -> State:
    config, shape = node.params["padding_config"], node.inputs[0].shape
    if not is_zero(filler.state):
        return Fact.LIVE
    if is_zero(x.state):
        return Fact.DEAD
    mask = as_mask(x.state, len(shape))
    padded = [
        axis
        for axis, (low, high, inside) in enumerate(config)
        if mask.varies([axis]) or any(not isinstance(n, int) or n > 0 for n in (low, high, inside))
    ]
    config = [each if axis in padded else (0, 0, 0) for axis, each in enumerate(config)]

    def move(xp: Any, mask: Any) -> Any:
        mask = widen(xp, mask, shape, padded)
        return _pad_known(mask, config) if xp is np else lax.pad(mask, False, config)

    return combine(move, mask)


def _pad_known(mask: Any, config: Sequence[tuple[int, int, int]]) -> Any:
    for axis, (low, high, inside) in enumerate(config):
        size, before = mask.shape[axis], (slice(None),) * axis
        span, start = max(0, size + (size - 1) * inside), max(low, 0)
        spread = np.zeros_like(
            mask, shape=(*mask.shape[:axis], start + span + max(high, 0), *mask.shape[axis + 1 :])
        )
        spread[(*before, slice(start, start + span, inside + 1))] = mask
        mask = spread[(*before, slice(max(-low, 0), spread.shape[axis] - max(-high, 0)))]
    return mask


@carries("cumsum")
def _cumulative_sum(node: Node, x: Tracked) -> State:
    axis, reverse = node.params["axis"], node.params["reverse"]

    def move(xp: Any, mask: Any) -> Any:
        seen = xp.cumsum(xp.flip(mask, axis) if reverse else mask, axis, dtype=np.int32) > 0
        return xp.flip(seen, axis) if reverse else seen

    return moved(x.state, move)


@carries("fft")
def _fourier_transform(node: Node, x: Tracked) -> State:
    rank = len(node.inputs[0].shape)
    return any_along(x.state, range(rank - len(node.params["fft_lengths"]), rank))
