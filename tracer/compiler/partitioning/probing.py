"""How the arrays of each gather, scatter and slice in a graph will be sharded."""

import functools
from collections import Counter, defaultdict
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from sharding import access, propagation
from sharding.access import Access
from sharding.layouts import Layout, as_returned
from tracer.ir import compat
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import is_sealed
from tracer.ir.jaxprs import as_function
from tracer.rewrites.scope import Scope


def access_of(node: Node) -> Access | None:
    if node.op not in access.COMBINERS or not node.pure:
        return None
    types = [each.type for each in node.inputs]
    return access.describe(node.op, node.params, types, node.outputs[0].type)


def repeated_reads(graph: Graph) -> dict[Value, int]:
    """By the result of each read, how often a call reads its operand with that operation."""
    repeats = dict[Value, int]()

    @functools.cache
    def reads_in(body: Graph) -> dict[tuple[Value, str], Counter[Value]]:
        found = defaultdict[tuple[Value, str], Counter[Value]](Counter)
        for node in body.nodes:
            if (described := access_of(node)) and not described.writes:
                found[node.inputs[0], node.op][node.outputs[0]] += 1
            for inner in node.graphs():
                constants = compat.scan_carries(node.params).start if node.op == "scan" else 0
                outside = dict(zip(inner.inputs[:constants], node.inputs, strict=False))
                for (operand, op), results in reads_in(inner).items():
                    for result, count in results.items() if operand in outside else ():
                        found[outside[operand], op][result] += count * node.params["length"]
        for results in found.values():
            repeats.update({each: max(results.total(), repeats.get(each, 1)) for each in results})
        return found

    reads_in(graph)
    return repeats


def propagate(graph: Graph, scope: Scope) -> dict[Any, Layout | None]:
    """Layouts by (result of an access, position among its inputs), and of results by value."""
    keys: list[Any] = []

    def probe(value: Value, key: Any, nodes: list[Node]) -> Value:
        if not (value.is_array and isinstance(value.dtype, np.dtype)) or value.dtype == jax.float0:
            return value
        result, params = Value(value.type), {"number": len(keys)}
        effects, source = frozenset[Any](), source_info_util.new_source_info()
        nodes.append(Node(propagation.probe_p, (value,), (result,), params, effects, source, None))
        keys.append(key)
        return result

    @functools.cache
    def probed(body: Graph) -> Graph:
        nodes, renamed = list[Node](), dict[Value, Value]()
        for node in body.nodes:
            inputs = [renamed.get(each, each) for each in node.inputs]
            if access_of(node) is None:
                is_closed = node.op == "shard_map" or is_sealed(node)
                nodes.append((node if is_closed else node.map_graphs(probed)).with_inputs(inputs))
                continue
            (result,) = node.outputs
            nodes.append(
                node.with_inputs([probe(x, (result, at), nodes) for at, x in enumerate(inputs)])
            )
            renamed[result] = probe(result, result, nodes)
        outputs = [renamed.get(each, each) for each in body.outputs]
        if body is graph and keys:
            outputs = [probe(x, ("output", at), nodes) for at, x in enumerate(outputs)]
        return body.with_body(nodes, outputs)

    marked = probed(graph)
    if not keys:
        return {}
    inputs = [scope.layouts[each] for each in graph.inputs]
    types = [each.type for each in graph.inputs]
    traced = propagation.staged_with_layouts(as_function(marked), types, inputs, scope.out_layouts)
    found = propagation.probed_layouts(traced, scope.target.mesh, scope.target.platform)
    layouts = {keys[number]: layout for number, layout in found.items()}
    # Left uneven, a result can end up split along part of a mesh axis, which JAX cannot return.
    for at, value in enumerate(graph.outputs):
        if layout := layouts.get(("output", at)):
            layouts["output", at] = as_returned(layout, value.shape, scope.target.mesh.shape)
    return layouts
