"""Recognises the masks that `eye`, `diag`, `trace` and `tril` make."""

from tracer.ir.graph import Value
from tracer.rewrites.patterns import match, op, var
from tracer.rewrites.site import Site

_ROW = op("iota", dimension=var("row"), shape=var("shape"))
_COLUMN = op("iota", dimension=var("column"), shape=var("shape"))
_COMPARISONS = {
    test: (op(test, op("add", _ROW, 0), _COLUMN), op(test, _ROW, _COLUMN)) for test in ("eq", "ge")
}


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
    return compared_axes(mask, "eq", site)


def compared_axes(mask: Value, test: str, site: Site) -> tuple[int, int] | None:
    """The two axes, if `mask` is `test`, "eq" or "ge", of their indices."""
    found = next(filter(None, (match(each, mask, site) for each in _COMPARISONS[test])), None)
    if not found or site.producers[mask].inputs[0].dtype.name not in ("int32", "int64"):
        return None
    return found["row"], found["column"]
