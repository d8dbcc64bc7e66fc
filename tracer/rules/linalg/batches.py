"""Batches of products that `vmap` makes where one product would do."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir import ops
from tracer.ir.axes import bind_within, operand_axes, resized
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.ops import Dot
from tracer.rewrites.costs import Estimate, Gain, Work
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import MOST_SUMMED, WIDE_NUMBERS

_MAX_DEPTH = 16
_CARRY_REPEATS = ops.ELEMENTWISE | ops.REARRANGEMENTS | ops.REDUCTIONS | {"slice"}


def _chosen_anyway(node: Node, site: Site) -> Value | None:
    """What a `select` gives if its cases are one value. `vmap(cond)` stops the gradient of one."""
    if node.op != "select_n":
        return None
    makers = [(case, site.producer(case)) for case in node.inputs[1:]]
    cases = {x.inputs[0] if x and x.op == "stop_gradient" else case for case, x in makers}
    return cases.pop() if len(cases) == 1 else None


def _repeats(value: Value, axis: int | None, site: Site, depth: int = 0) -> bool:
    """Whether `value` is known to be the same all along `axis`."""
    if axis is None or value.shape[axis] == 1:
        return True
    known, node = site.memo.setdefault(__name__, {}), site.producer(value)
    if node is None or node.op not in _CARRY_REPEATS or depth > _MAX_DEPTH:
        return False
    if (value, axis) not in known:
        if case := _chosen_anyway(node, site):
            operands = [(case, axis)]
        elif has_fixed_sizes(node.inputs) and (axes := operand_axes(node, axis)):
            operands = list(zip(node.inputs, axes, strict=True))  # type: ignore[arg-type]
        else:
            return False
        known[value, axis] = all(_repeats(*each, site, depth + 1) for each in operands)
    return bool(known[value, axis])


def _one_member(value: Value, axis: int, site: Site, arrays: Arrays) -> Array:
    """The first slice of a value that repeats along `axis`, without making the others."""

    @functools.cache
    def first(value: Value, axis: int | None) -> Array:
        if axis is None or value.shape[axis] == 1:
            return arrays[value]
        node = site.producers[value]
        if case := _chosen_anyway(node, site):
            return first(case, axis)
        operands = list(map(first, node.inputs, operand_axes(node, axis) or ()))
        return bind_within(node, operands, resized(value.shape, axis, 1))

    return lax.squeeze(first(value, axis), [axis])


class _Shared(NamedTuple):
    site: Site
    side: int
    place: int  # among the batch axes


def _shared(site: Site) -> _Shared | None:
    node, product = site.node, Dot(site.node)
    if not has_fixed_sizes((*node.inputs, *node.outputs)) or product.names_an_algorithm:
        return None
    for side in sorted((0, 1), key=lambda side: -node.inputs[side].size):
        for place, axis in enumerate(product.batch[side]):
            if node.inputs[side].shape[axis] > 1 and _repeats(node.inputs[side], axis, site):
                return _Shared(site, side, place)
    return None


def _sharing_costs(found: _Shared, node: Node, machine: Machine) -> Iterator[Estimate]:
    before, (result,), operand = Work.of_dot(node), node.outputs, node.inputs[found.side]
    saved = operand.size - operand.size // result.shape[found.place]
    yield Gain(before, Work(before.products, before.elements - saved))


@node_rule("dot_general", _shared, _sharing_costs)
def shared_operand(found: _Shared, node: Node, arrays: Arrays) -> Array:
    """A batch of products with one and the same matrix is one product with that matrix."""
    product, (result,), (site, side, place) = Dot(node), node.outputs, found
    rank, operands = len(result.shape), arrays.of(node.inputs)
    summed = range(rank, rank + product.contracted_rank)
    labels = [list(each) for each in product.operand_labels(range(rank), summed)]
    operands[side] = _one_member(node.inputs[side], product.batch[side][place], site, arrays)
    labels[side].remove(place)
    return _contracted(product, operands, labels, list(range(rank)))


def _contracted(
    like: Dot, operands: Sequence[Array], labels: Sequence[Sequence[int]], result: Sequence[int]
) -> Array:
    """The sum over the labels that `result` lacks, all of which both operands have."""
    common = [label for label in labels[0] if label in labels[1]]
    batch, summed = ([x for x in common if (x in result) == is_kept] for is_kept in (True, False))
    axes = [tuple(tuple(map(own.index, some)) for own in labels) for some in (summed, batch)]
    order = batch + [label for own in labels for label in own if label not in common]
    return lax.transpose(like.apply(operands, *axes), [order.index(label) for label in result])


class _Mask(NamedTuple):
    """A `select` between a term and zero, whose choice changes only from example to example."""

    value: Value
    keeps_where_true: bool
    labels: tuple[int, ...]


class _Term(NamedTuple):
    product: Dot
    labels: tuple[int, ...]  # of its result: the axes that they are in the whole sum
    masks: tuple[_Mask, ...]


def _examples(site: Site) -> list[_Term] | None:
    (terms,), summed = site.node.inputs, site.node.params["axes"]
    if terms.dtype.name not in WIDE_NUMBERS or not has_fixed_sizes([terms]) or not summed:
        return None
    found = []
    pending: list[tuple[Value, tuple[int, ...], tuple[_Mask, ...]]]
    pending = [(terms, tuple(range(len(terms.shape))), ())]
    while pending:
        value, labels, masks = pending.pop()
        node = site.producer(value)
        if site.constant(value) == 0:
            continue
        if node is None or site.uses(value) > 1 or site.is_hoisted(node):
            return None
        if node.op in ops.ADDITIONS and all(each.shape == value.shape for each in node.inputs):
            pending += [(each, labels, masks) for each in node.inputs]
        elif ops.changes_only_weak_type(node):
            pending.append((node.inputs[0], labels, masks))
        elif node.op == "transpose":
            order = node.params["permutation"]
            moved = tuple(labels[order.index(axis)] for axis in range(len(order)))
            pending.append((node.inputs[0], moved, masks))
        elif mask := _mask_of_examples(node, labels, summed, site):
            pending.append((node.inputs[1 + mask.keeps_where_true], labels, (*masks, mask)))
        elif node.op == "dot_general" and _is_per_example(node, labels, summed):
            found.append(_Term(Dot(node), labels, masks))
        else:
            return None
    for term in found:
        if (count := term.product.depth * terms.size // site.node.outputs[0].size) > MOST_SUMMED:
            raise Decline(f"it would add {count} terms in sequence, which loses digits")
    return found or None


def _is_per_example(node: Node, labels: Sequence[int], summed: Sequence[int]) -> bool:
    product, dtype = Dot(node), node.outputs[0].dtype
    is_plain = all(each.dtype == dtype for each in node.inputs) and has_fixed_sizes(node.inputs)
    is_batched = set(summed) <= set(labels[: product.batch_rank])
    return is_plain and is_batched and not product.names_an_algorithm


def _mask_of_examples(
    node: Node, labels: tuple[int, ...], summed: Sequence[int], site: Site
) -> _Mask | None:
    if node.op != "select_n" or node.inputs[0].dtype != bool or len(node.inputs) != 3:
        return None
    choice, if_false, if_true = node.inputs
    others = [axis for axis in range(len(choice.shape)) if labels[axis] not in summed]
    if 0 not in (site.constant(if_false), site.constant(if_true)):
        return None
    if not all(_repeats(choice, axis, site) for axis in others):
        return None
    return _Mask(choice, site.constant(if_false) == 0, labels[: len(choice.shape)])


def _summing_costs(terms: list[_Term], node: Node, machine: Machine) -> Iterator[Estimate]:
    before = sum((Work.of_dot(term.product.node) for term in terms), Work())
    saved = len(terms) * (node.inputs[0].size - node.outputs[0].size)
    masked = sum(x.size for term in terms if term.masks for x in term.product.node.inputs)
    after = Work(before.products, before.elements - saved + 2 * masked)
    yield Gain(before + Work(node.inputs[0].size, node.inputs[0].size), after)


@node_rule("reduce_sum", _examples, _summing_costs)
def sum_over_examples(terms: list[_Term], node: Node, arrays: Arrays) -> Array:
    """A sum of products over their batch is one product that contracts the batch too.

    An example that is masked out is zeroed in both factors, so that no NaN of it comes back.
    """
    summed, rank = node.params["axes"], len(node.inputs[0].shape)
    kept = [axis for axis in range(rank) if axis not in summed]
    totals = []
    for product, result, masks in terms:
        labels = product.operand_labels(result, range(rank, rank + product.contracted_rank))
        operands = arrays.of(product.node.inputs)
        for mask in masks:
            operands = [
                _masked(*each, mask, summed, arrays) for each in zip(operands, labels, strict=True)
            ]
        totals.append(_contracted(product, operands, labels, kept))
    return functools.reduce(lax.add, totals)


def _masked(
    x: Array, labels: Sequence[int], mask: _Mask, summed: Sequence[int], arrays: Arrays
) -> Array:
    choice = arrays[mask.value][tuple(slice(None) if at in summed else 0 for at in mask.labels)]
    axes = [labels.index(label) for label in mask.labels if label in summed]
    order = sorted(range(len(axes)), key=axes.__getitem__)
    choice = lax.broadcast_in_dim(choice.transpose(order), x.shape, sorted(axes))
    return jnp.where(choice, x, 0) if mask.keeps_where_true else jnp.where(choice, 0, x)
