"""The names by which another process would know a function, a class or a sentinel."""

import functools
import sys
import types
from typing import Any

from tracer.ir.sources import is_installed, is_machinery

_IMMUTABLE_TYPE = 1 << 8  # the flag that CPython sets on the types of C extensions
_GLOBAL_NAMES: dict[int, tuple[Any, str | None]] = {}  # holding the value keeps its id unique


def is_extension_type(value: Any) -> bool:
    return isinstance(value, type) and bool(value.__flags__ & _IMMUTABLE_TYPE)


@functools.cache
def is_library_file(path: str) -> bool:
    return is_installed(path) or is_machinery(path)


def is_library(module: types.ModuleType) -> bool:
    path = vars(module).get("__file__")
    if path is None:  # built in, part of an extension, or typed at a prompt
        top = module.__name__.partition(".")[0]
        parent = sys.modules.get(top, module)
        return top in sys.stdlib_module_names or (parent is not module and is_library(parent))
    return module.__name__ != "__main__" and is_library_file(path)


def library_name(value: Any) -> str | None:
    """The name by which a library offers this very function or class, if one does."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    home = getattr(value, "__module__", None)
    if not (isinstance(name, str) and isinstance(home, str) and home in sys.modules):
        return None
    if not is_library(sys.modules[home]):
        return None
    if _resolved(home, name) is value:
        return _public_name(home, name)
    return f"{home}.{name}" if is_extension_type(value) else None


def _resolved(module: str, name: str) -> Any:
    """Past a module's `__getattr__`, which may warn or import."""
    first, *rest = name.split(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(first)
    for each in rest:
        found = getattr(found, each, None)
    return found


@functools.cache
def _public_name(home: str, name: str) -> str:
    """Private modules change between versions of a library, and public names do not."""
    if "._" not in home:
        return f"{home}.{name}"
    top, value = home.partition(".")[0], _resolved(home, name)
    public = (x for x in list(sys.modules) if x.partition(".")[0] == top and "._" not in x)
    offering = [each for each in public if _resolved(each, name) is value]
    return f"{min(offering, key=lambda x: (x.count('.'), x), default=home)}.{name}"


def global_name(value: Any) -> str | None:
    """The variable that holds it in the module that was first to be loaded with it."""
    if id(value) not in _GLOBAL_NAMES:
        modules = sorted(sys.modules.items(), key=lambda pair: pair[0] == "__main__")
        names = (
            f"{module_name}.{name}"
            for module_name, module in modules
            for name, each in list(getattr(module, "__dict__", {}).items())
            if each is value
        )
        _GLOBAL_NAMES[id(value)] = value, next(names, None)
    return _GLOBAL_NAMES[id(value)][1]
