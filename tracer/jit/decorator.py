"""`@compile`: chooses, for each call, the `jax.jit` whose plan fits it."""

import copy
import functools
import pkgutil
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, overload

import jax
from jax.extend.core import find_top_trace

from sharding import SpmdConfig
from tracer.compiler.options import Options
from tracer.compiler.restrictions import scope_for
from tracer.ir.compat import at_top_level, dispatch_counter, jit
from tracer.ir.sources import function_name
from tracer.ir.tracing import Inner, inner_functions
from tracer.jit.arguments import named
from tracer.jit.meeting import announce
from tracer.jit.placement import Arguments, MeshPlacement, config_in_force
from tracer.jit.recompiling import RecompilationWarning
from tracer.jit.staging import (
    DispatchKey,
    PlacementNeeded,
    Restage,
    Shared,
    Staged,
    XlaOptions,
    options_key,
    with_real_arguments,
)
from tracer.jit.targets import names_devices, read_placement
from tracer.jit.transformed import Compiler, Transformed, can_be_transformed
from tracer.rewrites.rule import Rule
from tracer.rewrites.target import Numerics

_NOT_GIVEN: Any = object()


class _Jits:
    """The jits of one function under one set of arguments to `compile`, by key."""

    def __init__(self) -> None:
        self.by_key: dict[DispatchKey, Any] = {}
        self.usual: Any = None  # the one for every outermost call, while one serves them all
        self.reads_placement = False
        self.shared = Shared()
        self.history = self.shared.history
        self.xla_options: XlaOptions = ()  # those that the first plan needed
        self.other_options: dict[Hashable, XlaOptions] = {}  # by the signature of later calls
        # JAX compiles for another device or sharding without tracing. Only this count shows it.
        self.entries: Callable[[], int] = lambda: 0

    def add(self, key: DispatchKey, jitted: Any) -> Any:
        jitted = self.by_key.setdefault(key, jitted)
        counters = [dispatch_counter(each) for each in list(self.by_key.values())]
        self.entries = counters[0] if len(counters) == 1 else lambda: sum(x() for x in counters)
        return jitted

    def provide(self, need: PlacementNeeded | Restage, signature: Hashable) -> None:
        """Give later calls what a trace asked for. Each has a cost, so neither is the default."""
        self.usual = None
        if isinstance(need, PlacementNeeded):
            self.reads_placement = True
            self.history.note_new_jit()
            return
        self.shared.restaged = need.plan
        if self.shared.has_traced or self.other_options:
            self.other_options[signature] = options_key(need.plan)
        else:
            self.xla_options = options_key(need.plan)


_BEFORE_FLAGS_ARE_READ = _Jits()

# Shared, so that `compile(f)(x)` in a loop compiles once, as `jax.jit(f)(x)` does. Keyed by id
# because a callable's equality may be costly or loose; an entry goes when its function does.
_JITS: dict[int, dict[Hashable, _Jits]] = {}


def _shared_jits(
    fn: Callable[..., Any], options: Hashable, jit_options: Mapping[str, Any]
) -> _Jits:
    if id(fn) not in _JITS:
        weakref.finalize(fn, _JITS.pop, id(fn), None).atexit = False
    leaves, tree = jax.tree.flatten(dict(jit_options))
    key = (options, tree, *map(type, leaves), *leaves)
    return _JITS.setdefault(id(fn), {}).setdefault(key, _Jits())


