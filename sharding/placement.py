"""Finding the mesh, and putting a call's arguments where the partition rules say."""

import atexit
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from sharding.config import SpmdConfig, View
from sharding.config.settings import REST, PartitionRule
from sharding.layouts import Layout, evenly, format_layout, to_spec
from sharding.meshes import new_mesh

AnyMesh = Mesh | AbstractMesh
Named = Sequence[tuple[str, Any]]  # leaves, each with its path

_complaints: dict[PartitionRule, str | None] = {}  # about rules from flags; None once one applied


def mesh_for(
    config: SpmdConfig, shardings: Iterable[Any], allow_abstract_mesh: bool
) -> AnyMesh | None:
    """The config's mesh, or else that of `shardings`. An abstract mesh needs no devices."""
    view = View(config)
    found = (each.mesh for each in shardings if isinstance(each, NamedSharding))
    if isinstance(view.mesh, tuple):
        built = _build(view.mesh, view.origin("mesh"), allow_abstract_mesh)
        # Sizes say nothing of axis types or the devices' order, so the program's own mesh may.
        alike = (x for x in found if isinstance(x, Mesh) and x.shape_tuple == built.shape_tuple)
        return next(alike, built)
    if isinstance(view.mesh, AbstractMesh) and not allow_abstract_mesh:
        return _build(
            tuple(view.mesh.shape.items()), view.origin("mesh"), False, view.mesh.axis_types
        )
    mesh = view.mesh or next((each for each in found if not each.empty), None)
    if mesh is not None:
        view.check_axes(mesh.axis_names)
    elif own := [rule for rule in view.partition if not rule.from_flags]:
        raise ValueError(_without_mesh(own[0]))
    return mesh


