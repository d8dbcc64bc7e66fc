"""Recognises the triangles that JAX cuts from a matrix, or from each of a batch."""

from tracer.ir.graph import Value
from tracer.ir.ops import COPIES
from tracer.rewrites.patterns import match, op, var
from tracer.rewrites.site import Site
from tracer.rules.linalg.identities import compared_axes, identity_axes

_MASKED = op("select_n", var("mask"), 0, var("whole"))
_ONE_PLUS_MASK = op("add", 1, op("convert_element_type", var("mask")))


def under_lower_triangle(value: Value, site: Site) -> Value | None:
    """The `x` for which `value` is `tril(x)`."""
    found = match(_MASKED, value, site)
    if not found:
        return None
    mask = _one_matrix(found["mask"], value, site)
    is_lower = mask and compared_axes(mask, "ge", site) == _last_axes(mask)
    return found["whole"] if is_lower else None


def under_halved_diagonal(value: Value, site: Site) -> Value | None:
    """The `x` for which `value` is `x / (1 + eye)`."""
    node = site.producer(value)
    if node is None or node.op != "div" or node.inputs[0].shape != value.shape:
        return None
    divisor = _one_matrix(node.inputs[1], value, site)
    found = divisor and match(_ONE_PLUS_MASK, divisor, site)
    if not found or found["mask"].shape[-2:] != value.shape[-2:]:
        return None
    axes = identity_axes(found["mask"], site)
    return node.inputs[0] if set(axes or ()) == set(_last_axes(found["mask"])) else None


def _one_matrix(value: Value, like: Value, site: Site) -> Value | None:
    """`value` before it was repeated over a batch, if its matrices have the shape of `like`'s."""
    while (node := site.producer(value)) and node.op in COPIES | {"broadcast_in_dim"}:
        places = node.params.get("broadcast_dimensions", range(len(value.shape)))
        if tuple(places[-2:]) != _last_axes(value):
            return None
        value = node.inputs[0]
    return value if value.shape[-2:] == like.shape[-2:] else None


def _last_axes(value: Value) -> tuple[int, int]:
    return len(value.shape) - 2, len(value.shape) - 1
