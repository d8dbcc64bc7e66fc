"""A convolution of a dilated image, as several of the image itself.

Only some taps meet the image's own elements, and which ones depends on the position modulo the
dilation. The positions that share their taps are a *phase*.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lowering.registry import Params


class Span(NamedTuple):
    """`length` indices from `first` on, `step` apart. Each moves `reach` further in the image."""

    first: int
    length: int
    step: int
    reach: int


class Axis(NamedTuple):
    """One spatial axis of a phase. Its first position and tap read the image at `start`."""

    start: int
    positions: Span
    taps: Span

    @property
    def extent(self) -> int:
        """How many elements of the image lie from the first that is read to the last."""
        return 1 + sum((span.length - 1) * span.reach for span in (self.positions, self.taps))

    def swapped(self) -> Axis:
        return Axis(self.start, self.taps, self.positions)

    def part(self, first: int, length: int) -> Axis:
        """For `length` of its positions."""
        own = self.positions
        positions = own._replace(first=own.first + first * own.step, length=length)
        return Axis(self.start + first * own.reach, positions, self.taps)

    def inside(self, image_length: int) -> range:
        """The positions that read no padding."""
        reach, window = self.positions.reach, max(0, self.taps.length - 1) * self.taps.reach
        end = (image_length - 1 - window - self.start) // reach + 1
        return range(max(0, -(self.start // reach)), min(end, self.positions.length))


Phase = tuple[Axis, ...]


def phase_count(positions: Sequence[int], params: Params) -> int:
    axes = zip(positions, params["window_strides"], params["lhs_dilation"], strict=True)
    return math.prod(min(n, spacing // math.gcd(spacing, stride)) for n, stride, spacing in axes)


def phases(positions: Sequence[int], window: Sequence[int], params: Params) -> list[Phase]:
    settings = (params[name] for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
    lows = (low for low, _ in params["padding"])
    return list(itertools.product(*map(_along, positions, window, *settings, lows)))


def _along(
    positions: int, taps: int, stride: int, dilation: int, spacing: int, low: int
) -> list[Axis]:
    def span(first: int, count: int, pitch: int) -> Span:
        step = spacing // math.gcd(spacing, pitch)
        return Span(first, len(range(first, count, step)), step, step * pitch // spacing)

    found = []
    for position in range(min(positions, span(0, positions, stride).step)):
        origin = position * stride - low
        meeting = (tap for tap in range(taps) if (origin + tap * dilation) % spacing == 0)
        tap = next(meeting, taps)
        start = (origin + tap * dilation) // spacing
        found.append(Axis(start, span(position, positions, stride), span(tap, taps, dilation)))
    return found
