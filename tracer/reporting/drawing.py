"""Boxes and arrows as SVG."""

import itertools
from collections.abc import Iterator, Sequence

from tracer.reporting.boxes import Box
from tracer.reporting.layout import Place, lay_out
from tracer.reporting.markup import Markup, tag

_LETTER, _HEIGHT, _GAP, _MARGIN = 6.7, 34, 20, 2  # pixels; the font is monospaced
_MOST_LETTERS = 34


def svg(boxes: Sequence[Box], label: str) -> Markup:
    places, routes = lay_out({box: _LETTER * max(map(len, _texts(box))) + 14 for box in boxes})
    every = list(itertools.chain(places.values(), *routes))
    width = max((each.x + each.width / 2 for each in every), default=0) + 2 * _MARGIN
    height = max((_centre(each)[1] + _HEIGHT / 2 for each in every), default=0) + _MARGIN
    shapes = [*map(_arrow, routes), *(_shape(*each) for each in places.items())]
    size = {"viewBox": f"0 0 {width:.0f} {height:.0f}", "width": f"{width:.0f}"}
    return tag("svg", shapes, role="img", aria_label=label, **size)


def _centre(place: Place) -> tuple[int, int]:
    return round(place.x) + _MARGIN, place.layer * (_HEIGHT + _GAP) + _HEIGHT // 2 + _MARGIN


def _texts(box: Box) -> Iterator[str]:
    for each in (box.title, box.detail):
        yield each if len(each) <= _MOST_LETTERS else each[: _MOST_LETTERS - 1] + "…"


def _shape(box: Box, place: Place) -> Markup:
    (x, y), (title, detail) = _centre(place), _texts(box)
    corner = {"x": round(x - place.width / 2), "y": y - _HEIGHT // 2}
    return tag(
        "g",
        tag("title", box.tooltip or box.title),
        tag("rect", **corner, width=round(place.width), height=_HEIGHT, rx=5),
        tag("text", title, x=x, y=y - 3),
        tag("text", detail, x=x, y=y + 11, class_="faint"),
        class_=box.kind,
    )


def _arrow(route: Sequence[Place]) -> Markup:
    """Straight down through each layer, and curved between two."""
    centres = [_centre(each) for each in route]
    x, y = centres[0]
    path = f"M{x:.0f} {y:.0f}"
    for (left, above), (x, y) in itertools.pairwise(centres):
        start, end = above + _HEIGHT / 2, y - _HEIGHT / 2
        middle = (start + end) / 2
        path += f"V{start:.0f}C{left:.0f} {middle:.0f} {x:.0f} {middle:.0f} {x:.0f} {end:.0f}"
    return tag("path", d=f"{path}m-3 -5l3 5l3 -5")
