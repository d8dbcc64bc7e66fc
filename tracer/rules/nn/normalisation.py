"""The gradients of softmax, normalisation and cross-entropy, as `jax.grad` leaves them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax import Array

from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.ops import keeps_order
from tracer.rewrites.costs import Range, is_irrelevant
from tracer.rewrites.machines import Machine
from tracer.rewrites.patterns import match, matches, op, var
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import CPU_ONLY, node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import WIDE_FLOATS


class RowSum(NamedTuple):
    """`scale` times the sum of `terms` over `axes`, spread over those axes again."""

    terms: Value
    axes: tuple[int, ...]
    scale: float


def _is_worth_a_look(site: Site) -> bool:
    (result,) = site.node.outputs
    is_wide = result.dtype.name in WIDE_FLOATS and has_fixed_sizes([result])
    return is_wide and not is_irrelevant(_sizes(None, site.node, site.machine), site.machine)


def _sizes(found: object, node: Node, machine: Machine) -> Iterator[Range]:
    size = node.outputs[0].size
    yield Range("the gradient has {} elements", size, least=machine.least_fused_elements)


def _row_sum(value: Value, site: Site) -> RowSum | None:
    """Sees through the reshapes, negations and sums of one element that a transposition leaves."""
    node, scale, shape = site.producer(value), 1.0, site.node.outputs[0].shape
    if node and node.op == "broadcast_in_dim" and not keeps_order(node):
        kept = zip(node.params["broadcast_dimensions"], node.inputs[0].shape, strict=True)
        varying = [axis for axis, length in kept if length != 1]
        node = site.producer(node.inputs[0])
    else:
        varying = [axis for axis, length in enumerate(value.shape) if length != 1]
    while node:
        source = node.inputs[0] if node.inputs else value
        if node.op == "reduce_sum" and source.shape == shape:
            axes = tuple(node.params["axes"])
            rest = [axis for axis, length in enumerate(shape) if length != 1 and axis not in axes]
            if (inner := site.producer(source)) and inner.op == "neg":
                source, scale = inner.inputs[0], -scale
            return RowSum(source, axes, scale) if rest == varying else None
        if node.op == "neg":
            scale = -scale
        elif node.op == "div" and (divisor := site.constant(node.inputs[1])):
            scale /= divisor
        elif not (
            keeps_order(node) or (node.op == "reduce_sum" and source.size == node.outputs[0].size)
        ):
            return None
        node = site.producer(source)
    return None


_QUOTIENT_GRADIENT = op(
    "mul", op("add_any", op("div", var("g"), var("total")), var("back", _row_sum)), var("e")
)
# By the sign of their sum. Newer JAX reuses the quotient in the derivative of a division.
_TERMS = {
    -1.0: op("mul", op("mul", var("g"), op("integer_pow", var("total"), y=-2)), var("e")),
    1.0: op("mul", op("div", var("e"), var("total")), op("neg", op("div", var("g"), var("total")))),
}


class _SoftmaxGradient(NamedTuple):
    cotangent: Value
    exponentials: Value
    total: Value
    axes: tuple[int, ...]


def _softmax_gradient(site: Site) -> _SoftmaxGradient | None:
    outer = _is_worth_a_look(site) and next(matches(_QUOTIENT_GRADIENT, site.node, site, {}), None)
    if not outer or outer["back"].scale not in _TERMS:
        return None
    inner, axes = match(_TERMS[outer["back"].scale], outer["back"].terms, site), outer["back"].axes
    if inner is None or any(inner[name] is not outer[name] for name in inner):
        return None
    total, shape = _row_sum(outer["total"], site), site.node.outputs[0].shape
    if total != RowSum(outer["e"], axes, 1) or outer["g"].shape != shape:
        return None
    return _SoftmaxGradient(outer["g"], outer["e"], outer["total"], axes)


@node_rule("mul", _softmax_gradient, _sizes, partitionable=True, platforms=CPU_ONLY)
def softmax_gradient(found: _SoftmaxGradient, node: Node, arrays: Arrays) -> Array:
    """With y = e / sum(e), the gradient is y * (g - sum(g * y)), so that e need not be kept.

    It reads y in place of e, which is less traffic only if y is kept anyway.
    """
    g = arrays[found.cotangent]
    y = arrays[found.exponentials] / arrays[found.total]
    return y * (g - (g * y).sum(found.axes, keepdims=True))


_CENTRED = op("sub", var("x"), var("mean", _row_sum))
_VARIANCE_GRADIENT = op(
    "mul",
    op("broadcast_in_dim", var("factor"), broadcast_dimensions=var("kept")),
    op("mul", 2, _CENTRED),
)


def _is_normalised(x: Value, mean: RowSum, site: Site) -> bool:
    """Whether x - mean(x) is also multiplied by an array, and so passes on its rounding anyway."""
    subtractions = (node for node in site.readers.get(x, ()) if node.op == "sub")
    centred = (node.outputs[0] for node in subtractions if _row_sum(node.inputs[1], site) == mean)
    return any(
        node.op == "mul" and all(site.constant(each) is None for each in node.inputs)
        for value in centred
        for node in site.readers.get(value, ())
    )


def _recentred(site: Site) -> Value | None:
    """The g of g - mean(g), if it is a multiple of x - mean(x) in each row."""
    if not _is_worth_a_look(site):
        return None
    for g, other in (site.node.inputs, site.node.inputs[::-1]):
        back = _row_sum(other, site)
        if back and back.terms is g and (found := match(_VARIANCE_GRADIENT, g, site)):
            scale = 1 / math.prod(g.shape[axis] for axis in back.axes)
            is_mean = back.scale == -scale and found["mean"] == RowSum(found["x"], back.axes, scale)
            if is_mean and set(found["kept"]).isdisjoint(back.axes):
                if not _is_normalised(found["x"], found["mean"], site):
                    raise Decline(
                        "outside a normalisation, that mean corrects the rounding of the first"
                    )
                return g
    return None


@node_rule("add_any", _recentred, _sizes, partitionable=True)
def variance_gradient(g: Value, node: Node, arrays: Arrays) -> Array:
    """Deviations from a mean add up to zero, so a variance's gradient skips the mean."""
    return arrays[g]  # it only deletes a sum and its pass over g, so it pays on every platform
