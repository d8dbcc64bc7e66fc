"""Recognises softmax and sums of exponentials, however they are spelled."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from tracer.ir import compat
from tracer.ir.graph import Node, Value
from tracer.ir.ops import PICKS, REARRANGEMENTS, RESHAPES, Gather
from tracer.rewrites.site import Site

_SEARCH_DEPTH = 8
_COMMUTE_WITH_LOG = PICKS | REARRANGEMENTS | {"copy"}


class Exponentials(NamedTuple):
    """A sum of `exp(x)` over `axes`, divided by `divisor`."""

    x: Value
    axes: tuple[int, ...]
    divisor: float
    shifted: bool  # whether a maximum has been subtracted from x already
    dtype: Any  # in which to add: the widest that the program uses, and at least float32


class PickedSoftmax(NamedTuple):
    softmax: Exponentials
    picks: list[Node]  # that take elements of it, in order


def is_real(value: Value) -> bool:
    return value.is_array and jnp.issubdtype(value.dtype, jnp.floating)


def widest(dtypes: Sequence[Any]) -> Any:
    return functools.reduce(_common_type, dtypes)


def _holds(wide: Any, narrow: Any) -> bool:
    outer, inner = jnp.finfo(wide), jnp.finfo(narrow)
    return bool(outer.nmant >= inner.nmant and outer.nexp >= inner.nexp)


def _common_type(a: Any, b: Any) -> Any:
    return a if _holds(a, b) else b if _holds(b, a) else jnp.dtype("float32")


def _past_casts(value: Value, site: Site, passed: list[Any]) -> Value:
    """Looks through casts between real floats, and adds the types on the way to `passed`."""
    while is_real(value):
        passed.append(value.dtype)
        node = site.producer(value)
        if not (node and node.op == "convert_element_type" and is_real(node.inputs[0])):
            break
        value = node.inputs[0]
    return value


def exponent(value: Value, site: Site, passed: list[Any] | None = None) -> Value | None:
    """The x of a real `exp(x)`. `passed` holds the types that `value` goes on to be cast to."""
    passed = [] if passed is None else passed
    node = site.producer(_past_casts(value, site, passed))
    (result,) = site.node.outputs
    if not (node and node.op == "exp" and is_real(node.inputs[0]) and is_real(result)):
        return None
    # A cast to less than both ends have is there to round, as in quantisation.
    (x,) = node.inputs
    keeps_digits = all(_holds(each, x.dtype) or _holds(each, result.dtype) for each in passed)
    return x if keeps_digits else None


def is_shifted(x: Value, site: Site) -> bool:
    node = site.producer(_past_casts(x, site, []))
    if node is None or node.op != "sub":
        return False
    frontier = [node.inputs[1]]
    for _ in range(_SEARCH_DEPTH):
        nodes = [each for value in frontier if (each := site.producer(value))]
        held = (inner for each in nodes for body in each.graphs() for inner in body.nodes)
        if any(each.op in ("reduce_max", "max") for each in (*nodes, *held)):
            return True
        passing = RESHAPES | {"stop_gradient", "select_n", "convert_element_type"}
        frontier = [value for each in nodes if each.op in passing for value in each.inputs]
    return False


def _summed_exponentials(value: Value, site: Site) -> tuple[Exponentials, list[Node]] | None:
    """Also the reshapes that the sum went through, last first."""
    reshapes, count, passed = list[Node](), 1.0, list[Any]()
    for _ in range(_SEARCH_DEPTH):
        node = site.producer(_past_casts(value, site, passed))
        if node is None or not is_real(node.outputs[0]):
            break
        if node.op == "reduce_sum" and (x := exponent(node.inputs[0], site, passed)):
            axes, dtype = tuple(node.params["axes"]), widest([jnp.dtype("float32"), *passed])
            return Exponentials(x, axes, count, is_shifted(x, site), dtype), reshapes
        if node.op in RESHAPES and (node.op != "reshape" or not node.params["dimensions"]):
            reshapes.append(node)
        elif node.op == "div" and _is_count(node, site):
            count *= site.constant(node.inputs[1])
        else:
            break
        value = node.inputs[0]
    return None


def _is_count(division: Node, site: Site) -> bool:
    divisor = site.constant(division.inputs[1])
    keeps_shape = division.inputs[0].shape == division.outputs[0].shape
    return keeps_shape and isinstance(divisor, float) and 0 < divisor < math.inf


def _softmax(node: Node | None, site: Site) -> Exponentials | None:
    if node and (axes := _library_softmax_axes(node)) is not None and is_real(node.inputs[0]):
        dtype = widest([jnp.dtype("float32"), node.inputs[0].dtype])
        return Exponentials(node.inputs[0], axes, 1, shifted=False, dtype=dtype)
    if node is None or node.op != "div" or (x := exponent(node.inputs[0], site)) is None:
        return None
    found = _summed_exponentials(node.inputs[1], site)
    if found is None or node.outputs[0].shape != x.shape:
        return None
    total, reshapes = found
    kept = [axis for axis in range(len(x.shape)) if axis not in total.axes]
    # Without keepdims, each row of a square matrix is divided by other rows' sums.
    wanted = [axis for axis in kept if x.shape[axis] != 1]
    places: list[int] | None = [kept.index(axis) for axis in wanted]
    for reshape in reversed(reshapes):
        places = places and _axes_after(reshape, places)
    return total if total.x is x and total.divisor == 1 and places == wanted else None


def _library_softmax_axes(node: Node) -> tuple[int, ...] | None:
    """`jax.nn.softmax` can be a `custom_jvp`, which stays closed while it is differentiated."""
    if node.op != "custom_jvp_call" or not compat.is_softmax(node.graphs()[0].debug_info):
        return None
    inner = {each.op: each for each in node.graphs()[0].nodes}
    return None if "select_n" in inner else tuple(inner["reduce_sum"].params["axes"])


def _axes_after(reshape: Node, axes: list[int]) -> list[int] | None:
    if reshape.op == "broadcast_in_dim":
        return [reshape.params["broadcast_dimensions"][axis] for axis in axes]
    before, after = (
        {axis: size for axis, size in enumerate(value.shape) if size != 1}
        for value in (reshape.inputs[0], reshape.outputs[0])
    )
    if list(before.values()) != list(after.values()):
        return None
    moved = dict(zip(before, after, strict=True))
    return [moved[axis] for axis in axes]


def picked_softmax(site: Site) -> PickedSoftmax | None:
    """The operand at `site`, if it is a softmax or elements of one."""
    value, picks = site.node.inputs[0], list[Node]()
    for _ in range(_SEARCH_DEPTH):
        node = site.producer(value)
        if (
            node
            and node.op == "convert_element_type"
            and is_real(value)
            and is_real(node.inputs[0])
        ):
            found = _softmax(site.producer(node.inputs[0]), site)
        else:
            found = _softmax(node, site)
        if found:
            return PickedSoftmax(found, picks[::-1])
        if node is None or node.op not in _COMMUTE_WITH_LOG:
            break
        if node.op == "gather" and Gather(node).fills and not _is_nan(node.params["fill_value"]):
            break  # only NaN is its own logarithm
        picks.append(node)
        value = node.inputs[0]
    return None


def _is_nan(number: Any) -> bool:
    return bool(number != number)


def unshifted_softmax(site: Site) -> Exponentials | None:
    found = _softmax(site.node, site)
    return found if found and not found.shifted else None


def unshifted_sum(site: Site) -> Exponentials | None:
    """The operand at `site`, if it is a sum of exponentials that may overflow."""
    found = _summed_exponentials(site.node.inputs[0], site)
    if found is None or found[0].shifted:
        return None
    total, reshapes = found
    return total if all(each.inputs[0].size == each.outputs[0].size for each in reshapes) else None
