"""Doing once, on a whole array, the elementwise work that each of its many branches repeats."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from tracer.ir.cleanup import params_key
from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import bind_node
from tracer.ir.ops import CUTS, ELEMENTWISE, JOINS, keeps_order
from tracer.rewrites.costs import Estimate, Limit
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Rewriter
from tracer.rewrites.rule import CPU_ONLY, graph_rule
from tracer.rewrites.site import Site
from tracer.rules.splits.branches import (
    are_too_few,
    branch_costs,
    filling,
    is_reduced,
    scalar_behind,
)
from tracer.rules.splits.pieces import Piece, joined, pieces_of


def _is_fused(branch: Node, pieces: dict[Value, Piece], site: Site) -> bool:
    """Whether the chain that starts at `branch` ends in work that XLA would fuse it into."""
    while readers := site.readers.get(branch.outputs[0]):
        branch = readers[0]
        if branch.op in JOINS:
            return is_reduced(branch, site)
        if not (branch.outputs and branch.outputs[0] in pieces):
            return branch.op in ELEMENTWISE
    return False


@dataclass(eq=False)
class _Whole:
    """An operation on a whole array, of which `members` each compute a piece."""

    operands: tuple[Any, ...]  # wholes, values that are cut, and scalars
    rows: int
    width: int
    members: list[Node] = field(default_factory=list)
    covered: set[tuple[int, int]] = field(default_factory=set)
    is_hoisted: bool = False


class _Branches(NamedTuple):
    """The first link of a chain on the pieces of an array, and all the work on pieces."""

    whole: _Whole
    is_fused: bool
    pieces: dict[Value, Piece]
    wholes: list[_Whole]


def _follow_pieces(site: Site) -> tuple[dict[Value, Piece], list[_Whole]]:
    pieces: dict[Value, Piece] = {}
    wholes: dict[Hashable, _Whole] = {}
    for node in site.graph.nodes:
        found = [pieces.get(value) for value in node.inputs]
        if node.op in CUTS:
            pieces.update(zip(node.outputs, pieces_of(node) or (), strict=False))
        elif not any(found):
            continue
        elif node.op in JOINS or keeps_order(node):
            if piece := joined(node, found) if node.op in JOINS else found[0]:
                pieces[node.outputs[0]] = piece
        elif node.op in ELEMENTWISE and len({each[1:] for each in found if each}) == 1:
            (result,), piece = node.outputs, next(filter(None, found))
            operands = tuple(
                scalar_behind(value, site) if not own else own.whole
                for value, own in zip(node.inputs, found, strict=True)
            )
            if None in operands or result.size != piece.rows * (piece.stop - piece.start):
                continue
            key = (node.op, params_key(node), node.context, operands, piece.rows)
            whole = wholes.setdefault(key, _Whole(operands, piece.rows, piece.width))
            whole.members.append(node)
            whole.covered.add((piece.start, piece.stop))
            pieces[result] = piece._replace(whole=whole)
    return pieces, list(wholes.values())


def _split_branches(site: Site) -> Iterator[_Branches]:
    cut = sum(len(node.outputs) for node in site.graph.nodes if node.op in CUTS)
    if are_too_few(cut, site.machine):
        return
    pieces, wholes = _follow_pieces(site)
    for whole in wholes:
        inner = [each for each in whole.operands if isinstance(each, _Whole)]
        count = len(whole.covered)
        if are_too_few(count, site.machine) or not all(each.is_hoisted for each in inner):
            continue
        if inner and 2 * count > len(inner[0].covered):
            whole.is_hoisted = True  # the chain's first link decided
        else:
            site.visit(whole.members[0])
            yield _Branches(whole, _is_fused(whole.members[0], pieces, site), pieces, wholes)


def _split_costs(found: _Branches, node: Node, machine: Machine) -> Iterator[Estimate]:
    whole = found.whole
    yield from branch_costs(len(whole.covered), whole.rows * whole.width, found.is_fused, machine)
    used = sum(stop - start for start, stop in whole.covered)
    yield Limit(whole.width, 2 * used, "the branches use less than half of the array")


def _emit_wholes(fired: Sequence[_Branches], rewriter: Rewriter) -> None:
    """All at once, so that pieces are cut out only at the end of each chain."""
    pieces, wholes = fired[0].pieces, fired[0].wholes
    made: dict[Hashable, Value] = {}

    def build(whole: _Whole, arrays: Arrays) -> list[Array]:
        operands = [arrays.or_literal(made.get(each, each)) for each in whole.operands]
        flat = [filling(each, (whole.rows, whole.width)) for each in operands]
        return bind_node(whole.members[0], flat)

    for whole in wholes:
        if whole.is_hoisted:
            (made[whole],) = rewriter.emit(whole.members[0], partial(build, whole))
    hoisted = {
        value: piece._replace(whole=made[piece.whole])
        for value, piece in pieces.items()
        if piece.whole in made
    }
    _cut_results(hoisted, rewriter)


@graph_rule(_split_branches, _split_costs, finish=_emit_wholes, platforms=CPU_ONLY)
def hoist_over_split(found: _Branches, rewriter: Rewriter) -> None:
    """[f(p) for p in split(x)] = split(f(x)), where f works on each element alone."""
    found.whole.is_hoisted = True


def _cut_results(hoisted: dict[Value, Piece], rewriter: Rewriter) -> None:
    """Cut out of the new wholes the pieces that anything else still reads."""
    graph = rewriter.site.graph
    read = set(graph.outputs)
    for node in graph.nodes:
        if node.op in CUTS or not any(value in hoisted for value in node.outputs):
            read.update(node.inputs)
    by_whole: dict[Any, list[Value]] = defaultdict(list)
    for value, piece in hoisted.items():
        if value in read:
            by_whole[piece.whole].append(value)

    def build(whole: Value, arrays: Arrays) -> list[Array]:
        return [hoisted[x].cut_from(arrays[whole], x.shape) for x in by_whole[whole]]

    for whole, values in by_whole.items():
        rewriter.replace(values, rewriter.site.producers[values[0]], partial(build, whole))
