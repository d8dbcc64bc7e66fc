"""Turning the steps of a loop that Python unrolled back into a scan."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import bind_node, typed_like
from tracer.rewrites.costs import doubt
from tracer.rewrites.editor import Arrays, Editor, graph_rule
from tracer.rewrites.rule import Decline
from tracer.rules.loops.repetition import Loop, Repetitions, Source, corner
from tracer.rules.loops.scans import has_few_rows

_LEAST_NODES = 64
# A scan copies what it keeps for a gradient. XLA schedules many unrolled products so slowly that
# this pays, and it pays sooner for thin ones, whose gradients then leave the loop.
_LEAST_NODES_TO_STACK, _LEAST_THIN_NODES_TO_STACK = 1500, 400
_MOST_ELEMENTS = 2**14  # in any value of a step; with more, XLA's order and fusion gain more
_MOST_SPARE = 2**18  # elements that the scan may keep for no reader
_SLOW_IN_A_LOOP = ("conv_general_dilated",)
# Unrolled steps of nothing else become one kernel, which keeps its values in registers.
_FUSED = frozenset(
    {"add", "add_any", "sub", "mul", "neg", "abs", "max", "min", "integer_pow", "square"}
    | {"and", "or", "xor", "not", "eq", "ne", "lt", "le", "gt", "ge", "select_n"}
    | {"broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze"}
)
_MOST_FUSED_ELEMENTS = 256

Column = tuple[int, int]  # a node's offset in a step, and which of its results or operands


class _Rows(NamedTuple):
    """Rows `first`, `first + stride` and so on of what an earlier loop stacks."""

    loop: Loop
    column: Column
    first: int
    stride: int

    def read(self, stack: Array, number: Array) -> Array:
        row = self.first + self.stride * number
        return lax.dynamic_index_in_dim(stack, row, keepdims=False, allow_negative_indices=False)


@graph_rule
def reroll_loop(editor: Editor) -> None:
    """Steps that are alike are one step in a scan, which compiles once and stays in the cache."""
    if len(editor.graph.nodes) < _LEAST_NODES:
        return
    found = Repetitions(editor.graph)
    roller = _Roller(editor, found)
    for loop in found:
        if loop.period * loop.count >= _LEAST_NODES:
            editor.attempt(loop.step(0)[-1], partial(roller.roll, loop))
    roller.cut_rows()


def _operands(loop: Loop) -> Iterator[tuple[Column, Value, Source]]:
    sources = iter(loop.sources)
    for offset, node in enumerate(loop.step(0)):
        for index, value in enumerate(node.inputs):
            yield (offset, index), value, next(sources)


def _tables(loop: Loop) -> dict[Column, Any]:
    """The constants that differ from step to step. Operand -1 is a slice's or pad's corner."""
    tables = {}
    for (offset, index), value, source in _operands(loop):
        if source.kind == "constant":
            given: list[Any] = [node.inputs[index] for node in loop.column(offset)]
            if len(set(given)) > 1:
                tables[offset, index] = np.array([each.data for each in given], value.dtype)
    for offset, node in enumerate(loop.step(0)):
        if corner(node):
            starts = list(map(corner, loop.column(offset)))
            if len(set(starts)) > 1:
                tables[offset, -1] = np.array(starts, np.int32)
    return tables


def _parts(cut: Node, whole: Array, first: Value, count: int, stride: int) -> Array:
    """Neighbouring results of a split or an unstack, from `first` on, along a new leading axis."""
    axis = cut.params["axis"]
    sizes = cut.params.get("sizes", [1] * len(cut.outputs))
    at = cut.outputs.index(first) - (count - 1) * (stride < 0)
    start, width = int(sum(sizes[:at])), int(sizes[at])
    block = lax.slice_in_dim(whole, start, start + count * width, axis=axis)
    block = block.reshape(*whole.shape[:axis], count, width, *whole.shape[axis + 1 :])
    return jnp.moveaxis(block, axis, 0).reshape(count, *first.shape)[::stride]


def _lags(loop: Loop) -> dict[Column, int]:
    """How many past values of each carried result the steps read."""
    lags: dict[Column, int] = {}
    for offset, lag, index in (each.detail for each in loop.sources if each.kind == "step"):
        if lag:
            lags[offset, index] = max(lag, lags.get((offset, index), 0))
    return lags


def _result(loop: Loop, step: int, column: Column) -> Value:
    return loop.nodes[loop.start + step * loop.period + column[0]].outputs[column[1]]


class _Roller:
    def __init__(self, editor: Editor, found: Repetitions) -> None:
        self.editor, self.found = editor, found
        self.returned = set(editor.graph.outputs)
        self.stacks: dict[tuple[Loop, Column], Value] = {}
        self.rows: dict[tuple[Loop, Column], list[int]] = {}  # that are read outside their loop
        self.fed: set[tuple[Node, int]] = set()  # operands that now come from a stack

    def roll(self, loop: Loop) -> None:
        lags, tables, rows = _lags(loop), _tables(loop), self._read_outside(loop)
        fed = {at: self._rows(loop, x, y) for at, x, y in _operands(loop) if y.kind == "loop"}
        stacked = [at for at, steps in rows.items() if steps[0] < loop.count - lags.get(at, 0)]
        self._require_gain(loop, {at: len(rows[at]) for at in stacked})
        past = {at: [_result(loop, -1 - n, at) for n in range(lag)] for at, lag in lags.items()}
        feeds = {at: self.stacks[each.loop, each.column] for at, each in fed.items()}
        producers = self.editor.site.producers
        cuts = {at: (producers[x], x, y.detail) for at, x, y in _operands(loop) if y.kind == "cut"}

        def build(arrays: Arrays) -> list[Array]:
            xs = dict(tables)
            for at, (cut, part, stride) in cuts.items():
                xs[at] = _parts(cut, arrays[cut.inputs[0]], part, loop.count, stride)

            def step(past: Any, given: Any) -> tuple[Any, list[Array]]:
                number, own = given
                # Rows are read where they lie: a reversed or shortened stack would be a copy.
                own = own | {at: x.read(arrays[feeds[at]], number) for at, x in fed.items()}
                return _step(loop, arrays, stacked, past, own)

            first = {at: [arrays[value] for value in values] for at, values in past.items()}
            last, stacks = lax.scan(step, first, (np.arange(loop.count, dtype=np.int32), xs))
            pairs = (pair for at in past for pair in zip(last[at], past[at], strict=True))
            return [*stacks, *(typed_like(*pair) for pair in pairs)]

        reads = [
            value for _, value, source in _operands(loop) if source.kind in ("fixed", "constant")
        ]
        reads += [*feeds.values(), *(value for values in past.values() for value in values)]
        reads += [cut.inputs[0] for cut, _, _ in cuts.values()]
        results = self.editor.emit(loop.step(0)[-1], build, reads)
        ends = [_result(loop, loop.count - 1 - n, at) for at in past for n in range(lags[at])]
        self.editor.replace(ends, results[len(stacked) :])
        for at, stack in zip(stacked, results, strict=False):
            self.stacks[loop, at] = stack
            self.rows[loop, at] = [n for n in rows[at] if n < loop.count - lags.get(at, 0)]
        self.fed.update((node, index) for offset, index in fed for node in loop.column(offset))
        self.found.rolled(loop)

    def cut_rows(self) -> None:
        """Give each remaining reader of a step's value its row of the stack."""

        def build(stack: Value, wanted: dict[int, Value], arrays: Arrays) -> list[Array]:
            rows = (lax.index_in_dim(arrays[stack], n, keepdims=False) for n in wanted)
            return list(map(typed_like, rows, wanted.values()))

        for (loop, at), stack in self.stacks.items():
            values = {n: _result(loop, n, at) for n in self.rows[loop, at]}
            wanted = {n: value for n, value in values.items() if self._is_read(value, loop)}
            cut = self.editor.emit(loop.step(0)[at[0]], partial(build, stack, wanted), [stack])
            self.editor.replace(wanted.values(), cut)

    def _is_read(self, value: Value, loop: Loop) -> bool:
        """Whether anything after `loop` reads one of its values by itself."""
        later = (
            x
            for x in self.editor.site.readers.get(value, ())
            if self.editor.position[x] >= loop.stop
        )
        reads = ((x, index) for x in later for index, each in enumerate(x.inputs) if each is value)
        return value in self.returned or any(each not in self.fed for each in reads)

    def _read_outside(self, loop: Loop) -> dict[Column, list[int]]:
        position, rows = self.editor.position, defaultdict(list)
        for number in range(loop.count):
            for offset, node in enumerate(loop.step(number)):
                for index, value in enumerate(node.outputs):
                    users = self.editor.site.readers.get(value)
                    if value in self.returned or (users and position[users[-1]] >= loop.stop):
                        rows[offset, index].append(number)
        return rows

    def _rows(self, loop: Loop, value: Value, source: Source) -> _Rows:
        at, index = self.found.made_at[value]
        earlier = self.found.loop_at[at]
        row, offset = divmod(at - earlier.start, earlier.period)
        return _Rows(earlier, (offset, index), row, source.detail)

    def _require_gain(self, loop: Loop, stacked: dict[Column, int]) -> None:
        site, step = self.editor.site, loop.step(0)
        if any(each.kind == "own" for each in loop.sources):
            raise Decline("each step reads arrays of its own, which would have to be stacked")
        if (
            sum((loop.count - n) * _result(loop, 0, at).size for at, n in stacked.items())
            > _MOST_SPARE
        ):
            raise Decline("a scan would keep a value of every step, where only a few are needed")
        if any(node.op in _SLOW_IN_A_LOOP for node in step):
            doubt(site, "convolutions may run slower in a loop")
        if (most := max(value.size for node in step for value in node.outputs)) > _MOST_ELEMENTS:
            doubt(site, f"steps on {most} elements run no faster in a loop")
        if most > _MOST_FUSED_ELEMENTS and all(node.op in _FUSED for node in step):
            doubt(site, "XLA fuses these steps into one pass over memory")
        if len(stacked) > 1 and (products := [x for x in step if x.op == "dot_general"]):
            are_thin = all(map(has_few_rows, products))
            least = _LEAST_THIN_NODES_TO_STACK if are_thin else _LEAST_NODES_TO_STACK
            if loop.period * loop.count < least:
                doubt(site, "keeping each step's values costs more than so short a loop gains")


