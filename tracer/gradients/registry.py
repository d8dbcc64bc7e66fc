"""Which operations have a gradient rule, and putting the rules on a graph."""

import difflib
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
from jax.extend.core import Primitive

from tracer.gradients.adapter import with_rule
from tracer.gradients.masked import has_own_derivative, is_masked
from tracer.gradients.primitives import derived_p
from tracer.gradients.ties import is_part_of_formula
from tracer.gradients.vmapped import is_under_vmap, with_rule_under_vmap
from tracer.ir.graph import Graph, Node
from tracer.ir.ops import JAX_PRIMITIVES
from tracer.ir.sources import function_name

Backward = Callable[..., Any]
Operation = str | Primitive | Callable[..., Any]

_LIBRARIES = (jax.nn, jnp, jnp.linalg, jax.lax, jax.scipy.special)
_registered: dict[str, Backward] = {}


def register_gradient(op: Operation) -> Callable[[Any], Any]:
    """Decorate the gradient rule that `tracer.grad` and `tracer.differentiable` use for `op`.

    `op` is a primitive, a function that is jitted or has a custom derivative, or the name of
    either. The rule is `backward(cotangent, output, *inputs, **params)`; it returns a gradient or
    None for each input. A later rule replaces it, and `register_gradient(op)(None)` removes it.

    Example:
      >>> @tracer.register_gradient("floor")
      ... def as_identity(cotangent, output, x):
      ...     return cotangent
      >>> print(tracer.grad(jnp.floor)(2.5))
      1.0
      >>> tracer.register_gradient("floor")(None)
    """
    name = _name_of(op)
    if isinstance(op, str):
        _check_known(name, ())

    def register(backward: Backward | None) -> Backward | None:
        if backward is None:
            _registered.pop(name, None)
        else:
            _registered[name] = _checked(name, backward)
        jax.clear_caches()  # any jitted function may hold a gradient that was taken without it
        return backward

    return register


class Rules:
    """The rules for one function: its own, then the registered ones, then `defaults`."""

    def __init__(
        self, own: Mapping[Operation, Backward] | None, defaults: Mapping[str, Backward]
    ) -> None:
        if not isinstance(own, Mapping | None):
            raise TypeError(f"gradients takes a dict from operations to rules, not {own!r}.")
        self._own = {_name_of(op): _checked(_name_of(op), rule) for op, rule in (own or {}).items()}
        self._spelled = [_name_of(op) for op in own or {} if isinstance(op, str)]
        self.defaults = defaults

    def current(self) -> dict[str, Backward]:
        return {**self.defaults, **_registered, **self._own}

    def attach(self, graph: Graph, function: str) -> Graph:
        rules, seen = self.current(), set[str]()

        @functools.cache
        def visit(body: Graph, in_formula: bool = False, in_vmap: bool = False) -> Graph:
            nodes = [x for node in body.nodes for x in attach_to(node, body, in_formula, in_vmap)]
            return body.with_body(nodes, body.outputs)

        def attach_to(node: Node, body: Graph, in_formula: bool, in_vmap: bool) -> list[Node]:
            if node.primitive is derived_p and not is_masked(node):
                seen.add(operation_name(node))  # an inner function's own rule stands
                return [node]
            name = operation_name(node)
            seen.add(name)
            if self.defaults and (name in self.defaults or node.op == "jit"):
                in_formula = in_formula or is_part_of_formula(node)
            in_vmap = bool(node.graphs()) and (in_vmap or is_under_vmap(node))
            applies = name in rules and not (in_formula and rules[name] is self.defaults.get(name))
            if applies and any(value.is_inexact for value in node.outputs):
                node.map_graphs(visit)  # what it hides still counts as seen
                if in_vmap and (node.op == "jit" or has_own_derivative(node)):
                    return with_rule_under_vmap(node, name, rules[name], body.debug_info)
                return [with_rule(node, name, rules[name], body.debug_info)]
            if has_own_derivative(node):
                return [node]
            return [node.map_graphs(lambda each: visit(each, in_formula, in_vmap))]

        attached = visit(graph) if rules else graph
        for name in self._spelled:
            _check_known(name, seen)
        for name in sorted(self._own.keys() - seen):
            _warn_unmatched(name, function, seen)
        return attached


def operation_name(node: Node) -> str:
    """What a user calls a node: its primitive, or the function of which it is a call."""
    if node.primitive is derived_p and not is_masked(node):
        return operation_name(node.params["value"].nodes[-1])
    if node.op == "jit":
        name = str(node.params["name"]).lstrip("_")
        # `jnp.round` is a jit around the primitive `round`, which is what a rule should get.
        inner = (each.op for body in node.params["jaxpr"].walk() for each in body.nodes)
        return "jit" if name in JAX_PRIMITIVES and name in inner else name
    if has_own_derivative(node):
        return node.graphs()[0].name.lstrip("_")
    return node.op.replace("-", "_")


def _name_of(op: Any) -> str:
    if isinstance(op, str | Primitive):
        return (op if isinstance(op, str) else op.name).lstrip("_").replace("-", "_")
    if callable(op):
        return function_name(op).lstrip("_")
    raise TypeError(f"A gradient rule is for a primitive, a function or a name, not for {op!r}.")


def _checked(name: str, backward: Any) -> Backward:
    if not callable(backward):
        raise TypeError(f"The gradient rule for {name!r} must be a function, not {backward!r}.")
    return backward


@functools.cache
def _known_names() -> frozenset[str]:
    functions = (name for each in _LIBRARIES for name, x in vars(each).items() if callable(x))
    return frozenset(map(_name_of, (*JAX_PRIMITIVES, *functions)))


def _near(name: str, names: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, sorted(names))
    return f" Near matches: {', '.join(near)}." if near else ""


def _check_known(name: str, in_graph: Collection[str]) -> None:
    if name not in in_graph and name not in _known_names():
        raise ValueError(
            f"No primitive or JAX function is named {name!r}."
            f"{_near(name, {*_known_names(), *in_graph})} "
            "For a function of your own, jit it and give the function in place of its name."
        )


def _warn_unmatched(name: str, function: str, seen: Collection[str]) -> None:
    warnings.warn(
        f"The gradient rule for {name!r} matched nothing in {function}, whose operations are: "
        f"{', '.join(sorted(seen)) or 'none'}. A function that is neither jitted nor has a custom "
        "derivative, such as gelu, shows only as its primitives.",
        stacklevel=2,
    )
