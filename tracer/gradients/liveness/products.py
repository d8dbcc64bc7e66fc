"""Liveness through sums of products. A dead row must meet zeros in the other operand."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracer.gradients.liveness.interpreter import apply, carries, handles
from tracer.gradients.liveness.masks import (
    Fact,
    Mask,
    State,
    Tracked,
    any_along,
    as_mask,
    clean,
    new_mask,
    widen,
)
from tracer.gradients.liveness.shapes import moved
from tracer.ir.graph import Node
from tracer.ir.ops import Dot

# Given a node, which operand is partly dead and its mask: where the other operand and the result
# are live.
Spread = Callable[[Node, int, Mask], tuple[State, State]]


def _bilinear(node: Node, operands: Sequence[Tracked], spread: Spread) -> list[Tracked]:
    if any(each.state is Fact.DEAD for each in operands):
        return [Tracked(clean(apply(node, *operands)[0], Fact.DEAD), Fact.DEAD)]
    masks = {at: each.state for at, each in enumerate(operands) if isinstance(each.state, Mask)}
    masks = {at: mask for at, mask in masks.items() if not mask.is_shallow}
    if not masks:
        return [Tracked(apply(node, *operands)[0], Fact.LIVE)]
    side, mask = masks.popitem()
    used, state = spread(node, side, mask)
    cleaned = [
        each if at == side else Tracked(clean(each.array, used), each.state)
        for at, each in enumerate(operands)
    ]
    (result,) = apply(node, *cleaned)
    # If nothing at all is live, the other operand is all zeros by now.
    already_zero = isinstance(used, Mask) and isinstance(state, Mask) and state.array.size == 1
    return [Tracked(result if already_zero else clean(result, state), state)]


def _placed(state: State, places: dict[int, int], rank: int) -> State:
    """`state` with each axis in `places` moved there. It must not vary along the others."""

    def move(_: Any, mask: Any) -> Any:
        order = sorted(places, key=places.__getitem__)
        sizes = {places[axis]: mask.shape[axis] for axis in order}
        rest = [axis for axis in range(mask.ndim) if axis not in places]
        return mask.transpose([*order, *rest]).reshape([sizes.get(at, 1) for at in range(rank)])

    return moved(state, move)


@handles("dot_general")
def _dot(node: Node, *operands: Tracked) -> list[Tracked]:
    return _bilinear(node, operands, _spread_by_dot)


def _spread_by_dot(node: Node, side: int, mask: Mask) -> tuple[State, State]:
    dot, other = Dot(node), 1 - side
    used: State = Fact.LIVE
    if mask.varies(dot.contracted[side]):
        in_other = dict(zip(dot.contracted[side], dot.contracted[other], strict=True))
        in_other.update(zip(dot.batch[side], dot.batch[other], strict=True))
        used = _placed(any_along(mask, dot.free(side)), in_other, len(node.inputs[other].shape))
    rank = len(node.outputs[0].shape)
    labels = dot.operand_labels(range(rank), [-1] * dot.contracted_rank)[side]
    in_result = {axis: at for axis, at in enumerate(labels) if at >= 0}
    return used, _placed(any_along(mask, dot.contracted[side]), in_result, rank)


@handles("conv_general_dilated")
def _convolution(node: Node, *operands: Tracked) -> list[Tracked]:
    return _bilinear(node, operands, _spread_by_convolution)


def _spread_by_convolution(node: Node, side: int, mask: Mask) -> tuple[State, State]:
    """Each operand's axes are: a free one, a contracted one, and the spatial ones."""
    params, rank = node.params, len(mask.shape)
    *specs, out_spec = params["dimension_numbers"]
    free, contracted, *spatial = specs[side]
    _, other_contracted, *other_spatial = specs[1 - side]
    # Groups give the two operands different sizes along one axis.
    regrouped = [contracted] if params["feature_group_count"] > 1 else []
    regrouped += [free] if params["batch_group_count"] > 1 and side == 0 else []
    state = any_along(mask, regrouped)
    if not isinstance(state, Mask):
        return state, state
    rows, columns = any_along(state, [contracted]), any_along(state, [free])
    if not state.varies(spatial):
        used: State = Fact.LIVE
        if state.varies([contracted]):
            used = _placed(columns, {contracted: other_contracted}, rank)
        return used, _placed(rows, {free: out_spec[side]}, rank)

    def convolve(live: State, other: Any) -> Any:
        mine = widen(jnp, as_mask(live, rank).array, node.inputs[side].shape, spatial)
        pair = (mine.astype(np.float32), other)
        plain = {"feature_group_count": 1, "batch_group_count": 1}
        unset = dict.fromkeys(
            params.keys() & {"precision", "preferred_element_type", "out_sharding"}
        )
        return node.primitive.bind(*pair[:: -1 if side else 1], **{**params, **plain, **unset})

    def ones(width: int) -> Any:
        sizes = {axis: node.inputs[1 - side].shape[axis] for axis in other_spatial}
        shape = [(sizes | {other_contracted: width}).get(a, 1) for a in range(rank)]
        # Inside shard_map it must vary as the mask does, or all devices' counts are added up.
        return lax.full_like(mask.array, 1, np.float32, shape)

    width = as_mask(columns, rank).shape[contracted]
    used_count = _read_count(lambda other: convolve(columns, other), ones(width))
    return new_mask(used_count > 0.5), new_mask(convolve(rows, ones(1)) > 0.5)


