"""Pytrees described as JSON, so that an artifact needs none of the classes that it was made with.

A description is "array", None, or a dict of the node's `kind` ("tuple", "list", "dict" or
"record"), its `keys` and its `children`. Any class but the built-in ones is named in `type`,
and an argument's has what statics.py records of its static fields.
"""

import ast
import collections
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, PyTreeDef

from tracer.artifacts import statics

MAX_DEPTH = 100

Description = Any


def describe(tree: Any, known: dict[PyTreeDef, int], is_result: bool, depth: int = 0) -> Any:
    """A result that has the structure of an argument shares its `id`, by way of `known`."""
    if depth > MAX_DEPTH:
        raise ValueError(f"Only trees of at most {MAX_DEPTH} levels can be exported.")
    if tree is None or (opened := _open(tree)) is None:
        return None if tree is None else "array"
    kind, children = opened
    node: dict[str, Any] = {
        "kind": kind,
        "keys": [_literal(key) for key in children],
        "children": [describe(each, known, is_result, depth + 1) for each in children.values()],
    }
    if type(tree) not in (tuple, list, dict):
        node["type"] = [type(tree).__module__, type(tree).__name__]
        structure = jax.tree.structure(tree)
        node["id"] = known.get(structure) if is_result else known.setdefault(structure, len(known))
        if not is_result:
            node.update(statics.of_fields(tree))
    return node


def take_apart(node: Description, tree: Any, path: str, given: dict[int, Any]) -> Iterator[Any]:
    """Paths and leaves, in the exported order. `given` gains the subtrees that have an id.

    Any container will do that has the same keys, or a plain sequence for a record.
    """
    opened = None if tree is None else _open(tree)
    if not isinstance(node, dict):
        if node and (tree is None or opened):
            raise TypeError(f"{path} was exported as an array, not as {type(tree).__name__}.")
        if not node and tree is not None:
            raise TypeError(f"{path} was exported as None, not as {type(tree).__name__}.")
        yield from [(path, tree)] if node else ()
        return
    keys = _keys(tuple(node["keys"]))
    children = opened[1] if opened else {}
    if node["kind"] == "record" and type(tree) in (tuple, list) and len(tree) == len(keys):
        children = dict(zip(keys, tree, strict=True))
    if children.keys() != set(keys) or not (opened or tree is None):
        found = f"has {list(children)}" if opened else f"is {type(tree).__name__}"
        raise TypeError(f"{path} was exported with the entries {list(keys)}, but it {found}.")
    if "type" in node and tree is not None and type(tree) not in (tuple, list, dict):
        _check_class(node, tree, path)
        if isinstance(tree, collections.OrderedDict) and tuple(children) != keys:
            raise TypeError(f"{path} was exported in the order {list(keys)}, not {list(tree)}.")
    if node.get("id") is not None:
        given.setdefault(node["id"], tree)
    for key, child in zip(keys, node["children"], strict=True):
        step = f".{key}" if node["kind"] == "record" else f"[{key!r}]"
        yield from take_apart(child, children[key], path + step, given)


def build(node: Description, leaves: Iterator[Any], given: Mapping[int, Any]) -> Any:
    """The tree with these leaves: of the caller's own classes, where it has given a like one."""
    if not isinstance(node, dict):
        return next(leaves) if node else None
    if node.get("id") in given:
        structure: Any = jax.tree.structure(given[node["id"]])
        positions = take_apart(node, structure.unflatten(range(structure.num_leaves)), "", {})
        placed = {at: next(leaves) for _, at in positions}
        return structure.unflatten(placed[at] for at in sorted(placed))
    keys = _keys(tuple(node["keys"]))
    children = [build(each, leaves, given) for each in node["children"]]
    if node["kind"] == "record":
        return tuple.__new__(_record_type(node["type"][0], node["type"][1], keys), children)
    if node["kind"] == "dict":
        return dict(zip(keys, children, strict=True))
    return children if node["kind"] == "list" else tuple(children)


def _open(tree: Any) -> tuple[str, dict[Any, Any]] | None:
    """A node's kind, and its children by key. None for a leaf."""
    seen = iter([False])  # only the root is opened, even if a child is the same object
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda _: next(seen, True))
    if pairs and not pairs[0][0]:
        return None
    keys = [key for (key,), _ in pairs]
    children = [child for _, child in pairs]
    if all(isinstance(key, DictKey) for key in keys) and (keys or isinstance(tree, Mapping)):
        return "dict", {key.key: child for key, child in zip(keys, children, strict=True)}
    if all(isinstance(key, GetAttrKey) for key in keys) and type(tree) not in (tuple, list):
        return "record", {key.name: child for key, child in zip(keys, children, strict=True)}
    return "list" if isinstance(tree, list) else "tuple", dict(enumerate(children))


def _check_class(node: Description, tree: Any, path: str) -> None:
    """To JAX the class of a node is static too."""
    exported, given = node["type"][1], type(tree).__name__
    if given != exported and "digests" not in node:
        statics.warn_unchecked(f"{path} was exported in format 1 as a {exported}, not a {given}")
    elif given != exported:
        raise TypeError(
            f"{path} was exported as a {exported}, not a {given}. "
            "To run it as that, pass a dict of its entries."
        )
    if isinstance(tree, tuple) and _is_named_tuple(tree):
        return  # it has no static fields, and may be our stand-in for a class that has
    if "static" in node:
        statics.check_fields(path, node, tree)


def _is_named_tuple(tree: tuple[Any, ...]) -> bool:
    """One that is registered by hand may have static data."""
    structure: Any = jax.tree.structure(tree)
    return hasattr(tree, "_fields") and structure.node_data()[1] in (None, type(tree))


def _literal(key: Any) -> str:
    text = repr(str.__str__(key) if isinstance(key, str) else key)
    try:
        if ast.literal_eval(text) == key:
            return text
    except (ValueError, SyntaxError):
        pass
    raise TypeError(f"The key {key!r} cannot be exported: use strings, numbers or tuples of them.")


@functools.lru_cache(maxsize=4096)
def _keys(literals: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple(map(ast.literal_eval, literals))


def _record_type(module: str, name: str, fields: tuple[str, ...]) -> type:
    """The named tuple itself if its module is loaded. A file never makes us import one."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    return found if is_tuple and getattr(found, "_fields", 0) == fields else _stand_in(name, fields)  # type: ignore[return-value]


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    if all(each.isidentifier() and not each.startswith("_") for each in (name, *fields)):
        return collections.namedtuple(name, fields, rename=True)
    return tuple
