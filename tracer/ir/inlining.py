"""Dissolving calls, so that patterns can reach across them."""

from collections import Counter
from collections.abc import Container, Sequence

from tracer.ir import compat
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.sources import called_from

# Ends the name of a compiled function that has already been optimised under options of its own.
SEALED = ".sealed"

# Derivatives come from the captured graph, so custom rules may go from the optimised one.
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call", "tracer_derived"})
_CALLS = CUSTOM_CALLS | {"call", "closed_call", "eval_jaxpr"}


def is_sealed(node: Node) -> bool:
    is_compiled = node.op == "jit" and str(node.params["name"]).endswith(SEALED)
    return is_compiled or node.op == "tracer_native"


def is_call(node: Node) -> bool:
    if node.op == "jit":
        return compat.is_plain_jit(node.params, node.context) and not is_sealed(node)
    return node.op in _CALLS


def _is_for_pallas(node: Node) -> bool:
    """Whether it is a choice by platform, as in `jnp.diagonal`, that only a kernel would take."""
    return node.op == "cond" and node.params.get("branches_platforms") == (("mosaic",), None)


def repeated_calls(graph: Graph) -> set[Node]:
    """The jit calls whose body is called from elsewhere too. StableHLO holds it only once."""
    calls = [node for each in graph.walk() for node in each.nodes if node.op == "jit"]
    count = Counter(node.params["jaxpr"] for node in calls)
    return {node for node in calls if count[node.params["jaxpr"]] > 1}


def inline_calls(graph: Graph, keep: Container[Node] = ()) -> Graph:
    """Dissolve every call but those in `keep`, in nested graphs too."""
    return _Inliner(keep).flatten(graph)


def splice(
    body: Graph, operands: Sequence[Value], replaced: Node
) -> tuple[list[Node], list[Value]]:
    """Copies of the nodes of `body`, to stand where `replaced` stood, and their results."""
    nodes: list[Node] = []
    return nodes, _Inliner(()).expand(body, operands, replaced, replaced.inlined_from, nodes)


class _Inliner:
    def __init__(self, keep: Container[Node]) -> None:
        self.keep = keep
        self.flattened: dict[Graph, Graph] = {}

    def flatten(self, graph: Graph) -> Graph:
        if graph not in self.flattened:
            nodes: list[Node] = []
            outputs = self.expand(graph, graph.inputs, None, (), nodes)
            self.flattened[graph] = graph.with_body(nodes, outputs)
        return self.flattened[graph]

    def expand(
        self,
        body: Graph,
        operands: Sequence[Value],
        caller: Node | None,
        calls: tuple[Node, ...],
        nodes: list[Node],
    ) -> list[Value]:
        """Append the nodes of `body` to `nodes`, as copies if they come from a `caller`."""
        renamed = dict(zip(body.inputs, operands, strict=True))
        for original in body.nodes:
            inputs = tuple(renamed.get(value, value) for value in original.inputs)
            node = (
                _copy(original, inputs, caller, calls) if caller else original.with_inputs(inputs)
            )
            if is_call(original) and original not in self.keep:
                (callee,) = original.graphs()
                results = self.expand(callee, inputs, node, (*calls, original), nodes)
            elif _is_for_pallas(original):
                results = self.expand(original.graphs()[1], inputs[1:], node, calls, nodes)
            else:
                nodes.append(node if is_sealed(node) else node.map_graphs(self.flatten))
                results = list(node.outputs)
            renamed.update(zip(original.outputs, results, strict=True))
        return [renamed.get(value, value) for value in body.outputs]


def _copy(node: Node, inputs: tuple[Value, ...], caller: Node, calls: tuple[Node, ...]) -> Node:
    outputs = tuple(Value(value.type) for value in node.outputs)
    source = called_from(node.source, caller.source)
    return Node(
        node.primitive, inputs, outputs, node.params, node.effects, source, node.context, calls
    )
