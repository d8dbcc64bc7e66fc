"""Compiles the loops and the `pmap`s that a program runs outside any jit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from tracer.ir import compat
from tracer.ir.catching import catching
from tracer.ir.sources import function_name
from tracer.ir.tracing import Inner, inner_functions
from tracer.jit.decorator import Compiled
from tracer.jit.meeting import announce
from tracer.jit.transformed import Calls, Compiler

# With the position and the name of the argument that is their body.
LOOPS = {
    "scan": (0, "f"),
    "while_loop": (1, "body_fun"),
    "fori_loop": (2, "body_fun"),
    "map": (0, "f"),
}
_CALLS = Calls(most=2048)


def compiling_loop(name: str, compiler: Compiler) -> Callable[..., Any]:
    """One of `LOOPS`. JAX still traces its body, and finds the same jaxpr where it would have
    found the same executable. So this compiles again only where JAX would."""
    loop = getattr(jax.lax, name)

    @functools.wraps(loop)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if not _runs_at_once():
            announce(lambda: cast(Compiled, compiler(loop, {}))._describe_compiler())
            return loop(*args, **kwargs)
        handle = functools.partial(caught, _title(name, args, kwargs))
        with inner_functions(Inner.CAPTURED), compat.classic_scans(), catching(handle):
            return loop(*args, **kwargs)

    def caught(
        title: str, primitive: core.Primitive, operands: Sequence[Any], params: Mapping[str, Any]
    ) -> Any:
        if primitive.name not in ("scan", "while"):
            return None
        with inner_functions(Inner.OPTIMISED):
            return _CALLS.compiled(compiler, title, primitive, params)(*operands)

    return compiled


def _title(loop: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Such as `scan(step)`, after the body."""
    at, keyword = LOOPS[loop]
    body = args[at] if at < len(args) else kwargs.get(keyword)
    return f"{loop}({function_name(body)})"


def _runs_at_once() -> bool:
    """Whether no jit or loop is being traced, though a `vmap` or a `grad` may enclose the call."""
    if jax.config.jax_disable_jit or inner_functions.value is not Inner.OPTIMISED:  # type: ignore[attr-defined]
        return False
    return compat.evaluates_beneath(core.find_top_trace(()))


def compiling_pmap(pmap: Callable[..., Any], compiler: Compiler) -> Callable[..., Any]:
    """`jax.pmap`, with what each device runs compiled."""

    @functools.wraps(pmap)
    def compiled(fun: Any = None, *args: Any, **options: Any) -> Any:
        if not callable(fun):
            return pmap(fun, *args, **options)  # for its error
        static = tuple(map(int, np.ravel(options.get("static_broadcasted_argnums", ()))))
        try:
            per_device = _per_device(compiler, fun, static)
        except TypeError:  # it holds something that cannot be hashed
            per_device = _per_device.__wrapped__(compiler, fun, static)
        return pmap(per_device, *args, **options)

    return compiled


@functools.lru_cache(64)
def _per_device(compiler: Compiler, fun: Callable[..., Any], static: tuple[int, ...]) -> Any:
    """JAX finds an earlier `pmap` by its function, so ours must be the same object each time."""
    return compiler(fun, {"static_argnums": static} if static else {})
