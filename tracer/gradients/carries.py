"""What reaches what over all the steps of a scan, found in one pass however its carries chain."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tracer.ir.graph import Graph, Node, Value
from tracer.ir.ops import Scan

_FEW_CARRIES = 8

Edge = tuple[Value | Node, Value | Node]


def reached_in_any_step(scan: Scan, sources: Iterable[Value]) -> set[Any]:
    """The values of the body that depend on `sources`, in the same step or a later one."""
    return _reached(_edges(scan), sources)


def unread_but_needed(graph: Graph) -> list[Value]:
    """The final carries of the scans in `graph` that only the loop itself needs.

    JAX's removal of dead code finds them one per pass over the body. Telling it that they are used
    spares it those passes.
    """
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    found = []
    for scan in (Scan(node) for node in graph.nodes if node.op == "scan"):
        if len(scan.carries) <= _FEW_CARRIES:
            continue
        results = list(zip(scan.node.outputs, scan.body.outputs, strict=True))
        backwards = ((later, earlier) for earlier, later in _edges(scan))
        needed = _reached(backwards, (inner for outer, inner in results if outer in read))
        carries = scan.split(scan.body.inputs)[1]
        for final, carry in zip(scan.node.outputs, carries, strict=False):
            if carry in needed and final.is_inexact and final not in read:
                found.append(final)
    return found


def _edges(scan: Scan) -> Iterator[Edge]:
    for node in scan.body.nodes:
        yield from ((value, node) for value in node.inputs)
        yield from ((node, value) for value in node.outputs)
    yield from zip(scan.body.outputs, scan.split(scan.body.inputs)[1], strict=False)


def _reached(edges: Iterable[Edge], sources: Iterable[Value]) -> set[Any]:
    following = defaultdict(set)
    for start, end in edges:
        following[start].add(end)
    reached: set[Any] = set(sources)
    pending = list(reached)
    while pending:
        fresh = following[pending.pop()] - reached
        reached |= fresh
        pending += fresh
    return reached
