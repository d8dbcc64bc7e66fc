"""An order in which groups of operations can each run as one, and no two wait for each other."""

from collections.abc import Callable, Iterable

from tracer.ir.graph import Graph, Node, Value


def earliest_ranks(graph: Graph, waits: Callable[[Node], Iterable[bool]]) -> dict[Value, int]:
    """The most waits on any path to each value. `waits(node)` has an answer for each operand."""
    ranks: dict[Value, int] = {}
    last_effect = 0
    for node in graph.nodes:
        pairs = zip(node.inputs, waits(node), strict=True)
        rank = max((ranks[value] + wait for value, wait in pairs if value in ranks), default=0)
        if not node.pure:
            rank = last_effect = max(rank, last_effect)
        ranks.update(dict.fromkeys(node.outputs, rank))
    return ranks
