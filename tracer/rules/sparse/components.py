"""Groups scatters whose results meet, with all that follows from them row by row."""

from dataclasses import dataclass, field

import numpy as np

from tracer.ir.graph import Node, Value
from tracer.ir.ops import IDEMPOTENT_REDUCTIONS
from tracer.rewrites.site import Site
from tracer.rules.sparse.analysis import IdleRows, Sparsity
from tracer.rules.sparse.fills import is_zero


@dataclass(eq=False)
class Component:
    """Each list is in the order of the graph."""

    members: dict[Value, IdleRows] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # those that make the members
    totals: list[Node] = field(default_factory=list)  # reductions across the rows
    patched: list[Node] = field(default_factory=list)  # needed whole; their base, but for some rows
    dense: list[Node] = field(default_factory=list)  # needed whole, though mostly one number

    @property
    def writes(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "scatter-add"]

    def base(self, patched: Node) -> Value:
        base = self.members[patched.outputs[0]].fill
        assert isinstance(base, Value)
        return base

    def is_sparse(self, value: Value) -> bool:
        return value in self.members and is_zero(self.members[value].fill)


def find_components(site: Site) -> list[Component]:
    """Those of the graph, all of which `site` must have in view."""
    rows = Sparsity.before(site).rows
    if not rows:
        return []
    parent: dict[Value, Value] = {}

    def root_of(value: Value) -> Value:
        path = []
        while value in parent:
            path.append(value)
            value = parent[value]
        parent.update(dict.fromkeys(path, value))
        return value

    makers = [node for node in site.graph.nodes if node.outputs and node.outputs[0] in rows]
    for node in makers:
        met = [value for value in (*node.inputs, *node.outputs) if value in rows]
        root, *others = dict.fromkeys(map(root_of, met))
        parent.update(dict.fromkeys(others, root))

    components: dict[Value, Component] = {}
    for node in makers:
        (value,) = node.outputs
        component = components.setdefault(root_of(value), Component())
        component.nodes.append(node)
        component.members[value] = rows[value]
    for node in site.graph.nodes:
        if node.inputs and node.inputs[0] in rows and _is_total(node, rows[node.inputs[0]]):
            components[root_of(node.inputs[0])].totals.append(node)

    returned = set(site.graph.outputs)
    for component in components.values():
        _note_what_is_needed_whole(component, returned, site)
    return list(components.values())


def _is_total(node: Node, idle: IdleRows) -> bool:
    """Whether it reduces across the rows in a way for which one idle row stands for all."""
    if node.op == "reduce_sum":
        return idle.axis in node.params["axes"] and is_zero(idle.fill)
    is_number = isinstance(idle.fill, np.generic)
    return node.op in IDEMPOTENT_REDUCTIONS and idle.axis in node.params["axes"] and is_number


def _note_what_is_needed_whole(component: Component, returned: set[Value], site: Site) -> None:
    inside, whole = {*component.nodes, *component.totals}, set[Value]()
    for node in reversed(component.nodes):
        (value,) = node.outputs
        fill = component.members[value].fill
        is_read = not inside.issuperset(site.readers.get(value, ()))
        if not (is_read or value in returned or value in whole):
            continue
        if fill is None:
            whole.update(node.inputs)
        elif isinstance(fill, Value):
            component.patched.insert(0, node)
            whole.add(fill)
        else:
            component.dense.insert(0, node)
