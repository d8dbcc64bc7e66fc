"""Doing once, on a whole array, the elementwise work that each of its many branches repeats."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.cleanup import params_key
from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import bind_node, typed_like
from tracer.ir.ops import CUTS, ELEMENTWISE, JOINS, REDUCTIONS, joined_axis, keeps_order
from tracer.rewrites.costs import doubt
from tracer.rewrites.editor import Arrays, Editor, graph_rule
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import rewrite
from tracer.rewrites.site import Site
from tracer.rules.splits.pieces import Piece, is_fixed, joined, pieces_of

_LEAST_BRANCHES = 8
_MOST_PER_BRANCH = 4096  # elements; beyond that, starting a kernel costs little beside running it
_MOST_PER_FUSED_BRANCH = 128  # where the branches are one kernel already, and hoisting adds a pass
_MAX_RESHAPES = 16


def _require_small(branches: int, elements: int, is_fused: bool, site: Site) -> None:
    if elements > branches * _MOST_PER_BRANCH:
        doubt(site, f"{branches} branches of {elements // branches} elements gain nothing")
    if is_fused and elements > branches * _MOST_PER_FUSED_BRANCH:
        doubt(site, "XLA fuses the branches into the operation that combines them")


def _is_reduced(join: Node, site: Site) -> bool:
    """Whether its operands are joined only to be summed, or the like, which XLA does directly."""
    readers = site.readers.get(join.outputs[0], [])
    along = (x.op in REDUCTIONS and joined_axis(join) in x.params["axes"] for x in readers)
    return bool(readers) and all(along)


def _is_fused(branch: Node, pieces: dict[Value, Piece], site: Site) -> bool:
    """Whether the chain that starts at `branch` ends in work that XLA would fuse it into."""
    while readers := site.readers.get(branch.outputs[0]):
        branch = readers[0]
        if branch.op in JOINS:
            return _is_reduced(branch, site)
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


def _scalar_behind(value: Value, site: Site) -> Value | None:
    node = site.producer(value)
    source = node.inputs[0] if node and node.op == "broadcast_in_dim" else value
    return None if source.shape else source


def _filling(array: Array, shape: tuple[int, ...]) -> Array:
    return array.reshape(shape) if jnp.ndim(array) else jnp.broadcast_to(array, shape)


def _follow_pieces(editor: Editor) -> tuple[dict[Value, Piece], list[_Whole]]:
    pieces: dict[Value, Piece] = {}
    wholes: dict[Hashable, _Whole] = {}
    for node in editor.graph.nodes:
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
                _scalar_behind(value, editor.site) if not own else own.whole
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


@graph_rule
def hoist_over_split(editor: Editor) -> None:
    """[f(p) for p in split(x)] = split(f(x)), where f works on each element alone."""
    cut = (node for node in editor.graph.nodes if node.op in CUTS)
    if sum(len(node.outputs) for node in cut) < _LEAST_BRANCHES:
        return
    pieces, wholes = _follow_pieces(editor)
    made: dict[Hashable, Value] = {}

    def hoist(whole: _Whole) -> None:
        branches, elements = len(whole.covered), whole.rows * whole.width
        is_fused = _is_fused(whole.members[0], pieces, editor.site)
        _require_small(branches, elements, is_fused, editor.site)
        if 2 * sum(stop - start for start, stop in whole.covered) < whole.width:
            doubt(editor.site, "the branches use less than half of the array")
        emit(whole)

    def emit(whole: _Whole) -> None:
        operands = [made.get(each, each) for each in whole.operands]

        def build(arrays: Arrays) -> list[Array]:
            flat = [_filling(arrays[x], (whole.rows, whole.width)) for x in operands]
            return bind_node(whole.members[0], flat)

        (made[whole],) = editor.emit(whole.members[0], build, operands)

    for whole in wholes:
        inner = [each for each in whole.operands if isinstance(each, _Whole)]
        if len(whole.covered) < _LEAST_BRANCHES or not all(each in made for each in inner):
            continue
        if inner and 2 * len(whole.covered) > len(inner[0].covered):
            emit(whole)  # the chain's first link decided
        else:
            editor.attempt(whole.members[0], partial(hoist, whole))
    _cut_results(
        editor, {x: p._replace(whole=made[p.whole]) for x, p in pieces.items() if p.whole in made}
    )


def _cut_results(editor: Editor, hoisted: dict[Value, Piece]) -> None:
    """Cut out of the new wholes the pieces that anything else still reads."""
    read = set(editor.graph.outputs)
    for node in editor.graph.nodes:
        if node.op in CUTS or not any(value in hoisted for value in node.outputs):
            read.update(node.inputs)
    by_whole: dict[Any, list[Value]] = defaultdict(list)
    for value, piece in hoisted.items():
        if value in read:
            by_whole[piece.whole].append(value)

    def build(whole: Value, arrays: Arrays) -> list[Array]:
        cuts = [(hoisted[x].cut_from(arrays[whole], x.shape), x) for x in by_whole[whole]]
        return [typed_like(*each) for each in cuts]

    for whole, values in by_whole.items():
        at = editor.site.producers[values[0]]
        editor.replace(values, editor.emit(at, partial(build, whole), [whole]))


class _Link(NamedTuple):
    node: Node
    position: int  # of the operand that is no scalar
    scalars: tuple[Any, ...]  # None in that place

    @property
    def key(self) -> Hashable:
        types = [each.dtype for each in self.node.inputs]
        return (self.node.op, params_key(self.node), self.node.context, self.scalars, *types)


def _last_link(value: Value, reads: int, site: Site) -> _Link | None:
    """The unary operation that computes `value`, reshapes aside, unless others need it too."""
    for _ in range(_MAX_RESHAPES):
        node = site.producer(value)
        if node is None or site.uses(value) > reads or not is_fixed(value):
            return None
        if node.op in ELEMENTWISE:
            scalars = tuple(_scalar_behind(each, site) for each in node.inputs)
            arrays = {x for x, scalar in zip(node.inputs, scalars, strict=True) if scalar is None}
            if len(arrays) != 1 or arrays.pop().shape != value.shape:
                return None
            return _Link(node, scalars.index(None), scalars)
        if not keeps_order(node):
            return None
        value, reads = node.inputs[0], 1
    return None


class _Run(NamedTuple):
    """Neighbouring operands of a join: `links`, last first, applied to each of `sources`."""

    places: Sequence[int]
    links: list[_Link]
    sources: list[Any]


def _alike_branches(site: Site) -> list[_Run] | None:
    inputs = site.node.inputs
    if len(inputs) < _LEAST_BRANCHES or not is_fixed(site.node.outputs[0]):
        return None
    reads, runs = Counter(inputs), []
    last = {at: _last_link(x, reads[x], site) for at, x in enumerate(inputs) if x.size}
    for _, group in itertools.groupby(last.items(), lambda each: each[1] and each[1].key):
        places, found = zip(*group, strict=True)
        links, sources = [], []
        while (
            len(places) >= _LEAST_BRANCHES and len({x and x.key for x in found}) == 1 and found[0]
        ):
            links.append(found[0])
            sources = [link.node.inputs[link.position] for link in found]
            shared = Counter(x for node in {link.node for link in found} for x in node.inputs)
            found = tuple(_last_link(x, shared[x], site) for x in sources)
        runs += [_Run(places, links, sources)] if links else []
    return runs or None


@rewrite(op(JOINS).seen_as("runs", _alike_branches), partitionable=False, cpu_only=True)
def hoist_over_concatenate(runs: list[_Run], operands: Sequence[Array], site: Site) -> Array:
    """concatenate([f(x) for x in xs]) = f(concatenate(xs)), where f works on each element alone.

    Each x first takes the shape of its branch's end, which moves no element.
    """
    is_fused = _is_reduced(site.node, site)
    for run in runs:
        _require_small(len(run.places), sum(each.size for each in run.sources), is_fused, site)
    axis = joined_axis(site.node)

    def shaped(array: Array, at: int) -> Array:
        array = array.reshape(operands[at].shape)
        return jnp.expand_dims(array, axis) if site.node.op == "stack" else array

    hoisted = {at for run in runs for at in run.places}
    parts = {at: shaped(x, at) for at, x in enumerate(operands) if at not in hoisted and x.size}
    for places, links, sources in runs:
        array = lax.concatenate(list(map(shaped, sources, places)), axis)
        for link in reversed(links):
            (array,) = bind_node(
                link.node, [array if x is None else _filling(x, array.shape) for x in link.scalars]
            )
        parts[places[0]] = array
    return lax.concatenate([parts[at] for at in sorted(parts)], axis)


def _piece(value: Value, site: Site) -> Piece | None:
    node = site.producer(value)
    for _ in range(_MAX_RESHAPES):
        if node and keeps_order(node):
            value = node.inputs[0]
            node = site.producer(value)
    if node is None or node.op not in CUTS:
        return None
    known = site.memo.setdefault(__name__, {})
    if value not in known:
        known.update(zip(node.outputs, pieces_of(node) or itertools.repeat(None), strict=False))
    return known[value]


def _undone(site: Site) -> list[Piece] | None:
    """The results at `site`, as pieces of what was cut and joined, or joined and cut."""
    node = site.node
    if node.op in JOINS:
        piece = joined(node, [_piece(value, site) for value in node.inputs])
        return piece and [piece]
    join = site.producer(node.inputs[0])
    if join is None or join.op not in JOINS or not (cuts := pieces_of(node)):
        return None
    rows, axis = cuts[0].rows, joined_axis(join)
    if rows != math.prod(join.outputs[0].shape[:axis]):
        return None
    if join not in site.memo:
        ends = list(itertools.accumulate((x.size // rows for x in join.inputs), initial=0))
        site.memo[join] = dict(zip(itertools.pairwise(ends), join.inputs, strict=True))
    found = [site.memo[join].get((cut.start, cut.stop)) for cut in cuts]
    if None in found:
        return None
    return [Piece(value, 1, value.size, 0, value.size) for value in found]


@rewrite(op((*JOINS, *CUTS)).seen_as("pieces", _undone), exact=True, partitionable=False)
def cancel_split(pieces: list[Piece], site: Site) -> list[Array]:
    """Joining neighbouring pieces undoes the cut, and cutting at the seams undoes the join."""
    pairs = zip(pieces, site.node.outputs, strict=True)
    return [piece.cut_from(piece.whole, result.shape) for piece, result in pairs]
