"""Spares repeated eager calls the work on a graph that they have shown before.

Otherwise each call would make new loop bodies, which XLA would compile again.
"""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from tracer.gradients.hazards import function_of_jax
from tracer.ir import compat, hijax
from tracer.ir.graph import Constant, Graph, Node, Value, map_graph_params
from tracer.jit.transformed import Compiler

Function = Callable[..., list[Any]]

_CAPACITY = 16
_WORTH_COMPILING = 50  # operations within calls, which jax.grad would not run one by one either


class _Entry:
    """Holds a function for as long as someone else holds the bodies that it was made from.

    So what those bodies close over is freed with them, and their ids stay valid until then.
    """

    def __init__(self, function: Function, bodies: list[Any]) -> None:
        self.function: Function | None = function
        self._watchers = [weakref.ref(body, self._drop) for body in bodies]

    def _drop(self, _: Any) -> None:
        self.function = None


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
_seen = weakref.WeakSet[Any]()  # the bodies that have made up most of a graph
_lock = threading.Lock()


def reused(
    graph: Graph, settings: Hashable, build: Callable[[Graph], Function], compiler: Compiler | None
) -> Function:
    """`build(graph)`, or what it gave for an equal graph. `compiler` is that of its calls, if ours.

    A graph is compiled once it recurs, or at once if JAX would have had to compile most of it now.
    """
    key = (settings, compiler, *_describe(graph))
    if not _is_hashable(key):
        return build(graph)
    with _lock:
        if key in _entries and (function := _entries[key].function) is not None:
            _entries.move_to_end(key)
            return function
    function = build(_without_origins(graph))
    function.__name__ = function.__qualname__ = graph.debug_info.func_name
    bodies = [body for node in graph.nodes if not _has_fixed_rule(node) for body in node.graphs()]
    largest = max(bodies, key=lambda body: body.expanded_size, default=None)
    kept = function
    if compiler:
        kept = compiler(function, {})
    elif graph.expanded_size - len(graph.nodes) > len(graph.nodes) + _WORTH_COMPILING:
        kept = compat.jit(function)
    with _lock:
        _entries[key] = _Entry(kept, list(map(_identity, bodies)))
        if len(_entries) > _CAPACITY:
            _entries.popitem(last=False)
        if largest is None or 2 * largest.expanded_size <= graph.expanded_size:
            return function
        is_new = _identity(largest) not in _seen
        _seen.add(_identity(largest))
    return kept if is_new else function


def can_recur(graph: Graph, relus: int) -> bool:
    """JAX wraps the rules of a custom derivative anew at each call, so no two are equal.

    `relus` of its calls are known to have JAX's own rule.
    """
    custom = [node for node in graph.nodes if node.op in ("custom_jvp_call", "custom_vjp_call")]
    return len(custom) == relus and all(map(_has_fixed_rule, custom))


def _has_fixed_rule(node: Node) -> bool:
    """Whether it is a function of JAX's that has no options, so that its name says all."""
    if node.op != "custom_jvp_call" or function_of_jax(node) not in ("relu", "relu6"):
        return False
    inner = {each.op for body in node.graphs()[0].walk() for each in body.nodes}
    return inner <= {"jit", "max", "min", "convert_element_type"}  # vmap may have moved axes there


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _identity(body: Graph) -> Any:
    return body if body.origin is None else body.origin


def _without_origins(graph: Graph) -> Graph:
    detached = functools.cache(lambda body: replace(body, origin=None))
    nodes = [hijax.without_original(node).map_graphs(detached) for node in graph.nodes]
    return graph.with_body(nodes, graph.outputs)


def _describe(graph: Graph) -> list[Hashable]:
    numbers = {value: at for at, value in enumerate(graph.inputs)}

    def name(value: Value) -> Hashable:
        if isinstance(value, Constant):
            return value.type, np.asarray(value.data).tobytes()
        return numbers[value]

    parts: list[Hashable] = [value.type for value in graph.inputs]
    for node in graph.nodes:
        parts.append((node.primitive, node.context, *map(name, node.inputs), *_params(node)))
        numbers.update({value: len(numbers) + at for at, value in enumerate(node.outputs)})
    return [*parts, *map(name, graph.outputs)]


def _params(node: Node) -> list[Hashable]:
    if _has_fixed_rule(node):
        return [function_of_jax(node)]
    params = hijax.without_original(node).params
    params = map_graph_params(node.op, params, lambda body: id(_identity(body)))
    # As text, because 0.0 == -0.0 and NaN equals nothing.
    return [repr(x) if isinstance(x, float | np.inexact) else x for x in params.values()]
