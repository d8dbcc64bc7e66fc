"""Finds what follows, row by row, from the gradient of a lookup: a scatter into zeros."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tracer.ir.axes import operand_axes
from tracer.ir.graph import Graph, Node, Value, has_fixed_sizes
from tracer.rewrites.site import Site
from tracer.rules.sparse.fills import Background, background_of, is_zero, uniform

_TOTALS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and")


@dataclass(frozen=True)
class Member:
    root: Node  # a write of its family
    axis: int  # that the ids index
    background: Background


@dataclass(eq=False)
class Family:
    """Some scatters whose results meet, and all that follows from them. Each list is in order."""

    members: dict[Value, Member] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # those that make the members
    totals: list[Node] = field(default_factory=list)  # reductions across the rows
    patched: list[Node] = field(default_factory=list)  # needed whole; their base, but for some rows
    dense: list[Node] = field(default_factory=list)  # needed whole, though mostly one number

    @property
    def writes(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "scatter-add"]

    def base(self, patched: Node) -> Value:
        base = self.members[patched.outputs[0]].background
        assert isinstance(base, Value)
        return base

    def is_sparse(self, value: Value) -> bool:
        return value in self.members and is_zero(self.members[value].background)


def find_families(graph: Graph, site: Site, row_axis: Callable[[Node], int | None]) -> list[Family]:
    """`row_axis` says which axis a scatter indexes, if it is worth following."""
    members: dict[Value, Member] = {}
    joined: dict[Node, Node] = {}
    found = []

    def root_of(write: Node) -> Node:
        while write in joined:
            write = joined[write]
        return write

    def background(value: Value) -> Background:
        if value in members:
            known = members[value].background
            return known if isinstance(known, np.generic) else value
        return uniform(value, site)

    for node in graph.nodes:
        kin = [members[value] for value in node.inputs if value in members]
        if node.op == "scatter-add" and is_zero(zero := background(node.inputs[0])):
            axis, held = row_axis(node), members.get(node.inputs[0])
            if axis is not None and kin == ([held] if held and held.axis == axis else []):
                members[node.outputs[0]] = Member(held.root if held else node, axis, zero)
                found.append(node)
        elif kin and (axis := _result_axis(node, members)) is not None:
            known = None
            if any(isinstance(each.background, np.generic) for each in kin):
                known = background_of(node, list(map(background, node.inputs)), site)
            root, *others = dict.fromkeys(root_of(each.root) for each in kin)
            joined.update(dict.fromkeys(others, root))
            members[node.outputs[0]] = Member(root, axis, known)
            found.append(node)
        elif kin and node.op in _TOTALS and kin[0].axis in node.params["axes"]:
            known = kin[0].background
            if is_zero(known) or (isinstance(known, np.generic) and node.op != "reduce_sum"):
                found.append(node)

    families: dict[Node, Family] = {}
    for node in found:
        is_total = node.outputs[0] not in members
        value = node.inputs[0] if is_total else node.outputs[0]
        family = families.setdefault(root_of(members[value].root), Family())
        (family.totals if is_total else family.nodes).append(node)
        family.members[value] = members[value]
    returned = set(graph.outputs)
    for family in families.values():
        _note_what_is_needed_whole(family, returned, site)
    return list(families.values())


def _result_axis(node: Node, members: Mapping[Value, Member]) -> int | None:
    """The axis of the result along which `node` follows the rows of its operands."""
    if len(node.outputs) != 1 or node.op in ("dot_general", "gather", "scatter-add"):
        return None
    for axis in range(len(node.outputs[0].shape) if has_fixed_sizes(node.outputs) else 0):
        pairs = zip(node.inputs, operand_axes(node, axis) or (), strict=False)
        known = [members[value].axis == own for value, own in pairs if value in members]
        if known and all(known):
            return axis
    return None


def _note_what_is_needed_whole(family: Family, returned: set[Value], site: Site) -> None:
    inside, whole = {*family.nodes, *family.totals}, set[Value]()
    for node in reversed(family.nodes):
        (value,), background = node.outputs, family.members[node.outputs[0]].background
        is_read = not inside.issuperset(site.readers.get(value, ()))
        if not (is_read or value in returned or value in whole):
            continue
        if background is None:
            whole.update(node.inputs)
        elif isinstance(background, Value):
            family.patched.insert(0, node)
            whole.add(background)
        else:
            family.dense.insert(0, node)
