"""From a call of a function that JAX may be differentiating to a graph.

Arguments are handed to the function as they are, as `jax.grad` hands them. Whatever tracers it
reads, from its arguments or its closure, become the graph's inputs.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from tracer.gradients.closures import (
    Closures,
    closures_of,
    constants_in,
    is_tracer,
    with_constants_as_inputs,
)
from tracer.gradients.intercepting import intercepted
from tracer.gradients.recording import Recorder, UsesRefs
from tracer.gradients.reuse import can_recur
from tracer.ir import compat
from tracer.ir.graph import Graph
from tracer.ir.jaxprs import from_jaxpr
from tracer.ir.sources import function_name
from tracer.ir.tracing import Inner, inner_functions

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclass(frozen=True)
class Captured:
    graph: Graph
    operands: Sequence[Any]
    closures: Closures
    finish: Callable[[Sequence[Any]], Any]  # from the graph's results to the function's
    may_recur: bool  # whether it is eager, and a later call may give an equal graph


def capture_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Captured:
    fn, arguments, write_back = _apart_from_modules(fn, (args, kwargs))
    with inner_functions(Inner.PLAIN), compat.classic_scans():
        try:
            captured = _stage(fn, arguments) if _is_staging() else _record(fn, arguments)
        except UsesRefs:
            captured = _stage(fn, arguments)
    return replace(captured, finish=lambda results: write_back(captured.finish(results)))


def is_float(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jax.dtypes.issubdtype(leaf.dtype, np.inexact)
    return isinstance(leaf, float | complex)


def _is_staging() -> bool:
    """Whether something, such as jit or scan, is writing a jaxpr. Then no value is at hand."""
    return is_tracer(lax.stop_gradient(np.float32(0)))


def _split(result: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The tracers in a function's result, and the way to put others in their place."""
    leaves, tree = jax.tree.flatten(result)
    places = [at for at, leaf in enumerate(leaves) if is_tracer(leaf)]
    others = [None if is_tracer(leaf) else leaf for leaf in leaves]

    def finish(results: Sequence[Any]) -> Any:
        found = dict(zip(places, results, strict=True))
        return jax.tree.unflatten(tree, [found.get(at, leaf) for at, leaf in enumerate(others)])

    return [leaves[at] for at in places], finish


def _stage(fn: Callable[..., Any], arguments: Any) -> Captured:
    finishers = []

    def call() -> list[Any]:
        with intercepted():
            tracers, finish = _split(fn(arguments))
        finishers.append(finish)
        return tracers

    call.__name__ = call.__qualname__ = function_name(fn)
    jaxpr = jax.make_jaxpr(call)()
    traced = from_jaxpr(jaxpr)
    closed_over = [x for x in constants_in(traced) if is_tracer(x.data) or not x.is_array]
    graph = with_constants_as_inputs(traced, closed_over)
    operands = {value: x.data for value, x in zip(graph.inputs, closed_over, strict=True)}
    closures = closures_of(graph, jaxpr, operands)
    return Captured(graph, list(operands.values()), closures, finishers[0], may_recur=False)


def _record(fn: Callable[..., Any], arguments: Any) -> Captured:
    recorder = Recorder(function_name(fn))
    leaves, tree = jax.tree.flatten(arguments)
    if not any(map(is_tracer, leaves)):  # only the value is wanted, and it is stabilised too
        arguments = jax.tree.unflatten(
            tree, [recorder.lift(x) if is_float(x) else x for x in leaves]
        )
    with core.set_current_trace(recorder), source_info_util.reset_name_stack():
        tracers, finish = _split(fn(arguments))
    graph, operands, closures = recorder.finish(tracers)
    return Captured(graph, operands, closures, finish, can_recur(graph, recorder.relus))


def _apart_from_modules(fn: Callable[..., Any], arguments: Any) -> tuple[Any, Any, Any]:
    """`fn` on `(args, kwargs)`, those arguments, and what to do with its result.

    flax.nnx lets a module change only under the trace that made it. So the function gets a copy,
    and what it changes there (batch statistics, random counters) is written back.
    """
    nnx = sys.modules.get("flax.nnx")
    stateful = (nnx.Variable, nnx.Module) if nnx else ()
    # The function may itself be a module, or a method of one.
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    arguments = (*arguments, owner if isinstance(owner, stateful) else None)
    leaves, tree = jax.tree.flatten(arguments, is_leaf=lambda each: isinstance(each, stateful))
    modules = [each for each in leaves if isinstance(each, stateful)]

    def call(given: Any) -> Any:
        args, kwargs, copy = given
        if copy is None:
            return fn(*args, **kwargs)
        return (fn.__func__.__get__(copy) if inspect.ismethod(fn) else copy)(*args, **kwargs)

    call.__name__ = function_name(fn)
    if nnx is None or not modules:
        return call, arguments, lambda result: result
    definition, state = nnx.split(modules)

    def on_copies(given: Any) -> Any:
        copies = nnx.merge(definition, given[0], copy=True)
        remaining = iter(copies)
        filled = (next(remaining) if x is None else x for x in given[1])
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
        result = call(jax.tree.unflatten(tree, filled))
        # Only what changed: a module that is merely read may belong to another trace.
        changed = [
            (path, x)
            for path, x in nnx.to_flat_state(nnx.state(copies))
            if [*map(id, jax.tree.leaves(x))] != [*map(id, before.get(path, ()))]
        ]
        return result, nnx.from_flat_state(changed)

    def write_back(result: Any) -> Any:
        nnx.update(modules, result[1])
        return result[0]

    on_copies.__name__ = function_name(fn)
    others = [None if isinstance(each, stateful) else each for each in leaves]
    return on_copies, (state, others), write_back
