"""Putting a few operations, written as a function, before a node."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from tracer.ir import compat
from tracer.ir.graph import Node, Value
from tracer.ir.hijax import as_classic
from tracer.ir.jaxprs import trace_graph


def traced_before(
    node: Node, fn: Callable[..., Sequence[Any]], operands: Sequence[Value]
) -> tuple[list[Node], list[Value]]:
    """The nodes of `fn(*operands)` under the settings of `node`, and its results.

    Unlike `splice`, this keeps a custom derivative that `fn` calls.
    """
    with node.context.manager:
        body = as_classic(trace_graph(fn, [each.type for each in operands]))
    given = dict(zip(body.inputs, operands, strict=True))
    nodes = [each.with_inputs([given.get(x, x) for x in each.inputs]) for each in body.nodes]
    results = [given.get(each, each) for each in body.outputs]
    return [replace(each, source=node.source) for each in nodes], results


def with_axes_of(node: Node) -> AbstractContextManager[Any]:
    """The context in which to trace operations for the body of `node`."""
    if node.op != "shard_map":
        return nullcontext()
    manual = node.params["newly_manual_axes"]
    axes = [(name, size) for name, size in node.params["mesh"].shape.items() if name in manual]
    return compat.inside_shard_map(axes, node.params["check_vma"])
