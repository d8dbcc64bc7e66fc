"""`differentiable`, `value_and_grad` and `grad`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from tracer.gradients.capturing import NEEDS_VALUES, capture_call, is_float, is_tracer
from tracer.gradients.connections import ConnectionWatch
from tracer.gradients.preparing import prepare, warn, with_our_derivatives
from tracer.gradients.registry import Backward, Operation, Rules
from tracer.gradients.reuse import reused
from tracer.gradients.ties import Ties, tie_rules
from tracer.ir.sources import function_name

Unconnected = Literal["zero", "none", "error"]
Gradients = Mapping[Operation, Backward] | None


def differentiable(
    fn: Callable[..., Any], *, gradients: Gradients = None, ties: Ties = "split"
) -> Callable[..., Any]:
    """`fn`, stabilised, with our derivatives under `jax.grad`, `nnx.grad` and the like.

    Args:
      gradients: rules for this function alone, by operation. See `register_gradient`.
      ties: whether the elements that attain a maximum or minimum "split" its gradient, or it goes
        whole to the "first" or to "all" of them.
    """
    if not callable(fn):
        raise TypeError(f"Expected a callable value, got {fn!r}")
    rules, name = Rules(gradients, tie_rules(ties)), function_name(fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            captured = capture_call(fn, args, kwargs)
        except NEEDS_VALUES as error:
            if rules.current() and any(map(is_tracer, jax.tree.leaves((args, kwargs)))):
                raise
            refusal = error
        else:

            def build() -> Callable[..., list[Any]]:
                return with_our_derivatives(prepare(captured.graph, rules, name), name)

            # A user's rule may read anything, so what it gave once is never used again.
            reusable = captured.eager and rules.current() == rules.defaults
            run = reused(captured.graph, ties, build) if reusable else build()
            return captured.finish([jnp.asarray(each) for each in run(*captured.operands)])
        result = fn(*args, **kwargs)  # if the mistake is the user's, this raises JAX's own error
        if any(map(is_tracer, jax.tree.leaves(result))):
            reason = f"{type(refusal).__name__}: {str(refusal).splitlines()[0]}"
            warn(name, f"Skipped masks and stabilisers: it cannot be captured. {reason}")
        return result

    return functools.update_wrapper(call, fn, updated=())


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    gradients: Gradients = None,
    ties: Ties = "split",
    unconnected: Unconnected = "zero",
    conjugate: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad` of `differentiable(fun, gradients=gradients, ties=ties)`.

    Args:
      unconnected: what a variable gets that the result does not depend on: "zero", "none", or an
        "error" that names it. With the last two, integer variables are allowed, and get None.
      conjugate: give complex gradients as TensorFlow and PyTorch do, the conjugate of JAX's.
    """
    if unconnected not in get_args(Unconnected):
        raise ValueError(f'unconnected must be "zero", "none" or "error", not {unconnected!r}.')
    ours = differentiable(fun, gradients=gradients, ties=ties)
    options = (argnums, has_aux, holomorphic, allow_int or unconnected != "zero", reduce_axes)
    plain = jax.value_and_grad(ours, *options)

    def call(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if unconnected == "zero":
            value, found = plain(*args, **kwargs)
        else:
            watch = ConnectionWatch(ours, argnums)
            value, found = jax.value_and_grad(watch, *options)(*args, **kwargs)
            found = watch.without_unconnected(found, strict=unconnected == "error")
        if conjugate:
            found = jax.tree.map(lambda each: each.conj() if is_float(each) else each, found)
        return value, found

    return functools.update_wrapper(call, fun, updated=())


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
    *,
    gradients: Gradients = None,
    ties: Ties = "split",
    unconnected: Unconnected = "zero",
    conjugate: bool = False,
) -> Callable[..., Any]:
    """`jax.grad`, right behind masks and stabilised. See `value_and_grad` for the arguments."""
    both = value_and_grad(
        *(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes),
        gradients=gradients,
        ties=ties,
        unconnected=unconnected,
        conjugate=conjugate,
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return functools.update_wrapper(call, fun, updated=())
