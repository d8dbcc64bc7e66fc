"""A digest of a Python value that equal values share, in any process, and no other value does.

It is made from what a value holds and never from its `repr`, `hash` or `==`, which may leave things
out. A library's functions and classes go by their names. The user's own go by their code, and by
all that the code refers to. What cannot be looked into is equal only to itself.

Digests are stored in artifacts, so a change to them is a change of format.
"""

import ast
import collections
import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import types
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from tracer.artifacts.names import (
    global_name,
    is_extension_type,
    is_library,
    is_library_file,
    library_name,
)
from tracer.ir import compat
from tracer.jit.decorator import Compiled

_LITERALS = (type(None), bool, float, complex, str, bytes, range, type(...), type(NotImplemented))
_JITTED = type(compat.jit(abs))
_CACHED_HASHES = ("_hash", "_hash_", "_cached_hash")  # a string's hash differs between processes
_METADATA = ("__module__", "__doc__", "__annotations__", "__type_params__", "__weakref__")

# What `abc`, `typing` and `namedtuple` put in a class.
_BOOKKEEPING = ("_abc_impl", "_is_protocol", "_asdict", "_field_defaults", "_make", "_replace")
_TUPLE_FIELD = type(collections.namedtuple("Single", "field").field)  # type: ignore[attr-defined]

_PROCESS = uuid.uuid4().hex
_KEPT_ALIVE: dict[int, Any] = {}  # so that no other object is given the id of one of these


def fingerprint(value: Any, by_source: bool = False, keep: bool = False) -> str:
    """The digest of `value` as it is now.

    Args:
      by_source: know functions by their source. Bytecode is surer, but each Python has its own.
      keep: the digest will be stored, so whatever it knows by identity must stay alive.
    """
    walk = _Walk(by_source, keep)
    try:
        return walk.digest(value)
    except RecursionError:
        return _hashed(walk.identity(value))


def _hashed(parts: Iterable[Any]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:32]


