"""Runs one platform's stored StableHLO, from flat arguments to flat results."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from sharding.meshes import new_mesh
from sharding.placement import moved
from tracer.artifacts import signatures, stablehlo
from tracer.ir import compat


class Program:
    def __init__(
        self, name: str, entry: Mapping[str, Any], portable: bytes, donated: Sequence[int]
    ) -> None:
        self._name, self._entry, self._donated = name, entry, donated
        self.portable = portable
        self._inputs, self._outputs = signatures.read(entry["signature"])
        self.input_types = [aval for aval, _ in self._inputs]

    def custom_calls(self) -> list[str]:
        recorded = self._entry["custom_calls"]  # format 1 recorded none
        return stablehlo.custom_calls(self.portable) if recorded is None else list(recorded)

    def run(self, named: Sequence[tuple[str, Any]]) -> Sequence[Any]:
        for (name, leaf), wanted in zip(named, self.input_types, strict=True):
            _check_type(name, leaf, wanted)
        leaves = [leaf for _, leaf in named]
        if not compat.at_top_level():
            return self._exported.call(*leaves)
        if self._entry["mesh"] is None:
            return self._outermost(*leaves)
        mesh = self._mesh_for(leaves)
        places = [x or NamedSharding(mesh, jax.P()) for x in self._exported.in_shardings_jax(mesh)]
        with jax.set_mesh(mesh):
            return self._outermost(*map(moved, leaves, places))

    @functools.cached_property
    def _exported(self) -> jax.export.Exported:
        """Made by this version of JAX around the stored bytes, so JAX has nothing to refuse."""
        signature = self._entry["signature"]
        return compat.as_exported(
            self._inputs,
            self._outputs,
            fun_name=self._name,
            platforms=(self._entry["platform"],),
            nr_devices=signature["devices"],
            mlir_module_serialized=self.portable,
            module_kept_var_idx=tuple(signature["used_inputs"]),
            uses_global_constants=signature["has_symbolic_sizes"],
        )

    @functools.cached_property
    def _outermost(self) -> Any:
        options = compat.xla_options(self._entry["xla_hints"], self._entry["platform"])
        call = self._exported.call
        return compat.jit(call, donate_argnums=self._donated, compiler_options=options)

    def _mesh_for(self, leaves: Sequence[Any]) -> Mesh:
        """The devices of the caller's own mesh, if that has the exported sizes."""
        held = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in leaves)
        axes = tuple((name, size) for name, size, _ in self._entry["mesh"])
        found = (x for x in (compat.concrete_mesh(), *held) if x and x.shape_tuple == axes)
        kinds = tuple(AxisType[kind] for _, _, kind in self._entry["mesh"])
        mesh = next(found, None) or _new_mesh(axes, self._entry["platform"])
        return Mesh(mesh.devices, mesh.axis_names, kinds)


@functools.cache
def _new_mesh(axes: tuple[tuple[str, int], ...], platform: str) -> Mesh:
    names, sizes = zip(*axes, strict=True)
    devices, needed = jax.devices(platform), math.prod(sizes)
    if len(devices) < needed:
        hint = f" Set JAX_NUM_CPU_DEVICES={needed} to split the CPU." * (platform == "cpu")
        raise ValueError(
            f"It was exported for {needed} devices, but JAX finds {len(devices)}.{hint}"
        )
    return new_mesh(sizes, names, (AxisType.Auto,) * len(names), devices[:needed])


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
