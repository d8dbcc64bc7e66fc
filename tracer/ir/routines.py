"""An operation with two bodies: one that calls machine code, and one for XLA alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from tracer.ir.optimised import lower_jaxpr

Body = Callable[..., list[jax.Array]]


@dataclass(frozen=True, eq=False, repr=False)
class _Bodies:
    name: str
    native: core.ClosedJaxpr
    portable: core.ClosedJaxpr

    def __repr__(self) -> str:
        return self.name


routine_p = core.Primitive("tracer_routine")
routine_p.multiple_results = True


def routine(native: Body, portable: Body, *operands: jax.Array) -> list[jax.Array]:
    """What either computes. An export gets `portable`. Neither may close over an array."""
    return traced_routine(native, portable, *operands)(*operands)


def traced_routine(native: Body, portable: Body, *examples: jax.Array) -> Body:
    """A routine that is traced once, for any operands with the types of `examples`."""
    bodies = _Bodies(native.__name__, *(jax.make_jaxpr(fn)(*examples) for fn in (native, portable)))
    return lambda *operands: list(routine_p.bind(*operands, of=bodies))


def is_for_this_cpu(context: Any) -> bool:
    module = context.module_context
    return tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export


def _lower(context: Any, *args: Any, of: _Bodies) -> Any:
    return lower_jaxpr(context, of.native if is_for_this_cpu(context) else of.portable, args)


routine_p.def_impl(lambda *args, of: core.jaxpr_as_fun(of.portable)(*args))
routine_p.def_abstract_eval(lambda *_, of: of.portable.out_avals)
mlir.register_lowering(routine_p, _lower)
