"""Sums and products over a few coordinates, which XLA:CPU does one result at a time."""

import functools
import math
from collections.abc import Iterable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir import compat
from tracer.ir.graph import has_fixed_sizes
from tracer.rewrites.costs import WIDE_FLOATS, doubt
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Reads, rewrite
from tracer.rewrites.site import Site
from tracer.rules.chains import Chain
from tracer.rules.linalg.einsum import names_an_algorithm

_LONGEST = 8
_LEAST_TERMS = 2**15


def _total(terms: Iterable[Array]) -> Array:
    """XLA's sums start from +0, so none is -0, which `arctan2` or a division would tell apart.

    Adding that zero here would not do, because XLA drops it.
    """
    total = functools.reduce(lax.add, terms)
    return jnp.where(total == 0, 0, total)


def _short_sum(site: Site) -> tuple[Chain, Reads] | None:
    (terms,), axis = site.node.inputs, len(site.node.inputs[0].shape) - 1
    if tuple(site.node.params["axes"]) != (axis,) or not has_fixed_sizes([terms]):
        return None
    is_short = 1 < terms.shape[axis] <= _LONGEST and terms.size >= _LEAST_TERMS
    if not (is_short and terms.dtype.name in WIDE_FLOATS):
        return None
    chain = Chain.behind(terms, axis, site)
    return chain, Reads.of(chain.sources)


@rewrite(op("reduce_sum").seen_as("found", _short_sum), partitionable=False, cpu_only=True)
def unroll_short_sum(found: tuple[Chain, Reads]) -> Array:
    """A sum over a short last axis is a few additions of whole arrays, which XLA vectorises."""
    chain, arrays = found
    places = range(chain.result.shape[-1])
    terms = (chain.taken(arrays, partial(lax.index_in_dim, index=at, axis=-1)) for at in places)
    return _total(terms).squeeze(-1)


def _short_product(site: Site) -> tuple[int, ...] | None:
    """How many rows each operand gives to each of the small products."""
    node, (summed, batch) = site.node, site.node.params["dimension_numbers"]
    values = (*node.inputs, *node.outputs)
    if len(summed[0]) != 1 or not has_fixed_sizes(values):
        return None
    if (
        names_an_algorithm(node.params["precision"])
        or len({x.dtype for x in values}) > 1
        or values[0].dtype.name not in WIDE_FLOATS
    ):
        return None
    depth = values[0].shape[summed[0][0]]
    count = math.prod(values[0].shape[axis] for axis in batch[0])
    rows = tuple(each.size // (count * depth) for each in node.inputs)
    is_short = 1 < depth <= _LONGEST and (max if batch[0] else min)(rows) <= _LONGEST
    return rows if is_short and depth * values[2].size >= _LEAST_TERMS else None


@rewrite(op("dot_general").seen_as("rows", _short_product), partitionable=False, cpu_only=True)
def unroll_short_product(rows: tuple[int, ...], operands: Sequence[Array], site: Site) -> Array:
    """A product over a short axis is a sum of a few outer products."""
    summed, batch = site.node.params["dimension_numbers"]
    depth = operands[0].shape[summed[0][0]]
    if compat.BATCHES_TINY_PRODUCTS and batch[0] and min(rows) > 1 and depth < _LONGEST:
        doubt(site, "this XLA multiplies tiny matrices about as fast")
    a, b = (
        jnp.moveaxis(x, (*own, *paired), range(1 + len(paired)))
        for x, own, paired in zip(operands, summed, batch, strict=True)
    )
    lead = 1 + len(batch[0])
    a, b = jnp.expand_dims(a, range(lead - b.ndim, 0)), jnp.expand_dims(b, range(lead, a.ndim))
    return _total(a[at] * b[at] for at in range(depth))
