"""Liveness into and out of calls, branches and loops. Masks cross as further operands."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax

from tracer.gradients.carries import reached_in_any_step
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
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import is_call
from tracer.ir.jaxprs import as_function, bind_node, trace_graph
from tracer.ir.ops import Scan

# What of a state can cross the boundary of a graph: the shape of its mask, or a plain fact.
Outline = Fact | tuple[int, ...]

_EXACT_ROUNDS = 3  # how often a scan's body is traced before its carries' masks are widened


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


class _Cleaned(NamedTuple):
    """A body that takes masks after its inputs, and returns masks after its results."""

    run: Callable[..., list[Any]]
    returned: list[Outline]

    def __call__(self, arrays: Sequence[Any], masks: Sequence[Any]) -> list[Tracked]:
        return _unpack(_halves(self.run(*arrays, *masks), len(self.returned)), self.returned)


# A body is traced once to learn its outlines. Tracing it again to use it would double the work
# at each level of nesting.
_cleaned_bodies: WeakKeyDictionary[Graph, dict[tuple[Outline, ...], _Cleaned]] = WeakKeyDictionary()


def _cleaned(body: Graph, given: Sequence[Outline]) -> _Cleaned:
    known = _cleaned_bodies.setdefault(body, {})
    if tuple(given) in known:
        return known[tuple(given)]
    returned: list[Outline] = []

    def masks_for(*arrays: Any) -> list[Any]:
        return _pack([Tracked(each, Fact.LIVE) for each in arrays], given)[1]

    def call(*flat: Any) -> list[Any]:
        results = run(body, _unpack(_halves(flat, len(given)), given))
        returned.extend(_outline(each.state) for each in results)
        arrays, masks = _pack(results, returned)
        return arrays + masks

    types = [value.type for value in body.inputs]
    types += [value.type for value in trace_graph(masks_for, types).outputs]
    known[tuple(given)] = _Cleaned(as_function(trace_graph(call, types)), returned)
    return known[tuple(given)]


def _halves(flat: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any]]:
    return flat[:count], flat[count:]


def _join_all(a: Sequence[Outline], b: Sequence[Outline], values: Sequence[Value]) -> list[Outline]:
    return [_join(x, y, len(value.shape)) for x, y, value in zip(a, b, values, strict=False)]


@handles("jit", "call", "closed_call", "eval_jaxpr", "remat2", "cond")
def _call(node: Node, *operands: Tracked) -> Sequence[Tracked]:
    bodies = node.graphs()
    if is_call(node):
        return run(bodies[0], operands)
    index, passed = _halves(operands, 1 if node.op == "cond" else 0)
    given = [_outline(each.state) for each in passed]
    arrays, masks = _pack(passed, given)
    returned = _cleaned(bodies[0], given).returned
    for body in bodies[1:]:
        returned = _join_all(returned, _cleaned(body, given).returned, node.outputs)

    def with_masks(body: Graph) -> Graph:
        def call(*flat: Any) -> list[Any]:
            found = _cleaned(body, given)(*_halves(flat, len(arrays)))
            results, result_masks = _pack(found, returned)
            return results + result_masks

        types = [*(value.type for value in body.inputs), *map(jax.typeof, masks)]
        return replace(trace_graph(call, types), origin=None)

    wider = node.map_graphs(with_masks)
    added = sum(not isinstance(each, Fact) for each in returned)
    wider = replace(wider, params=compat.with_more_operands(wider.params, len(masks), added))
    found = bind_node(wider, [*(each.array for each in index), *arrays, *masks])
    return _unpack(_halves(found, len(returned)), returned)


@handles("scan")
def _scan(node: Node, *operands: Tracked) -> Sequence[Tracked]:
    scan = Scan(node)
    fixed, initial, sliced = scan.split(operands)
    count = len(initial)
    # A mask that is the same at every step is sliced like the others: XLA fuses the broadcast.
    whole: list[Outline] = [
        (scan.length, *x.state.shape[1:]) if isinstance(x.state, Mask) else x.state for x in sliced
    ]
    per_step = [each if isinstance(each, Fact) else each[1:] for each in whole]
    constant = [_outline(each.state) for each in fixed]
    carried = _settled(scan, constant, list(map(_at_first, initial)), per_step)
    body = _cleaned(scan.body, [*constant, *carried, *per_step])
    fixed_arrays, fixed_masks = _pack(fixed, constant)

    def step(carry: Any, xs: Any) -> Any:
        results = body([*fixed_arrays, *carry[0], *xs[0]], [*fixed_masks, *carry[1], *xs[1]])
        return _pack(results[:count], carried), _pack(results[count:], body.returned[count:])

    options = {name: node.params[name] for name in ("reverse", "unroll")}
    options["length"] = None if sliced else scan.length  # it refuses to be told a symbolic one
    final, stacked = lax.scan(step, _pack(initial, carried), _pack(sliced, whole), **options)
    # The last step has the last word: a sum that starts dead ends live.
    results = [
        Tracked(each.array, last) if last is Fact.LIVE else each
        for each, last in zip(_unpack(final, carried), body.returned, strict=False)
    ]
    return results + _unpack(stacked, body.returned[count:])


def _at_first(carry: Tracked) -> Outline:
    """JAX fills in zeros for the cotangent of a carry that nothing reads afterwards."""
    if not is_zero(carry.state):
        return _outline(carry.state)
    is_inexact = jnp.issubdtype(jax.typeof(carry.array).dtype, jnp.inexact)
    return Fact.DEAD if is_inexact else Fact.COEFFICIENT  # a counter is no cotangent


def _settled(
    scan: Scan, constant: list[Outline], carried: list[Outline], per_step: list[Outline]
) -> list[Outline]:
    """Outlines for the carries that fit at every step."""
    for done in itertools.count(1):
        given = [*constant, *carried, *per_step]
        joined = _join_all(carried, _cleaned(scan.body, given).returned, scan.node.outputs)
        if joined == carried:
            break
        changed = [at for at, each in enumerate(joined) if each != carried[at]]
        carried = joined
        if done >= _EXACT_ROUNDS:
            carried = _widened(scan, joined, changed)
    return carried


def _widened(scan: Scan, carried: list[Outline], changed: list[int]) -> list[Outline]:
    """The carries' outlines, with the widest for each that the changed ones can still reach.

    Along a chain of carries, a change would otherwise advance by one carry for each trace.
    """
    inputs = scan.split(scan.body.inputs)[1]
    unsettled = reached_in_any_step(scan, [inputs[at] for at in changed])
    return [
        value.shape if value in unsettled and outline is not Fact.COEFFICIENT else outline
        for value, outline in zip(inputs, carried, strict=True)
    ]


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
