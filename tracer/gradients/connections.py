"""Finding the variables that receive no gradient at all, as opposed to one that is zero."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from tracer.gradients.capturing import is_float
from tracer.ir.sources import function_name


class ConnectionWatch:
    """Stands in for `fn` in one call of `jax.grad`, and notes which leaves a cotangent reaches."""

    def __init__(self, fn: Callable[..., Any], argnums: int | Sequence[int]) -> None:
        self._fn, self._several = fn, isinstance(argnums, Sequence)
        self._argnums = list(argnums) if isinstance(argnums, Sequence) else [argnums]
        self._reached: set[int] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._argnums = [at % len(args) for at in self._argnums]
        leaves, tree = jax.tree.flatten([args[at] for at in self._argnums])
        watched = self._watch({at: leaf for at, leaf in enumerate(leaves) if is_float(leaf)})
        chosen = jax.tree.unflatten(tree, [watched.get(at, leaf) for at, leaf in enumerate(leaves)])
        given = dict(zip(self._argnums, chosen, strict=True))
        return self._fn(*(given.get(at, each) for at, each in enumerate(args)), **kwargs)

    def without_unconnected(self, gradients: Any, strict: bool) -> Any:
        """`gradients` with None for each leaf that was not reached. If `strict`, an error."""
        found, tree = jax.tree.flatten_with_path(gradients if self._several else (gradients,))
        missing = [
            self._argument_name(self._argnums[path[0].idx]) + jax.tree_util.keystr(path[1:])
            for at, (path, leaf) in enumerate(found)
            if at not in self._reached and is_float(leaf)
        ]
        if strict and missing:
            raise ValueError(
                f"The result of {function_name(self._fn)} does not depend on {', '.join(missing)}. "
                'To allow that, pass unconnected="zero" or unconnected="none".'
            )
        kept = jax.tree.unflatten(
            tree, [x if at in self._reached else None for at, (_, x) in enumerate(found)]
        )
        return kept if self._several else kept[0]

    def _watch(self, leaves: dict[int, Any]) -> dict[int, Any]:
        def forward(given: dict[int, Any]) -> Any:
            return {at: each.value for at, each in given.items()}, None

        def backward(_: None, cotangents: dict[int, Any]) -> Any:
            self._reached = {at for at, x in cotangents.items() if not isinstance(x, SymbolicZero)}
            return (cotangents,)

        identity = jax.custom_vjp(lambda given: given)
        identity.defvjp(forward, backward, symbolic_zeros=True)
        return identity(leaves)

    def _argument_name(self, position: int) -> str:
        parameters = inspect.signature(self._fn).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        return names[position] if position < len(names) else f"args[{position}]"
