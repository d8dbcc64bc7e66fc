"""Why a function was compiled again: which argument changed, and how."""

import reprlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding
from jax.tree_util import PyTreeDef

from tracer.jit.arguments import Argument, place_of

WARN_AT = 5  # compilations. A first step and a last, shorter batch each cost one.
_REMEMBERED = 64
_MOST_NAMED = 3  # changes in one explanation
_NOT_THE_ARGUMENTS = (
    "no argument changed, so a JAX setting, the mesh or the default device did, "
    "or JAX's caches were cleared"
)
_REPAIRS = {
    "shape": "Pad to a few fixed sizes.",
    "dtype": "Cast it before the call.",
    "weak type": "Give it a dtype from the start, as in jnp.float32(0).",
    "sharding": "Place it with jax.device_put before the first call.",
    "device": "Place it with jax.device_put before the first call.",
    "static value": "Pass it as an array, or let it take fewer values.",
    "tree": "Keep its structure and its static fields the same from call to call.",
}

_short = reprlib.Repr()
_short.maxother = _short.maxstring = 80


class RecompilationWarning(UserWarning):
    """A function keeps being compiled again. It comes once for each function."""


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    sharding: Sharding | None


class _Static(NamedTuple):
    type: type  # 1, 1.0 and True are equal, but JAX tells them apart
    value: Any


class _Tree(NamedTuple):
    structure: PyTreeDef
    leaves: dict[str, _Leaf]


class _Change(NamedTuple):
    kind: str
    text: str


# By position or keyword, an argument's name and all that its compilation depends on.
Signature = dict[int | str, tuple[str, _Static | _Tree]]


class History:
    """The calls for which one function was compiled."""

    def __init__(self) -> None:
        self.entries = 0  # in JAX's dispatch cache, as last seen. A call that adds none is no news.
        self.traced = False
        self.compilations = 0
        self.reasons: deque[str] = deque(maxlen=_REMEMBERED)
        self._signatures: deque[Signature] = deque(maxlen=_REMEMBERED)
        self._outdated: list[Signature] = []
        self._warned = False

    def note_new_jit(self) -> None:
        """Each earlier call will compile once more, through no fault of the user's."""
        self._outdated = list(self._signatures)

    def note_trace(self) -> None:
        """Some calls never reach the dispatch cache, such as those with ordered effects."""
        self.entries, self.traced = -1, True

    def note_call(self, function: str, arguments: Sequence[Argument], entries: int) -> str | None:
        """Returns a warning, once, if the function keeps being compiled."""
        signature, traced = _signature(arguments), self.traced
        self.entries, self.traced = entries, False
        others = [each for each in self._outdated if any(_changes(each, signature))]
        if traced and len(others) < len(self._outdated):
            self._outdated = others
            return None
        changes = self._fewest_changes(signature)
        if changes == [] and not traced:
            return None  # such as a NumPy array in place of a JAX one
        self._signatures.appendleft(signature)
        self.compilations += 1
        if changes is None:
            return None
        self.reasons.append(_in_words(changes))
        if self.compilations < WARN_AT or self._warned:
            return None
        self._warned = True
        repair = f" {_REPAIRS[changes[0].kind]}" if changes else ""
        return (
            f"{function} has been compiled {self.compilations} times. "
            f"This time, {_in_words(changes)}.{repair}"
        )

    def foresee(self, arguments: Sequence[Argument]) -> str | None:
        """Why a call with these arguments would compile again, if it would."""
        changes = self._fewest_changes(_signature(arguments)) if self._signatures else None
        return _in_words(changes) if changes else None

    def forget(self) -> None:
        self._signatures.clear()
        self._outdated.clear()
        self.reasons.clear()
        self.compilations = 0

    def _fewest_changes(self, signature: Signature) -> list[_Change] | None:
        """From the earlier call that is most alike; among equals, the latest."""
        found = ([*_changes(each, signature)] for each in list(self._signatures))
        return min(found, key=len, default=None)


def _signature(arguments: Sequence[Argument]) -> Signature:
    return {
        each.key: (
            each.name,
            _Static(type(each.value), each.value) if each.is_static else _tree(each.value),
        )
        for each in arguments
    }


