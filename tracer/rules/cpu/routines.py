"""Large operations for which we have machine code of our own."""

import math
from collections.abc import Iterator

import numpy as np
from jax import Array, lax

from lowering.cpu.canonical import Convolution
from lowering.cpu.groups import all_groups
from lowering.cpu.sorting import KEY_TYPES, sort_rows
from lowering.native.routines import cumulative
from lowering.native.routines.convolution import convolve, is_kernel_gradient
from lowering.native.routines.ordering import sorting_order
from lowering.native.routines.phases import phase_count
from tracer.ir.graph import Node
from tracer.ir.jaxprs import bind_node
from tracer.ir.routines import Body, routine
from tracer.rewrites.costs import Estimate, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import MOST_SUMMED, WIDE_FLOATS
from tracer.rules.machine_code import NATIVE_TRAITS, may_run_natively, require_machine_code

_MOST_PHASES = 64  # each has code of its own


def _natively(native: Body, portable: Body, node: Node, arrays: Arrays) -> list[Array]:
    require_machine_code()
    return routine(native, portable, *arrays.of(node.inputs))


def _dense_convolution(site: Site) -> Convolution | None:
    (lhs, rhs), (result,), params = site.node.inputs, site.node.outputs, site.node.params
    groups = params["feature_group_count"] * params["batch_group_count"]
    if not may_run_natively(site) or groups > 1 or len(lhs.shape) < 3:
        return None
    if not lhs.dtype == rhs.dtype == result.dtype or lhs.dtype.name not in WIDE_FLOATS:
        raise Decline("it is for one type, float32 or float64")
    if isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise Decline("it asks for a particular algorithm")
    conv = Convolution.of_types(lhs.type, rhs.type, result.type, params)
    if not is_kernel_gradient(params) and conv.terms > MOST_SUMMED:
        raise Decline(f"it would add {conv.terms} terms in sequence, which loses digits")
    if (phases := phase_count(conv.positions, params)) > _MOST_PHASES:
        raise Decline(f"the image is dilated so far that it would take {phases} convolutions")
    return conv


def _convolution_sizes(conv: Convolution, node: Node, machine: Machine) -> Iterator[Estimate]:
    products = conv.terms * math.prod(conv.result_shape)
    yield Range("it takes {} products", products, least=machine.least_convolution_products)
    terms, positions = conv.terms, conv.batch * math.prod(conv.positions)
    if is_kernel_gradient(conv.params):
        terms, positions = positions, terms
    yield Range("each output has {} weights", terms, most=machine.most_convolution_terms)
    yield Range("each weight is used {} times", positions, least=machine.least_convolution_reuse)


@node_rule("conv_general_dilated", _dense_convolution, _convolution_sizes, **NATIVE_TRAITS)
def direct_convolution(shapes: Convolution, node: Node, arrays: Arrays) -> list[Array]:
    """Multiply the image where it lies, a few lines at a time, and skip the zeros of a dilation.

    XLA copies every window into a matrix, and transposes both operands of a kernel gradient.
    """

    def convolution(lhs: Array, rhs: Array) -> list[Array]:
        return [convolve(lhs, rhs, node.outputs[0].shape, node.params)]

    def channels_last(lhs: Array, rhs: Array) -> list[Array]:
        conv = Convolution.of(lhs, rhs, node.params)
        return [conv.restore(all_groups(conv))]

    return _natively(convolution, channels_last, node, arrays)


def _sort_of_real_keys(site: Site) -> Node | None:
    node = site.node
    if not may_run_natively(site) or node.inputs[0].size >= 2**31:
        return None
    keys = node.inputs[: node.params["num_keys"]]
    for key in keys:
        if key.dtype.name not in KEY_TYPES:
            raise Decline(f"it is for real numbers of 8 to 64 bits, not for {key.dtype}")
    if not node.params["is_stable"] and _ties_would_show(node, site):
        raise Decline("an unstable sort leaves the order of ties to XLA")
    return node


def _ties_would_show(sort: Node, site: Site) -> bool:
    if len(sort.inputs) > sort.params["num_keys"]:
        return True
    # Floats that tie are equal, but for the sign of a zero or a NaN.
    return site.target.numerics == "strict" and any(key.is_inexact for key in sort.inputs)


def _sort_sizes(sort: Node, node: Node, machine: Machine) -> Iterator[Estimate]:
    keys = sort.inputs[: sort.params["num_keys"]]
    yield Range("the sort has {} elements", keys[0].size, least=machine.least_sorted_elements)
    words = sum(math.ceil(key.dtype.itemsize / 4) for key in keys)
    yield Range("the keys take {} words", words, most=machine.most_radix_words)


@node_rule("sort", _sort_of_real_keys, _sort_sizes, exact=True, **NATIVE_TRAITS)
def radix_sort(sort: Node, node: Node, arrays: Arrays) -> list[Array]:
    """Sort by the digits of integers that are in the keys' order. XLA calls a comparison."""
    axis, key_count = node.params["dimension"], node.params["num_keys"]

    def sorting(*operands: Array) -> list[Array]:
        return sort_rows(operands, axis, key_count, sorting_order)

    def comparing(*operands: Array) -> list[Array]:
        return list(lax.sort_p.bind(*operands, **node.params))

    return _natively(sorting, comparing, node, arrays)


def _cumulative(site: Site) -> Node | None:
    node, dtype = site.node, site.node.inputs[0].dtype
    if not may_run_natively(site):
        return None
    if dtype.name not in KEY_TYPES - {"bool"}:
        raise Decline(f"it is for real numbers of 8 to 64 bits, not for {dtype}")
    if dtype == np.float64 and node.op in cumulative.ROUNDED_BY_LENGTH:
        raise Decline("there is no wider type than float64 in which to keep the totals")
    return node


def _cumulative_sizes(found: Node, node: Node, machine: Machine) -> Iterator[Estimate]:
    yield Range(
        "the array has {} elements", node.inputs[0].size, least=machine.least_cumsum_elements
    )


@node_rule(cumulative.KINDS, _cumulative, _cumulative_sizes, **NATIVE_TRAITS)
def running_total(found: Node, node: Node, arrays: Arrays) -> list[Array]:
    """Take one term after another, and keep the totals of floats in float64.

    XLA reduces a window of 16 for each element, on several levels.
    """

    def running(x: Array) -> list[Array]:
        is_narrow_float = node.inputs[0].is_inexact and x.dtype.itemsize < 4
        terms = x.astype(np.float32) if is_narrow_float else x
        return [cumulative.accumulate(terms, node.op, **node.params).astype(x.dtype)]

    return _natively(running, lambda x: bind_node(node, [x]), node, arrays)