class Compiled:
    """What `compile` returns. It is used as the result of `jax.jit` is."""

    # Slots keep these out of __dict__, which wrappers copy from the functions that they wrap.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_jits",
        "_plain",
        "_spmd",
        "fn",
        "jit_options",
        "options",
    )

    def __init__(
        self, fn: Callable[..., Any], options: Options, jit_options: Mapping[str, Any]
    ) -> None:
        self._plain: Any = jit(fn, **jit_options)  # first, so that JAX checks the arguments
        functools.update_wrapper(self, fn)
        self.fn, self.options, self.jit_options = fn, options, jit_options
        self._jits = _BEFORE_FLAGS_ARE_READ
        self._spmd: SpmdConfig | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                if not (jitted := at_top_level() and self._jits.usual):
                    jitted, (args, kwargs) = self._choose((args, kwargs), runs=True)
                result = jitted(*args, **kwargs)
            except (PlacementNeeded, Restage) as need:
                self._jits.provide(need, self._signature((args, kwargs)))
            else:
                if self._jits.entries() != self._jits.history.entries:
                    self._note_call(args, kwargs)
                return result

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        while True:
            try:
                jitted, (args, kwargs) = self._choose((args, kwargs), runs=False)
                return jitted.trace(*args, **kwargs)
            except (PlacementNeeded, Restage) as need:
                self._jits.provide(need, self._signature((args, kwargs)))
            finally:
                self._jits.history.traced = False  # only calls count

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        self._place((args, kwargs), runs=False, needs_devices=True)  # for the error that it gives
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        sharing = _JITS.get(id(self.fn), {}).values()
        for jitted in (
            self._plain,
            *(x for each in sharing for x in each.by_key.values()),
        ):
            jitted.clear_cache()
        for each in sharing:
            each.history.forget()

    @property
    def recompilations(self) -> list[str]:
        """For each call that compiled the function again, what had changed. The last 64."""
        return list(self._jits.history.reasons)

    def _cache_size(self) -> int:
        return self._jits.entries()

    def _alike(self, options: Options) -> Compiler:
        """For what a transformation makes of this function."""
        return _Alike(options)

    def _describe_compiler(self) -> tuple[Options, Compiler | None]:
        """For a whole gradient, in which the user's own rules must not reach other functions."""
        self._read_flags()
        options = replace(self.options, extra=())
        return options, self._alike(options) if self._spmd is None else None

    def _note_call(self, args: Any, kwargs: Any) -> None:
        if at_top_level():
            arguments = named(self.fn, self.jit_options, args, kwargs)
            name, entries = function_name(self.fn), self._jits.entries()
            if warning := self._jits.history.note_call(name, arguments, entries):
                self._warn(warning)

    def _warn(self, message: str) -> None:
        warnings.warn(message, RecompilationWarning, stacklevel=4)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<tracer.compile of {self.fn!r}>"

    def __reduce__(self) -> Any:
        """By name if that finds it, as for a function: the name no longer finds `fn`."""
        try:
            if pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self:  # type: ignore[attr-defined]
                return self.__qualname__
        except (AttributeError, ImportError, ValueError):
            pass
        return Compiled, (self.fn, self.options, self.jit_options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return Compiled(copy.deepcopy(self.fn, memo), self.options, self.jit_options)

    def _read_flags(self) -> None:
        if self._jits is _BEFORE_FLAGS_ARE_READ:
            self._spmd = config_in_force(self.options.spmd, self.jit_options)
            self._jits = _shared_jits(self.fn, (self.options, self._spmd), self.jit_options)
            if self._spmd is None:
                self._jits.shared.compiler = _Alike(self.options)

    def _place(
        self, arguments: Arguments, runs: bool, needs_devices: bool = False
    ) -> tuple[MeshPlacement | None, Arguments]:
        """The config and mesh for a call, and its arguments in their places."""
        self._read_flags()
        outermost = at_top_level()
        if self._spmd is None or not (outermost or self.options.spmd):  # flags are for outer calls
            return None, arguments
        if jax.sharding.get_abstract_mesh().manual_axes:  # a shard_map has split them already
            return None, arguments
        on_mesh = MeshPlacement.of_call(
            self._spmd, self.jit_options, arguments, not (runs or needs_devices)
        )
        if outermost and "in_shardings" not in self.jit_options:
            arguments = on_mesh.placed(self.fn, arguments, abstractly=not runs)
        return on_mesh, arguments

    def _choose(self, arguments: Arguments, runs: bool) -> tuple[Any, Arguments]:
        on_mesh, arguments = self._place(arguments, runs)
        jits = self._jits
        if not at_top_level():
            mode = inner_functions.value
            if mode is Inner.PLAIN:
                announce(self._describe_compiler)
                if runs and (scope := scope_for(self.options)):
                    return jax.named_scope(scope)(self._plain), arguments
            if mode is Inner.PLAIN or (mode is Inner.CAPTURED and self.options == Options()):
                return self._plain, arguments
            if runs and jits.shared.compiler and can_be_transformed(find_top_trace(())):
                compiler = self._alike(self.options)
                transformed = Transformed(function_name(self.fn), jits.shared.calls, compiler)
                return functools.partial(transformed.call, self._plain), arguments
            return self._jit_for(DispatchKey(outermost=False, on_mesh=on_mesh)), arguments
        reads_placement = jits.reads_placement or on_mesh is not None
        reads_placement |= not runs and names_devices(*arguments)
        placement = read_placement(*arguments) if reads_placement else None
        xla_options = jits.xla_options
        if jits.other_options:
            xla_options = jits.other_options.get(self._signature(arguments), xla_options)
        is_tuned = self.options.autotune and not on_mesh
        key = DispatchKey(True, placement, xla_options, on_mesh, may_time=is_tuned and runs)
        if is_tuned and not runs:  # a trace from before the timing would be out of date
            return self._new_jit(key), arguments
        jitted = self._jit_for(key)
        if is_tuned:
            jitted = functools.partial(with_real_arguments, jitted)
        if not (reads_placement or jits.other_options):
            jits.usual = jitted
        return jitted, arguments

    def _signature(self, arguments: Arguments) -> Hashable:
        """Tells calls apart whose plans may differ. Only needed once some have other options."""
        leaves, tree = jax.tree.flatten(arguments)
        types = [(getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves]
        static = []
        if any(name.startswith("static_") for name in self.jit_options):
            static = [x.value for x in named(self.fn, self.jit_options, *arguments) if x.is_static]
        placement = read_placement(*arguments) if self._jits.reads_placement else ()
        return (tree, placement, *types, *static)

    def _jit_for(self, key: DispatchKey) -> Any:
        if (jitted := self._jits.by_key.get(key)) is None:
            jitted = self._jits.add(key, self._new_jit(key))
        return jitted

    def _new_jit(self, key: DispatchKey) -> Any:
        options = dict(self.jit_options)
        if key.xla_options:
            given = options.get("compiler_options") or {}
            options["compiler_options"] = {**dict(key.xla_options), **given}
        staged = Staged(self.fn, self.jit_options, self.options, key, self._jits.shared)
        return jit(staged, **options)


@dataclass(frozen=True)
class _Alike:
    """Holds no function, since what it compiles is kept for as long as that function lives."""

    options: Options

    def __call__(self, fn: Callable[..., Any], jit_options: Mapping[str, Any]) -> Compiled:
        return Compiled(fn, self.options, jit_options)


def _is_many(option: Any) -> bool:
    return isinstance(option, Iterable) and not isinstance(option, str)


@overload
def compile(fn: Callable[..., Any], /, **options: Any) -> Compiled: ...
@overload
def compile(**options: Any) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] = _NOT_GIVEN,
    /,
    *,
    numerics: Numerics = "relaxed",
    extra_rewrites: Iterable[Rule] = (),
    disable_rewrites: Iterable[str] = (),
    spmd: SpmdConfig | None = None,
    autotune: bool = False,
    **jit_options: Any,
) -> Compiled | Callable[[Callable[..., Any]], Compiled]:
    """`jax.jit`, with the program optimised on its way to XLA. Takes every argument of `jax.jit`.

    Args:
      numerics: "relaxed" lets floats differ by the rounding of an algebraically equal form.
        "strict" admits only the rewrites that keep every value.
      extra_rewrites: your own rules, made with `@tracer.rewrite`.
      disable_rewrites: names of rules that must not fire, as `tracer.explain` shows them.
      spmd: how to partition the program. By default, as the `--spmd_*` flags say, or as XLA does.
      autotune: on the first call, time the doubtful rewrites, and remember the outcome on disk.

    >>> @tracer.compile(donate_argnums=0)
    ... def step(table, ids):
    ...     return table - 0.1 * jax.grad(lambda t: t[ids].sum())(table)
    >>> step(jnp.zeros((50_000, 8)), jnp.array([1, 1]))[:2, 0]
    Array([ 0. , -0.2], dtype=float32)
    """
    options = Options.parse(numerics, extra_rewrites, disable_rewrites, spmd, autotune)
    # They are handed to several jits, so no iterator will do, and they key a cache.
    jit_options = {
        name: tuple(each) if name.startswith(("static_", "donate_")) and _is_many(each) else each
        for name, each in jit_options.items()
    }
    if fn is _NOT_GIVEN:
        return functools.partial(Compiled, options=options, jit_options=jit_options)
    return Compiled(fn, options, jit_options)