class _Walk:
    def __init__(self, by_source: bool, keep: bool) -> None:
        self._by_source, self._keep = by_source, keep
        self._seen: dict[int, tuple[Any, str]] = {}  # holding the value keeps its id unique
        self._depth = 0

    def digest(self, value: Any) -> str:
        if type(value) is int:
            return hex(value)
        if type(value) in _LITERALS:
            return _hashed([value])
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"cycle to depth {self._depth}"
            self._depth += 1
            self._seen[id(value)] = value, _hashed(self._parts(value))
            self._depth -= 1
        return self._seen[id(value)][1]

    def identity(self, value: Any) -> list[Any]:
        if self._keep:
            _KEPT_ALIVE[id(value)] = value
        return ["identity", _PROCESS, id(value)]

    def _each(self, *values: Any) -> list[str]:
        return [self.digest(each) for each in values]

    def _entries(self, mapping: Any) -> list[Any]:
        """In an order that does not depend on how the mapping was filled."""
        keyed = sorted(((self.digest(key), key) for key in mapping), key=lambda pair: pair[0])
        return [(digest, self.digest(mapping[key])) for digest, key in keyed]

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (tuple, list):
            return [kind.__name__, *self._each(*value)]
        if isinstance(value, set | frozenset):
            return [self.digest(kind), sorted(self._each(*value)), self._attributes(value)]
        if kind in (dict, types.MappingProxyType):
            # In their own order, which a function that loops over them depends on.
            return [kind.__name__, [tuple(self._each(*entry)) for entry in value.items()]]
        if isinstance(value, np.dtype):
            return ["dtype", str(value)]
        if isinstance(value, jax.core.Tracer):
            return self.identity(value)
        if kind is np.ndarray or isinstance(value, np.generic | jax.Array):
            return self._array(value)
        if isinstance(value, enum.Enum):
            return ["enum", value.name, *self._each(kind, value.value), self._attributes(value)]
        if isinstance(value, PyTreeDef):
            return ["tree", *self._each(value.node_data(), value.children())]
        if isinstance(value, jax.Device):
            return ["device", value.platform, value.id]
        if isinstance(value, types.ModuleType):
            return ["module", value.__name__]
        if callable(value) and (name := library_name(value)):
            return ["library", name]
        if callable(value) or isinstance(value, staticmethod | classmethod | property):
            return self._callable(value)
        return self._object(value)

    def _array(self, value: Any) -> list[Any]:
        kind = "jax" if isinstance(value, jax.Array) else type(value).__name__
        header = [kind, str(value.dtype), value.shape, getattr(value, "weak_type", False)]
        if value.dtype == object:
            return [header, self.digest(value.tolist())]
        if kind == "jax" and (value.is_deleted() or not value.is_fully_addressable):
            return self.identity(value)
        if kind == "jax" and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.core.eval_context():
                value = jax.random.key_data(value)
        return [header, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()]

    def _callable(self, value: Any) -> list[Any]:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return ["method", *self._each(value.__func__, value.__self__)]
        if isinstance(value, Compiled):
            return ["compiled", *self._each(value.fn, value.options.numerics)]
        if isinstance(value, (_JITTED, staticmethod, classmethod)):
            return [type(value).__name__, self.digest(value.__wrapped__)]  # type: ignore[union-attr]
        if isinstance(value, property):
            return ["property", self.digest(value.fget)]
        return self._object(value)

    def _class(self, kind: type) -> list[Any]:
        """Its module is left out: a script's `__main__` is another process's `train`."""
        body = {name: each for name, each in vars(kind).items() if _is_written_out(name, each)}
        members = getattr(kind, "__members__", {}) if issubclass(kind, enum.Enum) else {}
        body.update({name: each.value for name, each in members.items()})
        return ["class", kind.__name__, self._entries(body), self.digest(kind.__bases__)]

    def _function(self, fn: types.FunctionType) -> list[Any]:
        code = fn.__code__
        cells = [_contents(each) for each in fn.__closure__ or ()]
        held = self._each(fn.__defaults__, fn.__kwdefaults__, cells)
        source = _source(code) if self._by_source else None
        parts = ["function", source or self._bytecode(code), held]
        if is_library_file(code.co_filename):
            return [*parts, fn.__globals__.get("__name__")]
        names = set(_names_in(code))
        used = {name: fn.__globals__[name] for name in names if name in fn.__globals__}
        attributes = {name: each for name, each in vars(fn).items() if not name.startswith("__")}
        reached = self._reached([*used.values(), *(x for cell in cells for x in cell)], names)
        return [*parts, self._entries(used), self._entries(attributes), self._entries(reached)]

    def _reached(self, values: list[Any], names: set[str]) -> dict[str, Any]:
        """What code with these names may read from the user's own modules among `values`."""
        reached: dict[str, Any] = {}
        while values:
            module = values.pop()
            if isinstance(module, types.ModuleType) and not is_library(module):
                for name in names & vars(module).keys():
                    if (path := f"{module.__name__}.{name}") not in reached:
                        reached[path] = vars(module)[name]
                        values.append(reached[path])
        return reached

    def _bytecode(self, code: types.CodeType) -> list[Any]:
        constants = [
            self._bytecode(each) if isinstance(each, types.CodeType) else self.digest(each)
            for each in code.co_consts
        ]
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        names = code.co_names, code.co_varnames, code.co_freevars
        return [code.co_code, code.co_exceptiontable, constants, counts, names]

    def _object(self, value: Any) -> list[Any]:
        """As `copy` and `pickle` take it apart. Nothing is pickled."""
        kind, attributes = type(value), self._attributes(value)
        is_users = library_name(kind) is None
        is_plain = is_users and all(_is_plain_class(each) for each in kind.__mro__[:-1])
        is_bare = kind.__eq__ is object.__eq__ and not attributes and not callable(value)
        if kind is object or (is_plain and is_bare):  # a sentinel: only its identity says anything
            name = global_name(value)
            return ["sentinel", name, self.digest(kind)] if name else self.identity(value)
        if is_plain:
            return ["object", self.digest(kind), attributes]
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return self.identity(value)
        if isinstance(reduced, str):
            owner = getattr(value, "__module__", None)
            return ["named", reduced, *self._each(kind, owner), attributes]
        maker, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        if isinstance(state, dict):
            state = _without_caches(kind, state)
            state = dict(sorted(state.items(), key=lambda entry: self.digest(entry[0])))
        contents = list(items or ()), list(entries or ())
        return ["object", *self._each(kind, maker, arguments, state, contents), attributes]

    def _attributes(self, value: Any) -> list[Any]:
        """Past any `__getstate__`, which may leave some out."""
        kind = type(value)
        if library_name(kind) and not hasattr(value, "__wrapped__"):
            return []  # the library's own `__reduce__` knows best what is state
        found = dict(getattr(value, "__dict__", {}))
        for base in kind.__mro__:
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    found[name] = getattr(value, name)
        if isinstance(value, enum.Enum):
            found = {name: each for name, each in found.items() if not name.startswith("_")}
        found = {name: each for name, each in found.items() if name not in _METADATA}
        return self._entries(_without_caches(kind, found))


