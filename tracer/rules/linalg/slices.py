"""Slicing before the work that a slice would mostly throw away."""

from collections.abc import Iterator

from jax import Array, lax

from tracer.ir.axes import Window
from tracer.ir.graph import Node, has_fixed_sizes
from tracer.rewrites.costs import Estimate
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.linalg.regions import Region


def _sliced_product(site: Site) -> Region | None:
    node = site.node
    if not has_fixed_sizes((*node.inputs, *node.outputs)):
        return None
    lengths = zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
    window = tuple(None if old == new else axis for axis, (old, new) in enumerate(lengths))
    return Region.before(site, window, node.outputs[0].shape)


def _costs(region: Region, node: Node, machine: Machine) -> Iterator[Estimate]:
    yield region.gain()


@node_rule(("slice", "dynamic_slice"), _sliced_product, _costs)
def slice_first(region: Region, node: Node, arrays: Arrays) -> Array:
    """Each row of a product, and of work along rows, needs only that row of its inputs."""
    params = node.params

    def cut(array: Array, window: Window) -> Array:
        for axis, sliced in enumerate(window):
            if sliced is None:
                continue
            if node.op == "dynamic_slice":
                start, length = arrays[node.inputs[1 + sliced]], params["slice_sizes"][sliced]
                array = lax.dynamic_slice_in_dim(
                    array, start, length, axis, allow_negative_indices=False
                )
            else:
                stride = params["strides"][sliced] if params["strides"] else 1
                bounds = params["start_indices"][sliced], params["limit_indices"][sliced]
                array = lax.slice_in_dim(array, *bounds, stride, axis)
        return array

    return region.narrowed(arrays, cut)
