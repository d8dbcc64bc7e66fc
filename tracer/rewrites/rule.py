"""Rules: a pattern, and a JAX function that computes the same thing another way."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from tracer.ir.graph import Graph, Node, Value
from tracer.ir.jaxprs import typed_like
from tracer.ir.printer import format_type
from tracer.rewrites.patterns import Bindings, Op
from tracer.rewrites.site import Site


class Decline(Exception):
    """Raise this in a rule to leave the graph as it is. `tracer.explain` shows the message."""


class Doubt(Decline):
    """The rule would be right, but may not pay. `autotune=True` finds out."""


@jax.tree_util.register_pytree_node_class
class Reads(dict[Value, Any]):
    """Values of the graph, which a rule receives as a dict from each to its array."""

    @staticmethod
    def of(values: Iterable[Value]) -> "Reads":
        return Reads({value: value for value in values})

    def tree_flatten(self) -> tuple[list[Any], tuple[Value, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, values: tuple[Value, ...], arrays: Iterable[Any]) -> "Reads":
        return cls(zip(values, arrays, strict=True))


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    pattern: Op
    exact: bool
    replacement: Callable[..., Any]
    when: Callable[[Site], bool] = lambda site: True  # narrows the pattern, without a word
    partitionable: bool = True  # False if it could add traffic between devices
    cpu_only: bool = False  # True if it does not lower both arithmetic and memory traffic

    def __repr__(self) -> str:
        return f"<rewrite {self.name}>"

    @property
    def summary(self) -> str:
        return summary_of(self.replacement)

    def build(self, bindings: Bindings, site: Site) -> tuple[Graph, list[Value]]:
        """The replacement for the node at `site`, and the values that are its inputs."""
        wanted = inspect.signature(self.replacement).parameters
        offered = {"site": site, "operands": site.node.inputs, **bindings}
        given = {name: each for name, each in offered.items() if name in wanted}
        leaves, tree = jax.tree.flatten(given)
        inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Value)))

        def replacement(*arrays: jax.Array) -> list[jax.Array]:
            array_of = dict(zip(inputs, arrays, strict=True))
            filled = [array_of[leaf] if isinstance(leaf, Value) else leaf for leaf in leaves]
            return _conform(self.replacement(**jax.tree.unflatten(tree, filled)), site.node)

        with site.node.context.manager, source_info_util.reset_name_stack():
            graph = site.scope.trace(replacement, inputs)
        for old, new in zip(site.node.outputs, graph.outputs, strict=True):
            if not new.can_replace(old):
                raise Decline(f"the result would lie as {new.type}, not {old.type}")
        return graph, inputs


def rewrite(
    pattern: Op,
    *,
    exact: bool = False,
    partitionable: bool = True,
    cpu_only: bool = False,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Rule]:
    """Define a rewrite rule, for `compile(extra_rewrites=[...])`. Experimental.

    The function receives the pattern's variables that it names, operands as JAX arrays, and
    returns what replaces the pattern's outermost operation, or raises `Decline`. It may also
    name `operands`, all those of that operation, and `site`, its surroundings. Only `exact` rules,
    which keep every value, NaN and Inf included, fire under `numerics="strict"`. A rule that is
    not `partitionable` stays out of programs that XLA splits among devices. One that is
    `cpu_only` fires on other platforms only where `autotune=True` finds that it pays.
    """
    if not isinstance(pattern, Op):
        raise TypeError(f"Write @tracer.rewrite(tracer.op(...)); {pattern!r} is not a pattern.")

    def define(replacement: Callable[..., Any]) -> Rule:
        title = name or replacement.__name__
        rule = Rule(
            title, pattern, exact, replacement, partitionable=partitionable, cpu_only=cpu_only
        )
        offered = {"site", "operands", *pattern.variables()}
        for each in inspect.signature(replacement).parameters.values():
            if each.name not in offered and each.default is each.empty:
                raise TypeError(
                    f"The rewrite {rule.name} takes {each.name!r}, "
                    f"but its pattern has no tracer.var({each.name!r})."
                )
        return rule

    return define


def summary_of(fn: Callable[..., Any]) -> str:
    """The first paragraph of a rule's docstring, which says why the rule holds."""
    return " ".join((fn.__doc__ or "").split("\n\n")[0].split())


def split_reason(site: Site) -> str:
    """Why a rule that could add traffic stays out."""
    if site.target.outermost:
        return "the program is split among devices, where it could add traffic"
    return "an outer transformation may split the program among devices; put @compile outermost"


def _conform(returned: Any, node: Node) -> list[jax.Array]:
    """Check what a rule returned against what it replaces, and restore weak types."""
    outputs = node.outputs
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if returned is None or len(results) != len(outputs):
        count = 0 if returned is None else len(results)
        raise TypeError(f"it returned {count} results in place of {len(outputs)}")
    conformed = []
    for result, old in zip(map(jnp.asarray, results), outputs, strict=True):
        if _is_broadcast_by(node, result.shape):
            result = jnp.broadcast_to(result, old.shape)
        if (result.shape, result.dtype) != (old.shape, old.dtype):
            new = Value(jax.typeof(result))
            raise TypeError(f"it returned {format_type(new)} in place of {format_type(old)}")
        conformed.append(typed_like(result, old))
    return conformed


def _is_broadcast_by(node: Node, shape: tuple[int, ...]) -> bool:
    """Whether a binary operation stretches an operand of this shape, as `x * ones` does `x`."""
    shapes, full = [value.shape for value in node.inputs], node.outputs[0].shape
    fits = len(shape) in (0, len(full)) and all(
        a in (1, b) for a, b in zip(shape, full, strict=False)
    )
    return len(shapes) == 2 and shape in shapes and shape != full and fits
