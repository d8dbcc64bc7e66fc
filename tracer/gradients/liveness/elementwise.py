"""Liveness through operations on each element alone."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from tracer.gradients.liveness.indexing import not_overwritten
from tracer.gradients.liveness.interpreter import apply, carries, handles
from tracer.gradients.liveness.layouts import loosened
from tracer.gradients.liveness.masks import (
    Choice,
    Fact,
    Mask,
    State,
    Tracked,
    as_mask,
    clean,
    is_cotangent,
    narrow,
    union,
)
from tracer.gradients.markers import NotOverwritten, Reach, Selected, marker_p
from tracer.ir import ops
from tracer.ir.graph import Constant, Node, Value

_NEVER_DEAD = (Fact.COEFFICIENT, Fact.ZEROS, Fact.LIVE)
_ZERO_AT_ZERO = frozenset(
    {"neg", "conj", "real", "imag", "abs", "sign", "tanh", "round"}
    | {"reduce_precision", "convert_element_type"}
)
_CLIPS: dict[str, Any] = {
    "max": jnp.maximum,
    "min": jnp.minimum,
    "clamp": lambda low, x, high: jnp.clip(x, low, high),
}


@handles(marker_p.name)
def _marker(node: Node, condition: Tracked, cotangent: Tracked) -> list[Tracked]:
    choice, shape = node.params["choice"], node.outputs[0].shape
    if isinstance(choice, NotOverwritten):
        state = narrow(cotangent.state, not_overwritten(choice.scatter, condition.array))
    else:
        known = None if choice.known is None else _is_chosen(np, choice.known, choice, len(shape))
        live = _is_chosen(jnp, loosened(condition.array), choice, len(shape))
        chosen = Mask(live, known, is_shallow=choice.reach is Reach.LAYER)
        is_binary = node.inputs[0].dtype == bool
        identity = Choice(condition.array, choice.axes, choice.case) if is_binary else None
        state = narrow(cotangent.state, chosen, identity)
    return [Tracked(cotangent.array, state)]


def _is_chosen(xp: Any, condition: Any, choice: Selected, rank: int) -> Any:
    condition = xp.asarray(condition)
    if condition.dtype != bool:
        condition = condition == choice.case
    elif not choice.case:
        condition = ~condition
    in_order = condition.transpose(np.argsort(choice.axes))
    return xp.expand_dims(in_order, [axis for axis in range(rank) if axis not in choice.axes])


@carries(*_ZERO_AT_ZERO, *ops.COPIES, *ops.ANNOTATIONS)
def _keeps_zero(node: Node, *operands: Tracked) -> list[State]:
    return [each.state for each in operands]


@carries(*ops.SUMS, "complex")
def _sum(node: Node, *operands: Tracked) -> State:
    join = functools.partial(union, rank=len(node.outputs[0].shape))
    return functools.reduce(join, (each.state for each in operands))


@carries("select_n")
def _select(node: Node, _: Tracked, *cases: Tracked) -> State:
    return _sum(node, *cases) if len(cases) > 1 else cases[0].state


@carries(*_CLIPS)
def _clip(node: Node, *operands: Tracked) -> State:
    """Rules that clip, with bounds on either side of zero, leave a dead element zero."""
    cotangents = [each for each in operands if is_cotangent(each.state)]
    if len(cotangents) > 1 or cotangents[0].state is Fact.LIVE:
        return Fact.LIVE
    at_zero = [0 if each is cotangents[0] else loosened(each.array) for each in operands]
    moved = _CLIPS[node.op](*at_zero) != 0
    return union(cotangents[0].state, Mask(moved), len(node.outputs[0].shape))


@handles(*ops.SCALINGS)
def _product(node: Node, *operands: Tracked) -> list[Tracked]:
    (result,) = apply(node, *operands)
    factors = (0, 1) if node.op == "mul" else (0,)
    partly_dead = (at for at in factors if operands[at].state not in _NEVER_DEAD)
    if (at := next(partly_dead, None)) is None:
        return [Tracked(result, Fact.LIVE)]
    state, coefficient = operands[at].state, node.inputs[1 - at]
    state = as_mask(state, result.ndim) if isinstance(state, Mask) else state
    if _is_harmless(coefficient):
        return [Tracked(result, state)]
    # A factor that all rows share spoils the live ones too. Leaving it keeps a lookup sparse.
    if isinstance(state, Mask) and state.scattered and not _varies(coefficient, state.scattered):
        return [Tracked(clean(result, state.wider), state)]
    return [Tracked(clean(result, state), state)]


def _is_harmless(coefficient: Value) -> bool:
    if not (isinstance(coefficient, Constant) and coefficient.literal):
        return False
    with np.errstate(over="ignore"):
        size = np.abs(np.asarray(coefficient.data, coefficient.dtype))
    return bool(np.all(np.isfinite(size) & (size >= jnp.finfo(coefficient.dtype).tiny)))


def _varies(value: Value, axes: tuple[int, ...]) -> bool:
    return bool(value.shape) and any(value.shape[axis] != 1 for axis in axes)
