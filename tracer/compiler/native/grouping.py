"""Gathers the operations that a kernel can take into as few regions as their order allows."""

import collections
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tracer.ir import ops
from tracer.ir.graph import Constant, Graph, Node, Value

_MOST_EMBEDDED = 4096
"""The most elements of a constant that goes into the kernel's code. A larger one is an operand."""
_CHEAP = ops.KEEP_CONSTANTS | {"iota"}


class Group(NamedTuple):
    """Operations that can run as one, and then those that must wait for them and stay with XLA."""

    inside: list[Node]
    after: list[Node]


def shared_nodes(graph: Graph) -> dict[Value, Node]:
    """The operations that only spell out a constant. Whoever needs one gets a copy of it."""
    made: dict[Value, Node] = {}
    for node in graph.nodes:
        is_known = all(isinstance(x, Constant) or x in made for x in node.inputs)
        if node.op in _CHEAP and is_known and node.outputs[0].is_static:
            made[node.outputs[0]] = node
    return made


def groups(
    graph: Graph, shared: dict[Value, Node], fits: Callable[[Node], bool], apart: Container[Node]
) -> list[Group]:
    """Each operation goes in the earliest group that it can, and effects keep their order.

    Those that are kept `apart` have a group each.
    """
    found: dict[int, Group] = collections.defaultdict(lambda: Group([], []))
    # Even ranks are inside a group, and odd ones after it.
    ranks: dict[Value, int] = {}
    last_effect = 0
    for node in graph.nodes:
        if node.outputs and node.outputs[0] in shared:
            continue
        rank = max((ranks.get(value, 0) for value in node.inputs), default=0)
        rank = max(rank, last_effect) if node.effects else rank
        is_inside = fits(node) and node not in apart
        rank += rank % 2 == is_inside
        last_effect = rank if node.effects else last_effect
        ranks.update(dict.fromkeys(node.outputs, rank))
        found[rank // 2][not is_inside].append(node)
    ordered = []
    for number in sorted(found):
        ordered.append(Group(found[number].inside, []))
        for node in found[number].after:
            if node in apart:
                ordered.append(Group([node], []))
            else:
                ordered[-1].after.append(node)
    return ordered


def extract(
    nodes: Sequence[Node], graph: Graph, shared: dict[Value, Node], uses: collections.Counter[Value]
) -> tuple[Graph, list[Value]]:
    """`nodes` as a graph of their own, and the operands to call it with."""
    inside = collections.Counter(value for node in nodes for value in node.inputs)
    outputs = [x for node in nodes for x in node.outputs if uses[x] > inside[x]]
    spelled: dict[Node, None] = {}

    def spell(value: Value) -> None:
        if value in shared and shared[value] not in spelled:
            for source in shared[value].inputs:
                spell(source)
            spelled[shared[value]] = None

    for value in inside:
        spell(value)
    body = [*spelled, *nodes]
    made = {value for node in body for value in node.outputs}
    read = dict.fromkeys(value for node in body for value in node.inputs if value not in made)
    operands = [x for x in read if not isinstance(x, Constant) or x.size > _MOST_EMBEDDED]
    passed: dict[Value, Value] = {x: Value(x.type) for x in operands if isinstance(x, Constant)}
    body = [node.with_inputs([passed.get(x, x) for x in node.inputs]) for node in body]
    inputs = tuple(passed.get(value, value) for value in operands)
    return Graph(inputs, tuple(body), tuple(outputs), graph.debug_info), operands
