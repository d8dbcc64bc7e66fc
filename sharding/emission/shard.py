"""Reading and writing one device's part of the operand, given a flat list of places."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding.emission.combiners import ELEMENTWISE, SCATTERS, identity

NOWHERE = -1  # as a coordinate: reads give something arbitrary, and writes are dropped


class Rows(NamedTuple):
    """Blocks to be written."""

    places: Array  # [count, addressed dimensions]
    values: Array  # [count, *block]
    positions: Array | None  # among all devices' rows, if the last one must win


class Written(NamedTuple):
    table: Array
    latest: Array | None  # for each place, the position of the row that was set there, or NOWHERE


def only(condition: Array, places: Array) -> Array:
    return jnp.where(condition[:, None], places, NOWHERE)


def where_rows(condition: Array, chosen: Array, otherwise: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(condition, chosen.shape, [0]), chosen, otherwise)


def sorted_runs(*keys: Array) -> tuple[Array, Array, Array]:
    """The first key in sorted order, the order, and the number of each row's run of equals."""
    *ordered, order = lax.sort((*keys, lax.iota(np.int32, len(keys[0]))), 0, False, len(keys))
    changes = jnp.stack([each[1:] != each[:-1] for each in ordered]).any(0)
    return ordered[0], order, jnp.cumsum(jnp.pad(changes, (1, 0)), dtype=np.int32)


def unsorted(order: Array, values: Array) -> Array:
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


@dataclass(frozen=True)
class Shard:
    addressed: tuple[int, ...]
    block: tuple[int, ...]
    combiner: str = "set"
    sums_first: bool = False

    def read(self, table: Array, places: Array) -> Array:
        numbers = lax.GatherDimensionNumbers(self._block_axes, (), self.addressed)
        return lax.gather(table, places, numbers, self.block, mode="clip")

    def write(self, state: Written, rows: Rows) -> Written:
        if self.sums_first:
            _, order, runs = sorted_runs(*rows.places.T)
            slots = jnp.where(rows.places[:, 0] == NOWHERE, len(order), unsorted(order, runs))
            rows = self.collect(rows, slots, len(order))
        places, latest = rows.places, state.latest
        if latest is not None and rows.positions is not None:
            single = Shard(self.addressed, (1,) * latest.ndim, "max")
            latest = single._scatter(latest, places, rows.positions.reshape(-1, *single.block))
            places = only(single.read(latest, places).ravel() == rows.positions, places)
        return Written(self._scatter(state.table, places, rows.values), latest)

    def collect(self, rows: Rows, slots: Array, count: int) -> Rows:
        """Combine the rows that share a slot, and so a place. Slots from `count` on are dropped."""
        dtype = rows.values.dtype
        rounds = self.combiner in ("add", "mul") and jnp.issubdtype(dtype, jnp.floating)
        wide = np.float32 if rounds and dtype.itemsize < 4 else dtype
        start = identity(self.combiner, (count, *self.block), wide)
        numbers = lax.ScatterDimensionNumbers(self._block_axes, (0,), (0,))
        values = SCATTERS[self.combiner](
            start, slots[:, None], rows.values.astype(wide), numbers, mode="drop"
        )
        positions = None if rows.positions is None else largest(rows.positions, slots, count)
        return Rows(largest(rows.places, slots, count), values.astype(dtype), positions)

    @property
    def _block_axes(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + len(self.block)))

    def _scatter(self, table: Array, places: Array, values: Array) -> Array:
        numbers = lax.ScatterDimensionNumbers(self._block_axes, (), self.addressed)
        if len(places) > 1:
            return SCATTERS[self.combiner](table, places, values, numbers, mode="drop")
        # XLA drops a lone row by writing back what it finds at the clamped place. Where `table` is
        # itself a dynamic slice, jaxlib 0.10.2 may look at the unclamped place.
        inside = jnp.maximum(places, 0)
        old = self.read(table, inside)
        new = values if self.combiner == "set" else ELEMENTWISE[self.combiner](old, values)
        new = where_rows(places[:, 0] != NOWHERE, new, old)
        return lax.scatter(table, inside, new, numbers, mode="promise_in_bounds")


def largest(numbers: Array, slots: Array, count: int) -> Array:
    """For each slot the largest of the numbers that go there, or NOWHERE."""
    empty = jnp.full((count, *numbers.shape[1:]), NOWHERE, np.int32)
    return empty.at[slots].max(numbers, mode="drop", wrap_negative_indices=False)
