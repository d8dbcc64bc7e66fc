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
from sharding.emission.shard import NOWHERE
from sharding.layouts import Layout, to_spec
from sharding.strategies import Plan
from sharding.topology import Sizes, ways


def emit(at: Situation, plan: Plan, mesh: Any, params: Params, operands: Sequence[Array]) -> Array:
    """The result of the primitive that `at` describes, computed as `plan` says."""
    access, sizes, rank = at.access, at.sizes, len(at.access.batch)
    operand, indices, updates = arrays(access, params, operands)
    starts, valid = _starts(access, indices)
    table = padded(operand, plan.operand, sizes)
    starts = padded(starts, (*plan.rows[:rank], ()), sizes, NOWHERE)
    device = Device(at, plan)
    specs = to_spec(plan.operand), to_spec(plan.indices), to_spec(plan.rows)
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)
    order = [int(each) for each in np.argsort(access.row_dimensions)]
    absent = [each for each in range(len(access.rows_shape)) if each not in access.row_dimensions]

    if access.writes:
        # Along a dimension that is taken whole, the rows are as long as the padded table.
        whole = [() if at in access.addressed else axes for at, axes in enumerate(plan.operand)]
        rows = lax.expand_dims(updates.transpose(order), absent)
        rows = padded(rows, (*plan.rows[:rank], *whole), sizes)
        table = mapped(device.write, in_specs=specs, out_specs=specs[0])(table, starts, rows)
        return lax.slice(table, (0,) * table.ndim, access.shape)
    rows = mapped(device.read, in_specs=specs[:2], out_specs=specs[2])(table, starts)
    rows = lax.slice(rows, (0,) * rows.ndim, access.rows_shape)
    if not access.clamps:
        valid = lax.broadcast_in_dim(valid, rows.shape, range(rank))
        rows = lax.select(valid, rows, lax.full_like(rows, params["fill_value"]))
    return rows.squeeze(absent).transpose(np.argsort(order))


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