def _moved(node: Node, operands: list[Array], starts: list[Array]) -> Array:
    """A slice or a pad, with its corner at `starts`."""
    (result,) = node.outputs
    if node.op == "slice":
        array = lax.dynamic_slice(operands[0], starts, result.shape, allow_negative_indices=False)
    else:
        filled = lax.broadcast(operands[1], result.shape)
        array = lax.dynamic_update_slice(filled, operands[0], starts, allow_negative_indices=False)
    return typed_like(array, result)


def _step(
    loop: Loop, arrays: Arrays, stacked: list[Column], past: Any, xs: Any
) -> tuple[Any, list[Array]]:
    made: dict[Column, Array] = {}
    sources = iter(loop.sources)

    def read(at: Column, value: Value) -> Array:
        source = next(sources)
        if at in xs:
            return typed_like(xs[at], value)
        if source.kind != "step":
            return arrays[value]
        offset, lag, index = source.detail
        return past[offset, index][lag - 1] if lag else made[offset, index]

    for offset, node in enumerate(loop.step(0)):
        operands = [read((offset, index), value) for index, value in enumerate(node.inputs)]
        if (offset, -1) in xs:
            results = [_moved(node, operands, list(xs[offset, -1]))]
        else:
            results = bind_node(node, operands)
        made.update({(offset, index): each for index, each in enumerate(results)})
    return {at: [made[at], *old[:-1]] for at, old in past.items()}, [made[at] for at in stacked]
