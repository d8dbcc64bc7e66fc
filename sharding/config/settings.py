"""From what people write, in code, TOML or a flag, to the values of an `SpmdConfig`.

Each parser raises a ValueError, to which the caller adds where the text came from.
"""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from sharding.layouts import Layout
from sharding.strategies import Strategy
from sharding.topology import LINK_KINDS, Link, Topology

MeshSetting = Mesh | AbstractMesh | tuple[tuple[str, int], ...]
Preferences = tuple[tuple[str | None, tuple[Strategy, ...]], ...]  # by site; None for all others

REST = -1  # as the size of a mesh axis: all the devices that the others leave
MAX_DEVICES = 2**20
MAX_AXES = 32
MAX_NESTING = 8
MAX_TEXT_LENGTH = 10_000  # of one regex, shape or layout

_WHOLE = ("", "-", "_", "none", "null")
_SIZE = r"\s*+(?:\d++|\*|None)\s*+"
_SHAPE = re.compile(rf"{_SIZE}(?:x{_SIZE})+|[(\[]{_SIZE}(?:,{_SIZE})*,?\s*[)\]]")


@dataclass(frozen=True)
class PartitionRule:
    selects: str | tuple[int | None, ...]  # a regex on the path, or a shape
    layout: Layout
    origin: str = field(default="", compare=False)
    from_flags: bool = False

    @property
    def axes(self) -> list[str]:
        return [axis for axes in self.layout for axis in axes]

    def matches(self, path: str, shape: tuple[int, ...]) -> bool:
        if isinstance(self.selects, str):
            return len(self.layout) <= len(shape) and bool(re.search(self.selects, path))
        pairs = zip(self.selects, shape, strict=False)
        return len(shape) == len(self.selects) and all(a in (None, b) for a, b in pairs)


def unknown(kind: str, name: Any, known: Iterable[str]) -> ValueError:
    known = list(known)
    near = difflib.get_close_matches(str(name)[:200], known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"unknown {kind} {name!r}.{hint} There are: {', '.join(known)}.")


def check_nesting(given: Any, depth: int = 0) -> None:
    """An error quotes the value at fault, which it cannot do for a very deep one."""
    if depth > MAX_NESTING:
        raise ValueError(f"lists and tables may be nested at most {MAX_NESTING} deep.")
    if isinstance(given, Mapping):
        given = list(given.values())
    if isinstance(given, list | tuple):
        for each in given:
            check_nesting(each, depth + 1)


def parse_mesh(given: Any) -> MeshSetting:
    if isinstance(given, Mesh | AbstractMesh):
        return given
    axes: list[tuple[str, int]] = []
    pairs = _pairs(given, ",", "data=2,model=4")
    if len(pairs) > MAX_AXES:
        raise ValueError(f"a mesh may have at most {MAX_AXES} axes, not {len(pairs)}.")
    for name, size in pairs:
        if not (isinstance(name, str) and name.isidentifier()) or name in dict(axes):
            raise ValueError(f"each axis needs a plain name of its own, not {name!r}.")
        if name.lower() in _WHOLE:
            raise ValueError(f"no axis can be named {name!r}, which in a layout means no axis.")
        if not re.fullmatch(r"[1-9][0-9]{0,8}|-1", str(size)):
            raise ValueError(
                f"the size of {name!r} must be a positive integer or -1, not {size!r}."
            )
        axes.append((name, int(size)))
    if not axes or [size for _, size in axes].count(REST) > 1:
        raise ValueError("a mesh needs at least one axis, and at most one of size -1.")
    if math.prod(size for _, size in axes if size != REST) > MAX_DEVICES:
        raise ValueError(f"a mesh may have at most {MAX_DEVICES} devices.")
    return tuple(axes)


def parse_partition(given: Any) -> tuple[PartitionRule, ...]:
    rules = []
    for key, layout in _pairs(given, ";", "embed/table=model,None"):
        rule = PartitionRule(_selector(key), _layout(layout))
        if len(set(rule.axes)) < len(rule.axes):
            raise ValueError(f"the layout for {key!r} names a mesh axis twice.")
        if not isinstance(rule.selects, str) and len(rule.layout) > len(rule.selects):
            raise ValueError(f"the layout for {key!r} has more dimensions than that shape.")
        rules.append(rule)
    return tuple(rules)


def parse_preferences(given: Any) -> Preferences:
    if isinstance(given, str):
        parts = (each.rpartition("=") for each in given.split(";") if each.strip())
        given = {site.strip() or "*": names for site, _, names in parts}
    by_site = given if isinstance(given, Mapping) else {"*": given}
    found = [
        (None if site in ("*", "default") else _regex(site), _strategies(names))
        for site, names in by_site.items()
    ]
    return tuple(sorted(found, key=lambda each: each[0] is None))


