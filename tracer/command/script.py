"""Runs a user's script in this process, as `python script.py` would."""

import builtins
import os
import sys
import threading
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import jax

from tracer.command.shadowing import make_way_for
from tracer.command.usage import CommandError


def run(argv: Sequence[str]) -> int:
    """The script's exit status. An exception that ends it is printed."""
    path = Path(argv[0]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {argv[0]}: {error.strerror}.") from None
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__, module.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    vars(module).update(__builtins__=builtins, __cached__=None, __annotations__={})
    sys.argv[:] = argv
    sys.path[0] = str(path.resolve().parent)  # in place of the one that importing tracer put there
    make_way_for(sys.path[0])
    _read_settings_at_import()
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        if frames and frames.tb_frame.f_code is run.__code__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def wait_for_threads() -> None:
    """As Python does after a script. Joining them ourselves would hang on an idle thread pool."""
    threading._shutdown()  # type: ignore[attr-defined]


def _read_settings_at_import() -> None:
    """Scripts set JAX_ENABLE_X64 and the like before they import JAX, but we were first."""
    environment, plain_import = dict(os.environ), builtins.__import__

    def importing(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == "jax":
            builtins.__import__ = plain_import
            for setting, usual in jax.config.values.items():
                if (text := os.environ.get(setting.upper())) != environment.get(setting.upper()):
                    jax.config.update(setting, usual if text is None else _like(usual, text))
        return plain_import(name, *args, **kwargs)

    builtins.__import__ = importing


def _like(usual: Any, text: str) -> Any:
    if isinstance(usual, bool):
        return text.lower() in ("y", "yes", "t", "true", "on", "1")
    return type(usual)(text) if isinstance(usual, int | float) else text
