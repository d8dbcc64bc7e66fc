"""Multiplying and summing in the cheapest order."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.graph import Node, has_fixed_sizes
from tracer.rewrites.costs import Estimate, Gain, Limit, Work
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import MOST_SUMMED, WIDE_NUMBERS
from tracer.rules.linalg.einsum import Einsum, Factor, follows_a_product

Group = frozenset[int]  # of labels

_ANOTHER_ORDER = 0.8  # of the time as it is written; above that, it may be the written order itself


class _Order(NamedTuple):
    work: Work
    labels: Group  # those of its result
    parts: Any  # a factor's number, or two orders whose results are multiplied


@functools.lru_cache(maxsize=1024)
def _cheapest(
    factors: tuple[Group, ...], result: Group, lengths: tuple[int, ...], machine: Machine
) -> _Order:
    def count(labels: Group) -> int:
        return math.prod(lengths[each] for each in labels)

    @functools.cache
    def best(members: tuple[int, ...]) -> _Order:
        others = (each for at, each in enumerate(factors) if at not in members)
        kept = Group().union(*(factors[at] for at in members)) & result.union(*others)
        if len(members) == 1:
            own = count(factors[members[0]])
            summing = Work(own, own + count(kept)) if kept != factors[members[0]] else Work()
            return _Order(summing, kept, members[0])
        options = []
        for taken in range(1, len(members)):
            for second in itertools.combinations(members[1:], taken):
                a, b = best(tuple(x for x in members if x not in second)), best(second)
                step = Work(count(a.labels | b.labels), sum(map(count, (a.labels, b.labels, kept))))
                options.append(_Order(a.work + b.work + step, kept, (a, b)))
        return min(options, key=lambda each: each.work.time(machine))

    return best(tuple(range(len(factors))))


def _group(labels: Sequence[int | None]) -> Group:
    return Group(each for each in labels if each is not None)


def _forms_a_gram_matrix(order: _Order, factors: Sequence[Factor]) -> bool:
    if isinstance(order.parts, int):
        return False
    if not all(isinstance(each.parts, int) for each in order.parts):
        return any(_forms_a_gram_matrix(each, factors) for each in order.parts)
    a, b = (factors[each.parts] for each in order.parts)
    summed = {x for x, y in zip(a.labels, b.labels, strict=False) if x == y} - {None, *order.labels}
    return a.value is b.value and a.labels != b.labels and bool(summed)


def _longest_sum(order: _Order, lengths: Sequence[int]) -> int:
    """Of those in its products. XLA adds pairwise only in a sum, or for a scalar result."""
    if isinstance(order.parts, int):
        return 0
    a, b = order.parts
    summed = math.prod(lengths[each] for each in (a.labels | b.labels) - order.labels)
    own = summed if order.labels and not _is_a_sum(order, lengths) else 0
    return max(own, _longest_sum(a, lengths), _longest_sum(b, lengths))


def _is_a_sum(order: _Order, lengths: Sequence[int]) -> bool:
    """Whether its last step is a batch of long inner products, which are best written as sums."""
    if isinstance(order.parts, int) or not order.labels:
        return False
    a, b = order.parts
    is_long = math.prod(lengths[each] for each in a.labels - order.labels) > MOST_SUMMED
    return a.labels == b.labels and is_long


class _Reordered(NamedTuple):
    einsum: Einsum
    order: _Order


def _reordered(site: Site) -> _Reordered | None:
    (result,) = site.node.outputs
    if result.dtype.name not in WIDE_NUMBERS or not has_fixed_sizes((*site.node.inputs, result)):
        return None
    if site.node.op == "reduce_sum" and not follows_a_product(site.node, site):
        return None
    einsum = Einsum.at(site)
    # A diagonal alone gains nothing: `einsum` takes it with a mask again.
    least_dots = 2 if site.node.op == "dot_general" and not einsum.joined else 1
    if not einsum.factors or einsum.dots < least_dots:
        return None
    groups = tuple(_group(each.labels) for each in einsum.factors)
    order = _cheapest(groups, _group(einsum.result), tuple(einsum.lengths), site.machine)
    if order.work.time(site.machine) >= _ANOTHER_ORDER * einsum.work.time(site.machine):
        return None
    if _forms_a_gram_matrix(order, einsum.factors):
        raise Decline("the cheaper order multiplies a matrix by itself, which loses digits")
    if (count := _longest_sum(order, einsum.lengths)) > MOST_SUMMED:
        raise Decline(f"the cheaper order adds {count} terms in sequence, which loses digits")
    return _Reordered(einsum, order)


def _costs(found: _Reordered, node: Node, machine: Machine) -> Iterator[Estimate]:
    before, after = found.einsum.work, found.order.work
    yield Gain(before, after)
    reason = "it would multiply nearly as much, and XLA may fuse the written order"
    yield Limit(machine.least_gain * after.products, before.products, reason)


@node_rule(("dot_general", "reduce_sum"), _reordered, _costs)
def reorder_products(found: _Reordered, node: Node, arrays: Arrays) -> Array:
    """Products associate and distribute over sums, and an identity matrix only renames an axis."""
    einsum, order = found
    factors, (result,) = einsum.factors, node.outputs
    ranks = [None, *lax.Precision]
    precision = max(einsum.precisions, key=ranks.index)

    def computed(order: _Order) -> tuple[Array, list[int]]:
        if isinstance(order.parts, int):
            value, labels, inverted = factors[order.parts]
            array = arrays[value].reshape([n for n in value.shape if n != 1])
            parts = [(1 / array if inverted else array, [x for x in labels if x is not None])]
        else:
            parts = [computed(each) for each in order.parts]
        met = dict.fromkeys(label for _, labels in parts for label in labels)
        kept = [each for each in met if each in order.labels]
        if _is_a_sum(order, einsum.lengths):
            first, second = (jnp.einsum(*part, list(met)) for part in parts)
            parts = [(first * second, list(met))]
        return jnp.einsum(*itertools.chain(*parts), kept, precision=precision), kept

    array, labels = computed(order)
    # Where all the factors are constant along an axis, its sum is a multiple.
    present = {*einsum.result, *einsum.joined, *(x for each in factors for x in each.labels)}
    repeats = math.prod(n for label, n in enumerate(einsum.lengths) if label not in present)
    array = array if repeats == 1 else array * float(repeats)
    array = jnp.einsum(array, labels, sorted(labels))  # a result's labels are its axes
    return lax.broadcast_in_dim(array, result.shape, sorted(labels))
