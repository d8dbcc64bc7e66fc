"""Which line of the user's code an operation came from."""

import functools
import itertools
import os
import sysconfig
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax.extend.source_info_util import SourceInfo

import lowering
import sharding
from tracer.ir import compat

OWN_DIRECTORIES = (
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))),
    *(os.path.dirname(os.path.abspath(each.__file__ or "")) for each in (lowering, sharding)),
)
_MACHINERY = tuple(each + os.sep for each in (*OWN_DIRECTORIES, os.path.dirname(jax.__file__)))
_TRACING = os.path.join(os.path.dirname(os.path.abspath(__file__)), "tracing.py")
OWN_SCOPE = "tracer:"  # begins the name of a scope that we add
_NO_LAYERS = {"checkpoint", "rematted_computation"}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class Line(NamedTuple):
    path: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}" if self.path else "unknown line"


def user_line(sources: Iterable[SourceInfo]) -> Line:
    """The innermost line outside installed libraries, or else the innermost outside JAX.

    `sources` runs from an operation outwards through the operations that enclose it.
    """
    in_library = Line("", 0)
    tracebacks: list[Any] = [source.traceback for source in sources if source.traceback]
    for traceback in tracebacks:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if code.co_filename.startswith(_MACHINERY):
                continue
            line = Line(code.co_filename, traceback.code_addr2line(code, offset))
            if not is_installed(code.co_filename):
                return line
            in_library = in_library if in_library.path else line
    return in_library


class Place(NamedTuple):
    line: Line  # empty if a layer is all a library's, and the user's line only called `fit`
    layer: str  # the named scopes around it, which flax, equinox and keras name after layers
    is_backward: bool


def place_of(sources: Sequence[SourceInfo]) -> Place:
    """`sources` are as for `user_line`."""
    names = [compat.names_in(source) for source in reversed(sources)]
    layers = (x for scopes, _ in names for x in scopes if _is_layer(x))
    is_backward = any("transpose" in transformations for _, transformations in names)
    layer = "/".join(layers)
    is_told_by_line = not layer or any(map(_is_users, sources))
    return Place(user_line(sources) if is_told_by_line else Line("", 0), layer, is_backward)


def _is_layer(scope: str) -> bool:
    return not ("->" in scope or scope in _NO_LAYERS or scope.startswith(OWN_SCOPE))


def _is_users(source: SourceInfo) -> bool:
    """Whether the user's code ran inside the function that we traced."""
    traceback: Any = source.traceback
    for code in traceback.raw_frames()[0] if traceback else ():
        if code.co_filename == _TRACING:
            break
        if not (is_machinery(code.co_filename) or is_installed(code.co_filename)):
            return True
    return False


def user_frames(source: SourceInfo) -> list[tuple[str, Line]]:
    """The user's functions that led to an operation, innermost first, and the line in each."""
    traceback: Any = source.traceback
    return [
        (
            code.co_qualname.rpartition(">.")[2],
            Line(code.co_filename, traceback.code_addr2line(code, offset)),
        )
        for code, offset in (zip(*traceback.raw_frames(), strict=True) if traceback else ())
        if not (is_machinery(code.co_filename) or is_installed(code.co_filename))
    ]


def is_machinery(path: str) -> bool:
    """Whether a file is JAX's or ours."""
    return path.startswith(_MACHINERY)


def calls_within_jax(source: SourceInfo) -> Iterable[CodeType]:
    """The functions of JAX's, and ours, between an operation and the code that called them."""
    traceback: Any = source.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    return itertools.takewhile(lambda code: code.co_filename.startswith(_MACHINERY), codes)


def called_from(source: SourceInfo, caller: SourceInfo) -> SourceInfo:
    """The source of an operation that moves out of a call. JAX's tracebacks stop at calls."""
    traceback = source.traceback or caller.traceback
    if source.traceback and caller.traceback:
        traceback = source.traceback + caller.traceback
    return SourceInfo(traceback, caller.name_stack + source.name_stack)


@functools.cache
def is_installed(path: str) -> bool:
    in_stdlib = path.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
    return in_stdlib or not _LIBRARY_FOLDERS.isdisjoint(path.split(os.sep))


def function_name(fn: Any) -> str:
    while not hasattr(fn, "__name__") and hasattr(fn, "func"):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))
