"""Recognises a function of `jax.numpy` by comparing a graph with that function's own trace."""

from collections.abc import Callable, Sequence

import jax
from jax import Array

from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.inlining import inline_calls
from tracer.ir.jaxprs import as_if_at
from tracer.rewrites.site import Site


def trace_like(fn: Callable[..., Array], inputs: Sequence[Value], at: Node, site: Site) -> Graph:
    """As where `at` was traced: under the mesh of a shard_map, or a local x64."""
    x64 = inputs[0].needs_x64 or jax.config.jax_enable_x64  # type: ignore[attr-defined]
    with as_if_at(at), jax.enable_x64(x64):
        return inline_calls(site.scope.trace(lambda *args: [fn(*args)], inputs))


def arguments_of(reference: Graph, value: Value, site: Site) -> list[Value] | None:
    """The inputs for which `value` is computed just as the result of `reference` is."""
    makers = {each: node for node in reference.nodes for each in node.outputs}
    same: dict[Value, Value] = {}
    pending = [(reference.outputs[0], value)]
    while pending:
        model, value = pending.pop()
        if isinstance(model, Constant):
            if site.constant(value) != model.data:
                return None
        elif model in same or model not in makers:
            if same.setdefault(model, value) is not value:
                return None
        else:
            node = site.node if value in site.node.outputs else site.producer(value)
            same[model], maker = value, makers[model]
            if not (node and node.op == maker.op and len(node.inputs) == len(maker.inputs)):
                return None
            # As text, because jaxprs among the params compare by identity.
            if repr(node.params) != repr(maker.params) or value.shape != model.shape:
                return None
            if node.outputs.index(value) != maker.outputs.index(model):
                return None
            pending += zip(maker.inputs, node.inputs, strict=True)
    found = [same[each] for each in reference.inputs if each in same]
    return found if len(found) == len(reference.inputs) else None
