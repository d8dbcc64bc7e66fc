"""The table of per-platform lowerings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive

Params = Mapping[str, Any]
Concerns = Callable[[Sequence[Any], Params], bool]  # of the operands' types, and the params


class Unsuitable(Exception):
    """Raised by a lowering that cannot take these operands. The message says why."""


@dataclass(frozen=True)
class Context:
    """What a lowering may know of an operation's surroundings."""

    maybe_in_control_flow: bool = False


@dataclass(frozen=True)
class Lowering:
    """Another way to compute `primitive` on one platform."""

    name: str
    platform: str
    primitive: Primitive
    exact: bool
    concerns: Concerns
    compute: Callable[..., jax.Array]


_REGISTRY: dict[str, Lowering] = {}


def lowers(
    primitive: Primitive,
    *,
    platform: str,
    exact: bool,
    concerns: Concerns = lambda operands, params: True,
) -> Callable[[Callable[..., jax.Array]], Lowering]:
    """Register `compute(context, *operands, **params)` under its own name.

    `exact` promises the very values that XLA computes. `concerns` picks out the operations that
    the lowering is about; it is not consulted on the others, and reports do not mention them.
    """

    def register(compute: Callable[..., jax.Array]) -> Lowering:
        name = compute.__name__
        if name in _REGISTRY:
            raise ValueError(f"A lowering named {name!r} is already registered.")
        _REGISTRY[name] = Lowering(name, platform, primitive, exact, concerns, compute)
        return _REGISTRY[name]

    return register


def registered() -> tuple[Lowering, ...]:
    """Every lowering, in the order in which they are tried."""
    return tuple(_REGISTRY.values())
