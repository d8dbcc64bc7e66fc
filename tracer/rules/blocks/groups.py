"""Gathers the operations that are cut along the same rows into groups.

An operation *feeds* a reader if each block of the reader needs only that block of it. Any other
reader must wait for the whole array, and so gets a higher *rank*. A group has one rank, which is
why no two groups can wait for each other. A cheap value is worked out again by each group that
needs it, and any other is stored by the first.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lowering.native.families import Families
from tracer.ir import ops
from tracer.ir.graph import Graph, Node, Value
from tracer.rewrites.machines import Machine
from tracer.rules.blocks.columns import cut_by_columns
from tracer.rules.blocks.cuts import VIEWS, Cut, column_cut_of, cut_of
from tracer.rules.ranks import earliest_ranks

_CHEAP = ops.SINGLE_INSTRUCTIONS | VIEWS
_EXTREMES = frozenset({"reduce_max", "reduce_min", "argmax", "argmin"})
_KEEP_VALUES = VIEWS | {"convert_element_type", "select_n", "neg", "abs", "max", "min"}
_MOST_REREAD = 2  # times its own bytes, that working out a value again may read
_MOST_REDONE = 16  # operations, so that the groups together stay in proportion to the graph
_MUCH_SMALLER = 4

Place = tuple[Node, int]  # an operation, and a rank at which it is computed
Operand = tuple[Value, int | None]  # an array, and its axis of rows


@dataclass
class Group:
    cuts: dict[Node, Cut] = field(default_factory=dict)  # in the order of computing
    operands: dict[Operand, None] = field(default_factory=dict)
    results: list[Node] = field(default_factory=list)  # that it stores
    reads_a_product: bool = False  # that nothing else reads, so that XLA need not store it

    @property
    def rows(self) -> int:
        return next(iter(self.cuts.values())).rows


def bytes_of(values: Iterable[Value]) -> int:
    return sum(value.size * value.dtype.itemsize for value in values)


def groups_of(graph: Graph, machine: Machine) -> list[Group]:
    return _Grouping(graph, machine).groups()


class _Grouping:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._graph, self._machine = graph, machine
        by_columns = cut_by_columns(graph, machine)
        cuts = {x: column_cut_of(x) if x in by_columns else cut_of(x, machine) for x in graph.nodes}
        self._cuts = {node: cut for node, cut in cuts.items() if cut}
        self._makers = {node.outputs[0]: node for node in self._cuts}
        self._feeders = {node: list(self._feeders_of(node)) for node in graph.nodes}
        self._exposed = set(graph.outputs)  # needed as a whole
        for node, feeders in self._feeders.items():
            pairs = zip(node.inputs, feeders, strict=True)
            self._exposed.update(value for value, feeder in pairs if feeder is None)
        self._free: set[Node] = set()  # XLA works these out for itself, so none is ever stored
        self._redone: set[Node] = set()
        self._find_cheap()
        for node in reversed(self._cuts):
            if node in self._free and node.outputs[0] in self._exposed:
                self._exposed.update(node.inputs)

    def _feeders_of(self, node: Node) -> Iterator[Node | None]:
        axes = self._cuts[node].operands if node in self._cuts else [None] * len(node.inputs)
        for value, axis in zip(node.inputs, axes, strict=True):
            maker = self._makers.get(value)
            yield maker if maker and axis is not None and self._cuts[maker].result == axis else None

    def _find_cheap(self) -> None:
        # Worked out twice, a value may round differently, and then exceed its own maximum.
        fragile = self._behind(_EXTREMES)
        sources: dict[Node | None, set[Value]] = {}
        counts: dict[Node | None, int] = {}
        for node in (node for node in self._cuts if node.op in _CHEAP):
            (result,), read, count = node.outputs, set[Value](), 1
            for value, feeder in zip(node.inputs, self._feeders[node], strict=True):
                read |= sources.get(feeder, {value})
                count += counts.get(feeder, 0)
            own, is_view = bytes_of([result]), node.op in VIEWS
            if not is_view and (count > _MOST_REDONE or (result in fragile and result.is_inexact)):
                continue
            if is_view or _MUCH_SMALLER * bytes_of(read) <= own:
                self._free.add(node)
            elif bytes_of(read) <= (_MOST_REREAD + 1 / _MUCH_SMALLER) * own:
                if result in self._exposed:
                    continue
                self._redone.add(node)
            else:
                continue
            sources[node], counts[node] = read, count

    def _behind(self, readers: frozenset[str]) -> set[Value]:
        """The values whose very elements one of `readers` reads."""
        found: set[Value] = set()
        for node in reversed(self._graph.nodes):
            if node.op in readers or (node.op in _KEEP_VALUES and node.outputs[0] in found):
                found.update(node.inputs)
        return found

    def _places(self) -> tuple[dict[Node, set[int]], set[Node]]:
        """The ranks at which each operation is computed, and the operations that are stored."""
        earliest = earliest_ranks(self._graph, lambda node: [not x for x in self._feeders[node]])
        wanted: dict[Node, set[int]] = defaultdict(set)
        stored = set()
        for node in reversed(self._cuts):
            (result,), ranks = node.outputs, wanted[node]
            is_exposed = result in self._exposed and node not in self._free
            if is_exposed or (node.op in ops.REDUCTIONS and ranks):
                wanted[node] = {earliest[result]}
            elif ranks and node not in self._free and node not in self._redone:
                wanted[node] = {min(ranks)}
            if is_exposed or wanted[node] != ranks:
                stored.add(node)
            for feeder in filter(None, self._feeders[node]):
                wanted[feeder] |= wanted[node]
        return wanted, stored

    def groups(self) -> list[Group]:
        ranks, stored = self._places()
        places = [(node, rank) for node in self._cuts for rank in sorted(ranks[node])]
        families: Families[Place] = Families()
        first_reader: dict[tuple[Operand, int], Place] = {}
        read: dict[Place, list[Operand]] = defaultdict(list)
        for node, rank in places:
            operands = zip(node.inputs, self._cuts[node].operands, strict=True)
            for operand, feeder in zip(operands, self._feeders[node], strict=True):
                if feeder and rank in ranks[feeder]:
                    families.join((node, rank), (feeder, rank))
                    continue
                read[node, rank].append(operand)
                value, axis = operand
                if axis is not None and value.size >= self._machine.least_fused_elements:
                    other = first_reader.setdefault((operand, rank), (node, rank))
                    families.join((node, rank), other)

        found: dict[Place, Group] = defaultdict(Group)
        for node, rank in places:
            group = found[families.head((node, rank))]
            group.cuts[node] = self._cuts[node]
            group.operands.update(dict.fromkeys(read[node, rank]))
            group.results += [node] * (node in stored)
        self._note_products(found.values())
        return list(found.values())

    def _note_products(self, groups: Iterable[Group]) -> None:
        nodes = self._graph.nodes
        readers: dict[Value, set[Node]] = {
            x.outputs[0]: set() for x in nodes if x.op == "dot_general"
        }
        for node in nodes:
            for value in filter(readers.__contains__, node.inputs):
                readers[value].add(node)
        for group in groups:
            products = (x for x, axis in group.operands if axis is not None and x in readers)
            group.reads_a_product = any(readers[x] <= group.cuts.keys() for x in products)
