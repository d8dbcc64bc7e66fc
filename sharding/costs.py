"""What a plan moves between devices and what it holds, worked out from shapes alone."""

import math
from dataclasses import dataclass

from sharding.access import Situation
from sharding.layouts import Layout, local_shape, local_size, resharding
from sharding.strategies import TRAVELLING, Plan, Strategy, plans
from sharding.topology import Collective, Transfer, transfer, ways

_ID_BYTES = 4
_EXPECTED_ROUNDS = 2  # even ids take one round of routing, and skewed ones more
_XLA_HAS = (
    Strategy.EXPLICIT_BATCH,
    Strategy.OPERAND_PASSTHROUGH,
    Strategy.TRIVIAL_SLICED_OPERAND,
    Strategy.INDEX_PASSTHROUGH,
)


@dataclass(frozen=True)
class Cost:
    transfers: tuple[Transfer, ...]
    memory: float  # temporary bytes per device

    @property
    def bytes(self) -> float:
        return sum(each.received for each in self.transfers)


def capacity(requests: int, owners: int) -> int:
    """How many ids one round carries to each owner: four deviations above an even share."""
    mean = requests / owners
    return min(requests, math.ceil(mean + 4 * math.sqrt(mean)))


def needs_order(at: Situation, plan: Plan) -> bool:
    """Whether rows carry their position, so that the last of several written to a place wins."""
    if at.access.combiner != "set":
        return False
    if plan.using(Strategy.INDEX_PASSTHROUGH):
        return True
    return bool(plan.using(*TRAVELLING)) and not at.access.unique


def cut_dimensions(at: Situation, plan: Plan) -> tuple[int, ...]:
    """Windows are cut into single rows along these, since their parts may have different fates."""
    ordered = needs_order(at, plan)
    return tuple(each for each in at.access.addressed if ordered or plan.operand[each])


def cost_of(at: Situation, plan: Plan) -> Cost:
    access, sizes = at.access, at.sizes
    itemsize, id_bytes = access.dtype.itemsize, _ID_BYTES * max(1, len(access.indexed))
    rows = (at.rows, plan.rows) if access.writes else (plan.rows, at.rows)
    moves = [
        (access.shape, itemsize, at.operand, plan.operand),
        (access.batch, id_bytes, at.indices, plan.indices),
        (access.rows_shape, itemsize, *rows),
    ]
    if access.writes:
        moves.append((access.shape, itemsize, plan.operand, at.operand))
    transfers, memory = list[Transfer](), 0.0
    for shape, size, old, new in moves:
        if found := resharding(shape, size, old, new, sizes):
            transfers += found
            memory += size * max(local_size(shape, each, sizes) for each in (old, new))
    for part in (_travelling(at, plan), (_dense if access.writes else _masked)(at, plan)):
        transfers += part.transfers
        memory += part.memory
    return Cost(tuple(transfers), memory)


def estimate_for_xla(at: Situation) -> Cost:
    """The least that XLA's own methods would move, for when there is no device to compile for."""
    access, sizes = at.access, at.sizes
    itemsize = access.dtype.itemsize
    if access.op in ("slice", "pad"):  # neighbours exchange what crosses a boundary
        axes = [axis for each in access.addressed for axis in at.operand[each]]
        held = itemsize * math.prod(
            map(min, access.window, local_shape(access.shape, at.operand, sizes))
        )
        return Cost((transfer(Collective.PERMUTE, axes, held, sizes),), held)

    def available(plan: Plan) -> bool:
        sliced = plan.using(Strategy.TRIVIAL_SLICED_OPERAND)
        wide = any(access.window[use.dimension or 0] > 1 for use in sliced)
        return not wide and all(use.strategy in _XLA_HAS for use in plan.uses)

    def as_all_reduce(cost: Cost) -> Cost:
        changed = (
            each._replace(kind=Collective.ALL_REDUCE, received=2 * each.received)
            if each.kind is Collective.REDUCE_SCATTER
            else each
            for each in cost.transfers
        )
        return Cost(tuple(changed), cost.memory)

    def whole(layout: Layout) -> Layout:
        return ((),) * len(layout)

    replicated = Plan((), whole(at.operand), whole(at.indices), whole(at.rows))
    known = [*filter(available, plans(at))] or [replicated]
    return min((as_all_reduce(cost_of(at, each)) for each in known), key=lambda each: each.bytes)


