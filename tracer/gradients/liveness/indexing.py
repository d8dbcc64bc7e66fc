"""Liveness through operations whose indices are known only when the program runs.

Each is applied to the mask itself, which keeps size 1 along the axes that are taken whole.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tracer.gradients.liveness.interpreter import carries
from tracer.gradients.liveness.layouts import loosened
from tracer.gradients.liveness.masks import (
    Fact,
    Mask,
    State,
    Tracked,
    any_along,
    as_mask,
    is_zero,
    narrow,
    new_mask,
    union,
    widen,
)
from tracer.gradients.liveness.shapes import alike, moved
from tracer.gradients.markers import applies_function
from tracer.ir.graph import Node
from tracer.ir.ops import Gather, Scatter


@carries("dynamic_slice")
def _dynamic_slice(node: Node, x: Tracked, *starts: Tracked) -> State:
    if not isinstance(x.state, Mask):
        return x.state
    pairs = zip(node.params["slice_sizes"], x.state.shape, strict=True)
    sizes = [1 if size == 1 else wanted for wanted, size in pairs]
    return new_mask(
        lax.dynamic_slice(
            x.state.array,
            [loosened(each.array) for each in starts],
            sizes,
            allow_negative_indices=False,
        )
    )


@carries("dynamic_update_slice")
def _dynamic_update(node: Node, x: Tracked, update: Tracked, *starts: Tracked) -> State:
    if (state := alike([x.state, update.state])) is not None:
        return state
    shape, window = node.inputs[0].shape, node.inputs[1].shape
    old, new = as_mask(x.state, len(shape)), as_mask(update.state, len(shape))
    partial = tuple(axis for axis, size in enumerate(shape) if size != window[axis])
    axes = [a for a in range(len(shape)) if a in partial or old.varies([a]) or new.varies([a])]
    masks = widen(jnp, old.array, shape, axes), widen(jnp, new.array, window, axes)
    array = lax.dynamic_update_slice(
        *masks, [loosened(each.array) for each in starts], allow_negative_indices=False
    )
    if not is_zero(x.state):
        return new_mask(array)
    return new_mask(array, wider=any_along(update.state, partial), scattered=partial)


@carries("gather")
def _gather(node: Node, x: Tracked, indices: Tracked) -> State:
    gather, params = Gather(node), node.params
    shape = gather.operand.shape
    if gather.fills and params["fill_value"] != 0:
        return Fact.LIVE
    # An update whose index is out of range is dead, even if all of the scatter's result is live.
    if not isinstance(x.state, Mask) and not (gather.fills and x.state is Fact.LIVE):
        return x.state
    live = as_mask(x.state, len(shape))
    numbers, sizes = gather.numbers, list(params["slice_sizes"])
    indexed = {*numbers.start_index_map, *numbers.operand_batching_dims}
    for axis in set(range(len(shape))) - indexed:
        sizes[axis] = sizes[axis] if live.varies([axis]) else 1
    mask, where = widen(jnp, live.array, shape, indexed), loosened(indices.array)
    return new_mask(lax.gather(mask, where, numbers, sizes, mode=params["mode"], fill_value=False))


@carries("scatter-add", "scatter-sub", "scatter")
def _scatter(node: Node, x: Tracked, indices: Tracked, updates: Tracked) -> State:
    scatter = Scatter(node)
    if applies_function(node):
        return Fact.LIVE
    if (state := alike([x.state, updates.state])) is not None:
        return state
    if is_zero(updates.state):
        if node.op != "scatter":
            return x.state
        return narrow(x.state, not_overwritten(scatter, indices.array))
    if x.state in (Fact.LIVE, Fact.COEFFICIENT):
        return Fact.LIVE
    live = as_mask(updates.state, len(scatter.updates.shape))
    written, scattered = _written(scatter, indices.array, live)
    wider = _along_kept_axes(scatter, updates.state, scattered)
    return union(x.state, new_mask(written, wider=wider, scattered=scattered), written.ndim)


def not_overwritten(scatter: Scatter, indices: Any) -> Mask:
    everywhere = as_mask(Fact.LIVE, len(scatter.updates.shape))
    written, _ = _written(scatter, indices, everywhere)
    return Mask(~written)


def _written(scatter: Scatter, indices: Any, live: Mask) -> tuple[Any, tuple[int, ...]]:
    """Where a scatter writes a live update, and the axes along which its indices decide that."""
    shape, update_shape = scatter.operand.shape, scatter.updates.shape
    whole = {
        axis: of_updates
        for of_updates, axis in scatter.window_axes.items()
        if shape[axis] == update_shape[of_updates]
    }
    uniform = {axis: each for axis, each in whole.items() if not live.varies([each])}
    sizes = [1 if axis in uniform else size for axis, size in enumerate(shape)]
    full = set(range(len(update_shape))) - set(uniform.values())
    marks = widen(jnp, live.array, update_shape, full).astype(np.uint8)
    blank, mode = jnp.zeros(sizes, np.uint8), scatter.node.params["mode"]
    written = lax.scatter_max(blank, loosened(indices), marks, scatter.numbers, mode=mode)
    kept = {*whole, *scatter.batching_axes.values()}
    return written > 0, tuple(axis for axis in range(len(shape)) if axis not in kept)


def _along_kept_axes(scatter: Scatter, updates: State, scattered: Sequence[int]) -> State:
    """Which rows can get a live update, as far as that shows without the indices."""
    if not isinstance(updates, Mask):
        return Fact.LIVE
    windows = scatter.window_axes
    by_index = [axis for axis in range(len(updates.shape)) if axis not in windows]
    source = {axis: of_updates for of_updates, axis in windows.items()}
    source.update({axis: by_index[at] for at, axis in scatter.batching_axes.items()})
    kept = [source[axis] for axis in range(len(scatter.operand.shape)) if axis not in scattered]
    dropped = [axis for axis in range(len(updates.shape)) if axis not in kept]

    def move(xp: Any, mask: Any) -> Any:
        rows = mask.transpose([*kept, *dropped]).reshape([mask.shape[axis] for axis in kept])
        return xp.expand_dims(rows, tuple(scattered))

    return moved(any_along(updates, dropped), move)
