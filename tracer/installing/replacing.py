"""`install` and `uninstall`. Only public names are replaced: JAX's own code needs its own."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from tracer.gradients import api as gradients
from tracer.installing.loops import LOOPS, compiling_loop, compiling_pmap
from tracer.ir.sources import is_machinery
from tracer.jit.decorator import compile

_originals: dict[tuple[Any, str], Any] = {}
_is_on: list[bool] = []  # shared with the present stand-ins, which libraries may keep


def install(*, grad: bool = False) -> None:
    """From here on, compile with tracer whatever JAX would compile.

    It replaces `jax.jit` and `jax.pmap`, and `lax.scan`, `while_loop`, `fori_loop` and `map` where
    they are called outside any jit. Call it on a script's first line, since a function that a
    library has jitted already stays as it is. Calling it again only changes `grad`.

    Args:
      grad: whether to replace `jax.grad` and `jax.value_and_grad` with tracer's too.

    >>> tracer.install()
    >>> jax.jit(lambda x: x + 1)
    <tracer.compile of <function <lambda> at ...>>
    >>> tracer.uninstall()
    """
    replace_with(compile, grad=grad)


def uninstall() -> None:
    """Give JAX its own functions back. What was compiled meanwhile stays compiled by tracer.

    >>> plain = jax.jit
    >>> tracer.install()
    >>> tracer.uninstall()
    >>> jax.jit is plain
    True
    """
    global _is_on
    _is_on.clear()
    _is_on = []
    for (module, name), original in _originals.items():
        setattr(module, name, original)
    _originals.clear()


def replace_with(compiler: Callable[..., Any], *, grad: bool = False, loops: bool = True) -> None:
    """`compiler` is used as `jax.jit` is."""

    def with_options(fn: Callable[..., Any], options: Mapping[str, Any]) -> Any:
        return compiler(fn, **options)

    uninstall()
    _is_on.append(True)
    _replace(jax, "jit", compiler)
    if loops:
        _replace(jax, "pmap", compiling_pmap(jax.pmap, with_options))
        for name in LOOPS:
            _replace(jax.lax, name, compiling_loop(name, with_options))
    if grad:
        _replace(jax, "grad", gradients.grad)
        _replace(jax, "value_and_grad", gradients.value_and_grad)


def _replace(module: Any, name: str, ours: Callable[..., Any]) -> None:
    original, is_on = getattr(module, name), _is_on
    _originals[module, name] = original

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        is_for_user = is_on and not is_machinery(sys._getframe(1).f_code.co_filename)
        return (ours if is_for_user else original)(*args, **kwargs)

    stand_in.__module__, stand_in.__qualname__ = module.__name__, name  # where pickle finds it
    setattr(module, name, stand_in)
