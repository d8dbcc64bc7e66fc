"""Finds work that is better cut into strips of columns, such as a `logsumexp` down the first axis.

Cut into rows, each reduction would need the whole of the one before it, and its terms stored.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tracer.ir import ops
from tracer.ir.graph import Graph, Node, Value
from tracer.rewrites.machines import Machine
from tracer.rules.blocks.cuts import FOLDS, row_axis

Readers = Mapping[Value, Sequence[Node | None]]  # None stands for the graph's caller

STRIP_COLUMNS = 64
MOST_STRIP_ELEMENTS = 2**18
_MOST_STORED_ROWS = 256  # a taller strip of a stored array is slower to read twice than its rows


def cut_by_columns(graph: Graph, machine: Machine) -> set[Node]:
    folds = [node for node in graph.nodes if _is_down_columns(node, machine)]
    if len(folds) < 2:
        return set()
    readers: dict[Value, list[Node | None]] = defaultdict(list, {x: [None] for x in graph.outputs})
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    makers = {value: node for node in graph.nodes for value in node.outputs}
    found: set[Node] = set()
    for fold in folds:
        terms = fold.inputs[0]
        is_computed = terms in makers and makers[terms].op in ops.ELEMENTWISE
        if not is_computed and terms.size > _MOST_STORED_ROWS * terms.shape[-1]:
            continue
        if fold not in found and (after := _up_to_folds(fold, readers)):
            found |= _with_private_sources(after, makers, readers)
    return found


def _is_down_columns(node: Node, machine: Machine) -> bool:
    if node.op not in FOLDS or not (terms := node.inputs[0]).is_static or len(terms.shape) < 2:
        return False
    columns, axes = terms.shape[-1], node.params["axes"]
    if columns < 4 * STRIP_COLUMNS or len(terms.shape) - 1 in axes:
        return False
    fits = terms.size // columns * STRIP_COLUMNS <= MOST_STRIP_ELEMENTS
    return fits and row_axis(terms, machine) in axes and node.outputs[0].size == columns


def _up_to_folds(fold: Node, readers: Readers) -> set[Node] | None:
    """All that reads the terms of `fold`, if nothing comes of it but several such folds."""
    found, pending = set[Node](), [fold.inputs[0]]
    while pending:
        for node in set(readers[pending.pop()]) - found:
            is_fold = node and node.op in FOLDS and node.params["axes"] == fold.params["axes"]
            if node is None or not (is_fold or node.op in ops.ELEMENTWISE):
                return None
            found.add(node)
            pending += () if is_fold else node.outputs
    return found if sum(node.op in FOLDS for node in found) > 1 else None


def _with_private_sources(
    nodes: set[Node], makers: Mapping[Value, Node], readers: Readers
) -> set[Node]:
    """With the operations on arrays as large that serve nothing else."""
    found, pending = set(nodes), [value for node in nodes for value in node.inputs]
    size = max(value.size for value in pending)
    while pending:
        value = pending.pop()
        node = makers.get(value)
        if node is None or node in found or value.size != size:
            continue
        is_light = node.op in ops.ELEMENTWISE or node.op == "broadcast_in_dim"
        if is_light and found.issuperset(readers[value]):
            found.add(node)
            pending += node.inputs
    return found
