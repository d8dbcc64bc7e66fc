"""Finds the steps of a loop that Python unrolled: the same operations, wired in the same way."""

import graphlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tracer.ir.cleanup import params_key
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.ops import JAX_PRIMITIVES

LEAST_STEPS = 8
_MOST_LAG = 3  # how many steps back a step may read
_MOST_ALIKE = 8  # a step needs one operation that it has at most this many of


class Origin(NamedTuple):
    """Where one operand of a step comes from."""

    kind: Literal["fixed", "step", "constant", "loop", "cut", "own"]
    # "step": (offset in it, steps back, which result). "loop" and "cut": 1, or -1 if reversed.
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Loop:
    """`count` steps of `period` nodes each, from the node at `start`."""

    nodes: Sequence[Node]  # of the whole graph
    start: int
    period: int
    count: int
    sources: tuple[Origin, ...]  # for each operand of each node of a step

    @property
    def stop(self) -> int:
        return self.start + self.period * self.count

    def step(self, number: int) -> Sequence[Node]:
        first = self.start + number * self.period
        return self.nodes[first : first + self.period]

    def column(self, offset: int) -> Sequence[Node]:
        """The node at `offset` of each step."""
        return self.nodes[self.start + offset : self.stop : self.period]


def corner(node: Node) -> tuple[int, ...] | None:
    """Where a slice reads its block or a pad puts it. Steps may differ in that."""
    if node.op == "slice" and all(each == 1 for each in node.params["strides"] or ()):
        return tuple(node.params["start_indices"])
    if node.op == "pad":
        config = node.params["padding_config"]
        if all(low >= 0 and high >= 0 and not between for low, high, between in config):
            return tuple(low for low, _, _ in config)
    return None


def _signature(node: Node) -> Hashable:
    values = (*node.inputs, *node.outputs)
    is_known = node.op in JAX_PRIMITIVES or node.op.startswith(("random_", "pvary"))
    if not (is_known and node.pure and all(value.is_static for value in values)):
        return node
    params = None if corner(node) else params_key(node)
    return (node.op, params, node.context, *(x.type for x in values))


def _is_literal(value: Value) -> bool:
    return isinstance(value, Constant) and value.literal


def _is_recurrence(loop: Loop) -> bool:
    """False for independent branches, even if a step was taken to start in the middle of one."""
    sources, order = iter(loop.sources), graphlib.TopologicalSorter[int]()
    for offset, node in enumerate(loop.step(0)):
        own = itertools.islice(sources, len(node.inputs))
        order.add(offset, *(each.detail[0] for each in own if each.kind == "step"))
    try:
        order.prepare()
    except graphlib.CycleError:
        return True
    return False


class Repetitions:
    """Yields loops in order. Those that are passed to `rolled` may feed later ones."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        numbers: dict[Hashable, int] = {}
        self._kinds = [numbers.setdefault(_signature(x), len(numbers)) for x in graph.nodes]
        self.made_at = {
            value: (at, index)
            for at, node in enumerate(graph.nodes)
            for index, value in enumerate(node.outputs)
        }
        self.loop_at: dict[int, Loop] = {}

    def rolled(self, loop: Loop) -> None:
        self.loop_at.update(dict.fromkeys(range(loop.start, loop.stop), loop))

    def __iter__(self) -> Iterator[Loop]:
        kinds = self._kinds
        following, last = [len(kinds)] * (len(kinds) + 1), dict[int, int]()
        for at in reversed(range(len(kinds))):
            following[at], last[kinds[at]] = last.get(kinds[at], len(kinds)), at
        start = 0
        while start < len(kinds):
            other, resume = start, start + 1
            for _ in range(_MOST_ALIKE):
                other = following[other]
                if (count := self._repeats(start, other - start)) < LEAST_STEPS:
                    continue
                stop = None
                for loop in self._wired_alike(start, other - start, count):
                    yield loop
                    stop = loop.stop
                if stop:
                    resume = stop
                    break
                resume = max(resume, start + (other - start) * (count - LEAST_STEPS + 1))
            start = resume

    def _repeats(self, start: int, period: int) -> int:
        kinds = self._kinds
        for offset in range(period):  # a column at a time, so that a mismatch is found early
            first = start + offset
            column = kinds[first : first + LEAST_STEPS * period : period]
            if len(column) < LEAST_STEPS or len(set(column)) > 1:
                return 0
        step = kinds[start : start + period]
        starts = itertools.count(start, period)
        return next(n for n, at in enumerate(starts) if kinds[at : at + period] != step)

    def _wired_alike(self, first: int, period: int, count: int) -> Iterator[Loop]:
        """The runs of these steps whose operands come from the same places."""
        starts = range(first, first + (count - 1) * period, period)
        for sources, group in itertools.groupby(self._sources(at, period) for at in starts):
            # The run's last step stays unrolled, so that what follows finds all its values.
            steps = len(list(group))
            loop = Loop(self._nodes, first, period, steps, sources)
            if steps >= LEAST_STEPS - 2 and _is_recurrence(loop):
                yield loop
            first += steps * period

    def _sources(self, first: int, period: int) -> tuple[Origin, ...]:
        return tuple(
            self._source(value, later, first, period)
            for at in range(first, first + period)
            for value, later in zip(
                self._nodes[at].inputs, self._nodes[at + period].inputs, strict=True
            )
        )

    def _source(self, value: Value, later: Value, first: int, period: int) -> Origin:
        """`later` is what the next step reads in place of `value`."""
        if _is_literal(value) and _is_literal(later):
            return Origin("constant")
        if value is later:
            is_ready = value not in self.made_at or self.made_at[value][0] < first
            return Origin("fixed" if is_ready else "own")
        if value not in self.made_at or later not in self.made_at:
            return Origin("own")
        (at, index), (then, same) = self.made_at[value], self.made_at[later]
        lag, offset = divmod(at - first, period)
        if index == same and then - at == period and -lag <= _MOST_LAG:
            return Origin("step", (offset, -lag, index))
        is_cut = at == then < first and self._nodes[at].op in ("split", "unstack")
        if is_cut and abs(same - index) == 1 and at not in self.loop_at:
            return Origin("cut", same - index)
        loop = self.loop_at.get(at)
        is_next_row = loop and self.loop_at.get(then) is loop and abs(then - at) == loop.period
        if index == same and is_next_row:
            return Origin("loop", 1 if then > at else -1)
        return Origin("own")
