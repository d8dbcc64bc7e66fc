"""An exported function: calling it, reading its StableHLO, saving and loading it."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax.extend import backend
from jax.sharding import AxisType, Mesh, NamedSharding

from sharding.placement import moved
from tracer.artifacts import container, trees
from tracer.artifacts.container import ArtifactError
from tracer.ir import compat
from tracer.jit.files import write_atomically
from tracer.rewrites.target import platform_of, read_placement


class Artifact:
    """What `export` and `load` return. Call it as the function that it came from."""

    def __init__(self, manifest: Mapping[str, Any], blobs: Sequence[bytes]) -> None:
        self._manifest, self._blobs = manifest, blobs
        self._name = manifest["function"]
        self._programs = {
            each["platform"]: _Program(each, blob, manifest["donated"])
            for each, blob in zip(manifest["programs"], blobs, strict=True)
        }

    @property
    def platforms(self) -> tuple[str, ...]:
        return tuple(self._programs)

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, the arguments that are not static, with a `ShapeDtypeStruct` for each array."""
        types = self._programs[self.platforms[0]].exported.in_avals
        leaves = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types)
        dynamic = (each for each in self._manifest["arguments"] if "tree" in each)
        return {each["name"]: trees.build(each["tree"], leaves, {}) for each in dynamic}

    def as_text(self, platform: str | None = None) -> str:
        """The StableHLO for a platform, by default the first."""
        platform = platform or self.platforms[0]
        if platform not in self._programs:
            raise ValueError(f"{self._exported_for()}, not for {platform}.")
        with self._reading_stablehlo():
            return str(self._programs[platform].exported.mlir_module())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically: if this fails, a file that was there is left as it was."""
        try:
            write_atomically(Path(path).expanduser(), container.pack(self._manifest, self._blobs))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given: dict[int, Any] = {}
        named = [
            pair
            for argument, value in self._bind(args, kwargs)
            for pair in trees.take_apart(argument["tree"], value, argument["name"], given)
        ]
        program = self._program_for([leaf for _, leaf in named])
        with self._reading_stablehlo():
            results = program.run(named)
        return trees.build(self._manifest["result"], iter(results), given)

    def __repr__(self) -> str:
        lines = [f"{self._name}, exported with jax {self._manifest['jax']}"]
        for each in self._manifest["programs"]:
            mesh = ",".join(f"{name}={size}" for name, size, _ in each["mesh"] or ())
            rules = ", ".join(dict.fromkeys(each["rewrites"])) or "no rewrites"
            lines.append(f"  {each['platform']}{mesh and f' on the mesh {mesh}'}: {rules}")
        return "\n".join(lines)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Each dynamic argument with its value. The static ones may be left out."""
        every = self._manifest["arguments"]
        dynamic = [each for each in every if "tree" in each]
        unnamed = [each for each in every if each["name"] not in kwargs]
        if len(args) <= len([each for each in unnamed if "tree" in each]):
            unnamed = [each for each in unnamed if "tree" in each]
        # JAX sorts keywords, so their order is lost.
        positional = [each["name"] for each in unnamed if isinstance(each["key"], int)]
        values = {**dict(zip(positional, args, strict=False)), **kwargs}
        names, needed = ({each["name"] for each in some} for some in (every, dynamic))
        if len(args) > len(positional) or not needed <= values.keys() <= names:
            wanted = ", ".join(each["name"] + "=" * isinstance(each["key"], str) for each in every)
            found = ", ".join([*["..."] * len(args), *(f"{key}=" for key in kwargs)])
            raise TypeError(f"{self._name} was exported to take ({wanted}), not ({found}).")
        for each in (x for x in every if "static" in x and x["name"] in values):
            if static_text(values[each["name"]]) != each["static"]:
                raise TypeError(
                    f"{self._name} was exported for the static {each['name']}={each['static']}, "
                    f"not {values[each['name']]!r}."
                )
        return [(each, values[each["name"]]) for each in dynamic]

    def _program_for(self, leaves: Sequence[Any]) -> "_Program":
        several = len(backend.backends()) > 1 and compat.at_top_level()
        platform = platform_of(None, read_placement(leaves, {}) if several else ())
        if platform not in self._programs:
            raise ValueError(
                f"{self._exported_for()}, but this call would run on {platform}. "
                f'Export it with "{platform}" among its platforms.'
            )
        return self._programs[platform]

    @contextmanager
    def _reading_stablehlo(self) -> Iterator[None]:
        """JAX parses it only when it is first used, and then does not say why it cannot."""
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if not compat.is_unreadable_stablehlo(error):
                raise
            raise ArtifactError(
                f"{self._name} was exported with jax {self._manifest['jax']}, and holds operations "
                f"that jax {jax.__version__} cannot read. Upgrade JAX, or export it with this one."
            ) from error

    def _exported_for(self) -> str:
        return f"{self._name} was exported for {', '.join(self.platforms)}"


