"""Runs a user's script in this process, as `python script.py` would."""

import builtins
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import lowering
import sharding
from tracer.command.usage import CommandError


def run(argv: Sequence[str]) -> int:
    """The script's exit status. An exception that ends it is printed."""
    path = Path(argv[0]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {argv[0]}: {error.strerror}.") from None
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path)
    sys.argv[:] = argv
    # The first entry is the one that importing tracer added, and the second is Python's.
    sys.path[: 1 if sys.flags.safe_path else 2] = [str(path.resolve().parent)]
    _free_our_names()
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


def _free_our_names() -> None:
    """The script may have a sharding.py of its own. We have imported all that we need of ours."""
    for name in list(sys.modules):
        if name.partition(".")[0] in (lowering.__name__, sharding.__name__):
            del sys.modules[name]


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
