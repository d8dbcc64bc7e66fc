"""Recognises a scan whose every step halves the intervals of many binary searches."""

from typing import Any, NamedTuple

import numpy as np

from tracer.ir.cleanup import merge_duplicates, remove_dead_code
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.ops import COPIES, RESHAPES, Gather, Scan, keeps_order
from tracer.rewrites.patterns import match, op, var
from tracer.rewrites.site import Site

_LOW, _HIGH, _MIDDLE, _GOES_LEFT = var("low"), var("high"), var("middle"), var("goes_left")
_NEXT_LOW = op("select_n", _GOES_LEFT, _MIDDLE, _LOW)
_NEXT_HIGH = op("select_n", _GOES_LEFT, _HIGH, _MIDDLE)
_HALFWAY = op("add", _LOW, op("div", op("sub", _HIGH, _LOW), var("two")))
# Before it compares floats, JAX makes all zeros one zero, and all NaNs one NaN.
_X = var("x")
_ONE_ZERO = op("select_n", op("eq", _X, 0), _X, var("zero"))
_CANONICAL = op("select_n", op("ne", _X, _X), _ONE_ZERO, var("nan"))
_KEEP_NUMBERS = COPIES | RESHAPES | {"reshard"}
TESTS = {"lt_to": "lt", "le_to": "le"}


class Bisection(NamedTuple):
    table: Value  # an operand of the scan
    batching_axes: dict[int, int]  # for each axis of the searches that picks a table, the table's
    queries: Graph  # computes them from the scan's constants
    test: str  # where it holds of a query and the probed element, the search goes left


def bisection_at(site: Site) -> Bisection | None:
    """The searches of the scan at `site`, if each starts with the whole of its table."""
    _, starts, sequences = Scan(site.node).split(site.node.inputs)
    if len(starts) != 2 or sequences or len(site.node.outputs) != 2:
        return None
    if starts[0].dtype.name not in ("uint32", "uint64") or site.constant(starts[0]) != 0:
        return None
    step = _Step(site)
    if (halving := step.halving()) is None:
        return None
    middle, comparison = halving
    queries, probed = comparison.inputs
    probe, body = step.probe(probed, middle), step.body
    if not probe or probe.operand not in step.fixed or queries in body.reached_from(step.bounds):
        return None
    (axis,) = probe.numbers.start_index_map
    if site.constant(starts[1]) != probe.operand.shape[axis]:
        return None
    of_queries = remove_dead_code(Graph(tuple(step.fixed), body.nodes, (queries,), body.debug_info))
    table = step.fixed[probe.operand]
    return Bisection(table, probe.batching_axes, of_queries, TESTS[comparison.op])


class _Step:
    """The body of a scan with two carries."""

    def __init__(self, site: Site) -> None:
        scan = Scan(site.node)
        self.body = merge_duplicates(scan.body)
        fixed, self.bounds, _ = scan.split(self.body.inputs)
        self.fixed = dict(zip(fixed, site.node.inputs, strict=False))  # with what each is outside
        self._inside, self._outside = Site.after(self.body, site.scope), site

    def halving(self) -> tuple[Value, Node] | None:
        """The middle of the bounds, and the comparison that decides which of them it replaces."""
        (low, high), (next_low, next_high) = self.bounds, self.body.outputs
        lower = match(_NEXT_LOW, next_low, self._inside)
        upper = match(_NEXT_HIGH, next_high, self._inside)
        if not (lower and upper and lower["low"] is low and upper["high"] is high):
            return None
        middle, goes_left = lower["middle"], lower["goes_left"]
        if upper["middle"] is not middle or upper["goes_left"] is not goes_left:
            return None
        halfway = match(_HALFWAY, middle, self._inside)
        if not (halfway and halfway["low"] is low and halfway["high"] is high):
            return None
        comparison = self._inside.producer(goes_left)
        if not (comparison and comparison.op in TESTS and self._number(halfway["two"]) == 2):
            return None
        return middle, comparison

    def probe(self, probed: Value, middle: Value) -> Gather | None:
        """The gather that reads one element at each `middle`, if `probed` is just those."""
        element = self._before_canonical_form(probed) if probed.is_inexact else probed
        node = element and self._inside.producer(self._before_reshapes(element))
        if not node or node.op != "gather" or probed.shape != middle.shape:
            return None
        probe = Gather(node)
        if probe.indices.shape != (*middle.shape, 1) or set(node.params["slice_sizes"]) != {1}:
            return None
        if len(probe.operand.shape) != len(probe.batching_axes) + 1:
            return None
        return probe if self._before_reshapes(probe.indices) is middle else None

    def _before_canonical_form(self, value: Value) -> Value | None:
        found = match(_CANONICAL, value, self._inside)
        if not found:
            return None
        for name, wanted in (("zero", 0.0), ("nan", np.nan)):
            number = self._number(found[name])
            if number is None or np.float64(number).tobytes() != np.float64(wanted).tobytes():
                return None  # they are compared as bytes because their signs count
        return found["x"]

    def _before_reshapes(self, value: Value) -> Value:
        while (node := self._inside.producer(value)) and keeps_order(node):
            value = node.inputs[0]
        return value

    def _number(self, value: Value) -> Any:
        """What fills `value`. Differentiation moves such constants out of the body."""
        site = self._outside if value in self.fixed else self._inside
        value = self.fixed.get(value, value)
        node = site.producer(value)
        while node and node.op in _KEEP_NUMBERS:
            value = node.inputs[0]
            node = site.producer(value)
        if node and node.op == "convert_element_type" and value.dtype.kind == "u":
            value = node.inputs[0]
        return site.constant(value)
