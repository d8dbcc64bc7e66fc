"""The strategies: the layouts that each accepts, and those in which it computes.

A plan takes one strategy for each group of mesh axes. The axes that split one dimension of the
operand form a group, and every other axis is a group of its own.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sharding.access import Situation
from sharding.layouts import Layout, dimension_of
from sharding.topology import ways


class Strategy(enum.StrEnum):
    AUTO = enum.auto()
    XLA = enum.auto()
    EXPLICIT_BATCH = enum.auto()
    INDEX_PARALLEL = enum.auto()
    OPERAND_PASSTHROUGH = enum.auto()
    TRIVIAL_SLICED_OPERAND = enum.auto()
    INDEX_PASSTHROUGH = enum.auto()
    ROUTED = enum.auto()
    SPARSE_EXCHANGE = enum.auto()
    RING = enum.auto()


BATCHED = (Strategy.EXPLICIT_BATCH, Strategy.INDEX_PARALLEL)
TRAVELLING = (Strategy.ROUTED, Strategy.RING)
NEEDS = {
    Strategy.EXPLICIT_BATCH: "a declared batching dimension that is split",
    Strategy.INDEX_PARALLEL: "a split dimension whose index is provably an iota",
    Strategy.OPERAND_PASSTHROUGH: "a split dimension that is taken whole",
    Strategy.TRIVIAL_SLICED_OPERAND: "an operand that is split along an indexed dimension",
    Strategy.INDEX_PASSTHROUGH: "indices that are split",
    Strategy.SPARSE_EXCHANGE: "a scatter of split updates into an operand that is replicated there",
    **dict.fromkeys(TRAVELLING, "several indices into a dimension that is split"),
}


class Use(NamedTuple):
    """A strategy on a group of axes."""

    strategy: Strategy
    axes: tuple[str, ...]
    dimension: int | None  # of the operand, which these axes split
    batch: tuple[int, ...] = ()  # for each axis, the dimension of the batch that it splits


@dataclass(frozen=True)
class Plan:
    """The layouts are those at the boundary of the `shard_map`."""

    uses: tuple[Use, ...]
    operand: Layout
    indices: Layout
    rows: Layout

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(use.strategy for use in self.uses))

    def using(self, *strategies: Strategy) -> list[Use]:
        return [use for use in self.uses if use.strategy in strategies]

    def axes(self, *strategies: Strategy) -> tuple[str, ...]:
        return tuple(axis for use in self.using(*strategies) for axis in use.axes)


def plans(at: Situation) -> list[Plan]:
    """Every way to make the access. None if nothing about it is split."""
    groups: list[tuple[tuple[str, ...], int | None]] = [
        (axes, dimension) for dimension, axes in enumerate(at.operand) if axes
    ]
    groups += [((axis,), None) for axis in at.sizes if dimension_of(axis, at.operand) is None]
    options = [found for group in groups if (found := list(_uses(at, *group)))]
    combined = (_combine(at, uses) for uses in itertools.product(*options) if uses)
    return [plan for plan in combined if plan]


def _uses(at: Situation, axes: tuple[str, ...], dimension: int | None) -> Iterator[Use]:
    access, rank = at.access, len(at.access.batch)
    # Rows outweigh their indices, so where the two are sharded differently, the indices move.
    found = [_first(dimension_of(a, at.rows[:rank]), dimension_of(a, at.indices)) for a in axes]
    roomiest = max(range(rank), key=access.batch.__getitem__, default=0)
    batch = tuple(roomiest if each is None else each for each in found)
    splits_batch = any(each is not None for each in found)
    in_window = dimension_of(axes[0], at.rows[rank:])

    for strategy, pairs in zip(BATCHED, (access.paired, access.parallel), strict=True):
        for own, partner in pairs:
            if dimension == own or (dimension is None and found == [partner]):
                yield Use(strategy, axes, own, (partner,) * len(axes))
    if (whole := _first(dimension, in_window)) is not None and whole not in access.addressed:
        yield Use(Strategy.OPERAND_PASSTHROUGH, axes, whole)
    if dimension in access.addressed:
        yield Use(Strategy.TRIVIAL_SLICED_OPERAND, axes, dimension)
        if math.prod(access.batch) > 1:
            yield from (Use(each, axes, dimension, batch) for each in TRAVELLING)
    if splits_batch:
        # A read gathers the operand first. A write leaves it, and reduces a dense update into it.
        yield Use(Strategy.INDEX_PASSTHROUGH, axes, dimension if access.writes else None, batch)
    if access.writes and dimension is None and (splits_batch or in_window is not None):
        yield Use(Strategy.SPARSE_EXCHANGE, axes, None)


def _first(*dimensions: int | None) -> int | None:
    return next((each for each in dimensions if each is not None), None)


def _combine(at: Situation, uses: Sequence[Use]) -> Plan | None:
    access, rank = at.access, len(at.access.batch)
    if len({use.strategy for use in uses} & {*TRAVELLING}) > 1:
        return None
    operand = tuple(
        tuple(axis for use in uses if use.dimension == each for axis in use.axes)
        for each in range(len(access.shape))
    )
    for use in uses:  # a dimension is split for one reason only
        others = (each for each in uses if each.dimension == use.dimension)
        if use.dimension is not None and any(each.strategy != use.strategy for each in others):
            return None

    placed = {axis: each for use in uses for axis, each in zip(use.axes, use.batch, strict=False)}
    indices = []
    for each in range(rank):
        batched = {use.dimension for use in uses if use.strategy in BATCHED and each in use.batch}
        partners = [operand[dimension] for dimension in batched if dimension is not None]
        order = (*itertools.chain(*partners), *at.rows[each], *at.indices[each], *placed)
        axes = tuple(axis for axis in dict.fromkeys(order) if placed.get(axis) == each)
        # A device's share of the batch must lie within its share of the operand.
        uneven = access.batch[each] % ways(axes, at.sizes)
        if len(partners) > 1 or (partners and axes != partners[0] and uneven):
            return None
        indices.append(axes)

    passing = {use.dimension for use in uses if use.strategy is Strategy.OPERAND_PASSTHROUGH}
    rows = [*indices, *(axes if each in passing else () for each, axes in enumerate(operand))]
    if not access.writes:
        masked = [use for use in uses if use.strategy is Strategy.TRIVIAL_SLICED_OPERAND]
        summed = [axis for use in masked for axis in use.axes]
        rows = [_with_scattered(at, each, axes, summed) for each, axes in enumerate(rows)]
    return Plan(tuple(uses), operand, tuple(indices), tuple(rows))


def _with_scattered(
    at: Situation, dimension: int, axes: tuple[str, ...], summed: Sequence[str]
) -> tuple[str, ...]:
    """A sum of masked rows is scattered along the dimensions where the result is wanted split."""
    wider = (*axes, *(axis for axis in at.rows[dimension] if axis in summed))
    can_pad = dimension < len(at.access.batch) and not axes
    is_even = at.access.rows_shape[dimension] % ways(wider, at.sizes) == 0
    return wider if can_pad or is_even else axes
