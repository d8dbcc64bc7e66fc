"""Views that recognise softmax, sigmoid and sums of exponentials, however they are spelled."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from tracer.ir import compat
from tracer.ir.graph import Node, Value
from tracer.rewrites.patterns import match, op, var
from tracer.rewrites.site import Site

_SEARCH_DEPTH = 8
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
_PICKS = _RESHAPES | {"slice", "dynamic_slice", "gather", "transpose", "rev", "copy"}

_X, _T = var("x"), var("t")
_IS_NEGATIVE = op("lt", _X, 0)
_FOLDED = op("select_n", _IS_NEGATIVE, op("neg", _X), _X)  # -|x|, as our replacements write it
_NEVER_POSITIVE = (_FOLDED, op("neg", op("abs")), op("mul", -1, op("abs")), op("min", 0, _X))


class Exponentials(NamedTuple):
    """A sum of `exp(x)` over `axes`, divided by `divisor`."""

    x: Any
    axes: tuple[int, ...]
    divisor: float
    shifted: bool  # whether a maximum has been subtracted from x already


class PickedSoftmax(NamedTuple):
    """Elements of a softmax: each of `picks` is a node, and its operands after the first."""

    softmax: Exponentials
    picks: tuple[tuple[Node, tuple[Any, ...]], ...]


def _is_real(value: Value) -> bool:
    return value.is_array and jnp.issubdtype(value.dtype, jnp.floating)


def _past_casts(value: Value, site: Site) -> Value:
    while (node := site.producer(value)) and node.op == "convert_element_type":
        if not _is_real(node.inputs[0]):
            break
        value = node.inputs[0]
    return value


def _exponent(value: Value, site: Site) -> Value | None:
    node = site.producer(_past_casts(value, site))
    return node.inputs[0] if node and node.op == "exp" and _is_real(node.inputs[0]) else None


def _unbounded_exponent(value: Value, site: Site) -> Value | None:
    x = _exponent(value, site)
    bounded = x is None or any(match(each, x, site) is not None for each in _NEVER_POSITIVE)
    return None if bounded else x


def _is_shifted(x: Value, site: Site) -> bool:
    node = site.producer(_past_casts(x, site))
    if node is None or node.op != "sub":
        return False
    frontier = [node.inputs[1]]
    for _ in range(_SEARCH_DEPTH):
        nodes = [each for value in frontier if (each := site.producer(value))]
        held = (inner for each in nodes for body in each.graphs() for inner in body.nodes)
        if any(each.op in ("reduce_max", "max") for each in (*nodes, *held)):
            return True
        passing = _RESHAPES | {"stop_gradient", "select_n", "convert_element_type"}
        frontier = [value for each in nodes if each.op in passing for value in each.inputs]
    return False


def _summed_exponentials(value: Value, site: Site) -> tuple[Exponentials, list[Node]] | None:
    """Also the reshapes that the sum went through, last first."""
    reshapes, count = list[Node](), 1.0
    for _ in range(_SEARCH_DEPTH):
        node = site.producer(_past_casts(value, site))
        if node is None:
            break
        if node.op == "reduce_sum" and (x := _exponent(node.inputs[0], site)):
            return Exponentials(x, (*node.params["axes"],), count, _is_shifted(x, site)), reshapes
        if node.op in _RESHAPES and (node.op != "reshape" or not node.params["dimensions"]):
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
    if node and (axes := _library_softmax_axes(node)) is not None:
        return Exponentials(node.inputs[0], axes, 1, shifted=False)
    if node is None or node.op != "div":
        return None
    x, found = _exponent(node.inputs[0], site), _summed_exponentials(node.inputs[1], site)
    if x is None or found is None or node.outputs[0].shape != x.shape:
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


def picked_softmax(value: Value, site: Site) -> PickedSoftmax | None:
    picks: list[tuple[Node, tuple[Any, ...]]] = []
    for _ in range(_SEARCH_DEPTH):
        node = site.producer(value)
        if found := _softmax(node, site):
            return PickedSoftmax(found, tuple(picks[::-1]))
        if node is None or node.op not in _PICKS:
            break
        fill = node.params.get("fill_value")
        if node.params.get("mode") is lax.GatherScatterMode.FILL_OR_DROP and fill == fill:
            break  # only NaN is its own logarithm
        picks.append((node, node.inputs[1:]))
        value = node.inputs[0]
    return None


def _sigmoid_argument(value: Value, site: Site) -> Value | None:
    if not _is_real(value):
        return None
    if found := match(op("logistic", _X), value, site):
        return found["x"]
    quotient = op("div", op("select_n", _IS_NEGATIVE, 1, _T), op("add", 1, _T))
    found = match(quotient, value, site)
    folded = found and match(op("exp", _FOLDED), found["t"], site)
    return found["x"] if found and folded and folded["x"] is found["x"] else None


def _one_plus_exp(value: Value, site: Site) -> Value | None:
    found = match(op("add", 1, var("x", _unbounded_exponent)), value, site)
    return found["x"] if found else None


def softplus_argument(value: Value, site: Site) -> Value | None:
    """For the operand of `log` or `log1p`: the x of log(1 + exp(x))."""
    return (_one_plus_exp if site.node.op == "log" else _unbounded_exponent)(value, site)


def log_sigmoid_argument(value: Value, site: Site) -> tuple[Value, int] | None:
    """For the operand of `log` or `log1p`: the x and the sign of log(sigmoid(sign * x))."""
    if site.node.op == "log" and (x := _sigmoid_argument(value, site)):
        return x, 1
    sigmoid = var("x", _sigmoid_argument)
    complement = op("sub", 1, sigmoid) if site.node.op == "log" else op("neg", sigmoid)
    found = match(complement, value, site)
    return (found["x"], -1) if found else None


def written_sigmoid(value: Value, site: Site) -> tuple[Value, int, Value | None] | None:
    """For the denominator 1 + exp(x): x, a sign and the n of n * sigmoid(sign * x)."""
    node, x = site.node, _one_plus_exp(value, site)
    if x is None:
        return None
    numerator = node.inputs[0]
    if node.op == "integer_pow" or site.constant(numerator) == 1:
        return x, -1, None
    if _exponent(numerator, site) is x:
        return x, 1, None
    # A shared denominator is computed anyway. The derivative of log(1 + exp(x)) has one.
    return (x, -1, numerator) if site.uses(value) == 1 else None


def unshifted_softmax(_: Value, site: Site) -> Exponentials | None:
    found = _softmax(site.node, site)
    return found if found and not found.shifted else None


def unshifted_sum(value: Value, site: Site) -> Exponentials | None:
    found = _summed_exponentials(value, site)
    if found is None or found[0].shifted:
        return None
    total, reshapes = found
    keep_size = all(each.inputs[0].type.size == each.outputs[0].type.size for each in reshapes)
    return total if keep_size else None


def two_exponentials(value: Value, site: Site) -> tuple[Value, Value] | None:
    found = match(op("add", var("a", _exponent), var("b", _exponent)), value, site)
    if found is None or _is_shifted(found["a"], site):
        return None
    return found["a"], found["b"]
