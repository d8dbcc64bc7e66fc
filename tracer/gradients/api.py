"""`differentiable`, `value_and_grad` and `grad`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from tracer.gradients.buffers import ChangedUnderRule
from tracer.gradients.capturing import NEEDS_VALUES, Captured, capture_call, is_float
from tracer.gradients.closures import Closures, is_tracer
from tracer.gradients.connections import ConnectionWatch
from tracer.gradients.preparing import prepare, warn, with_our_derivatives
from tracer.gradients.registry import Backward, Operation, Rules
from tracer.gradients.reuse import reused
from tracer.gradients.ties import Ties, tie_rules
from tracer.ir.graph import Graph
from tracer.ir.sources import function_name
from tracer.jit.meeting import meeting
from tracer.jit.transformed import Compiler

Unconnected = Literal["zero", "none", "error"]
Gradients = Mapping[Operation, Backward] | None

# Looked up once, because `tracer run --grad` points JAX's name at our function.
_jax_value_and_grad = jax.value_and_grad


def differentiable(
    fn: Callable[..., Any], *, gradients: Gradients = None, ties: Ties = "split"
) -> Callable[..., Any]:
    """`fn`, stabilised, with our derivatives under `jax.grad`, `nnx.grad` and the like.

    Args:
      gradients: rules for this function alone, by operation. See `register_gradient`.
      ties: whether the elements that attain a maximum or minimum "split" its gradient, or it goes
        whole to the "first" or to "all" of them.

    Example:
      >>> root = tracer.differentiable(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))
      >>> print(jax.grad(root)(-1.0))
      0.0
    """
    if not callable(fn):
        raise TypeError(f"Expected a callable value, got {fn!r}")
    rules, name = Rules(gradients, tie_rules(ties)), function_name(fn)

    def build(graph: Graph, closures: Closures | None = None) -> Callable[..., list[Any]]:
        return with_our_derivatives(prepare(graph, rules, name), name, closures)

    def run(captured: Captured, compiler: Compiler | None) -> Any:
        # A user's rule may read anything, so what it gave once is never used again.
        if captured.may_recur and rules.current() == rules.defaults:
            function = reused(captured.graph, ties, build, compiler)
        else:
            function = build(captured.graph, captured.closures)
        return captured.finish([jnp.asarray(each) for each in function(*captured.operands)])

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with meeting() as met:
                captured = capture_call(fn, args, kwargs)
        except (*NEEDS_VALUES, ChangedUnderRule) as error:
            if rules.current() and any(map(is_tracer, jax.tree.leaves((args, kwargs)))):
                raise
            reason = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        else:
            return run(captured, met.compiler)
        result = fn(*args, **kwargs)  # if the mistake is the user's, this raises JAX's own error
        if any(map(is_tracer, jax.tree.leaves(result))):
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
    with_logs: bool = False,
    gradients: Gradients = None,
    ties: Ties = "split",
    unconnected: Unconnected = "zero",
    conjugate: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, with the same arguments, but the function returns `(value, gradient)`.

    The value is stabilised too. With `has_aux` it returns `((value, aux), gradient)`.

    Example:
      >>> value, gradient = tracer.value_and_grad(lambda x: jnp.log(1 + jnp.exp(x)))(100.0)
      >>> print(value, gradient)
      100.0 1.0
    """
    if unconnected not in get_args(Unconnected):
        raise ValueError(f'unconnected must be "zero", "none" or "error", not {unconnected!r}.')
    ours = differentiable(fun, gradients=gradients, ties=ties)
    differentiate = functools.partial(
        _jax_value_and_grad,
        argnums=argnums,
        has_aux=has_aux,
        holomorphic=holomorphic,
        allow_int=allow_int or unconnected != "zero",
        reduce_axes=reduce_axes,
    )
    if with_logs:
        if (gradients or None, ties, unconnected, conjugate) != (None, "split", "zero", False):
            raise ValueError(
                "with_logs=True gives JAX's own gradient, so it cannot be combined with "
                "gradients=, ties=, unconnected= or conjugate=."
            )
        logging = differentiate(fun, with_logs=True)  # type: ignore[call-arg, unused-ignore]
        warn(function_name(fun), "Skipped masks, stabilisers and rules: with_logs is set.")
        return logging
    plain = differentiate(ours)

    def call(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if unconnected == "zero":
            value, found = plain(*args, **kwargs)
        else:
            watch = ConnectionWatch(ours, argnums)
            value, found = differentiate(watch)(*args, **kwargs)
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
    with_logs: bool = False,
    gradients: Gradients = None,
    ties: Ties = "split",
    unconnected: Unconnected = "zero",
    conjugate: bool = False,
) -> Callable[..., Any]:
    """The gradient of `fun`, as from `jax.grad`, but without NaNs from what a mask drops.

    An element that `where`, an index or a product with a boolean leaves out contributes exactly
    zero, whatever it holds. So does one that loses a `max`, `min` or `clip`. Formulas that
    overflow, such as `log(1 + exp(x))`, are stabilised.

    Args:
      fun: a function that returns a scalar.
      argnums: the position of the argument to differentiate by, or a sequence of positions.
      has_aux: whether `fun` returns a pair, whose second part is handed on undifferentiated.
      holomorphic: whether `fun` is holomorphic, and so may return a complex number.
      allow_int: whether integer arguments are allowed. They get `float0` gradients.
      reduce_axes: passed on to JAX, which has deprecated it.
      with_logs: passed on to JAX 0.12 and later. Only JAX's own backward pass can log, so the
        gradient is then JAX's, with a warning.
      gradients: rules for this function alone, by operation. See `register_gradient`.
      ties: whether the elements that attain a maximum or minimum "split" its gradient, or it goes
        whole to the "first" or to "all" of them.
      unconnected: what a variable gets that the result does not depend on: "zero", "none", or an
        "error" that names it. With the last two, integer variables are allowed, and get None.
      conjugate: give complex gradients as TensorFlow and PyTorch do, the conjugate of JAX's.

    Returns:
      A function with the arguments of `fun`. It returns the gradient, or `(gradient, aux)`.

    Example:
      >>> loss = lambda x: (jnp.sqrt(x) * (x > 0)).sum()
      >>> print(tracer.grad(loss)(jnp.array([-1.0, 0.0, 4.0])))
      [0.   0.   0.25]
    """
    both = value_and_grad(
        fun,
        argnums=argnums,
        has_aux=has_aux,
        holomorphic=holomorphic,
        allow_int=allow_int,
        reduce_axes=reduce_axes,
        with_logs=with_logs,
        gradients=gradients,
        ties=ties,
        unconnected=unconnected,
        conjugate=conjugate,
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        if has_aux and with_logs:
            return found[0], value[1], found[1]
        return (found, value[1]) if has_aux else found

    return functools.update_wrapper(call, fun, updated=())
