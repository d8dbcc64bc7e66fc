"""Cuts and joins that undo each other."""

import itertools
import math

from jax import Array

from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.ops import (
    CUTS,
    JOINS,
    joined_axis,
    keeps_order,
)
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.splits.branches import MAX_RESHAPES
from tracer.rules.splits.pieces import Piece, joined, pieces_of


def _piece(value: Value, site: Site) -> Piece | None:
    node = site.producer(value)
    for _ in range(MAX_RESHAPES):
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
    if node.op == "split" and len(node.outputs) == 1:
        return [_all_of(node.inputs[0])] if has_fixed_sizes(node.inputs) else None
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
    return [_all_of(value) for value in found]


def _all_of(value: Value) -> Piece:
    return Piece(value, 1, value.size, 0, value.size)


@node_rule(JOINS | CUTS, _undone, exact=True)
def cancel_split(pieces: list[Piece], node: Node, arrays: Arrays) -> list[Array]:
    """Joining neighbouring pieces undoes the cut, and cutting at the seams undoes the join."""
    pairs = zip(pieces, node.outputs, strict=True)
    return [piece.cut_from(arrays[piece.whole], result.shape) for piece, result in pairs]
