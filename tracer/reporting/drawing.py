"""Boxes and arrows as SVG. grandalf lays them out in layers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grandalf import graphs, layouts

from tracer.reporting.boxes import Box
from tracer.reporting.markup import Markup, tag

_LETTER, _HEIGHT, _GAP = 6.7, 34, 16  # pixels; the font is monospaced
_MOST_LETTERS = 34

Point = tuple[float, float]


@dataclass
class _Place:
    """grandalf reads `w` and `h`, and sets the centre `xy`."""

    w: float
    h: float = _HEIGHT
    xy: Point = (0, 0)


class _Route:
    def setpath(self, points: Sequence[Point]) -> None:
        self.points = points


def svg(boxes: Sequence[Box], label: str) -> Markup:
    vertices = {box: graphs.Vertex(box) for box in boxes}
    for box, vertex in vertices.items():
        vertex.view = _Place(_LETTER * max(map(len, _texts(box))) + 14)
    edges = [graphs.Edge(vertices[each], vertices[box]) for box in boxes for each in box.reads]
    for edge in edges:
        edge.view = _Route()

    groups, width, height = [], 0.0, 0.0
    for part in graphs.Graph(list(vertices.values()), edges).C:  # side by side
        layout = layouts.SugiyamaLayout(part)
        layout.xspace, layout.yspace = _GAP, _GAP + 4
        layout.init_all(inverted_edges=[], optimize=True)
        layout.draw()
        _separate(layout)
        places = [vertex.view for vertex in part.sV]
        bends = [x for edge in part.sE for x, _ in edge.view.points]
        xs = [*bends, *(each.xy[0] + side * each.w / 2 for each in places for side in (-1, 1))]
        shapes = [
            *(_arrow(edge.view.points) for edge in part.sE),
            *(_shape(vertex.data, vertex.view) for vertex in part.sV),
        ]
        groups.append(tag("g", shapes, transform=f"translate({width - min(xs) + 2:.0f} 2)"))
        width += max(xs) - min(xs) + _GAP
        height = max(height, *(each.xy[1] + _HEIGHT for each in places))
    size = {"viewBox": f"0 0 {width:.0f} {height:.0f}", "width": f"{width:.0f}"}
    return tag("svg", groups, role="img", aria_label=label, **size)


def _separate(layout: layouts.SugiyamaLayout) -> None:
    """grandalf's compaction can leave neighbours on top of each other."""
    for layer in layout.layers:
        for left, right in itertools.pairwise(vertex.view for vertex in layer):
            least = left.xy[0] + (left.w + right.w) / 2 + _GAP / 2
            right.xy = max(right.xy[0], least), right.xy[1]
    layout.draw_edges()


def _texts(box: Box) -> Iterator[str]:
    for each in (box.title, box.detail):
        yield each if len(each) <= _MOST_LETTERS else each[: _MOST_LETTERS - 1] + "…"


def _shape(box: Box, place: _Place) -> Markup:
    (x, y), (title, detail) = map(round, place.xy), _texts(box)
    corner = {"x": round(x - place.w / 2), "y": y - _HEIGHT // 2}
    return tag(
        "g",
        tag("title", box.tooltip or box.title),
        tag("rect", **corner, width=round(place.w), height=_HEIGHT, rx=5),
        tag("text", title, x=x, y=y - 3),
        tag("text", detail, x=x, y=y + 11, class_="faint"),
        class_=box.kind,
    )


def _arrow(centres: Sequence[Point]) -> Markup:
    """Straight down through each layer, and curved between two."""
    x, y = centres[0]
    path = f"M{x:.0f} {y:.0f}"
    for (left, above), (x, y) in itertools.pairwise(centres):
        start, end = above + _HEIGHT / 2, y - _HEIGHT / 2
        middle = (start + end) / 2
        path += f"V{start:.0f}C{left:.0f} {middle:.0f} {x:.0f} {middle:.0f} {x:.0f} {end:.0f}"
    return tag("path", d=f"{path}m-3 -5l3 5l3 -5")