def shared_among(reads: int, at: Situation, cost: Cost) -> Cost:
    """One read's part of `cost`. XLA merges an array's all-gathers, and hoists them from loops."""
    shard = at.access.dtype.itemsize * local_size(at.access.shape, at.operand, at.sizes)

    def share(each: Transfer) -> Transfer:
        moves_shards = any(at.operand) and each.received % shard == 0
        if each.kind is Collective.ALL_GATHER and moves_shards:
            return each._replace(received=each.received / reads)
        return each

    return Cost(tuple(map(share, cost.transfers)), cost.memory)


def _computed_rows(at: Situation, plan: Plan) -> tuple[int, ...]:
    """The shape of a device's rows while it works on them."""
    summed = plan.axes(Strategy.TRIVIAL_SLICED_OPERAND)
    layout = tuple(tuple(axis for axis in axes if axis not in summed) for axes in plan.rows)
    return local_shape(at.access.rows_shape, layout, at.sizes)


def _masked(at: Situation, plan: Plan) -> Cost:
    summed = plan.axes(Strategy.TRIVIAL_SLICED_OPERAND)
    scattered = [axis for axes in plan.rows for axis in axes if axis in summed]
    held = at.access.dtype.itemsize * math.prod(_computed_rows(at, plan))
    return _reduction(at, held, scattered, [axis for axis in summed if axis not in scattered])


def _dense(at: Situation, plan: Plan) -> Cost:
    uses = plan.using(Strategy.INDEX_PASSTHROUGH)
    scattered = [axis for use in uses if use.dimension is not None for axis in use.axes]
    whole = [axis for use in uses if use.dimension is None for axis in use.axes]
    shard = local_shape(at.access.shape, plan.operand, at.sizes)
    held = at.access.dtype.itemsize * math.prod(shard) * ways(scattered, at.sizes)
    cost = _reduction(at, held, scattered, whole)
    if not (uses and needs_order(at, plan)):
        return cost
    places = math.prod(shard[each] for each in at.access.addressed) * ways(scattered, at.sizes)
    winners = transfer(Collective.ALL_REDUCE, (*scattered, *whole), _ID_BYTES * places, at.sizes)
    return Cost((*cost.transfers, winners), cost.memory + _ID_BYTES * places)


def _reduction(at: Situation, held: float, scattered: list[str], whole: list[str]) -> Cost:
    steps = [
        (Collective.REDUCE_SCATTER, scattered, held),
        (Collective.ALL_REDUCE, whole, held / ways(scattered, at.sizes)),
    ]
    transfers = tuple(transfer(*step, at.sizes) for step in steps if step[1])
    return Cost(transfers, held if transfers else 0)


def _travelling(at: Situation, plan: Plan) -> Cost:
    axes, access, sizes = plan.axes(*TRAVELLING), at.access, at.sizes
    if not axes:
        return Cost((), 0)
    shape, rank, owners = _computed_rows(at, plan), len(access.batch), ways(axes, sizes)
    count = math.prod([*shape[:rank], *(shape[rank + each] for each in cut_dimensions(at, plan))])
    row_bytes = access.dtype.itemsize * math.prod(shape) // count
    id_bytes = _ID_BYTES * (len(access.addressed) + needs_order(at, plan))
    if plan.using(Strategy.RING):
        held = count * (row_bytes + id_bytes + _ID_BYTES)
        return Cost((transfer(Collective.PERMUTE, axes, held, sizes),) * (owners - 1), 2 * held)
    slots = owners * capacity(count, owners)
    rounds = (
        transfer(Collective.ALL_TO_ALL, axes, slots * each, sizes)._replace(
            repeats=_EXPECTED_ROUNDS
        )
        for each in (id_bytes, row_bytes)
    )
    agreement = transfer(Collective.ALL_REDUCE, sizes, _ID_BYTES, sizes)
    return Cost((agreement, *rounds), (2 * slots + count) * (row_bytes + id_bytes))
