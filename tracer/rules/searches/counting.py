"""Searches that compare each query with the whole table, as `method="compare_all"` does."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.graph import Node, has_fixed_sizes
from tracer.ir.jaxprs import bind_node
from tracer.rewrites.costs import Estimate, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import CPU_ONLY, node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import WIDE_FLOATS
from tracer.rules.searches.steps import TESTS

_PER_PASS = 16  # elements of the table; XLA does not vectorise a much longer sum


class _Count(NamedTuple):
    comparison: Node  # of a table, and of queries that are the same all along the summed axis
    axis: int


def _summed_comparison(site: Site) -> _Count | None:
    node, (total,) = site.node, site.node.outputs
    if len(node.params["axes"]) != 1 or total.dtype.kind not in "iu":
        return None
    (axis,), (terms,) = node.params["axes"], node.inputs
    maker = site.producer(terms)
    while maker and maker.op == "convert_element_type" and site.uses(terms) == 1:
        if terms.dtype.kind not in "iu":
            return None
        (terms,) = maker.inputs
        maker = site.producer(terms)
    if not maker or maker.op not in TESTS or site.uses(terms) > 1 or not has_fixed_sizes([terms]):
        return None
    table, queries = maker.inputs
    if table.is_inexact and table.dtype.name not in WIDE_FLOATS:
        return None  # XLA rounds these only where it stores them, and a loop would store them
    is_outer = len(table.shape) == len(queries.shape) and queries.shape[axis] == 1
    return _Count(maker, axis) if is_outer and table.size < terms.size else None


def _costs(found: _Count, node: Node, machine: Machine) -> Iterator[Estimate]:
    table = found.comparison.inputs[0]
    queries = node.inputs[0].size // table.size
    yield Range("a table has {} queries", queries, least=machine.least_counted_queries)
    yield Range("it makes {} comparisons", node.inputs[0].size, least=machine.least_comparisons)


@node_rule("reduce_sum", _summed_comparison, _costs, exact=True, platforms=CPU_ONLY)
def count_comparisons(found: _Count, node: Node, arrays: Arrays) -> Array:
    """Count a few elements of the table in each pass over the queries. XLA stores every pair."""
    table, queries = arrays.of(found.comparison.inputs)
    table, queries = jnp.moveaxis(table, found.axis, 0), queries.squeeze(found.axis)
    dtype = node.outputs[0].dtype

    def hits(element: Array) -> Array:
        return bind_node(found.comparison, [element, queries])[0].astype(dtype)

    def one_pass(total: Array, elements: Array) -> tuple[Array, None]:
        for place in range(len(elements)):
            total += hits(elements[place])
        return total, None

    passes = (len(table) - 1) // _PER_PASS
    first, later = jnp.split(table, [len(table) - passes * _PER_PASS])
    total, _ = one_pass(hits(first[0]), first[1:])
    if passes:
        later = later.reshape(passes, _PER_PASS, *table.shape[1:])
        total, _ = lax.scan(one_pass, total, later, unroll=passes == 1)
    return total
