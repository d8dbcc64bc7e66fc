"""Finding a config file or a preset, and reading its TOML within bounds of time and memory."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from sharding.config.settings import unknown

MAX_FILE_BYTES = 2**20
MAX_ENTRIES = 20_000  # keys, tables and arrays
MAX_KEY_PARTS = 8
MAX_WORD_LENGTH = 1000  # of a number, or a key without quotes

_PACKAGE = Path(__file__).parent.parent
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# Closing quotes are optional and nothing backtracks, so one pass suffices for any text.
_STRING_OR_COMMENT = re.compile(
    r"""
      "{3} (?: [^"\\]++ | \\[\s\S] | "(?!"") )*+ "{0,5}
    | '{3} (?: [^']++ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]++ | \\. )*+ "?
    | ' [^'\n]*+ '?
    | \# .*
    """,
    re.VERBOSE,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_KEY_PARTS}}}")
_LONG_WORD = re.compile(rf"(?<![\w-])[\w-]{{{MAX_WORD_LENGTH + 1}}}")


def presets() -> list[str]:
    return sorted(each.stem for each in _PRESETS.glob("*.toml"))


def read_table(name: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises a ValueError, to which the caller adds the name."""
    path = _locate(name)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"a config file may hold at most {MAX_FILE_BYTES} bytes.")
    try:
        text = path.read_text("utf-8-sig")
        _check_limits(text)
        return tomllib.loads(text)
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"cannot read it as TOML in UTF-8: {error}") from None
    except RecursionError:
        raise ValueError("cannot read it as TOML: it is nested too deeply.") from None


def _locate(name: str | os.PathLike[str]) -> Path:
    path = os.path.expanduser(name)
    if os.path.isfile(path):  # unlike `Path.is_file`, it takes a name of any length
        return Path(path)
    preset = re.sub(r"^configs/|\.toml$", "", str(name)).lower().replace("-", "_")
    if preset not in presets():
        raise ValueError(f"no such file, and an {unknown('preset', str(name), presets())}")
    return _PRESETS / f"{preset}.toml"


def _check_limits(text: str) -> None:
    """tomllib's memory grows with the square of a key's parts, and by a kilobyte a table."""
    outline = _STRING_OR_COMMENT.sub(_placeholder, text)
    limits = {
        _LONG_KEY: f"a dotted key may have at most {MAX_KEY_PARTS} parts",
        _LONG_WORD: f"a number or a bare key may have at most {MAX_WORD_LENGTH} characters",
    }
    for pattern, limit in limits.items():
        if found := pattern.search(outline):
            line = 1 + outline.count("\n", 0, found.start())
            raise ValueError(f"line {line}: {limit}.")
    if sum(map(outline.count, "=.[{")) > MAX_ENTRIES:
        raise ValueError(f"a config file may hold at most {MAX_ENTRIES} keys, tables and arrays.")


def _placeholder(found: re.Match[str]) -> str:
    """A string may be a part of a key, so it leaves a word behind. Line numbers are kept."""
    return "" if found[0].startswith("#") else "s" + "\n" * found[0].count("\n")
