"""Recognises the mask that `eye`, `diag` and `trace` make."""

from tracer.ir.graph import Value
from tracer.rewrites.patterns import match, op, var
from tracer.rewrites.site import Site

_ROW = op("iota", dimension=var("row"), shape=var("shape"))
_COLUMN = op("iota", dimension=var("column"), shape=var("shape"))
_EYES = (op("eq", op("add", _ROW, 0), _COLUMN), op("eq", _ROW, _COLUMN))


def identity_axes(mask: Value, site: Site) -> tuple[int, int] | None:
    """The two axes, if `mask` is true just where their indices are equal."""
    node = site.producer(mask)
    if node is None or mask.dtype != bool:
        return None
    if node.op == "convert_element_type":
        return identity_axes(node.inputs[0], site)
    if node.op == "broadcast_in_dim":
        (source,), places = node.inputs, node.params["broadcast_dimensions"]
        axes = identity_axes(source, site)
        if axes is None or any(source.shape[axis] != mask.shape[places[axis]] for axis in axes):
            return None
        return places[axes[0]], places[axes[1]]
    found = next(filter(None, (match(each, mask, site) for each in _EYES)), None)
    if not found or node.inputs[0].dtype.name not in ("int32", "int64"):
        return None
    return found["row"], found["column"]
