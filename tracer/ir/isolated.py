"""Lowers a part of a program by itself, so that it can be compiled to machine code."""

from contextlib import nullcontext
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tracer.ir import compat
from tracer.ir.graph import Graph
from tracer.ir.jaxprs import to_jaxpr_without_constants


class RegionPrimitive(core.Primitive):
    multiple_results = True

    def is_high(self, *_: Any, **__: Any) -> bool:
        """Whatever JAX must expand before lowering, `mlir.lower_fun` expands."""
        return False


def stablehlo_of(body: Graph) -> ir.Module:
    """`body` as a program of its own for one CPU, whatever mesh or shard_map it lies in."""
    jaxpr = to_jaxpr_without_constants(body)

    def region(*args: Any) -> Any:
        return _alone_p.bind(*args, jaxpr=jaxpr)

    with (
        jax.enable_x64(True) if body.needs_x64 else nullcontext(),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        types = [_plain(value.type) for value in body.inputs]
        return compat.self_contained_module(compat.jit(region, keep_unused=True).trace(*types))


def lower_region(context: Any, *args: Any, jaxpr: core.ClosedJaxpr) -> Any:
    needs_tracing = compat.unpack(jaxpr)[0].is_high or len(context.tokens_in)
    if not needs_tracing and context.platforms is None:
        return compat.lower_in_place(context, jaxpr, args)
    return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(context, *args)


def _plain(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


# Lowers a jaxpr without tracing it again, so its types may still name the axes of a shard_map.
_alone_p = RegionPrimitive("tracer_region")
_alone_p.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([_plain(aval) for aval in jaxpr.out_avals], jaxpr.effects)
)
mlir.register_lowering(_alone_p, lower_region)
