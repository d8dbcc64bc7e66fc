"""Puts `compile` in the place of `jax.jit`, and sees each call that a script makes of it."""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Protocol

import jax

import tracer
from tracer.compiler.options import Options
from tracer.installing.replacing import replace_with
from tracer.ir import compat
from tracer.ir.sources import Line, is_installed, is_machinery
from tracer.jit.decorator import Compiled
from tracer.jit.staging import Outcome, outcomes
from tracer.jit.transformed import Compiler


class Watcher(Protocol):
    def before_call(self, step: "Watched", args: Any, kwargs: Any) -> None:
        """Only for the calls that no transformation encloses, and those of `lower`."""

    def after_call(self, step: "Watched", args: Any, kwargs: Any, traces: list[Outcome]) -> None:
        """Only for the calls that traced or compiled `step`."""

    def after_error(self, step: "Watched", error: Exception) -> None:
        """For a call that raised."""


class Watched(Compiled):
    __slots__ = ("is_followed", "origin", "watcher")
    origin: Line | None  # where the script compiled it; None if a library did so for itself
    watcher: Watcher
    is_followed: bool  # whether what transformations make of it is watched too

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watch(super().__call__, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._watch(super().trace, args, kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.unwatched().eval_shape(*args, **kwargs)

    @property
    def identity(self) -> object:
        """The same for all the objects that share traces, as each call of one loop does."""
        self._read_flags()
        return self._jits

    def unwatched(self) -> Compiled:
        """It shares this one's traces and executables."""
        return Compiled(self.fn, self.options, self.jit_options)

    def _alike(self, options: Options) -> Compiler:
        if not self.is_followed:
            return super()._alike(options)
        return _WatchedAlike(options, self.watcher, self.origin)

    def _warn(self, message: str) -> None:
        """Not as a warning, which the script may have told Python to raise."""
        print(f"tracer: {message}", file=sys.stderr)

    def _watch(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        traces: list[Outcome] = []
        compilations = self._jits.history.compilations
        token = outcomes.set(traces)
        try:
            if compat.at_top_level():
                self.watcher.before_call(self, args, kwargs)
            return call(*args, **kwargs)
        except Exception as error:
            self.watcher.after_error(self, error)
            raise
        finally:
            outcomes.reset(token)
            if traces or self._jits.history.compilations != compilations:
                own = [x for x in traces if x.fn is self.fn and x.options == self.options]
                self.watcher.after_call(self, args, kwargs, own)


@dataclass(frozen=True)
class _WatchedAlike:
    options: Options
    watcher: Watcher
    origin: Line | None

    def __call__(self, fn: Callable[..., Any], jit_options: Mapping[str, Any]) -> Watched:
        step = Watched(fn, self.options, jit_options)
        step.watcher, step.origin, step.is_followed = self.watcher, self.origin, True
        return step


def watch(watcher: Watcher, options: Options, everything: bool = False, grad: bool = False) -> None:
    """From now on. `everything` adds loops outside any jit, and what transformations make."""
    plain_compile = tracer.compile

    def watched(*fn: Any, **given: Any) -> Any:
        made: Any = plain_compile(*fn, **given)
        if not isinstance(made, Compiled):  # a decorator with arguments
            return functools.partial(watched, **given)
        step = Watched(made.fn, _with_flags(made.options, options), made.jit_options)
        step.watcher, step.origin, step.is_followed = watcher, _origin(sys._getframe(1)), everything
        return step

    replace_with(watched, grad=grad, loops=everything)
    tracer.compile = functools.wraps(plain_compile)(watched)
    # A script that installs tracer for itself must not take the place of this.
    tracer.install = functools.wraps(tracer.install)(
        lambda grad=grad: replace_with(watched, grad=grad, loops=everything)
    )


def _with_flags(own: Options, flagged: Options) -> Options:
    return replace(own.restricted_by(flagged), autotune=own.autotune or flagged.autotune)


def _origin(frame: FrameType | None) -> Line | None:
    while frame:
        path = frame.f_code.co_filename
        if not (is_machinery(path) or is_installed(path)):
            return Line(path, frame.f_lineno)
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return None
