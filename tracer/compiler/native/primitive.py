"""The operation that holds a native region: a kernel on this CPU, and its graph anywhere else."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

from lowering.native import Draft, call
from tracer.ir import compat
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.isolated import RegionPrimitive, lower_region, stablehlo_of
from tracer.ir.routines import is_for_this_cpu

native_p = RegionPrimitive("tracer_native")


def native_node(body: Graph, draft: Draft, operands: Sequence[Value], like: Node) -> Node:
    effects = frozenset().union(*(node.effects for node in body.nodes))
    params = {"jaxpr": body, "draft": draft}
    return Node(native_p, tuple(operands), body.outputs, params, effects, like.source, like.context)


def draft_of(body: Graph) -> Draft:
    return Draft.of(stablehlo_of(body), compat.CANCELS_EXPONENTIALS)


def _lower(context: Any, *args: Any, jaxpr: core.ClosedJaxpr, draft: Draft) -> Any:
    if not is_for_this_cpu(context):
        return lower_region(context, *args, jaxpr=jaxpr)
    kernel = draft.kernel()
    context.module_context.add_keepalive(kernel)
    return call(kernel, args, lambda: lower_region(context, *args, jaxpr=jaxpr))


native_p.def_impl(lambda *args, jaxpr, draft: core.jaxpr_as_fun(jaxpr)(*args))
native_p.def_effectful_abstract_eval(lambda *_, jaxpr, draft: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(native_p, _lower)
