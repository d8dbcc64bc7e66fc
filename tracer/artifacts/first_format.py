"""Reads format 1, in which each program is a `jax.export.Exported` as JAX serialised it.

JAX refuses its own serialised form after six months, so we read the flatbuffer ourselves. The
numbers below are the positions of fields in JAX's schema, as jax 0.10.2 to 0.12.2 write it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from flatbuffers import number_types, table

_DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 "
    "complex128 bfloat16 int4 uint4 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz float0 float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn key<fry> "
    "key<rbg> key<urbg>"
)
_MEMORY_SPACES = ("Device", "Device", "Host", "Any")  # the first stands for "not given"
_AXIS_TYPES = (None, "Auto", "Explicit", "Manual")
_BYTE, _SHORT, _WORD = number_types.Uint8Flags, number_types.Uint16Flags, number_types.Uint32Flags


def upgraded(
    manifest: Mapping[str, Any], blobs: Sequence[bytes]
) -> tuple[dict[str, Any], list[bytes]]:
    """The manifest and the StableHLO that format 2 would hold."""
    programs, modules = [], []
    for entry, blob in zip(manifest["programs"], blobs, strict=True):
        exported = _Table(blob, int.from_bytes(blob[:4], "little"))
        programs.append(
            {
                "platform": entry["platform"],
                "rewrites": entry["rewrites"],
                "xla_hints": ["in_place"] if entry["writes_rows"] else [],
                "custom_calls": None,  # not recorded
                "mesh": entry["mesh"],
                "signature": _signature(exported, entry.get("weak_results", ())),
            }
        )
        modules.append(exported.data(13))
    return {**manifest, "programs": programs}, modules


def _signature(exported: "_Table", weak_results: Sequence[int]) -> dict[str, Any]:
    avals, meshes = exported.tables(19), exported.tables(20)

    def arrays(types: int, shardings: int, weak: Sequence[int]) -> list[dict[str, Any]]:
        pairs = zip(exported.numbers(types, _WORD), exported.numbers(shardings, _WORD), strict=True)
        return [
            {
                "dtype": _DTYPES.split()[avals[aval].number(2, _BYTE)],
                "shape": avals[aval].texts(1),
                "weak": at in weak,
                "memory": _MEMORY_SPACES[avals[aval].number(3, _BYTE)],
                "sharding": sharding - 1 if sharding else None,
            }
            for at, (aval, sharding) in enumerate(pairs)
        ]

    return {
        "inputs": arrays(types=22, shardings=24, weak=()),
        "outputs": arrays(types=23, shardings=25, weak=weak_results),
        "shardings": [_sharding(each, meshes) for each in exported.tables(21)],
        "devices": exported.number(18, _WORD),
        "used_inputs": exported.numbers(15, _SHORT),
        "has_symbolic_sizes": bool(exported.number(16, _BYTE)),
        "calling_convention": exported.number(14, _SHORT),
    }


def _sharding(sharding: "_Table", meshes: Sequence["_Table"]) -> dict[str, Any]:
    mesh, spec = meshes[sharding.number(3, _WORD)], sharding.table(1)
    kinds = [_AXIS_TYPES[each] for each in mesh.numbers(2, _BYTE)]
    axes = zip(mesh.texts(1), mesh.numbers(0, _WORD), kinds, strict=True)
    return {
        "mesh": [list(each) for each in axes],
        "device": _device(mesh.table(3)) if mesh.has(3) else None,
        "spec": [each.texts(0) for each in spec.tables(0)],
        "reduced": spec.texts(1),
        "unreduced": spec.texts(2),
        "memory_kind": sharding.data(2).decode() or None,
    }


def _device(device: "_Table") -> list[Any]:
    cores = device.number(1, _WORD) if device.has(1) else None
    return [device.data(0).decode(), cores, device.data(2).decode()]


class _Table:
    """A flatbuffer's table, whose fields go by position. An absent one is zero, or empty."""

    def __init__(self, buffer: bytes, position: int) -> None:
        self._table = table.Table(buffer, position)

    def has(self, field: int) -> bool:
        return self._offset(field) != 0

    def number(self, field: int, kind: Any) -> int:
        return int(self._table.Get(kind, self._position(field))) if self.has(field) else 0

    def data(self, field: int) -> bytes:
        return bytes(self._table.String(self._position(field))) if self.has(field) else b""

    def table(self, field: int) -> "_Table":
        return self._table_at(self._position(field))

    def numbers(self, field: int, kind: Any) -> list[int]:
        return [int(self._table.Get(kind, at)) for at in self._elements(field, kind.bytewidth)]

    def texts(self, field: int) -> list[str]:
        return [self._table.String(at).decode() for at in self._elements(field, 4)]

    def tables(self, field: int) -> list["_Table"]:
        return [self._table_at(at) for at in self._elements(field, 4)]

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def _position(self, field: int) -> int:
        return int(self._table.Pos) + self._offset(field)

    def _table_at(self, pointer: int) -> "_Table":
        return _Table(self._table.Bytes, self._table.Indirect(pointer))

    def _elements(self, field: int, width: int) -> range:
        if not self.has(field):
            return range(0)
        start = self._table.Vector(self._offset(field))
        return range(start, start + width * self._table.VectorLen(self._offset(field)), width)
