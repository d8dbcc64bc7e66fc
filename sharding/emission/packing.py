"""Carries floats across the boundary of the `shard_map` as bits, where XLA would sum them.

To collect a dimension that is split more ways than it is long, XLA pads each part with zeros and
adds the parts up, which turns -0.0 into 0.0. That is so in jaxlib 0.10.2 to 0.12.2.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from sharding.access import Situation
from sharding.emission.combiners import as_bits
from sharding.layouts import Layout, to_spec
from sharding.strategies import Plan
from sharding.topology import ways


@dataclass(frozen=True)
class Packing:
    """An array travels as a list: of itself, of its bits, or of the bits of its two parts."""

    dtype: Any
    mesh: Any
    uses_bits: bool

    @staticmethod
    def of(at: Situation, plan: Plan, mesh: Any) -> "Packing":
        access = at.access
        shapes = (access.shape, access.shape, access.rows_shape, access.rows_shape)
        layouts = (at.operand, plan.operand, at.rows, plan.rows)
        has_empty_parts = any(
            size < ways(axes, at.sizes)
            for shape, layout in zip(shapes, layouts, strict=True)
            for size, axes in zip(shape, layout, strict=True)
        )
        is_inexact = jnp.issubdtype(access.dtype, jnp.inexact)
        return Packing(access.dtype, mesh, is_inexact and has_empty_parts)

    def packed(self, array: Array) -> list[Array]:
        if not self.uses_bits:
            return [array]
        parts = [array.real, array.imag] if jnp.iscomplexobj(array) else [array]
        return [as_bits(each) for each in parts]

    def unpacked(self, parts: list[Array]) -> Array:
        if not self.uses_bits:
            return parts[0]
        real = jnp.finfo(self.dtype).dtype
        floats = [lax.bitcast_convert_type(each, real) for each in parts]
        return lax.complex(*floats) if len(floats) == 2 else floats[0]

    def held(self, parts: list[Array], layout: Layout) -> list[Array]:
        """The bits take the floats' layout, or XLA might move the floats in their place."""
        if not self.uses_bits:
            return parts
        return lax.with_sharding_constraint(parts, NamedSharding(self.mesh, to_spec(layout)))
