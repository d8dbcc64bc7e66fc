"""Marks the places where the user's program chooses between values.

A marker is an identity that JAX carries into the transposed graph, with its choice's condition.
That tells these selects from the ones in derivative rules: `relu(nan)` depends on its NaN, although
its derivative selects zero there.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad

from tracer.ir import compat
from tracer.ir.folding import Folder, Known
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.ops import Scatter


class Reach(enum.Enum):
    """Which earlier operations are told that an element is dropped."""

    NONE = enum.auto()  # only its own tangent is zeroed
    LAYER = enum.auto()  # those since the last matmul or convolution
    ALL = enum.auto()


@dataclass(frozen=True, eq=False)
class Selected:
    """The value is used where the condition, whose axes are `axes` of it, equals `case`."""

    case: int
    axes: tuple[int, ...]
    known: Known | None
    reach: Reach = Reach.ALL


@dataclass(frozen=True, eq=False)
class NotOverwritten:
    """The value is used where a scatter, whose indices are the condition, does not write."""

    scatter: Scatter


@dataclass(frozen=True, eq=False)
class Unbeaten:
    """The value is used where the condition holds, and elsewhere loses a maximum or the like."""

    reach: Reach


marker_p = core.Primitive("tracer_marker")
marker_p.def_abstract_eval(lambda condition, x, **params: x)


def _jvp(operands: Any, tangents: Any, **params: Any) -> Any:
    condition, x = operands
    tangent = tangents[1]
    if type(tangent) is ad.Zero:
        return x, tangent
    if not isinstance(params["choice"], Unbeaten):
        return x, marker_p.bind(condition, tangent, **params)
    if (reach := params["choice"].reach) is not Reach.NONE:
        chosen = Selected(1, tuple(range(condition.ndim)), None, reach)
        tangent = marker_p.bind(condition, tangent, **{**params, "choice": chosen})
    return x, jnp.where(condition, tangent, 0)


def _transpose(cotangent: Any, condition: Any, _: Any, **params: Any) -> Any:
    is_zero = type(cotangent) is ad.Zero
    return None, None if is_zero else marker_p.bind(condition, cotangent, **params)


ad.primitive_jvps[marker_p] = _jvp
ad.primitive_transposes[marker_p] = _transpose


def marked_unless_beaten(x: Array, beaten: Array, reach: Reach) -> Array:
    """`x`, at the shape of `beaten`, whose tangent is dropped where that is true."""
    if x.shape != beaten.shape:
        layout = jax.typeof(beaten).sharding
        x = jnp.broadcast_to(x, beaten.shape, out_sharding=layout if any(layout.spec) else None)
    return marker_p.bind(~beaten, x, choice=Unbeaten(reach), lifetime=compat.new_lifetime())


def mark_choices(graph: Graph) -> Graph:
    return graph.map_all(_mark)


def without_markers(graph: Graph) -> Graph:
    return graph.map_all(_unmark)


def applies_function(node: Node) -> bool:
    """Whether it is the scatter of `.at[].apply`, which reads the elements that it overwrites."""
    return node.op == "scatter" and node.params["update_jaxpr"] is not None


def _mark(graph: Graph) -> Graph:
    producers = {value: node for node in graph.nodes for value in node.outputs}
    folder, nodes = Folder(producers), []
    lifetime = compat.new_lifetime()
    for node in graph.nodes:
        inputs = list(node.inputs)
        for at, condition, choice in _choices(node, producers, folder):
            if not isinstance(inputs[at], Constant):
                marked = Value(inputs[at].type)
                marker = Node(
                    marker_p,
                    inputs=(condition, inputs[at]),
                    outputs=(marked,),
                    params={"choice": choice, "lifetime": lifetime},
                    effects=frozenset(),
                    source=node.source,
                    context=node.context,
                )
                nodes.append(marker)
                inputs[at] = marked
        nodes.append(node.with_inputs(inputs))
    return graph.with_body(nodes, graph.outputs)


def _choices(
    node: Node, producers: Mapping[Value, Node], folder: Folder
) -> Iterator[tuple[int, Value, Selected | NotOverwritten]]:
    """Each operand of which `node` drops elements, with the condition and its meaning."""
    if node.op not in ("select_n", "scatter") or not node.outputs[0].is_inexact:
        return
    if node.op == "scatter":
        if not applies_function(node):
            yield 0, node.inputs[1], NotOverwritten(Scatter(node))
        return
    condition = node.inputs[0]
    axes = tuple(range(len(condition.shape)))
    while (source := producers.get(condition)) and source.op == "broadcast_in_dim":
        condition = source.inputs[0]
        axes = tuple(axes[each] for each in source.params["broadcast_dimensions"])
    for case in range(len(node.inputs) - 1):
        yield case + 1, condition, Selected(case, axes, folder.fold(condition))


def _unmark(graph: Graph) -> Graph:
    marked: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        inputs = [marked.get(value, value) for value in node.inputs]
        if node.primitive is marker_p:
            marked[node.outputs[0]] = inputs[1]
        else:
            nodes.append(node.with_inputs(inputs))
    return graph.with_body(nodes, [marked.get(value, value) for value in graph.outputs])
