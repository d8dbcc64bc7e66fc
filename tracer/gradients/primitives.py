"""The two primitives through which JAX's transformations reach our derivatives.

`derived` computes a graph and says how to differentiate it. Its JVP yields `linear`, which says how
to transpose. A `custom_vjp` would forbid forward mode, and a `custom_jvp` cannot choose its
transposition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from tracer.gradients.intercepting import intercepted
from tracer.ir import compat
from tracer.ir.optimised import transpose_call

Arrays = Sequence[Any]
Dimensions = Sequence[int | None]


@dataclass(frozen=True, eq=False)
class Linear:
    """A derivative at a point, which `residuals` describe. None stands for a zero cotangent."""

    forward: Callable[[Arrays, Arrays], Arrays]  # (residuals, tangents) -> tangents
    backward: Callable[[Arrays, Arrays], Arrays]  # (residuals, cotangents) -> cotangents
    residual_count: int
    outputs: dict[int, Any]  # the tangent type of each result that has one, by position


@dataclass(frozen=True)
class Batch:
    """How `vmap` meets an operation: JAX's record of the axis, and where arrays have it."""

    axis: Any
    inputs: Dimensions
    outputs: Dimensions

    def vmap(self, fn: Callable[..., Any], in_axes: Any) -> Callable[..., Any]:
        axis = self.axis
        return jax.vmap(
            fn, in_axes, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
        )


class Derivative(Protocol):
    def linearise(
        self, value: core.ClosedJaxpr, operands: Arrays, active: tuple[int, ...]
    ) -> tuple[Arrays, Arrays, Linear]:
        """The results, the residuals, and the derivative by the operands at `active`."""

    def batched(self, batch: Batch, value: core.ClosedJaxpr) -> "Derivative":
        """The derivative of `value`, which is this operation's own after `vmap`."""


class _Staged(core.Primitive):
    multiple_results = True
    skip_canonicalization = True

    def is_high(self, *_: Any, **__: Any) -> bool:
        """Whatever JAX must expand before lowering, `mlir.lower_fun` expands."""
        return False


class _Linear(_Staged):
    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        """It is staged only on its way to being transposed. Anything else is forward mode."""
        if compat.only_records(trace) or compat.only_splits(trace):
            return super().bind_with_trace(trace, args, avals, params)
        with core.set_current_trace(trace):
            return _push_forward(*args, **params)


derived_p = _Staged("tracer_derived")
linear_p = _Linear("tracer_linear")


def _evaluate(*operands: Any, value: core.ClosedJaxpr, derivative: Derivative) -> Any:
    return core.jaxpr_as_fun(value)(*operands)


def _jvp(operands: Arrays, tangents: Arrays, *, value: Any, derivative: Derivative) -> Any:
    active = tuple(
        at
        for at, each in enumerate(tangents)
        if type(each) is not ad.Zero and jax.typeof(each).dtype != jax.dtypes.float0
    )
    pushed: dict[int, Any] = {}
    if active:
        results, residuals, linear = derivative.linearise(value, operands, active)
        given = [*residuals, *(tangents[at] for at in active)]
        found = linear_p.bind(*given, linear=linear, lifetime=compat.new_lifetime())
        pushed = dict(zip(linear.outputs, found, strict=True))
    else:
        results = derived_p.bind(*operands, value=value, derivative=derivative)
    zeros = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results)
    return results, [pushed.get(at, zero) for at, zero in enumerate(zeros)]


def _batch(
    axis: Any, operands: Arrays, dimensions: Dimensions, *, value: Any, derivative: Derivative
) -> Any:
    batched, by_value = compat.batch_jaxpr(value, axis, dimensions)
    value, found = _batched_as_rules_are(value, batched, Batch(axis, tuple(dimensions), by_value))
    if any(each is not None for each in (*dimensions, *found)):
        derivative = derivative.batched(Batch(axis, tuple(dimensions), found), value)
    return derived_p.bind(*operands, value=value, derivative=derivative), found


def _batched_as_rules_are(
    value: core.ClosedJaxpr, batched: core.ClosedJaxpr, batch: Batch
) -> tuple[core.ClosedJaxpr, Dimensions]:
    """A result that all examples share needs a copy for each if a custom rule tells them apart."""
    has_rules = any(
        eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") for eqn in value.eqns
    )
    if not has_rules or None not in batch.outputs or all(at is None for at in batch.inputs):
        return batched, batch.outputs
    copied: list[bool] = []

    def note(*operands: Any) -> None:
        results = core.jaxpr_as_fun(value)(*operands)
        pairs = zip(results, batch.outputs, strict=True)
        copied.extend(at is None and compat.is_batched(result) for result, at in pairs)

    def probe(*operands: Any) -> None:
        with intercepted():
            batch.vmap(note, batch.inputs)(*operands)

    def with_copies(*operands: Any) -> list[Any]:
        pairs = zip(core.jaxpr_as_fun(batched)(*operands), copied, strict=True)
        return [lax.broadcast(x, [batch.axis.size]) if copy else x for x, copy in pairs]

    jax.make_jaxpr(probe)(*batched.in_avals)
    if not any(copied):
        return batched, batch.outputs
    outputs = tuple(0 if copy else at for at, copy in zip(batch.outputs, copied, strict=True))
    return jax.make_jaxpr(with_copies)(*batched.in_avals), outputs


def _push_forward(*operands: Any, linear: Linear, lifetime: Any) -> Any:
    count = linear.residual_count
    return list(linear.forward(operands[:count], operands[count:]))


def _pull_back(cotangents: Arrays, *operands: Any, linear: Linear, lifetime: Any) -> Any:
    count = linear.residual_count
    given = [None if type(each) is ad.Zero else each for each in cotangents]
    if all(each is None for each in given):
        return [None] * len(operands)
    found = linear.backward([jnp.asarray(each) for each in operands[:count]], given)
    return [None] * count + [
        cotangent if ad.is_undefined_primal(tangent) else None
        for cotangent, tangent in zip(found, operands[count:], strict=True)
    ]


derived_p.def_impl(_evaluate)
derived_p.def_effectful_abstract_eval(lambda *_, value, **__: (value.out_avals, value.effects))
mlir.register_lowering(derived_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[derived_p] = _jvp
ad.primitive_transposes[derived_p] = lambda *args, value, **_: transpose_call(value, *args)
batching.fancy_primitive_batchers[derived_p] = _batch
compat.checkify_as_call(derived_p, "value")

linear_p.def_abstract_eval(lambda *_, linear, lifetime: list(linear.outputs.values()))
mlir.register_lowering(linear_p, mlir.lower_fun(_push_forward))
ad.primitive_transposes[linear_p] = _pull_back
