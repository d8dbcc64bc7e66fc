"""Lets a script import modules of its own whose names we have taken before it."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import lowering
import sharding


def make_way_for(folder: str) -> None:
    """We have imported all that we need, and keep it by reference."""
    # Ours are common names, which the script may also find in a folder that it adds later.
    taken = {lowering.__name__, sharding.__name__}
    for name, module in list(sys.modules.items()):
        spec = None if "." in name or name == "__main__" else getattr(module, "__spec__", None)
        if spec and spec.has_location and _is_other(PathFinder.find_spec(name, [folder]), module):
            taken.add(name)
    hidden = [name for name in sys.modules if name.partition(".")[0] in taken]
    sys.meta_path.insert(0, _Restorer({name: sys.modules.pop(name) for name in hidden}))


class _Restorer:
    """Gives a hidden package back if the script has none of that name: a copy would not do."""

    def __init__(self, hidden: dict[str, ModuleType]) -> None:
        self._hidden = hidden

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if "." in name or name not in self._hidden:
            return None
        is_own = _is_other(PathFinder.find_spec(name), self._hidden[name])
        return None if is_own else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, each in self._hidden.items():
            if name.partition(".")[0] == module.__name__:
                sys.modules[name] = each


def _is_other(found: ModuleSpec | None, loaded: ModuleType) -> bool:
    return found is not None and found.has_location and found.origin != loaded.__file__