def parse_topology(given: Any) -> Topology:
    if not isinstance(given, Mapping):
        raise ValueError(f"expected a table of links and a memory_budget, not {given!r}.")
    shared = {key: each for key, each in given.items() if key in vars(Link())}
    default, budget, links = _link(shared, Link()), Topology.memory_budget, []
    for key, each in given.items():
        if key in shared:
            continue
        if key == "memory_budget":
            budget = _positive(key, each, "bytes")
        elif isinstance(each, Mapping):
            links.append((key, _link(each, default)))
        elif str(each).lower() in LINK_KINDS:
            links.append((key, _link({"kind": each}, default)))
        elif isinstance(each, str):
            raise unknown(f"kind of link for {key}:", each, LINK_KINDS)
        else:
            raise unknown("key", key, [*vars(default), "memory_budget"])
    return Topology(tuple(links), default, budget)


def parse_count(given: Any) -> int:
    if type(given) is not int or not 0 < given <= 1024:
        raise ValueError(f"expected an integer from 1 to 1024, not {given!r}.")
    return given


def _pairs(given: Any, separator: str, example: str) -> list[tuple[Any, Any]]:
    if isinstance(given, str):
        given = [each for each in given.split(separator) if each.strip()]
    if isinstance(given, Mapping):
        return list(given.items())
    pairs = []
    for each in given if isinstance(given, list | tuple) else [given]:
        pair = [part.strip() for part in each.rsplit("=", 1)] if isinstance(each, str) else each
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(f"expected pairs such as {example}, not {each!r}.")
        pairs.append((pair[0], pair[1]))
    return pairs


def _check_length(text: Any) -> None:
    if isinstance(text, str) and len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"{text[:40]!r}... is too long: at most {MAX_TEXT_LENGTH} characters.")


def _regex(text: Any) -> str:
    text = getattr(text, "pattern", text)
    _check_length(text)
    if isinstance(text, str) and re.search(r"(?<![?<\\])=", text):  # not a lookaround, or escaped
        raise ValueError(
            f"{text!r} looks like several rules in one. Repeat the flag, or put ';' between them."
        )
    try:
        re.compile(text)
    except (re.error, TypeError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}.") from None
    except RecursionError:
        raise ValueError(f"the regular expression {text!r} is nested too deeply.") from None
    return text


def _selector(key: Any) -> str | tuple[int | None, ...]:
    _check_length(key)
    if isinstance(key, str) and _SHAPE.fullmatch(key):
        return tuple(
            int(each) if each.isdigit() else None for each in re.findall(r"\d+|\*|None", key)
        )
    if isinstance(key, tuple | list) and all(isinstance(each, int | None) for each in key):
        return tuple(key)
    return _regex(key)


def _layout(given: Any) -> Layout:
    if isinstance(given, str):
        _check_length(given)
        bare = re.sub(r"""['"\s]""", "", given)
        bare = re.sub(r"^(?:P|PartitionSpec)?[(\[](.*)[)\]]$", r"\1", bare)
        joined = re.sub(r"\(([^()]*?),?\)", lambda group: group[1].replace(",", "+"), bare)
        given = joined.split(",")
    if not isinstance(given, list | tuple | jax.P | None):
        raise ValueError(f"a layout is a PartitionSpec, a list or text, not {given!r}.")
    layout = []
    for entry in given or ():
        axes = entry.split("+") if isinstance(entry, str) else () if entry is None else entry
        if not (isinstance(axes, list | tuple) and all(isinstance(each, str) for each in axes)):
            raise ValueError(f"a layout names mesh axes, which {entry!r} is not.")
        layout.append(tuple(each.strip() for each in axes if each.strip().lower() not in _WHOLE))
    while layout and not layout[-1]:
        layout.pop()
    return tuple(layout)


def _strategies(given: Any) -> tuple[Strategy, ...]:
    names = [each for each in given.split(",") if each.strip()] if isinstance(given, str) else given
    if not isinstance(names, list | tuple):
        raise ValueError(f"expected a strategy or a list of them, not {given!r}.")
    spellings = {each.replace("_", ""): each for each in Strategy}
    found = []
    for name in names:
        if (plain := re.sub(r"[\s_-]", "", str(name)).lower()) not in spellings:
            raise unknown("strategy", name, map(str, Strategy))
        found.append(Strategy(spellings[plain]))
    return tuple(found)


def _link(given: Mapping[str, Any], default: Link) -> Link:
    known = [each.name for each in fields(Link)]
    if strays := [key for key in given if key not in known]:
        raise unknown("key", strays[0], known)
    kind = str(given.get("kind", default.kind)).lower()
    if kind not in LINK_KINDS:
        raise unknown("kind of link", kind, LINK_KINDS)
    units = {"bandwidth": "bytes per second", "latency": "seconds"}
    numbers = {key: _positive(key, given[key], units[key]) for key in given.keys() & units}
    return replace(default, kind=kind, **numbers)


def _positive(key: str, given: Any, unit: str) -> float:
    is_number = isinstance(given, int | float) and not isinstance(given, bool)
    may_be_zero = key == "latency"
    if not (is_number and (given > 0 or (given == 0 and may_be_zero))):
        raise ValueError(f"{key} must be a positive number of {unit}, not {given!r}.")
    try:
        return float(given)
    except OverflowError:
        raise ValueError(f"{key} is too large a number of {unit}. For no limit, use inf.") from None
