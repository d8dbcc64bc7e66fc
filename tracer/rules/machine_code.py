"""What the rules that run machine code have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from lowering.native import Draft, why_unavailable
from lowering.native.calling import kernel_p
from tracer.ir import compat
from tracer.ir.graph import Value, has_fixed_sizes
from tracer.ir.isolated import stablehlo_of
from tracer.rewrites.rewriter import Decline
from tracer.rewrites.rule import CPU_ONLY
from tracer.rewrites.scope import Scope
from tracer.rewrites.site import Site

NATIVE_TRAITS: dict[str, Any] = {"platforms": CPU_ONLY, "is_native": True}


def may_run_natively(site: Site) -> bool:
    node = site.node
    return site.machine.has_routines and has_fixed_sizes((*node.inputs, *node.outputs))


def require_machine_code() -> None:
    if reason := why_unavailable():
        raise Decline(reason)


def in_one_kernel(
    fn: Callable[..., Sequence[Array]], operands: Sequence[Array], scope: Scope
) -> list[Array]:
    """`fn(*operands)`, for the native body of a routine."""
    graph = scope.trace(fn, [Value(jax.typeof(each)) for each in operands])
    draft = Draft.of(stablehlo_of(graph), compat.CANCELS_EXPONENTIALS)
    types = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in graph.outputs)
    return list(kernel_p.bind(*operands, draft=draft, types=types))