def _read_count(linear: Callable[[Any], Any], like: Any) -> Any:
    """The total weight with which each element of its operand enters the results of `linear`."""
    result, pull_back = jax.vjp(linear, like)
    return pull_back(jnp.ones_like(result))[0]


@carries("reduce_window_sum")
def _window_sum(node: Node, x: Tracked) -> State:
    if not isinstance(x.state, Mask) or not x.state.varies(pooled := _pooled_axes(node)):
        return x.state
    weights = widen(jnp, x.state.array, node.inputs[0].shape, pooled).astype(np.float32)
    return new_mask(node.primitive.bind(weights, **node.params) > 0.5)


@carries("select_and_scatter_add")
def _unpool(node: Node, x: Tracked, operand: Tracked) -> State:
    """All of a live window is live, not only its winner."""
    if not isinstance(x.state, Mask) or not x.state.varies(pooled := _pooled_axes(node)):
        return x.state
    weights = widen(jnp, x.state.array, node.inputs[0].shape, pooled).astype(np.float32)
    window = [node.params[each] for each in ("window_dimensions", "window_strides", "padding")]
    like = widen(jnp, weights.max(pooled, keepdims=True), node.inputs[1].shape, pooled)
    count = _read_count(lambda y: weights * lax.reduce_window(y, 0.0, lax.add, *window), like)
    return new_mask(count > 0.5)


def _pooled_axes(node: Node) -> list[int]:
    rank = len(node.outputs[0].shape)
    steps = (
        node.params.get(each, (1,) * rank)
        for each in ("window_dimensions", "window_strides", "base_dilation")
    )
    described = zip(*steps, map(tuple, node.params["padding"]), strict=True)
    return [axis for axis, each in enumerate(described) if each != (1, 1, 1, (0, 0))]


@handles("triangular_solve")
def _triangular_solve(node: Node, matrix: Tracked, x: Tracked) -> list[Tracked]:
    (result,) = apply(node, matrix, x)
    mixed = result.ndim - (2 if node.params["left_side"] else 1)
    state = any_along(x.state, [mixed]) if matrix.state is Fact.COEFFICIENT else Fact.LIVE
    return [Tracked(clean(result, state), state)]


@handles("custom_linear_solve")
def _linear_solve(node: Node, *operands: Tracked) -> list[Tracked]:
    """Which axes it mixes is hidden in functions, so all that is known is whether any is live."""
    results, states = apply(node, *operands), [each.state for each in operands]
    masks = [each for each in states if isinstance(each, Mask)]
    if Fact.LIVE in states or not masks:
        return [Tracked(each, Fact.LIVE) for each in results]
    live = Mask(jnp.stack([each.array.any() for each in masks]).any())
    return [Tracked(clean(each, live), as_mask(live, each.ndim)) for each in results]
