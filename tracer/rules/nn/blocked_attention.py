"""Attention in a loop over blocks of queries, so that no array has all the scores."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters.ad import zeros_like_aval
from jax.typing import ArrayLike

from tracer.ir import compat
from tracer.ir.axes import Window, operand_windows
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.rewrites.costs import NEAR, Estimate, Limit, Range
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Rewriter
from tracer.rewrites.rule import CPU_ONLY, graph_rule
from tracer.rewrites.site import Site
from tracer.rules.blocks.costs import FUSED_ALONG_ROWS
from tracer.rules.nn.attention import LIGHT, Attention, attentions
from tracer.rules.parts import bind_block, counts_places
from tracer.rules.ranks import earliest_ranks

_REDONE = LIGHT | {"dot_general", "slice", "gather", "pad"}
_ON_BITS = frozenset({"shift_right_logical", "bitcast_convert_type"})  # as `random.uniform` has

Lengths = Mapping[int, int]  # of a block, by label


class _Blocked(NamedTuple):
    attention: Attention
    lengths: Lengths
    passes: Sequence[Sequence[Node]]  # the results of each loop


def _blocked(site: Site) -> Iterator[_Blocked]:
    machine = site.machine
    least = 0 if machine.ignores_costs else machine.least_attention_scores / NEAR
    found = [(each, cut) for each in attentions(site, least) if (cut := _lengths(each, machine))]
    if not found:
        return
    results = {node.outputs[0] for each, _ in found for node in each.results}
    ranks = earliest_ranks(site.graph, lambda node: [value in results for value in node.inputs])
    for attention, lengths in found:
        passes = defaultdict(list)
        for node in attention.results:
            passes[ranks[node.outputs[0]]].append(node)
        site.visit(attention.scores)
        yield _Blocked(attention, lengths, list(passes.values()))


def _lengths(attention: Attention, machine: Machine) -> Lengths:
    """Those along which a block is less than the whole."""
    shape, queries = attention.shape, attention.queries
    fixed = math.prod(n for label, n in enumerate(shape) if label not in attention.separable)
    wanted = max(machine.least_queries_per_block, machine.scores_per_block // fixed)
    lengths = {queries: shape[queries]}
    if shape[queries] >= 2 * wanted:
        sizes = range(wanted, wanted // 2, -1)
        lengths[queries] = min(sizes, key=lambda size: shape[queries] % size > 0)
    room = machine.scores_per_block // (fixed * lengths[queries])
    for label in sorted(attention.separable - {queries}, reverse=True):
        sizes = range(1, max(1, min(room, shape[label])) + 1)
        lengths[label] = max(size for size in sizes if shape[label] % size == 0)
        room //= lengths[label]
    return {label: n for label, n in sorted(lengths.items()) if n < shape[label]}


def _costs(found: _Blocked, node: Node, machine: Machine) -> Iterator[Estimate]:
    attention, scores = found.attention, node.outputs[0].size
    queries, keys = attention.shape[attention.queries], attention.shape[attention.keys]
    yield Range("there are {} scores", scores, least=machine.least_attention_scores)
    most = machine.most_keys_per_query * queries
    yield Range("each query has {} keys", keys, least=machine.least_attention_keys, most=most)
    large = (x for x in attention.results if attention.is_quadratic(attention.steps[x].result))
    kept = sum(each.outputs[0].size for each in large)
    yield Limit(2 * kept, scores, "an array as large as the scores is needed elsewhere too")
    yield Limit(len(found.passes), 2, f"it would compute the scores {len(found.passes)} times")
    is_plain = len(attention.results) == 1 and all(
        x.op in FUSED_ALONG_ROWS for x in attention.steps
    )
    yield Limit(is_plain and compat.BLOCKS_PLAIN_ATTENTION, 0, "this XLA runs it in blocks too")


@graph_rule(_blocked, _costs, platforms=CPU_ONLY)
def block_attention(found: _Blocked, rewriter: Rewriter) -> None:
    """A query needs only its own scores, and the keys' gradients are sums over the queries.

    The backward pass computes its block of scores again, in place of keeping them all.
    """
    for nodes in found.passes:
        build = partial(_in_blocks, found, nodes, rewriter.site.producers)
        rewriter.replace([node.outputs[0] for node in nodes], found.attention.scores, build)


def _in_blocks(
    found: _Blocked, nodes: Sequence[Node], producers: Mapping[Value, Node], arrays: Arrays
) -> list[Array]:
    attention, shape = found.attention, found.attention.shape

    def looped(totals: list[Array], lengths: Lengths, first_query: int) -> list[Array]:
        firsts = {label: first_query * (label == attention.queries) for label in lengths}
        counts = [(shape[label] - firsts[label]) // length for label, length in lengths.items()]
        grid = np.indices(counts, np.int32).reshape(len(counts), -1)
        corners = {x: firsts[x] + row * lengths[x] for x, row in zip(lengths, grid, strict=True)}

        def step(totals: list[Array], starts: Mapping[int, Any]) -> tuple[list[Array], None]:
            block = _Block(attention, lengths, starts, producers, arrays)
            return list(map(block.added_to, totals, nodes)), None

        return lax.scan(step, totals, corners)[0]

    totals = looped([_accumulator(node.outputs[0]) for node in nodes], found.lengths, 0)
    queries = shape[attention.queries]
    if left := queries % found.lengths.get(attention.queries, queries):
        totals = looped(totals, {**found.lengths, attention.queries: left}, queries - left)
    return [total.astype(node.outputs[0].dtype) for total, node in zip(totals, nodes, strict=True)]


def _accumulator(total: Value) -> Array:
    """Narrow floats are added up in float32, as one product would add them."""
    is_narrow = total.is_inexact and total.dtype.itemsize < 4
    return zeros_like_aval(total.type).astype("float32" if is_narrow else total.dtype)


def _key(value: Value, window: Window) -> tuple[Value, Window]:
    return value, tuple(None if n == 1 else x for n, x in zip(value.shape, window, strict=True))


class _Block:
    def __init__(
        self,
        attention: Attention,
        lengths: Lengths,
        starts: Mapping[int, Array],
        producers: Mapping[Value, Node],
        arrays: Arrays,
    ) -> None:
        self._attention, self._lengths, self._starts = attention, lengths, starts
        self._producers, self._arrays = producers, arrays
        self._made: dict[tuple[Value, Window], Array] = {}

    def added_to(self, total: Array, node: Node) -> Array:
        step = self._attention.steps[node]
        block = self._computed(node, step.result, step.operands).astype(total.dtype)
        if not step.reduced.isdisjoint(self._lengths):
            block += self._sliced(total, step.result)
        corner = self._corner(step.result)
        return lax.dynamic_update_slice(total, block, corner, allow_negative_indices=False)

    def _part(self, value: Value, window: Window) -> Array:
        wanted = _key(value, window)
        pending = [wanted]  # a chain of operations may be longer than Python's stack allows
        while pending:
            key = value, window = pending.pop()
            if key in self._made:
                continue
            node = self._producers.get(value)
            if node is None or (operands := self._operands(node, window)) is None:
                self._made[key] = self._sliced(self._arrays.or_literal(value), window)
            elif missing := [x for x in map(_key, node.inputs, operands) if x not in self._made]:
                pending += [key, *reversed(missing)]
            else:
                self._made[key] = self._computed(node, window, operands)
        return self._made[wanted]

    def _operands(self, node: Node, window: Window) -> Sequence[Window] | None:
        """What to compute `window` from, if it is not read from the whole array."""
        attention, result = self._attention, node.outputs[0]
        if (step := attention.steps.get(node)) and step.reduced - {attention.keys}:
            return None
        if not (attention.is_quadratic(window) or result in attention.statistics):
            return None
        if counts_places(node):
            return [()] * len(node.inputs)
        if node.op in _ON_BITS and node.inputs[0].shape == result.shape:
            return [window[: len(value.shape)] for value in node.inputs]
        is_known = node.op in _REDONE or result in attention.statistics
        if not is_known or not has_fixed_sizes(node.inputs):
            return None
        is_same = step is not None and step.result == window
        return step.operands if step and is_same else operand_windows(node, window)

    def _computed(self, node: Node, window: Window, operands: Sequence[Window]) -> Array:
        parts = list(map(self._part, node.inputs, operands))
        labels = ((axis, x) for axis, x in enumerate(window) if x is not None)
        starts = {axis: self._starts[x] for axis, x in labels if x in self._starts}
        return bind_block(node, parts, self._shape(node.outputs[0].shape, window), starts)

    def _sliced(self, array: Array, window: Window) -> Array:
        if self._lengths.keys().isdisjoint(window):
            return array
        shape = self._shape(jnp.shape(array), window)
        return lax.dynamic_slice(array, self._corner(window), shape, allow_negative_indices=False)

    def _shape(self, whole: Sequence[int], window: Window) -> list[int]:
        axes = zip(whole, window, strict=True)
        return [n if label is None else self._lengths.get(label, n) for n, label in axes]

    def _corner(self, window: Window) -> list[ArrayLike]:
        zero = np.int32(0)
        return [zero if label is None else self._starts.get(label, zero) for label in window]
