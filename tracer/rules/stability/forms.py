"""What the stabilisers have in common."""

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.graph import Node, Value
from tracer.rewrites.policy import partitioned_reason
from tracer.rewrites.rewriter import Decline
from tracer.rewrites.site import Site


def is_large(value: Value, site: Site) -> bool:
    """Whether a smooth stable form of it would cost time that shows."""
    return value.is_static and value.size >= site.machine.least_cheaply_stabilised


def as_offset(largest: Array) -> Array:
    """Subtracting an infinity from itself would turn a right Inf into NaN."""
    return lax.select(lax.is_finite(largest), largest, jnp.zeros_like(largest))


def fit(result: Array, node: Node) -> Array:
    (replaced,) = node.outputs
    return jnp.broadcast_to(result.astype(replaced.dtype), replaced.shape)


def require_fixed_layouts(site: Site) -> None:
    """Left free, XLA may change the layout midway through a stable form, for each of its terms."""
    mesh = site.node.outputs[0].type.sharding.mesh
    is_free = mesh.auto_axes or (mesh.empty and site.target.outermost)
    if site.scope.partitioned and is_free:
        raise Decline(partitioned_reason(site))
