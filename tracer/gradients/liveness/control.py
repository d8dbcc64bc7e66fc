"""Liveness into and out of calls, branches and loops. Masks cross as further operands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tracer.gradients.liveness.interpreter import handles, run
from tracer.gradients.liveness.layouts import among_masks, beside, laid_out, loosened
from tracer.gradients.liveness.masks import (
    Fact,
    Mask,
    State,
    Tracked,
    as_mask,
    is_cotangent,
    is_zero,
    new_mask,
)
from tracer.ir import compat
from tracer.ir.graph import Graph, Node
from tracer.ir.inlining import is_call
from tracer.ir.jaxprs import bind_node, trace_graph

# What of a state can cross the boundary of a graph: the shape of its mask, or a plain fact.
Outline = Fact | tuple[int, ...]


def _outline(state: State) -> Outline:
    return state.shape if isinstance(state, Mask) else state


def _join(a: Outline, b: Outline, rank: int) -> Outline:
    """An outline that fits either, as for the result of two branches."""
    if a == b:
        return a
    if isinstance(a, Fact) and isinstance(b, Fact):
        if is_zero(a) and is_zero(b):
            return Fact.DEAD
        if Fact.COEFFICIENT in (a, b):
            return Fact.LIVE if is_cotangent(a) or is_cotangent(b) else Fact.COEFFICIENT
    return jnp.broadcast_shapes((1,) * rank, *(e for e in (a, b) if not isinstance(e, Fact)))


def _pack(items: Sequence[Tracked], outlines: Sequence[Outline]) -> tuple[list[Any], list[Any]]:
    """The arrays, and a mask for each outline that has one."""
    pairs = zip(items, outlines, strict=True)
    masks = [_mask_of(item, each) for item, each in pairs if not isinstance(each, Fact)]
    return [item.array for item in items], masks


def _mask_of(item: Tracked, shape: tuple[int, ...]) -> Any:
    with among_masks(item.array):
        mask = jnp.broadcast_to(as_mask(item.state, len(shape)).array, shape)
    with beside(item.array):
        # Inside shard_map a mask must vary among devices as its array does.
        return laid_out(mask, item.array) | lax.full_like(item.array, False, bool, ())


def _unpack(packed: Sequence[Sequence[Any]], outlines: Sequence[Outline]) -> list[Tracked]:
    arrays, remaining = packed[0], iter(packed[1])
    return [
        Tracked(array, each if isinstance(each, Fact) else new_mask(loosened(next(remaining))))
        for array, each in zip(arrays, outlines, strict=True)
    ]


def _result_outlines(body: Graph, outlines: Sequence[Outline]) -> list[Outline]:
    found: list[Outline] = []

    def probe(*arrays: Any) -> list[Any]:
        stand_ins = [Tracked(each, Fact.LIVE) for each in arrays]
        results = run(body, _unpack(_pack(stand_ins, outlines), outlines))
        found.extend(_outline(each.state) for each in results)
        return []

    trace_graph(probe, (value.type for value in body.inputs))
    return found


@handles("jit", "call", "closed_call", "eval_jaxpr", "remat2", "cond")
def _call(node: Node, *operands: Tracked) -> Sequence[Tracked]:
    bodies = node.graphs()
    if is_call(node):
        return run(bodies[0], operands)
    index, passed = (operands[:1], operands[1:]) if node.op == "cond" else ((), operands)
    given = [_outline(each.state) for each in passed]
    arrays, masks = _pack(passed, given)
    returned = _result_outlines(bodies[0], given)
    for body in bodies[1:]:
        pairs = zip(returned, _result_outlines(body, given), node.outputs, strict=True)
        returned = [_join(a, b, len(value.shape)) for a, b, value in pairs]

    def with_masks(body: Graph) -> Graph:
        def call(*flat: Any) -> list[Any]:
            inner = _unpack((flat[: len(arrays)], flat[len(arrays) :]), given)
            results, result_masks = _pack(run(body, inner), returned)
            return results + result_masks

        types = [*(value.type for value in body.inputs), *map(jax.typeof, masks)]
        return replace(trace_graph(call, types), origin=None)

    wider = node.map_graphs(with_masks)
    added = sum(not isinstance(each, Fact) for each in returned)
    wider = replace(wider, params=compat.with_more_operands(wider.params, len(masks), added))
    found = bind_node(wider, [*(each.array for each in index), *arrays, *masks])
    return _unpack((found[: len(returned)], found[len(returned) :]), returned)


@handles("scan")
def _scan(node: Node, *operands: Tracked) -> Sequence[Tracked]:
    (body,), span = node.graphs(), compat.scan_carries(node.params)
    fixed, initial, sliced = (
        operands[: span.start],
        operands[span.start : span.stop],
        operands[span.stop :],
    )
    length, count = node.params["length"], len(span)
    # A mask that is the same at every step is sliced like the others: XLA fuses the broadcast.
    whole = [(length, *x.state.shape[1:]) if isinstance(x.state, Mask) else x.state for x in sliced]
    per_step = [each if isinstance(each, Fact) else each[1:] for each in whole]

    carried = [_outline(each.state) for each in initial]
    while True:
        returned = _result_outlines(
            body, [*(_outline(x.state) for x in fixed), *carried, *per_step]
        )
        pairs = zip(carried, returned, node.outputs, strict=False)
        joined = [_join(a, b, len(value.shape)) for a, b, value in pairs]
        if joined == carried:
            break
        carried = joined

    def step(carry: Any, xs: Any) -> Any:
        results = run(body, [*fixed, *_unpack(carry, carried), *_unpack(xs, per_step)])
        return _pack(results[:count], carried), _pack(results[count:], returned[count:])

    options = {name: node.params[name] for name in ("reverse", "unroll")}
    options["length"] = None if sliced else length  # it refuses to be told a symbolic one
    final, stacked = lax.scan(step, _pack(initial, carried), _pack(sliced, whole), **options)
    # The last step has the last word: a sum that starts dead ends live.
    results = [
        Tracked(each.array, last) if last is Fact.LIVE else each
        for each, last in zip(_unpack(final, carried), returned, strict=False)
    ]
    return results + _unpack(stacked, returned[count:])


@handles("shard_map")
def _shard_map(node: Node, *operands: Tracked) -> Sequence[Tracked]:
    """Masks go in, but none comes out."""
    (body,), params = node.graphs(), node.params
    given = [_outline(each.state) for each in operands]
    specs = [
        jax.P(*(None if size == 1 else axis for axis, size in zip(spec, each, strict=False)))
        for spec, each in zip(params["in_specs"], given, strict=True)
        if not isinstance(each, Fact)
    ]
    facts: list[State] = []

    def call(arrays: Any, masks: Any) -> tuple[Any, ...]:
        results = run(body, _unpack((arrays, masks), given))
        facts.extend(Fact.LIVE if isinstance(x.state, Mask) else x.state for x in results)
        return tuple(each.array for each in results)

    mapped = jax.shard_map(
        call,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return list(map(Tracked, mapped(*_pack(operands, given)), facts))
