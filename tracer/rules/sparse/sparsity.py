"""Recognises expressions that are zero but for a few rows, and evaluates them on those rows.

The gradient of a lookup is a *write* into zeros: a scatter, or for a single index a dynamic update
or a pad. Sums and multiples of such arrays are zero in all the rows that no write reaches.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tracer.ir.graph import Node, Value
from tracer.ir.ops import SUMS
from tracer.rewrites.site import Site
from tracer.rules.sparse.rows import Rows, Windows, clamp, scatter_windows, window_axes

_WRITES = ("scatter-add", "dynamic_update_slice", "pad")
_KEEP_ZERO = ("neg", "convert_element_type", "copy", "stop_gradient", "pvary")


class Step(NamedTuple):
    """An operation of a sparse expression. Its sparse operands, None here, are earlier steps."""

    node: Node
    operands: tuple[Any, ...]

    @property
    def is_write(self) -> bool:
        return self.node.op in _WRITES


def copy_reason(site: Site) -> str:
    remedy = "use donate_argnums" if site.target.outermost else "put @compile outermost"
    return f"the table is not donated, so all of it must be copied anyway; {remedy}"


def is_sparse(value: Value, site: Site) -> bool:
    return _sparse_operands(value, site) is not None


def expression(value: Value, site: Site) -> list[Step] | None:
    """The steps that compute a sparse value, operands first.

    The walk ends early at a value with several uses, which is then the first step.
    """
    steps, pending = [], [value]
    while pending:
        current = pending.pop()
        node, positions = site.producer(current), _sparse_operands(current, site)
        if node is None or positions is None:
            return None
        dense = (None if at in positions else each for at, each in enumerate(node.inputs))
        steps.append(Step(node, tuple(dense)))
        if site.uses(current) > 1:
            break
        pending.extend(node.inputs[at] for at in positions)
    return steps[::-1]


def block_shape(write: Node) -> tuple[int, ...]:
    """The shape of one of the blocks that a write places."""
    if write.op != "scatter-add":
        return _written(write).shape
    numbers, rank = write.params["dimension_numbers"], len(write.outputs[0].shape)
    sizes = (_written(write).shape[axis] for axis in numbers.update_window_dims)
    size_of = dict(zip(window_axes(rank, numbers), sizes, strict=True))
    return tuple(size_of.get(axis, 1) for axis in range(rank))


def elements_written(write: Node) -> int:
    return math.prod(_written(write).shape)


def merges(steps: Sequence[Step]) -> int:
    """About how often `evaluate` sorts all the ids: once per sum that is scaled, or just once."""
    pairs = itertools.pairwise(step.node.op for step in steps)
    return max(1, sum(a in SUMS and b not in (*SUMS, *_WRITES) for a, b in pairs))


def evaluate(steps: Sequence[Step], shape: tuple[int, ...], axes: tuple[int, ...]) -> Rows:
    """Run the steps on rows. Duplicates are summed before any scaling, as in the dense form."""
    stack: list[list[Rows]] = []  # each entry is a sum that is yet to be taken
    for node, operands in steps:
        if node.op in _WRITES:
            if operands[0] is not None:
                stack.append([])
            stack[-1].append(Rows.of(windows_of(node, operands), shape, axes))
        elif node.op in SUMS:
            right = stack.pop()
            stack[-1] += [negated(Rows.sum(right))] if node.op == "sub" else right
        else:
            rows = Rows.sum(stack.pop())
            factors = [rows.select_from(each) for each in operands if each is not None]
            stack.append([rows.holding(elementwise(node, rows.values, *factors))])
    return Rows.sum(stack.pop())


def negated(rows: Rows) -> Rows:
    return rows.holding(lax.neg(rows.values))


def _written(write: Node) -> Value:
    return write.inputs[{"pad": 0, "dynamic_update_slice": 1, "scatter-add": 2}[write.op]]


def windows_of(write: Node, operands: Sequence[jax.Array]) -> Windows:
    shape, params = write.outputs[0].shape, write.params
    if write.op == "scatter-add":
        _, indices, updates = operands
        return scatter_windows(shape, indices, updates, params["dimension_numbers"], params["mode"])
    if write.op == "pad":
        return Windows([low for low, _, _ in params["padding_config"]], True, operands[0], True)
    _, block, *starts = operands
    room = (size - taken for size, taken in zip(shape, block.shape, strict=True))
    return Windows(list(map(clamp, starts, room)), True, block, True)


def elementwise(node: Node, values: jax.Array, *factors: jax.Array) -> jax.Array:
    if node.op in ("mul", "div"):
        factor = jnp.broadcast_to(factors[0], values.shape)
        return lax.mul(values, factor) if node.op == "mul" else lax.div(values, factor)
    return lax.neg(values) if node.op == "neg" else values.astype(node.outputs[0].dtype)


def _sparse_operands(value: Value, site: Site) -> tuple[int, ...] | None:
    """The positions of the sparse operands of a sparse value's producer; None if it is dense."""
    known: dict[Value, tuple[int, ...] | None] = site.memo.setdefault(__name__, {})
    pending = [value]
    while pending:
        current = pending[-1]
        node = None if current in known else site.producer(current)
        if node is None or node.op not in (*SUMS, *_WRITES, *_KEEP_ZERO, "mul", "div"):
            known.setdefault(pending.pop(), None)
        elif unknown := [each for each in node.inputs if each not in known]:
            pending += unknown
        else:
            alike = [
                known[each] is not None and each.shape == current.shape for each in node.inputs
            ]
            known[pending.pop()] = _classify(node, alike, site)
    return known[value]


def _classify(node: Node, sparse: Sequence[bool], site: Site) -> tuple[int, ...] | None:
    first, params = node.inputs[0], node.params
    if node.op == "pad":
        plain = all(low >= 0 and high >= 0 and not gap for low, high, gap in _static(params))
        return () if plain and site.constant(node.inputs[1]) == 0 else None
    if node.op in _WRITES:
        if node.op == "scatter-add" and first.dtype != bool and sparse[0]:
            return (0,)
        return () if first.dtype != bool and site.constant(first) == 0 else None
    if node.op in SUMS:
        return (0, 1) if all(sparse) else None
    if node.op == "mul":
        return (sparse.index(True),) if any(sparse) and not params.get("out_dtype") else None
    if node.op == "div":
        # 0 / 0 is not 0, and a divisor that varies may well hold a zero in some idle row.
        by_scalar = jnp.issubdtype(first.dtype, jnp.inexact) and _is_uniform(node.inputs[1], site)
        return (0,) if sparse[0] and by_scalar else None
    return (0,) if sparse[0] else None


def _static(params: Any) -> list[tuple[int, int, int]]:
    """A pad's configuration, with a symbolic amount read as one that crops."""
    return [
        tuple(-1 if jax.export.is_symbolic_dim(each) else each for each in edge)  # type: ignore[misc]
        for edge in params["padding_config"]
    ]


def _is_uniform(value: Value, site: Site) -> bool:
    node = site.producer(value)
    source = node.inputs[0] if node and node.op == "broadcast_in_dim" else value
    return math.prod(source.shape) == 1
