"""What happens around the `shard_map`: index modes, the rows' standard form, and padding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding.access import Access, Params, Situation, arrays
from sharding.emission.device import Device
from sharding.emission.packing import Packing
from sharding.emission.shard import NOWHERE
from sharding.layouts import Layout, to_spec
from sharding.strategies import Plan
from sharding.topology import Sizes, ways


def emit(at: Situation, plan: Plan, mesh: Any, params: Params, operands: Sequence[Array]) -> Array:
    """The result of the primitive that `at` describes, computed as `plan` says."""
    access, rank = at.access, len(at.access.batch)
    operand, indices, updates = arrays(access, params, operands)
    starts, valid = _starts(access, indices)
    starts = padded(starts, (*plan.rows[:rank], ()), at.sizes, NOWHERE)
    boundary = _Boundary(at, plan, mesh)
    # The rows' standard form has their dimensions in this order, and adds the absent ones.
    order = [int(each) for each in np.argsort(access.row_dimensions)]
    absent = [each for each in range(len(access.rows_shape)) if each not in access.row_dimensions]

    if access.writes:
        return boundary.write(operand, starts, lax.expand_dims(updates.transpose(order), absent))
    rows = boundary.read(operand, starts)
    if not access.clamps:
        valid = lax.broadcast_in_dim(valid, rows.shape, range(rank))
        rows = lax.select(valid, rows, lax.full_like(rows, params["fill_value"]))
    return rows.squeeze(absent).transpose(np.argsort(order))


class _Boundary:
    """Takes arrays from their own layouts to the plan's, and the result back."""

    def __init__(self, at: Situation, plan: Plan, mesh: Any) -> None:
        self._at, self._plan = at, plan
        self._device = Device(at, plan)
        self._packing = Packing.of(at, plan, mesh)
        self._mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)

    def read(self, operand: Array, starts: Array) -> Array:
        at, plan, packing = self._at, self._plan, self._packing

        def read(table: list[Array], starts: Array) -> list[Array]:
            return packing.packed(self._device.read(packing.unpacked(table), starts))

        table = self._entering(operand, at.operand, plan.operand)
        specs = to_spec(plan.operand), to_spec(plan.indices)
        rows = self._mapped(read, in_specs=specs, out_specs=to_spec(plan.rows))(table, starts)
        return self._leaving(rows, at.access.rows_shape, at.rows)

    def write(self, operand: Array, starts: Array, updates: Array) -> Array:
        at, plan, packing, access = self._at, self._plan, self._packing, self._at.access

        def write(table: list[Array], starts: Array, rows: list[Array]) -> list[Array]:
            written = self._device.write(packing.unpacked(table), starts, packing.unpacked(rows))
            return packing.packed(written)

        # Along a dimension that is taken whole, the rows are as long as the padded table.
        window = [() if n in access.addressed else axes for n, axes in enumerate(plan.operand)]
        table = self._entering(operand, at.operand, plan.operand)
        rows = self._entering(updates, at.rows, (*plan.rows[: len(access.batch)], *window))
        specs = to_spec(plan.operand), to_spec(plan.indices), to_spec(plan.rows)
        table = self._mapped(write, in_specs=specs, out_specs=specs[0])(table, starts, rows)
        return self._leaving(table, access.shape, at.operand)

    def _entering(self, array: Array, layout: Layout, planned: Layout) -> list[Array]:
        parts = self._packing.held(self._packing.packed(array), layout)
        return [padded(each, planned, self._at.sizes) for each in parts]

    def _leaving(self, parts: list[Array], shape: Sequence[int], layout: Layout) -> Array:
        parts = [lax.slice(each, (0,) * len(shape), shape) for each in parts]
        return self._packing.unpacked(self._packing.held(parts, layout))


def _starts(access: Access, indices: Array) -> tuple[Array, Array]:
    """Where each window starts along the indexed dimensions, or NOWHERE; and whether it is kept."""
    columns, valid = [], jnp.ones(access.batch, bool)
    for component, dimension in enumerate(access.components):
        index = indices[..., component]
        room = min(access.shape[dimension] - access.window[dimension], np.iinfo(index.dtype).max)
        inside = lax.clamp(np.zeros((), index.dtype), index, np.array(room, index.dtype))
        valid = valid if access.clamps else valid & (inside == index)
        if dimension in access.addressed:
            columns.append(inside.astype(np.int32))
    starts = jnp.stack(columns or [jnp.zeros(access.batch, np.int32)], axis=-1)
    return jnp.where(valid[..., None], starts, NOWHERE), valid


def padded(array: Array, layout: Layout, sizes: Sizes, filler: int = 0) -> Array:
    """`shard_map` takes only even splits. XLA pads uneven ones alike, so this moves nothing."""
    pairs = zip(array.shape, layout, strict=True)
    edges = [(0, -size % ways(axes, sizes), 0) for size, axes in pairs]
    if not any(high for _, high, _ in edges):
        return array
    return lax.pad(array, np.array(filler).astype(array.dtype), edges)
