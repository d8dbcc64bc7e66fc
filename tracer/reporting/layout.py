"""Places the boxes of a picture in layers, so that every arrow points down and passes no box."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from tracer.reporting.boxes import Box

_SWEEPS = 8
_GAP = 14  # pixels between two boxes. Arrows pass at half of that.


@dataclass(eq=False)
class Place:
    """That of a box, or of an arrow on its way through a layer."""

    layer: int
    width: float = 0
    x: float = 0  # of the centre
    above: list["Place"] = field(default_factory=list)
    below: list["Place"] = field(default_factory=list)


def lay_out(widths: Mapping[Box, float]) -> tuple[dict[Box, Place], list[list[Place]]]:
    """The place of each box, and the route of each arrow. A box comes after those that it reads."""
    places = {box: Place(layer, widths[box]) for box, layer in _layers(list(widths)).items()}
    routes = [_route(places[each], places[box]) for box in places for each in box.reads]
    every = dict.fromkeys(itertools.chain(places.values(), *routes))
    rows: list[list[Place]] = [[] for _ in range(max((x.layer + 1 for x in every), default=0))]
    for place in every:
        rows[place.layer].append(place)
    rows = _untangled(rows)
    _align(rows)
    left = min((each.x - each.width / 2 for each in every), default=0)
    for place in every:
        place.x -= left
    return places, routes


def _layers(boxes: Sequence[Box]) -> dict[Box, int]:
    """A box lies below all that it reads, and sinks to its readers unless arrows would grow."""
    layers: dict[Box, int] = {}
    for box in boxes:
        layers[box] = max((layers[each] + 1 for each in box.reads), default=0)
    for box in reversed(boxes):
        readers = [layers[each] for each in boxes if box in each.reads]
        if readers and len(readers) >= len(box.reads):
            layers[box] = min(readers) - 1
    return layers


def _route(start: Place, end: Place) -> list[Place]:
    route = [start, *map(Place, range(start.layer + 1, end.layer)), end]
    for upper, lower in itertools.pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _untangled(rows: list[list[Place]]) -> list[list[Place]]:
    """Sorts rows by their neighbours' mean positions, and keeps the order that crosses least."""
    position = {place: at for row in rows for at, place in enumerate(row)}
    best, fewest = [list(row) for row in rows], _crossings(rows, position)
    for sweep in range(_SWEEPS):
        downwards = sweep % 2 == 0
        for row in rows if downwards else reversed(rows):
            wanted = {}
            for place in row:
                neighbours = place.above if downwards else place.below
                wanted[place] = fmean(position[each] for each in neighbours or [place])
            row.sort(key=wanted.__getitem__)
            position.update({place: at for at, place in enumerate(row)})
        if (crossings := _crossings(rows, position)) < fewest:
            best, fewest = [list(row) for row in rows], crossings
    return best


def _crossings(rows: Sequence[Sequence[Place]], position: Mapping[Place, int]) -> int:
    count = 0
    for row in rows:
        ends = [at for place in row for at in sorted(position[each] for each in place.below)]
        count += sum(left > right for left, right in itertools.combinations(ends, 2))
    return count


def _align(rows: Sequence[Sequence[Place]]) -> None:
    """Moves each place towards those that it is joined to, keeping each row's order."""
    for row in rows:
        _spread(row, [0.0] * len(row))
    for sweep in range(2 * _SWEEPS):
        for row in rows if sweep % 2 else reversed(rows):
            _spread(row, [fmean(x.x for x in each.above + each.below or [each]) for each in row])


def _spread(row: Sequence[Place], wanted: Sequence[float]) -> None:
    """As near to `wanted` as overlaps allow: places that would collide move as one block."""
    offsets = [0.0]
    for left, right in itertools.pairwise(row):
        gap = _GAP if left.width and right.width else _GAP / 2
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + gap)
    blocks: list[list[float]] = []  # for each of its places, where that would have the row start
    for x, offset in zip(wanted, offsets, strict=False):
        blocks.append([x - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = [start for block in blocks for start in [fmean(block)] * len(block)]
    for place, start, offset in zip(row, starts, offsets, strict=False):
        place.x = start + offset
