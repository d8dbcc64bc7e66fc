"""A stable sort, as a bitonic network. Every element takes the same steps, so it vectorises."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.native.arithmetic import inline
from lowering.native.arrays import Array, repeat
from lowering.native.builder import Builder
from lowering.native.program import INT32, Block, Value


def _partner_masks(length: int) -> list[int]:
    """For each round, what an index is XORed with to find the element that it is compared with.

    Each merge begins by mirroring, so the lesser element always goes to the lower index. Missing
    partners past the end then act as the greatest elements, and any length can be sorted.
    """
    masks = []
    for level in range((length - 1).bit_length()):
        masks.append((2 << level) - 1)
        masks += [1 << lower for lower in reversed(range(level))]
    return masks


def sort(builder: Builder, operands: Sequence[Value], axis: int, comparator: Block) -> list[Value]:
    arrays = [Array(builder, operand) for operand in operands]
    length = operands[0].shape[axis]
    if length == 1:
        return list(operands)
    masks = _partner_masks(length)
    table = Array(builder, builder.constant(masks, INT32))
    position = arrays[0].counting(axis)

    def precedes(first: Sequence[Array], second: Sequence[Array]) -> Array:
        pairs = [array.value for pair in zip(first, second, strict=True) for array in pair]
        return Array(builder, inline(builder, comparator, pairs)[0])

    def exchange(round_number: Array, *own: Array) -> Sequence[Array]:
        partner = position.apply("xor", table.at(0, round_number).reshape([]))
        partner = (partner < length).where(partner, position)
        is_lower = position < partner
        theirs = [array.at(axis, partner) for array in own]
        pairs = list(zip(own, theirs, strict=True))
        low_origin, *low = [is_lower.where(mine, other) for mine, other in pairs]
        high_origin, *high = [is_lower.where(other, mine) for mine, other in pairs]
        swaps = precedes(high, low) | (~precedes(low, high) & (high_origin < low_origin))
        return [swaps.where(other, mine) for mine, other in pairs]

    origins = Array(builder, builder.iota(operands[0].shape, axis, INT32))
    # Operands that the comparator does not read are dropped from the loop as dead.
    order, *_ = repeat(len(masks), exchange, origins, *arrays)
    return [array.at(axis, order).value for array in arrays]
