"""Slicing before the work that a slice would mostly throw away."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from tracer.ir.axes import Window
from tracer.ir.graph import Node, has_fixed_sizes
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Reads, rewrite
from tracer.rewrites.site import Site
from tracer.rules.linalg.regions import Region


def _window_of(node: Node) -> Window:
    pairs = zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
    return tuple(None if old == new else axis for axis, (old, new) in enumerate(pairs))


def _cut(array: Array, window: Window, starts: Sequence[Array], site: Site) -> Array:
    params: Any = site.node.params
    for axis, cut in enumerate(window):
        if cut is not None and starts:
            length = params["slice_sizes"][cut]
            array = lax.dynamic_slice_in_dim(
                array, starts[cut], length, axis, allow_negative_indices=False
            )
        elif cut is not None:
            stride = params["strides"][cut] if params["strides"] else 1
            bounds = params["start_indices"][cut], params["limit_indices"][cut]
            array = lax.slice_in_dim(array, *bounds, stride, axis)
    return array


def _sliced_product(site: Site) -> tuple[Region, Reads] | None:
    if not has_fixed_sizes((*site.node.inputs, *site.node.outputs)):
        return None
    return Region.before(site, _window_of(site.node), site.node.outputs[0].shape)


@rewrite(op(("slice", "dynamic_slice")).seen_as("found", _sliced_product), partitionable=False)
def slice_first(found: tuple[Region, Reads], operands: Sequence[Array], site: Site) -> Array:
    """Each row of a product, and of work along rows, needs only that row of its inputs."""
    region, arrays = found
    return region.narrowed(arrays, lambda x, window: _cut(x, window, operands[1:], site), site)
