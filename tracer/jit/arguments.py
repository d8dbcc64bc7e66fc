"""A call's arguments, as the user named them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from sharding.placement import positional_names, positional_parameters
from sharding.propagation import abstract_argument
from tracer.jit.targets import read_placement


class Argument(NamedTuple):
    key: int | str  # its position, or its keyword
    name: str
    value: Any
    is_static: bool


def named(
    fn: Callable[..., Any],
    jit_options: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[Argument]:
    """In the order in which JAX flattens them."""
    numbers, keywords = (jit_options.get(f"static_arg{each}") for each in ("nums", "names"))
    names = positional_names(fn, len(args), "{}[{}]")
    static: set[Any] = {*_several(keywords)}
    static.update(at + len(args) if at < 0 else at for at in _several(numbers))
    # Given only one of the two options, JAX infers the other.
    for at, name in enumerate(positional_parameters(fn)[0]):
        if (numbers is None and name in static) or (keywords is None and at in static):
            static.update((at, name))
    return [
        *(Argument(at, names[at], each, at in static) for at, each in enumerate(args)),
        *(Argument(key, key, kwargs[key], key in static) for key in sorted(kwargs)),
    ]


def without_data(tree: Any) -> Any:
    """Each array as its type and place, so that keeping the tree keeps none alive."""

    def abstract(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray) or isinstance(leaf, jax.Ref):
            return leaf
        return abstract_argument(jax.typeof(leaf), place_of(leaf))

    return jax.tree.map(abstract, tree)


def place_of(leaf: Any) -> Sharding | None:
    """None if JAX is free to move it, or if a transformation hides where it lies."""
    return read_placement([leaf], {})[0]


def _several(option: Any) -> tuple[Any, ...]:
    return () if option is None else option if isinstance(option, tuple) else (option,)
