"""What `lowering.registry` holds, as rules, so that it is costed, explained and disabled alike."""

import math
from collections.abc import Iterator

from jax import Array

import lowering
from lowering.cpu.pooling import effective_strides
from lowering.cpu.windows import MAX_UNROLLED
from tracer.ir.graph import Node
from tracer.rewrites.costs import Estimate, Limit, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import Estimator, Rule, always_pays, node_rule
from tracer.rewrites.site import Site


def _cumsum_costs(context: lowering.Context, node: Node, machine: Machine) -> Iterator[Estimate]:
    (x,), axis = node.inputs, node.params["axis"]
    yield Range("each sum has {} terms", x.shape[axis], least=machine.least_cumsum_length)
    yield Range("the array has {} elements", x.size, least=machine.least_cumsum_elements)
    if math.prod(x.shape[:axis]) > 1:
        # Along a middle axis there is so little to gain that the result and its copy must fit too.
        copies = 4 if math.prod(x.shape[axis + 1 :]) > 1 else 2
        reason = "it would transpose an array whose copies do not fit in the cache"
        yield Limit(copies * x.size * x.dtype.itemsize, machine.cache_bytes, reason)


def _pooling_costs(context: lowering.Context, node: Node, machine: Machine) -> Iterator[Estimate]:
    """Every shift passes over the whole operand, which only pays if most of it meets a window."""
    counts, window = node.inputs[0].shape, node.params["window_dimensions"]
    strides = effective_strides(counts, window, node.params["window_strides"])
    axes = list(zip(counts, window, strides, strict=True))
    if 0 in counts or all(size <= stride for _, size, stride in axes):
        return
    reason = "a few large windows overlap, which XLA's own scatter handles well"
    passes = [(count + -(-size // stride) - 1) / count for count, size, stride in axes if size > 1]
    yield Limit(math.prod(passes), machine.most_pool_passes, reason)
    if math.prod(window) > MAX_UNROLLED:
        yield Limit(machine.least_large_windows, math.prod(counts), reason)


_COSTS: dict[str, Estimator[lowering.Context]] = {
    "compensated_cumsum": _cumsum_costs,
    "max_pool_gradient": _pooling_costs,
}


def _as_rule(entry: lowering.Lowering) -> Rule:
    def match(site: Site) -> lowering.Context | None:
        types = [value.type for value in site.node.inputs]
        if site.target.platform == entry.platform and entry.concerns(types, site.node.params):
            return lowering.Context(site.scope.maybe_in_control_flow)
        return None

    def lower(context: lowering.Context, node: Node, arrays: Arrays) -> Array:
        try:
            return entry.compute(context, *arrays.of(node.inputs), **node.params)
        except lowering.Unsuitable as refusal:
            raise Decline(str(refusal)) from None

    lower.__name__, lower.__doc__ = entry.name, entry.compute.__doc__
    costs = _COSTS.get(entry.name, always_pays)
    define = node_rule(
        entry.primitive.name, match, costs, exact=entry.exact, platforms=(entry.platform,)
    )
    return define(lower)


REGISTERED = tuple(map(_as_rule, lowering.registered()))
