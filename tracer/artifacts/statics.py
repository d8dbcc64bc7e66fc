"""What an artifact remembers of static arguments and static fields, and how it checks them.

A record has `static`, which is text for people, and `digests`, which decide. One that came from
format 1 has only the text, and warns of a value whose text could hide a difference.
"""

import enum
import functools
import re
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tracer.artifacts.fingerprints import fingerprint
from tracer.artifacts.names import library_name

_PYTHON = "{}.{}".format(*sys.version_info)
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum)

Record = Mapping[str, Any]


def of_argument(value: Any) -> dict[str, Any]:
    return {"static": _text(value), "digests": _digests(value)}


def of_fields(tree: Any) -> dict[str, Any]:
    """For the root of `tree`, which is of a registered class."""
    fields = _static_data(tree)
    return {"static": [_field_text(x) for x in _flat(fields)], "digests": _digests(fields)}


def merged(before: Any, after: Any) -> Any:
    """Two descriptions of the same arguments as one, which accepts the static values of both."""
    if isinstance(before, list):
        return [merged(*pair) for pair in zip(before, after, strict=True)]
    if not isinstance(before, dict):
        return before
    both = {key: merged(before[key], after[key]) for key in before.keys() & {"tree", "children"}}
    if "digests" in before:
        digests = before["digests"].items()
        both["digests"] = {key: sorted({*each, *after["digests"][key]}) for key, each in digests}
    return {**before, **both}


def check_argument(function: str, record: Record, value: Any) -> None:
    exported = f"{function} was exported for the static {record['name']}={record['static']}"
    if "digests" in record and _matches(record["digests"], value):
        return
    if _text(value) != record["static"]:
        raise TypeError(f"{exported}, not {value!r}.")
    if "digests" in record:
        raise TypeError(
            f"{exported}. This one prints alike, but it differs or holds something that cannot be "
            "compared. Leave the argument out to run with the exported value."
        )
    if not _text_tells_all(value):
        warn_unchecked(f"{exported}, and format 1 stores only that text")


def check_fields(path: str, record: Record, tree: Any) -> None:
    data = _static_data(tree)
    if "digests" in record and _matches(record["digests"], data):
        return
    fields = list(_flat(data))
    texts = [_field_text(each) for each in fields]
    repair = "To run with the exported ones, pass a dict of its other fields."
    if len(texts) == len(record["static"]):
        for old, new in zip(record["static"], texts, strict=True):
            if old and new and old != new:
                raise TypeError(f"{path} was exported with the static field {old}, not {new}.")
    if "digests" in record or texts != record["static"]:
        raise TypeError(f"{path} was exported with other static fields than {data!r}. {repair}")
    for field in fields:
        if not _field_text_tells_all(field):
            warn_unchecked(f"{path} has static fields of which format 1 stores only the names")
            return


def warn_unchecked(problem: str) -> None:
    """Refusing would break the calls for which such a file was made."""
    warnings.warn(
        f"{problem}. It runs as it was exported, even if what you passed differs. "
        "Export the function again to have that checked.",
        stacklevel=2,
    )


def _digests(value: Any) -> dict[str, list[str]]:
    """By the Python whose bytecode went into them. "any" is made from source."""
    return {
        _PYTHON: [fingerprint(value, keep=True)],
        "any": [fingerprint(value, by_source=True, keep=True)],
    }


def _matches(digests: Mapping[str, list[str]], value: Any) -> bool:
    if _PYTHON in digests:
        return fingerprint(value) in digests[_PYTHON]
    return fingerprint(value, by_source=True) in digests["any"]


def _static_data(tree: Any) -> Any:
    seen = iter([False])  # only the root is opened
    structure: Any = jax.tree.structure(tree, is_leaf=lambda _: next(seen, True))
    return structure.node_data()[1]


def _text(value: Any) -> str:
    if isinstance(value, frozenset):
        return "{" + ", ".join(sorted(map(_text, value))) + "}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _flat(data: Any) -> Iterator[Any]:
    if isinstance(data, tuple | list):
        for each in data:
            yield from _flat(each)
    else:
        yield data


def _field_text(field: Any) -> str:
    if isinstance(field, bool | int | float | str):
        return repr(field)
    return str(getattr(field, "__name__", "")) if callable(field) else ""


def _field_text_tells_all(field: Any) -> bool:
    """None and a library's markers have no text, but nearly every class has one of them."""
    if field is None or isinstance(field, bool | int | float | str):
        return True
    if callable(field):
        return bool(_field_text(field)) and _name_tells_all(field)
    is_bare = type(field).__basicsize__ <= _Empty.__basicsize__ and not _attributes(field)
    return is_bare and library_name(type(field)) is not None and type(field) is not object


class _Empty:
    """An instance of a class that is larger than this one holds more than attributes."""


def _name_tells_all(fn: Any) -> bool:
    if library_name(fn):
        return True
    is_named = isinstance(fn, type | types.FunctionType) and "<" not in fn.__qualname__
    return is_named and not getattr(fn, "__closure__", None)


def _text_tells_all(value: Any, depth: int = 0) -> bool:
    """Whether all that a value holds shows in its text."""
    text = _text(value)
    if isinstance(value, _SCALARS):
        return True
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__ in text and _name_tells_all(value)
    if isinstance(value, Mapping):
        parts = [*value.keys(), *value.values()]
    elif isinstance(value, tuple | list | frozenset):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    else:
        parts = list(_attributes(value).values())
        if not parts:
            return type(value).__repr__ is not object.__repr__ and not hasattr(value, "shape")

    def shows(part: Any) -> bool:
        return re.search(rf"(?<![\w.]){re.escape(_text(part))}(?![\w.])", text) is not None

    return depth < 20 and all(shows(x) and _text_tells_all(x, depth + 1) for x in parts)


def _attributes(value: Any) -> dict[str, Any]:
    slots = (x for kind in type(value).__mro__ for x in getattr(kind, "__slots__", ()))
    held = {x: getattr(value, x) for x in slots if hasattr(value, x) and not x.startswith("__")}
    return {**held, **getattr(value, "__dict__", {})}
