"""How a program's StableHLO is called, as JSON: the types and shardings of its arrays.

An array is a dict of `dtype`, `shape` (each size as text, since it may be symbolic), `weak`,
`memory` and `sharding`. The last is None, or a position in the signature's `shardings`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from tracer.ir import compat

_KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}

Signature = Mapping[str, Any]
Typed = tuple[jax.core.ShapedArray, NamedSharding | None]


def describe(exported: jax.export.Exported) -> dict[str, Any]:
    positions: dict[NamedSharding, int] = {}

    def array(aval: Any, sharding: NamedSharding | None) -> dict[str, Any]:
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            name = str(aval.dtype)
            if name not in _KEY_IMPLEMENTATIONS:
                raise ValueError(f"An argument or result of type {name} cannot be exported.")
        else:
            name = "float0" if aval.dtype == jax.dtypes.float0 else aval.dtype.name
        position = None if sharding is None else positions.setdefault(sharding, len(positions))
        return {
            "dtype": name,
            "shape": [str(size) for size in aval.shape],
            "weak": aval.weak_type,
            "memory": aval.memory_space.name,
            "sharding": position,
        }

    in_shardings, out_shardings = compat.exported_shardings(exported)
    return {
        "inputs": list(map(array, exported.in_avals, in_shardings)),
        "outputs": list(map(array, exported.out_avals, out_shardings)),
        "shardings": [_describe_sharding(each) for each in positions],
        "devices": exported.nr_devices,
        "used_inputs": list(exported.module_kept_var_idx),
        "has_symbolic_sizes": exported.uses_global_constants,
        "calling_convention": exported.calling_convention_version,
    }


def read(signature: Signature) -> tuple[list[Typed], list[Typed]]:
    """The inputs and the outputs."""
    scope = jax.export.SymbolicScope()
    shardings = [_read_sharding(each) for each in signature["shardings"]]

    def typed(array: Mapping[str, Any]) -> Typed:
        aval = jax.core.ShapedArray(
            jax.export.symbolic_shape(",".join(array["shape"]), scope=scope),
            _read_dtype(array["dtype"]),
            weak_type=array["weak"],
            memory_space=jax.memory.Space[array["memory"]],
        )
        return aval, None if array["sharding"] is None else shardings[array["sharding"]]

    return list(map(typed, signature["inputs"])), list(map(typed, signature["outputs"]))


def _read_dtype(name: str) -> Any:
    if name in _KEY_IMPLEMENTATIONS:
        return jax.random.key_dtype(_KEY_IMPLEMENTATIONS[name])
    return jax.dtypes.float0 if name == "float0" else np.dtype(getattr(jnp, name))


def _describe_sharding(sharding: Any) -> dict[str, Any]:
    mesh, spec, device = sharding.mesh, sharding.spec, sharding.mesh.abstract_device
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    described = {
        "mesh": [[name, size, kind.name] for name, size, kind in axes],
        "device": device and [device.device_kind, device.num_cores, device.platform],
        "spec": [_axis_names(each) for each in spec.partitions],
        "reduced": sorted(spec.reduced),
        "unreduced": sorted(spec.unreduced),
        "memory_kind": sharding.memory_kind,
    }
    if _read_sharding(described).spec != spec:
        raise ValueError(f"An argument or result with the layout {spec} cannot be exported.")
    return described


def _axis_names(entry: Any) -> list[str]:
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return []
    return list(entry) if isinstance(entry, tuple) else [entry]


def _read_sharding(described: Mapping[str, Any]) -> NamedSharding:
    axes: Sequence[Any] = described["mesh"]
    mesh = AbstractMesh(
        tuple(size for _, size, _ in axes),
        tuple(name for name, _, _ in axes),
        tuple(AxisType[kind] for _, _, kind in axes),
        abstract_device=described["device"] and AbstractDevice(*described["device"]),
    )
    entries = (x[0] if len(x) == 1 else tuple(x) or None for x in described["spec"])
    reduced, unreduced = frozenset(described["reduced"]), frozenset(described["unreduced"])
    spec = jax.P(*entries, reduced=reduced, unreduced=unreduced)
    return NamedSharding(mesh, spec, memory_kind=described["memory_kind"])