def _without_caches(kind: type, state: dict[Any, Any]) -> dict[Any, Any]:
    return {name: each for name, each in state.items() if not _is_cache(kind, name, each)}


def _is_cache(kind: type, name: Any, value: Any) -> bool:
    """Whether an attribute may differ between two instances that are the same."""
    if not isinstance(name, str):
        return False
    if name in _CACHED_HASHES and isinstance(value, int | None):
        return True
    if not (name.startswith("_") and dataclasses.is_dataclass(kind)):
        return False
    # What a library's base class keeps beside the fields, such as a flax module's serial number.
    libraries = {_package(each) for each in kind.__mro__[:-1] if library_name(each)}
    is_field = name in kind.__dataclass_fields__
    return not is_field and _package(type(value)) in libraries - {"builtins"}


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_plain_class(kind: type) -> bool:
    """Whether it is written in Python, so that all of an instance's state is in attributes."""
    if is_extension_type(kind):
        return False
    return library_name(kind) is None or "__new__" not in vars(kind)


def _is_written_out(name: str, member: Any) -> bool:
    """Whether the author of a class put this in it, rather than Python or a decorator."""
    is_slot = isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)
    if is_slot or isinstance(member, _TUPLE_FIELD) or name in _BOOKKEEPING:
        return False
    if name == "__call__" or not (name.startswith("_") and name.endswith("_")):
        return True
    fn = inspect.unwrap(getattr(member, "__func__", member)) if callable(member) else None
    if not isinstance(fn, types.FunctionType):
        return False
    by_dataclass = fn.__code__.co_qualname.startswith("__create_fn__")
    by_named_tuple = fn.__globals__.get("__name__", "").startswith("namedtuple_")
    return not (by_dataclass or by_named_tuple or is_library_file(fn.__code__.co_filename))


def _contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # its variable has no value yet
        return ()


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


@functools.lru_cache(maxsize=256)
def _definitions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    nodes = ast.walk(ast.parse(text))
    return [each for each in nodes if isinstance(each, ast.FunctionDef | ast.Lambda)]


def _source(code: types.CodeType) -> str | None:
    """The text of the smallest definition that holds all its instructions."""
    try:
        text = "".join(inspect.findsource(code)[0])
        definitions = _definitions(text)
    except (OSError, SyntaxError):
        return None
    spans = [x for x in code.co_positions() if None not in x and x[2:] != (0, 0)]

    def holds_code(node: Any) -> bool:
        body = node.body if isinstance(node, ast.Lambda) else node
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        inside = all(start <= (x[0], x[2]) and (x[1], x[3]) <= end for x in spans)
        return inside and getattr(node, "name", "<lambda>") == code.co_name

    found = [each for each in definitions if spans and holds_code(each)]
    return ast.get_source_segment(text, found[-1]) if found else None
