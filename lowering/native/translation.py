"""Translates each StableHLO operation that has no control flow."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from lowering.native import elementwise, indexing, linalg, shapes, sorting, special, windows
from lowering.native.algebra import as_xla_has_it, masked_product
from lowering.native.arithmetic import apply, fold, reduce
from lowering.native.arrays import Array
from lowering.native.builder import Builder
from lowering.native.parsing import Instruction
from lowering.native.program import BOOL, INT64, Block, UnsupportedError, Value, along, signed_like

Inputs = Sequence[Value]
Translator = Callable[[Builder, Instruction, Inputs, Sequence[Block]], Value | Sequence[Value]]

_KEEP_LITERALS = ("constant", "broadcast_in_dim", "convert", "reshape")
_TRANSLATORS: dict[str, Translator] = {}


def _translates(*names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        _TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


def translate(builder: Builder, op: Instruction, inputs: Inputs, blocks: Sequence[Block]) -> Inputs:
    """The results of `op`, whose regions have become `blocks`."""
    if op.name not in _TRANSLATORS:
        raise UnsupportedError(op.name)
    results = _TRANSLATORS[op.name](builder, op, inputs, blocks)
    if isinstance(results, Value) and op.name in _KEEP_LITERALS and builder.literals >= {*inputs}:
        builder.literals.add(results)
    return [results] if isinstance(results, Value) else results


@_translates(*elementwise.KINDS)
def _elementwise(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    if op.name == "power" and inputs[0].dtype.kind != "f":
        raise UnsupportedError("power of integers")
    return as_xla_has_it(builder, op.name, inputs) or apply(builder, op.name, *inputs)


@_translates("logistic")
def _logistic(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return (1 / ((-Array(builder, inputs[0])).apply("exponential") + 1)).value


@_translates("clamp")
def _clamp(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    least, value, most = inputs
    return apply(builder, "minimum", apply(builder, "maximum", value, least), most)


@_translates("compare")
def _compare(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    test = stablehlo.ComparisonDirectionAttr(op["comparison_direction"]).value.lower()
    dtype = inputs[0].dtype
    if dtype.kind == "f" and op.has("compare_type") and "TOTALORDER" in str(op["compare_type"]):
        inputs = [apply(builder, "in_total_order", x, dtype=signed_like(dtype)) for x in inputs]
    return apply(builder, "compare", *inputs, detail=test)


@_translates("convert")
def _convert(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    result = apply(builder, "convert", *inputs, dtype=op.types[0][1])
    if inputs[0].dtype == BOOL and result.dtype.kind == "f":
        builder.cast_from_boolean[result] = inputs[0]
    return result


@_translates("bitcast_convert")
def _bitcast(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    (value,), (shape, dtype) = inputs, op.types[0]
    if BOOL in (value.dtype, dtype):
        raise UnsupportedError("bitcast_convert of booleans")
    old, new = np.dtype(f"u{value.dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    bits = apply(builder, "bitcast", value, dtype=old)
    if new.itemsize < old.itemsize:
        shifts = apply(builder, "multiply", builder.iota(shape, value.rank, old), 8 * new.itemsize)
        repeated = builder.broadcast(bits, shape, range(value.rank))
        bits = apply(builder, "shift_right_logical", repeated, shifts)
    bits = apply(builder, "convert", bits, dtype=new)
    if new.itemsize > old.itemsize:
        counting = builder.iota(value.shape, len(shape), new)
        shifts = apply(builder, "multiply", counting, 8 * old.itemsize)
        bits = fold(builder, "or", apply(builder, "shift_left", bits, shifts), [len(shape)])
    return apply(builder, "bitcast", bits, dtype=dtype)


@_translates("reduce_precision")
def _reduce_precision(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Inputs:
    info = np.finfo(inputs[0].dtype)
    if op["exponent_bits"].value < info.nexp or op["mantissa_bits"].value < info.nmant:
        raise UnsupportedError(op.name)
    return inputs


@_translates("optimization_barrier", "sharding_constraint")
def _unchanged(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Inputs:
    return inputs


@_translates("constant")
def _constant(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return builder.constant(op.array("value", *op.types[0]))


@_translates("iota")
def _iota(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    shape, dtype = op.types[0]
    return builder.iota(shape, op["iota_dimension"].value, dtype)


@_translates("broadcast_in_dim")
def _broadcast(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return builder.broadcast(inputs[0], op.types[0][0], op.integers("broadcast_dimensions"))


@_translates("reshape")
def _reshape(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return shapes.reshape(builder, inputs[0], op.types[0][0])


@_translates("transpose")
def _transpose(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return shapes.transpose(builder, inputs[0], op.integers("permutation"))


@_translates("reverse")
def _reverse(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return shapes.reverse(builder, inputs[0], op.integers("dimensions"))


@_translates("slice")
def _slice(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    steps = zip(op.integers("strides"), op.integers("start_indices"), strict=True)
    axis_map = tuple(along(axis, step, start) for axis, (step, start) in enumerate(steps))
    return builder.view(inputs[0], op.types[0][0], axis_map)


@_translates("concatenate")
def _concatenate(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return shapes.concatenate(builder, inputs, op["dimension"].value)


@_translates("pad")
def _pad(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    sides = map(op.integers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return shapes.pad(builder, inputs[0], inputs[1], list(zip(*sides, strict=True)))


@_translates("dynamic_slice")
def _dynamic_slice(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return indexing.dynamic_slice(builder, inputs[0], inputs[1:], op.types[0][0])


@_translates("dynamic_update_slice")
def _dynamic_update_slice(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    return indexing.dynamic_update_slice(builder, inputs[0], inputs[1], inputs[2:])


@_translates("gather")
def _gather(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    numbers = stablehlo.GatherDimensionNumbers(op["dimension_numbers"])
    return indexing.gather(builder, inputs[0], inputs[1], op.types[0][0], numbers)


@_translates("scatter")
def _scatter(builder: Builder, op: Instruction, inputs: Inputs, blocks: Sequence[Block]) -> Value:
    if len(inputs) != 3:
        raise UnsupportedError("scatter into several arrays")
    array, indices, updates = inputs
    numbers = stablehlo.ScatterDimensionNumbers(op["scatter_dimension_numbers"])
    return indexing.scatter(builder, array, indices, updates, numbers, blocks[0])


@_translates("dot_general")
def _dot(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Value:
    if op.has("algorithm"):
        raise UnsupportedError("dot_general with a chosen algorithm")
    numbers = stablehlo.DotDimensionNumbers(op["dot_dimension_numbers"])
    are_vectors = all((x.rank, x.dtype) == (1, op.types[0][1]) for x in inputs)
    if are_vectors and not op.types[0][0] and (masked := masked_product(builder, *inputs)):
        return fold(builder, "add", masked, [0])
    return windows.product(builder, inputs[0], inputs[1], *op.types[0], numbers)


@_translates("reduce")
def _reduce(builder: Builder, op: Instruction, inputs: Inputs, blocks: Sequence[Block]) -> Inputs:
    count = len(op.types)
    return reduce(builder, inputs[:count], inputs[count:], op.integers("dimensions"), blocks[0])


@_translates("reduce_window")
def _reduce_window(
    builder: Builder, op: Instruction, inputs: Inputs, blocks: Sequence[Block]
) -> Inputs:
    count, rank = len(op.types), inputs[0].rank
    names = ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    columns = [op.integers(name) if op.has(name) else (1,) * rank for name in names]
    edges = op.array("padding", (rank, 2), INT64).tolist() if op.has("padding") else [(0, 0)] * rank
    along_axes = [
        windows.Window(size, stride, dilation, (before, after, spacing - 1))
        for size, stride, dilation, spacing, (before, after) in zip(*columns, edges, strict=True)
    ]
    operands, starts = inputs[:count], inputs[count:]
    return windows.reduce_window(builder, operands, starts, op.types[0][0], along_axes, blocks[0])


@_translates("sort")
def _sort(builder: Builder, op: Instruction, inputs: Inputs, blocks: Sequence[Block]) -> Inputs:
    axis = op["dimension"].value if op.has("dimension") else -1
    return sorting.sort(builder, inputs, axis % inputs[0].rank, blocks[0])


@_translates("custom_call")
def _custom_call(builder: Builder, op: Instruction, inputs: Inputs, _: object) -> Inputs:
    target = op["call_target_name"].value
    if target == "cpu_lgamma_ffi":
        return [apply(builder, "lgamma", *inputs)]
    if target == "cpu_digamma_ffi":
        return [special.digamma(Array(builder, inputs[0])).value]
    routine = re.fullmatch(r"lapack_[sd](potrf|getrf|trsm|geqrf|orgqr)_ffi", target)
    if routine is None or inputs[0].size == 0:
        raise UnsupportedError(target)
    arrays = [Array(builder, value) for value in inputs]
    return [array.value for array in _lapack(routine[1], op, arrays)]


def _lapack(routine: str, op: Instruction, arrays: Sequence[Array]) -> Sequence[Array]:
    def letter(name: str) -> str:
        return chr(op["mhlo.backend_config"][name].value)

    if routine == "potrf":
        return linalg.cholesky(arrays[0], lower=letter("uplo") == "L")
    if routine == "getrf":
        return linalg.lu(arrays[0])
    if routine == "geqrf":
        return linalg.qr(arrays[0])
    if routine == "orgqr":
        return [linalg.product_of_reflections(*arrays)]
    solution = linalg.triangular_solve(
        *arrays,
        left=letter("side") == "L",
        lower=letter("uplo") == "L",
        transpose=letter("trans_x") != "N",
        unit=letter("diag") == "U",
    )
    return [solution]
