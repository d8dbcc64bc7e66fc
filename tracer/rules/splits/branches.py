"""What hoisting over a split and over a join have in common."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from tracer.ir.graph import Node, Value
from tracer.ir.ops import REDUCTIONS, joined_axis
from tracer.rewrites.costs import Estimate, Limit, Range, is_irrelevant
from tracer.rewrites.machines import Machine
from tracer.rewrites.site import Site

MAX_RESHAPES = 16


def enough_branches(count: int, machine: Machine) -> Range:
    return Range("there are {} branches", count, least=machine.least_branches)


def are_too_few(branches: int, machine: Machine) -> bool:
    """For a near miss, or even for the autotuner."""
    return branches < 2 or is_irrelevant([enough_branches(branches, machine)], machine)


def branch_costs(count: int, elements: int, is_fused: bool, machine: Machine) -> Iterator[Estimate]:
    yield enough_branches(count, machine)
    each = elements / count
    if is_fused:
        reason = "XLA fuses the branches into the operation that combines them"
        yield Limit(each, machine.most_fused_branch_elements, reason)
    reason = f"{count} branches of {elements // count} elements gain nothing"
    yield Limit(each, machine.most_branch_elements, reason)


def is_reduced(join: Node, site: Site) -> bool:
    """Whether its operands are joined only to be summed, or the like, which XLA does directly."""
    readers = site.readers.get(join.outputs[0], [])
    along = (x.op in REDUCTIONS and joined_axis(join) in x.params["axes"] for x in readers)
    return bool(readers) and all(along)


def scalar_behind(value: Value, site: Site) -> Value | None:
    node = site.producer(value)
    source = node.inputs[0] if node and node.op == "broadcast_in_dim" else value
    return None if source.shape else source


def filling(array: Array, shape: tuple[int, ...]) -> Array:
    return array.reshape(shape) if jnp.ndim(array) else jnp.broadcast_to(array, shape)
