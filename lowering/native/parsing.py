"""Reads an MLIR module once into plain Python, since a function may be inlined many times."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from lowering.native.program import Shape, UnsupportedError

DTYPES = {
    "i1": np.dtype(np.bool_),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str
    """Without its dialect."""
    operands: list[Hashable]
    results: list[Hashable]
    types: list[tuple[Shape, np.dtype]]
    regions: list[Region]
    operation: Any

    def has(self, name: str) -> bool:
        return name in self.operation.attributes

    def __getitem__(self, name: str) -> Any:
        return self.operation.attributes[name]

    def integers(self, name: str) -> tuple[int, ...]:
        return tuple(self[name])

    def array(self, name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
        attribute = self[name]
        if attribute.is_splat and dtype.kind == "b":
            return np.broadcast_to(attribute.get_splat_value().value, shape)
        if dtype.kind == "b":
            return np.array(list(attribute), dtype).reshape(shape)
        return np.asarray(attribute).astype(dtype, copy=False)


@dataclass(frozen=True, slots=True)
class Region:
    parameters: list[Hashable]
    types: list[tuple[Shape, np.dtype]]
    instructions: list[Instruction]
    results: list[Hashable]


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


class Parser:
    """Gives the functions of `module`, which it first rewrites to hold StableHLO alone."""

    def __init__(self, module: ir.Module) -> None:
        _register_passes()
        with module.context:
            pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
            passmanager.PassManager.parse(pipeline).run(module.operation)
        self._module = module
        self._symbols = ir.SymbolTable(module.operation)
        self._functions: dict[str, Region] = {}
        self._types: dict[ir.Type, tuple[Shape, np.dtype]] = {}

    def function(self, name: str) -> Region:
        if name not in self._functions:
            self._functions[name] = self._region(self._symbols[name].regions[0])
        return self._functions[name]

    def _region(self, region: Any) -> Region:
        (block,) = region.blocks
        *body, last = [self._instruction(op.operation) for op in block.operations]
        parameters = list(block.arguments)
        return Region(parameters, [self._type(x.type) for x in parameters], body, last.operands)

    def _instruction(self, operation: Any) -> Instruction:
        results = list(operation.results)
        return Instruction(
            operation.name.partition(".")[2],
            list(operation.operands),
            results,
            [self._type(result.type) for result in results],
            [self._region(region) for region in operation.regions],
            operation,
        )

    def _type(self, kind: Any) -> tuple[Shape, np.dtype]:
        if kind not in self._types:
            is_array = isinstance(kind, ir.RankedTensorType) and kind.has_static_shape
            element = str(kind.element_type if is_array else kind)
            if not is_array or element not in DTYPES:
                raise UnsupportedError(f"a value of type {element}")
            self._types[kind] = tuple(kind.shape), DTYPES[element]
        return self._types[kind]
