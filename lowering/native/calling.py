"""The StableHLO that calls a kernel, and a primitive that lowers to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from lowering.native.compiling import Draft
from lowering.native.runtime import TARGET, Kernel

_TYPED_FFI = 4


def call(
    kernel: Kernel, operands: Sequence[Any], in_xla: Callable[[], Sequence[Any]]
) -> Sequence[Any]:
    """Calls `kernel`. If it bails out, the operations that `in_xla` writes are run instead."""
    result_types = [ir.Type.parse(kind) for kind in kernel.interface.result_types]
    assert len(operands) + len(result_types) == kernel.interface.buffer_count
    integer, byte = ir.IntegerType.get_signless(32), ir.IntegerType.get_unsigned(8)
    flag = [ir.RankedTensorType.get([], integer)] if kernel.interface.may_bail else []
    types = [*result_types, *flag, ir.RankedTensorType.get([kernel.scratch_size], byte)]
    aliases = [
        stablehlo.OutputOperandAlias.get([result] if len(types) > 1 else [], argument, [])
        for result, argument in kernel.interface.aliases
    ]
    *results, _ = stablehlo.CustomCallOp(
        types,
        operands,
        call_target_name=ir.StringAttr.get(TARGET),
        api_version=ir.IntegerAttr.get(integer, _TYPED_FFI),
        backend_config=ir.DictAttr.get({"key": ir.StringAttr.get(kernel.key)}),
        operand_layouts=_row_major([operand.type for operand in operands]),
        result_layouts=_row_major(types),
        output_operand_aliases=ir.ArrayAttr.get(aliases),
    ).results
    for number in kernel.interface.summed:
        results[number] = _sum_of_parts(results[number])
    if not flag:
        return results
    *results, bailed = results
    choice = stablehlo.CaseOp(result_types, index=bailed, num_branches=2)
    with ir.InsertionPoint(choice.regions[0].blocks.append()):
        stablehlo.return_(results)
    with ir.InsertionPoint(choice.regions[1].blocks.append()):
        stablehlo.return_(list(in_xla()))
    return list(choice.results)


def _sum_of_parts(parts: Any) -> Any:
    """As plain additions, which XLA fuses into whatever reads their total."""
    kind = ir.RankedTensorType(parts.type)
    count, *shape = kind.shape
    starts, steps = [0] * len(shape), [1] * kind.rank
    rows = (stablehlo.slice(parts, [n, *starts], [n + 1, *shape], steps) for n in range(count))
    total = functools.reduce(stablehlo.add, rows)
    return stablehlo.reshape(ir.RankedTensorType.get(shape, kind.element_type), total)


def _row_major(types: Sequence[ir.Type]) -> ir.ArrayAttr:
    orders: list[Any] = [np.arange(ir.RankedTensorType(kind).rank)[::-1].copy() for kind in types]
    index = ir.IndexType.get()
    return ir.ArrayAttr.get([ir.DenseIntElementsAttr.get(order, type=index) for order in orders])


def _lower(context: Any, *operands: Any, draft: Draft, types: Sequence[Any]) -> Sequence[Any]:
    kernel = draft.kernel()
    context.module_context.add_keepalive(kernel)
    return call(kernel, operands, in_xla=list)


# For a kernel that never bails out. Whoever binds it sees that it is lowered only for this CPU.
kernel_p = Primitive("tracer_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *_, draft, types: [ShapedArray(x.shape, x.dtype) for x in types])
mlir.register_lowering(kernel_p, _lower)