@functools.lru_cache(maxsize=32)
def _build(
    axes: tuple[tuple[str, int], ...], origin: str, allow_abstract_mesh: bool, types: Any = None
) -> AnyMesh:
    names, count = tuple(dict(axes)), jax.device_count()
    fixed = math.prod(size for _, size in axes if size != REST)
    sizes = tuple(max(1, count // fixed) if size == REST else size for _, size in axes)
    types = types or (AxisType.Auto,) * len(names)
    needed = math.prod(sizes)
    if needed == count or (count % needed == 0 and jax.process_count() == 1):
        return new_mesh(sizes, names, types, jax.devices()[:needed])
    if allow_abstract_mesh:
        return AbstractMesh(sizes, names, types)
    written = ",".join(f"{name}={size}" for name, size in axes)
    hint = f" To try it on a CPU, pass --spmd_cpu_devices={needed}." if needed > count else ""
    raise ValueError(
        f"{origin}: the mesh {written} has {needed} devices, which does not fit "
        f"the {count} that JAX finds.{hint}"
    )


def named_arguments(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Named:
    """Paths such as params/embed/table, in the order of `jax.tree.leaves((args, kwargs))`."""
    names = positional_names(fn, len(args), "{}/{}")
    pairs = [*zip(names, args, strict=True), *sorted(kwargs.items(), key=lambda each: each[0])]
    return [each for name, tree in pairs for each in named_leaves(tree, name)]


def positional_names(fn: Callable[..., Any], count: int, form: str) -> list[str]:
    """Of the first `count` arguments. `form` names one of the `*args` by its index."""
    names, rest = positional_parameters(fn)
    return [*names[:count], *(form.format(rest, at) for at in range(count - len(names)))]


def positional_parameters(fn: Callable[..., Any]) -> tuple[list[str], str]:
    """Their names, and that of the `*args`."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # a built-in
        parameters = []
    rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "args")
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL], rest


def named_leaves(tree: Any, root: str) -> Named:
    return [
        ("/".join([root, *(jax.tree_util.keystr((key,), simple=True) for key in path)]), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def ruled_layouts(config: SpmdConfig, leaves: Named) -> list[Layout | None]:
    rules = View(config).partition
    return [_first_match(rules, path, x.shape) if _is_array(x) else None for path, x in leaves]


@functools.lru_cache(maxsize=2**14)
def _first_match(
    rules: Sequence[PartitionRule], path: str, shape: tuple[int, ...]
) -> Layout | None:
    layout = next((rule.layout for rule in rules if rule.matches(path, shape)), None)
    return None if layout is None else layout + ((),) * (len(shape) - len(layout))


def placed(config: SpmdConfig, mesh: AnyMesh, leaves: Named, abstractly: bool) -> list[Any]:
    """Arrays that no rule names keep a layout on the mesh's axes, and else are replicated."""
    results = []
    for (_, leaf), layout in zip(leaves, ruled_layouts(config, leaves), strict=True):
        current = getattr(leaf, "sharding", None)
        if _is_array(leaf):
            if layout is not None:
                wanted = NamedSharding(mesh, to_spec(evenly(layout, leaf.shape, mesh.shape)))
            elif isinstance(current, NamedSharding) and dict(current.mesh.shape) == dict(
                mesh.shape
            ):
                wanted = current if current.mesh == mesh else current.update(mesh=mesh)
            else:
                wanted = NamedSharding(mesh, jax.P())
            leaf = moved(leaf, wanted, abstractly)
        results.append(leaf)
    return results


def moved(leaf: Any, sharding: Any, abstractly: bool = False) -> Any:
    if getattr(leaf, "sharding", None) == sharding:
        return leaf
    if abstractly:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        weak = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=weak)
    plain = _is_array(leaf) and isinstance(leaf.dtype, np.dtype)
    plain = plain and not getattr(leaf, "weak_type", False)
    if plain and not sharding.is_fully_addressable and getattr(leaf, "is_fully_addressable", True):
        # Every process holds it whole. `device_put` would send it round to check that.
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)
    return jax.device_put(leaf, sharding)


def _is_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and not isinstance(leaf, jax.Ref)


def warn_of_uneven_splits(config: SpmdConfig, mesh: AnyMesh, leaves: Named) -> None:
    for (path, leaf), layout in zip(leaves, ruled_layouts(config, leaves), strict=True):
        if layout and evenly(layout, leaf.shape, mesh.shape) != layout:
            warnings.warn(
                f"{path} has the shape {leaf.shape}, which {format_layout(layout)} does not split "
                f"evenly on {dict(mesh.shape)}. It is split within the function, but held whole "
                "between calls. Pad it to avoid that.",
                stacklevel=2,
            )


def check_rules_match(config: SpmdConfig, mesh: AnyMesh | None, leaves: Named) -> None:
    """A rule from flags covers every function, so it is judged only when the program ends."""
    arrays = [(path, leaf.shape) for path, leaf in leaves if _is_array(leaf)]
    for rule in View(config).partition:
        matched = any(rule.matches(*each) for each in arrays)
        if rule.from_flags:
            if not _complaints:
                atexit.register(_warn_of_unused)
            if matched and _complaints.get(rule, "") is not None:
                _complaints[rule] = _without_mesh(rule) if mesh is None else None
            _complaints.setdefault(rule, _unmatched(rule))
        elif not matched:
            raise ValueError(f"{_unmatched(rule)} There are: {_listed(arrays)}.")


def _listed(arrays: Collection[tuple[str, Any]]) -> str:
    shown = [f"{path} {list(shape)}" for path, shape in arrays][:20]
    return ", ".join([*shown, "..."] if len(arrays) > len(shown) else shown) or "no arrays"


def _unmatched(rule: PartitionRule) -> str:
    return (
        f"{rule.origin}: the rule {rule.selects!r} matches no argument or result "
        f"that has the dimensions for {format_layout(rule.layout)}."
    )


def _without_mesh(rule: PartitionRule) -> str:
    return f"{rule.origin}: partition rules need a mesh, and none is given."


def _warn_of_unused() -> None:
    for complaint in filter(None, _complaints.values()):
        warnings.warn(complaint, stacklevel=1)