def _tree(value: Any) -> _Tree:
    leaves, structure = jax.tree.flatten_with_path(value)
    described = {}
    for path, leaf in leaves:
        kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        facts: Any = (getattr(kind, each, None) for each in ("shape", "dtype", "weak_type"))
        described[jax.tree_util.keystr(path)] = _Leaf._make((*facts, place_of(leaf)))
    return _Tree(structure, described)


def _changes(before: Signature, after: Signature) -> Iterator[_Change]:
    if before.keys() != after.keys():
        was, now = (
            ", ".join(name + "=" * isinstance(key, str) for key, (name, _) in each.items())
            for each in (before, after)
        )
        yield _Change("tree", f"the tree of arguments changed from ({was}) to ({now})")
    for key, (name, new) in after.items():
        old = before.get(key, (name, new))[1]
        if isinstance(old, _Tree) and isinstance(new, _Tree):
            yield from _tree_changes(name, old, new)
        elif isinstance(old, _Static) and isinstance(new, _Static) and _differ(old, new):
            yield _change(name, "static value", _short.repr(old.value), _short.repr(new.value))


def _tree_changes(name: str, before: _Tree, after: _Tree) -> Iterator[_Change]:
    if _differ(before.structure, after.structure):
        yield _Change("tree", f"the tree of {name} {_regrowth(name, before, after)}")
    for path, new in after.leaves.items():
        if (old := before.leaves.get(path, new)) == new:
            continue
        if old.shape != new.shape:
            yield _change(name + path, "shape", old.shape, new.shape)
        if old.dtype != new.dtype:
            yield _change(name + path, "dtype", old.dtype, new.dtype)
        if old.weak_type != new.weak_type:
            yield _change(name + path, "weak type", old.weak_type, new.weak_type)
        if old.sharding != new.sharding:
            on_mesh = any(isinstance(each.sharding, NamedSharding) for each in (old, new))
            places = _place(old.sharding), _place(new.sharding)
            yield _change(name + path, "sharding" if on_mesh else "device", *places)


def _differ(old: Any, new: Any) -> bool:
    """Comparing static data runs the user's code, on pairs that JAX never had to compare."""
    try:
        return bool(old != new)
    except Exception:
        return True


def _change(name: str, kind: str, old: Any, new: Any) -> _Change:
    if str(old) == str(new):
        return _Change(kind, f"the {kind} of {name} is another {new}, which compares unequal")
    return _Change(kind, f"the {kind} of {name} changed from {old} to {new}")


def _regrowth(name: str, before: _Tree, after: _Tree) -> str:
    for verb, one, other in (("gained", after, before), ("lost", before, after)):
        if extra := [name + path for path in one.leaves if path and path not in other.leaves]:
            return f"{verb} {_some(extra, ', ')}"
    old, new = before.structure, after.structure
    while not _differ(old.node_data(), new.node_data()):
        pairs = zip(old.children(), new.children(), strict=False)
        if (unequal := next(((a, b) for a, b in pairs if _differ(a, b)), None)) is None:
            break
        old, new = unequal
    return f"changed from {_node(old)} to {_node(new)}"


def _node(structure: PyTreeDef) -> str:
    if (data := structure.node_data()) is None:
        return "an array"
    kind, static = data
    if kind is type(None):
        return "None"
    if static is None:
        return f"a {kind.__name__}"
    return f"a {kind.__name__} with the static {_short.repr(static)}"


def _place(sharding: Sharding | None) -> str:
    if sharding is None:
        return "uncommitted"
    memory = "" if sharding.memory_kind in (None, "device") else f" in {sharding.memory_kind}"
    if isinstance(sharding, NamedSharding):
        explicit = " with Explicit axes" * bool(sharding.mesh.explicit_axes)
        return f"{sharding.spec} on {dict(sharding.mesh.shape)}{explicit}{memory}"
    return _some(sorted(map(str, sharding.device_set)), ", ") + memory


def _in_words(changes: Sequence[_Change]) -> str:
    return _some([each.text for each in changes], "; ") or _NOT_THE_ARGUMENTS


def _some(items: Sequence[str], separator: str) -> str:
    rest = [f"and {len(items) - _MOST_NAMED} more"] * (len(items) > _MOST_NAMED)
    return separator.join([*items[:_MOST_NAMED], *rest])
