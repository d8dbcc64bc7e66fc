"""Layouts: for each dimension of an array, the mesh axes that split it, outermost first."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from sharding.topology import Collective, Sizes, Transfer, transfer, ways

Layout = tuple[tuple[str, ...], ...]


def to_spec(layout: Layout) -> jax.P:
    entries: list[Any] = [(axes[0] if len(axes) == 1 else axes) or None for axes in layout]
    while entries and entries[-1] is None:
        entries.pop()
    return jax.P(*entries)


def from_spec(spec: jax.P, rank: int) -> Layout:
    entries = (*spec, *[None] * rank)[:rank]
    return tuple(each if isinstance(each, tuple) else (each,) if each else () for each in entries)


def format_layout(layout: Layout) -> str:
    return f"[{', '.join('+'.join(axes) or '-' for axes in layout)}]"


def dimension_of(axis: str, layout: Layout) -> int | None:
    return next((at for at, axes in enumerate(layout) if axis in axes), None)


def local_shape(shape: Sequence[int], layout: Layout, sizes: Sizes) -> tuple[int, ...]:
    return tuple(-(-size // ways(axes, sizes)) for size, axes in zip(shape, layout, strict=True))


def local_size(shape: Sequence[int], layout: Layout, sizes: Sizes) -> int:
    return math.prod(local_shape(shape, layout, sizes))


def evenly(layout: Layout, shape: Sequence[int], sizes: Sizes) -> Layout:
    """`layout`, whole along the dimensions that it would split unevenly."""
    pairs = zip(shape, layout, strict=True)
    return tuple(
        () if isinstance(size, int) and size % ways(axes, sizes) else axes for size, axes in pairs
    )


def as_returned(layout: Layout, shape: Sequence[int], sizes: Sizes) -> Layout:
    """The layout in which `jax.jit` returns an array: with the leading axes that divide it."""
    kept = []
    for size, axes in zip(shape, layout, strict=True):
        while isinstance(size, int) and size % ways(axes, sizes):
            axes = axes[:-1]
        kept.append(axes)
    return tuple(kept)


def resharding(
    shape: Sequence[int], itemsize: int, old: Layout, new: Layout, sizes: Sizes
) -> list[Transfer]:
    """An estimate of what it takes to get from one layout to another."""
    pairs = [(axis, at) for at, axes in enumerate(old) for axis in axes]
    gathered = [axis for axis, _ in pairs if dimension_of(axis, new) is None]
    moved = [axis for axis, at in pairs if dimension_of(axis, new) not in (None, at)]
    reordered = [
        axis
        for before, after in zip(old, new, strict=True)
        for axis in before
        if axis in after and before.index(axis) != after.index(axis)
    ]
    held = itemsize * local_size(shape, old, sizes)
    needed = itemsize * local_size(shape, new, sizes) / ways(gathered, sizes)
    steps = [
        (Collective.PERMUTE, reordered),
        (Collective.ALL_TO_ALL, moved),
        (Collective.ALL_GATHER, gathered),
    ]
    return [transfer(kind, axes, min(held, needed), sizes) for kind, axes in steps if axes]
