"""What is known of an array in a transposed graph, and the algebra of that knowledge."""

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracer.gradients.liveness.layouts import beside, laid_out
from tracer.ir.folding import Known, is_small

CLEANING_SCOPE = "dead_to_zero"


class Fact(enum.Enum):
    COEFFICIENT = enum.auto()  # does not depend on the cotangents
    ZEROS = enum.auto()  # the same, and filled with zeros
    DEAD = enum.auto()  # a cotangent with no live element
    LIVE = enum.auto()  # a cotangent of which any element may be live


class Choice(NamedTuple):
    """One side of a select on booleans."""

    predicate: Any
    axes: tuple[int, ...]
    case: int

    def is_case(self, other: "Choice", case: int) -> bool:
        return self.predicate is other.predicate and (self.axes, self.case) == (other.axes, case)


@dataclass(frozen=True, eq=False)
class Mask:
    """A cotangent that is dead, and so zero, wherever `array` is False.

    `array` has the cotangent's rank, and size 1 on each axis along which it does not vary.
    """

    array: jax.Array
    known: Known | None = None  # the same, if it is known before the program runs
    wider: "State" = Fact.LIVE  # live wherever this is
    choice: Choice | None = None  # what narrowed `wider`
    scattered: tuple[int, ...] = ()  # the axes along which indices narrowed `wider`
    is_shallow: bool = False  # whether it ends at the next matmul or convolution

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def varies(self, axes: Collection[int]) -> bool:
        return any(self.shape[axis] != 1 for axis in axes)


State = Fact | Mask


class Tracked(NamedTuple):
    array: Any
    state: State


def is_cotangent(state: State) -> bool:
    return state is not Fact.COEFFICIENT and state is not Fact.ZEROS


def is_zero(state: State) -> bool:
    return state is Fact.DEAD or state is Fact.ZEROS


def new_mask(array: jax.Array, known: Known | None = None, **origin: Any) -> State:
    """A known mask shrinks to the axes that it varies on, and vanishes if it is all true."""
    if array.size == 0 or (known is not None and known.all()):
        return Fact.LIVE
    for axis in range(array.ndim):
        first = (slice(None),) * axis + (slice(1),)
        if known is not None and known.shape[axis] > 1 and (known == known[first]).all():
            array, known = array[first], known[first]
    return Mask(array, known, **origin)


def as_mask(state: State, rank: int) -> Mask:
    if isinstance(state, Mask):
        return state if state.array.ndim == rank else _with_rank(state, rank)
    filled = (1,) * rank, not is_zero(state)
    return Mask(jnp.full(*filled), np.full(*filled))


def combine(change: Callable[..., Any], *masks: Mask, **origin: Any) -> State:
    """The mask that `change(xp, *arrays)` makes, where `xp` is numpy or jax.numpy."""
    array = change(jnp, *(each.array for each in masks))
    foldable = is_small(array.shape) and all(each.known is not None for each in masks)
    known = np.asarray(change(np, *(each.known for each in masks))) if foldable else None
    return new_mask(array, known, is_shallow=all(each.is_shallow for each in masks), **origin)


def widen(xp: Any, array: Any, shape: Sequence[int], axes: Collection[int]) -> Any:
    """`array` at the full size that `shape` gives, along `axes` only."""
    sizes = [shape[axis] if axis in axes else size for axis, size in enumerate(array.shape)]
    return xp.broadcast_to(array, sizes)


def any_along(state: State, axes: Collection[int]) -> State:
    """Where any element along `axes` is live. Those axes stay, with size 1."""
    if isinstance(state, Mask) and state.scattered and set(state.scattered) <= set(axes):
        state = state.wider
    if not isinstance(state, Mask) or not state.varies(axes):
        return state
    return combine(lambda xp, mask: xp.any(mask, tuple(axes), keepdims=True), state)


def narrow(state: State, condition: Mask, choice: Choice | None = None) -> State:
    """`state`, and dead too wherever `condition` is false."""
    if is_zero(state) or any(_same_choice(each.choice, choice, 0) for each in _lineage(state)):
        return state
    if condition.known is not None and condition.known.all():
        return state
    if not isinstance(state, Mask):
        return new_mask(
            condition.array, condition.known, choice=choice, is_shallow=condition.is_shallow
        )
    return combine(lambda _, a, b: a & b, state, condition, wider=state, choice=choice)


def union(a: State, b: State, rank: int) -> State:
    """The state of a sum. Masks that must cover each other are merged without computing any."""
    if is_zero(a) or is_zero(b):
        kept = b if is_zero(a) else a
        if not isinstance(kept, Mask):
            return Fact.DEAD if is_zero(kept) else Fact.LIVE
        return as_mask(kept, rank)
    if not isinstance(a, Mask) or not isinstance(b, Mask):
        return Fact.LIVE
    a, b = as_mask(a, rank), as_mask(b, rank)
    for one, other in ((a, b), (b, a)):
        if other in _lineage(one):
            return other
        if one.scattered and isinstance(one.wider, Mask) and one.wider.shape == other.shape:
            return union(one.wider, other, rank)  # spares a mask the size of the logits
    if a.wider is b.wider and _same_choice(a.choice, b.choice, 1):
        return a.wider
    return combine(lambda _, a, b: a | b, a, b)


def clean(array: Any, state: State) -> Any:
    """`array`, with zeros wherever `state` is dead."""
    if not isinstance(state, Mask) and not is_zero(state):
        return array
    with jax.named_scope(CLEANING_SCOPE), beside(array):
        zeros = jnp.zeros_like(array)
        if not isinstance(state, Mask):
            return zeros
        return jnp.where(laid_out(state.array, array), array, zeros)


def _with_rank(scalar: Mask, rank: int) -> Mask:
    known = None if scalar.known is None else scalar.known.reshape((1,) * rank)
    return Mask(scalar.array.reshape((1,) * rank), known, is_shallow=scalar.is_shallow)


def _lineage(state: State) -> list[Mask]:
    found = []
    while isinstance(state, Mask):
        found.append(state)
        state = state.wider
    return found


def _same_choice(a: Choice | None, b: Choice | None, flipped: int) -> bool:
    return a is not None and b is not None and a.is_case(b, b.case ^ flipped)
