"""Tells an eager `tracer.grad` which compiled functions its function calls.

It captures them as plain jits and opens them, so it must compile the result in their place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jax.extend import core

from tracer.compiler.options import Options
from tracer.ir import compat
from tracer.jit.transformed import Compiler


class Met:
    def __init__(self) -> None:
        self.by_options: dict[Options, Compiler | None] = {}

    @property
    def compiler(self) -> Compiler | None:
        """None unless they agree on their options."""
        return next(iter(self.by_options.values())) if len(self.by_options) == 1 else None


_met: ContextVar[Met | None] = ContextVar("met", default=None)


@contextmanager
def meeting() -> Iterator[Met]:
    met = Met()
    token = _met.set(met)
    try:
        yield met
    finally:
        _met.reset(token)


def announce(describe: Callable[[], tuple[Options, Compiler | None]]) -> None:
    """Not from inside a jit, whose Python runs at the first call only."""
    if (met := _met.get()) and not compat.is_staging(core.find_top_trace(())):
        met.by_options.setdefault(*describe())
