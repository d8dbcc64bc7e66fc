"""Many binary searches at once, in machine code."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lowering.native.routines.searching import MOST_ELEMENTS, bisect
from tracer.ir.graph import Node
from tracer.ir.jaxprs import as_function, bind_node
from tracer.ir.ops import Scan
from tracer.ir.routines import routine
from tracer.rewrites.costs import Estimate, Memory, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import WIDE_FLOATS
from tracer.rules.machine_code import NATIVE_TRAITS, may_run_natively, require_machine_code
from tracer.rules.searches.steps import Bisection, bisection_at


def _searches(site: Site) -> Bisection | None:
    found = bisection_at(site) if may_run_natively(site) else None
    if found is None or site.uses(site.node.outputs[0]) or not Scan(site.node).length:
        return None
    dtype = found.table.dtype
    if dtype.kind not in "iu" and dtype.name not in WIDE_FLOATS:
        raise Decline(f"it is for integers, float32 and float64, not for {dtype}")
    return found if max(found.table.size, site.node.outputs[1].size) < MOST_ELEMENTS else None


def _costs(found: Bisection, node: Node, machine: Machine) -> Iterator[Estimate]:
    table, places = found.table, node.outputs[1]
    yield Range("it has {} queries", places.size, least=machine.least_queries)
    yield Range("it takes {} steps", Scan(node).length, least=2)  # XLA makes one pass of one
    per_query = table.size / places.size
    yield Range("the table has {} elements a query", per_query, most=machine.most_table_per_query)
    if node.params["unroll"] != 1:  # XLA makes one pass of a few unrolled steps
        yield Range("it unrolls {} steps", Scan(node).length, least=machine.least_unrolled_probes)
    # The loop as written holds three arrays of the size of its queries.
    allowed = machine.spare_bytes + places.size * places.dtype.itemsize
    copied = table.size * max(4, table.dtype.itemsize)
    yield Memory(copied, allowed, "a copy of the table would take too much memory")


@node_rule("scan", _searches, _costs, exact=True, **NATIVE_TRAITS)
def binary_search(found: Bisection, node: Node, arrays: Arrays) -> list[Array]:
    """Finish a few searches before starting the next. XLA passes over them all for each probe."""
    require_machine_code()
    scan, places = Scan(node), node.outputs[1]
    by_table, table_axes = list(found.batching_axes), list(found.batching_axes.values())
    leading = list(range(len(by_table)))
    count = math.prod(places.shape[axis] for axis in by_table)

    def searching(*operands: Array) -> list[Array]:
        table = _canonical(operands[node.inputs.index(found.table)])
        tables = jnp.moveaxis(table, table_axes, leading).reshape(count, -1)
        (queries,) = as_function(found.queries)(*scan.split(operands)[0])
        queries = jnp.moveaxis(jnp.broadcast_to(queries, places.shape), by_table, leading)
        rows = bisect(_keys(tables), _keys(queries.reshape(count, -1)), scan.length, found.test)
        return [jnp.moveaxis(rows.reshape(queries.shape), leading, by_table).astype(places.dtype)]

    def as_written(*operands: Array) -> list[Array]:
        return bind_node(node, operands)[1:]

    (upper,) = routine(searching, as_written, *arrays.of(node.inputs))
    return [upper, upper]  # nothing reads the lower bounds


def _canonical(x: Array) -> Array:
    if x.dtype.kind != "f":
        return x
    return jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x))


def _keys(x: Array) -> Array:
    """Integers of at least 32 bits, in the total order of `x`."""
    if x.dtype.kind != "f":
        return x.astype(np.int32) if x.dtype.itemsize < 4 else x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
