"""Slicing before the work that a slice would mostly throw away."""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from tracer.ir.graph import Node
from tracer.rewrites.costs import MOST_SUMMED, has_fixed_sizes
from tracer.rewrites.networks import names_an_algorithm
from tracer.rewrites.patterns import op
from tracer.rewrites.regions import Region
from tracer.rewrites.rule import Decline, Reads, rewrite
from tracer.rewrites.site import Site
from tracer.rewrites.windows import Window

_LARGEST_UNBLOCKED = 4  # elements of a result


def _adds_in_sequence(rows: int, columns: int) -> bool:
    """XLA:CPU adds in blocks or pairs, except for a result that is a vector or a tiny matrix."""
    return rows * columns > 1 and (min(rows, columns) == 1 or rows * columns <= _LARGEST_UNBLOCKED)


def require_same_digits(product: Node, shapes: Sequence[Sequence[int]], site: Site) -> None:
    """Decline unless `product` would round as well for operands of these `shapes`."""
    if names_an_algorithm(product.params["precision"]):
        raise Decline("the product names an algorithm, which XLA may lack for a thinner one")
    summed, batch = product.params["dimension_numbers"]

    def is_sequential(shapes: Sequence[Sequence[int]]) -> bool:
        rows, columns = (
            math.prod(n for axis, n in enumerate(shape) if axis not in (*own, *paired))
            for shape, own, paired in zip(shapes, summed, batch, strict=True)
        )
        return _adds_in_sequence(rows, columns)

    depth = math.prod(shapes[0][axis] for axis in summed[0])
    is_long = depth > MOST_SUMMED and product.outputs[0].is_inexact
    becomes_so = is_sequential(shapes) and not is_sequential([x.shape for x in product.inputs])
    if is_long and becomes_so and site.target.platform == "cpu":
        raise Decline(f"a thinner product adds {depth} terms in sequence, which loses digits")


def require_same_digits_in(region: Region, site: Site) -> None:
    for step in region.steps:
        if step.node.op == "dot_general":
            pairs = zip(step.node.inputs, step.operands, strict=True)
            axes = (zip(value.shape, window, strict=True) for value, window in pairs)
            shapes = [[n if cut is None else region.lengths[cut] for n, cut in x] for x in axes]
            require_same_digits(step.node, shapes, site)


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
    require_same_digits_in(region, site)
    return region.narrowed(arrays, lambda x, window: _cut(x, window, operands[1:], site), site)