class _Program:
    """The function for one platform, from flat arguments to flat results."""

    def __init__(self, entry: Mapping[str, Any], blob: bytes, donated: Sequence[int]) -> None:
        exported = jax.export.deserialize(bytearray(blob))
        weak = entry.get("weak_results", ())  # which JAX's format forgets
        results = (x.update(weak_type=at in weak) for at, x in enumerate(exported.out_avals))
        self.exported = exported = dataclasses.replace(exported, out_avals=tuple(results))
        self._entry = entry
        in_place = entry["writes_rows"] and entry["platform"] == "cpu"
        options = dict(compat.IN_PLACE_OPTIONS) if in_place else None
        self._outermost = compat.jit(
            exported.call, donate_argnums=donated, compiler_options=options
        )

    def run(self, named: Sequence[tuple[str, Any]]) -> Sequence[Any]:
        for (name, leaf), wanted in zip(named, self.exported.in_avals, strict=True):
            _check_type(name, leaf, wanted)
        leaves = [leaf for _, leaf in named]
        if not compat.at_top_level():
            return self.exported.call(*leaves)
        if self._entry["mesh"] is None:
            return self._outermost(*leaves)
        held = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in leaves)
        axes = tuple((name, size) for name, size, _ in self._entry["mesh"])
        found = (x for x in (compat.concrete_mesh(), *held) if x and x.shape_tuple == axes)
        kinds = tuple(AxisType[kind] for _, _, kind in self._entry["mesh"])
        mesh = next(found, None) or _new_mesh(axes, self._entry["platform"])
        mesh = Mesh(mesh.devices, mesh.axis_names, kinds)
        places = [x or NamedSharding(mesh, jax.P()) for x in self.exported.in_shardings_jax(mesh)]
        with jax.set_mesh(mesh):
            return self._outermost(*map(moved, leaves, places))


@functools.cache
def _new_mesh(axes: tuple[tuple[str, int], ...], platform: str) -> Mesh:
    names, sizes = zip(*axes, strict=True)
    devices, needed = jax.devices(platform), math.prod(sizes)
    if len(devices) < needed:
        hint = f" Set JAX_NUM_CPU_DEVICES={needed} to split the CPU." * (platform == "cpu")
        raise ValueError(
            f"It was exported for {needed} devices, but JAX finds {len(devices)}.{hint}"
        )
    return jax.make_mesh(sizes, names, (AxisType.Auto,) * len(names), devices=devices[:needed])


def _check_type(name: str, leaf: Any, wanted: Any) -> None:
    """JAX checks too, but knows the array only by its position."""
    given = jax.typeof(leaf)
    sizes = zip(given.shape, wanted.shape, strict=False)
    fits = given.ndim == wanted.ndim and all(a == b for a, b in sizes if isinstance(b, int))
    if not fits or given.dtype != wanted.dtype:
        too_wide = jax.dtypes.canonicalize_dtype(wanted.dtype, True) != wanted.dtype
        raise TypeError(
            f"{name} was exported as {wanted.dtype}{list(wanted.shape)}, "
            f"but is {given.dtype}{list(given.shape)}." + " Turn on jax_enable_x64." * too_wide
        )


def static_text(value: Any) -> str:
    """What an artifact remembers of a static argument: the same in every process."""
    if isinstance(value, frozenset):
        return "{" + ", ".join(sorted(map(static_text, value))) + "}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def load(path: str | os.PathLike[str]) -> Artifact:
    """Read what `tracer.export` wrote. It unpickles nothing and imports nothing.

    Raises:
      ArtifactError: if the file is no artifact, or is truncated, corrupt or too new.
    """
    manifest: dict[str, Any] = {}
    try:
        manifest, blobs = container.unpack(Path(path).expanduser())
        return Artifact(manifest, blobs)
    except (ArtifactError, OSError):
        raise
    except Exception as error:
        raise ArtifactError(
            f"{path} cannot be read by jax {jax.__version__}; jax {manifest.get('jax', '?')} "
            f"wrote it. If that is newer, upgrade JAX. The cause: {type(error).__name__}: {error}"
        ) from error
