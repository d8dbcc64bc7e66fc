"""Calls in the form that JAX's coming defaults give them, read as the classic operations.

Under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3` a call is one opaque primitive that
holds an object. We read it as the classic primitive, so that no pass needs to know of both. Its
params remember the original, which is written back unless a pass has changed the body.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from tracer.ir import compat
from tracer.ir.graph import Graph, Node

ORIGINAL = "hijax"  # the name of the param

Operation = tuple[core.Primitive, Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class _Original:
    primitive: core.Primitive
    params: Mapping[str, Any]
    bodies: tuple[compat.AnyJaxpr, ...]

    def __repr__(self) -> str:
        return "True"


def read_operation(eqn: core.JaxprEqn) -> Operation:
    """The primitive and the params that stand for `eqn` in a graph."""
    call = compat.describe_hijax_call(eqn)
    if call is None:
        return eqn.primitive, eqn.params
    params: Mapping[str, Any]
    bodies = () if call.body is None else (call.body,)
    if call.kind == "remat":
        primitive = core.primitives.remat_p
        bodies = (compat.as_param(primitive, call.body),)
        params = {**call.options, "jaxpr": bodies[0], "differentiated": False}
    elif call.kind == "name":
        primitive, params = _traced(lambda x: checkpoint_name(x, **call.options), eqn)
    else:
        wrap = _with_custom_jvp if call.kind == "custom_jvp" else _with_custom_vjp
        with compat.classic_calls():
            wrapped = wrap(lambda *operands: eqn.primitive.bind(*operands, **eqn.params))
        primitive, traced = _traced(wrapped, eqn)
        params = {**traced, "call_jaxpr": call.body}
    return primitive, {**params, ORIGINAL: _Original(eqn.primitive, eqn.params, bodies)}


def written_form(node: Node) -> Node:
    """`node` with the primitive and the params that JAX is to get."""
    original = node.params.get(ORIGINAL)
    if original is None:
        return node
    pairs = zip(node.graphs(), original.bodies, strict=True)
    if all(graph.origin is body for graph, body in pairs):
        return replace(node, primitive=original.primitive, params=original.params)
    return without_original(node)


def as_classic(graph: Graph) -> Graph:
    """`graph`, in which every such call is written as the classic operation."""

    def convert(each: Graph) -> Graph:
        return each.with_body([without_original(node) for node in each.nodes], each.outputs)

    return graph.map_all(convert)


def without_original(node: Node) -> Node:
    if ORIGINAL not in node.params:
        return node
    return replace(node, params={name: x for name, x in node.params.items() if name != ORIGINAL})


def _traced(fn: Callable[..., Any], like: core.JaxprEqn) -> Operation:
    """The one operation that `fn` binds when it gets the operands of `like`."""
    with like.ctx.manager, compat.classic_calls():
        (eqn,) = jax.make_jaxpr(fn)(*(each.aval for each in like.invars)).eqns
    return eqn.primitive, eqn.params


def _of_chosen(fn: Callable[..., Any], operands: Sequence[Any]) -> Callable[..., Any]:
    """`fn` as a function of a dict that replaces some of `operands`, by position."""
    return lambda chosen: fn(*(chosen.get(at, each) for at, each in enumerate(operands)))


def _with_custom_jvp(fn: Callable[..., Any]) -> Callable[..., Any]:
    def rule(operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = {at: x for at, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
        primals = {at: operands[at] for at in moving}
        return jax.jvp(_of_chosen(fn, operands), (primals,), (moving,))

    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _with_custom_vjp(fn: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*given: Any) -> Any:
        operands = [each.value for each in given]
        primals = {at: each.value for at, each in enumerate(given) if each.perturbed}
        results, pull_back = jax.vjp(_of_chosen(fn, operands), primals)
        return results, (pull_back, [None] * len(operands))

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        pull_back, absent = saved
        (gradients,) = pull_back([_filled(each) for each in cotangents])
        return tuple(gradients.get(at) for at in range(len(absent)))

    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped


def _filled(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return ad.zeros_like_aval(cotangent.aval)
    return cotangent
