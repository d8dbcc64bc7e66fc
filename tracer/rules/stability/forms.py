"""What the stabilisers have in common."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.shard_alike import shard_alike

from tracer.ir.graph import Node, Value
from tracer.rewrites.rewriter import Arrays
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


def layout_source(x: Value, site: Site) -> Value | None:
    """`x`, if XLA is free to lay out the work on it and the result at `site` has its shape."""
    is_free = site.scope.partitioned and x.type.sharding.mesh.auto_axes
    return x if is_free and x.shape == site.node.outputs[0].shape else None


def laid_out_like(source: Value | None, result: Array, arrays: Arrays) -> Array:
    """Left free, XLA may change the layout midway through a stable form, for each of its terms."""
    return result if source is None else shard_alike(result, arrays[source])[0]
