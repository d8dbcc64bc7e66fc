"""A direct convolution, for any order of axes, strides and dilations.

There are three arrays: an image, the weights, and the features that they make of it. A layer and
its input gradient compute features. A kernel gradient is the same sum, taken for the weights.

A *line* is the positions along the last spatial axis. A task takes a *panel* of output channels
and a share of the lines. It packs what a few lines read into the nearest caches, with the padding
written out, and multiplies there. So no array is transposed, padded or dilated as a whole. A long
line is folded into several.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from lowering.native.llvm import Reg
from lowering.native.routines import writing
from lowering.native.routines.contraction import Loop, contract, even_part, most_rows
from lowering.native.routines.phases import Axis, Phase, Span, phases
from lowering.native.routines.writing import Strided, Task
from lowering.registry import Params

_PRODUCTS_WORTH_A_TASK = 1 << 21
_POSITIONS_WORTH_PACKING = 64  # the weights are packed once in each task
_POSITIONS_PER_BLOCK = 128
_LONGEST_RUN = 512  # of a kernel gradient's terms, that are added one after another
_FOLDED_LENGTH = 512  # positions
_FEW_TERMS = 256  # with these, packing the image again for another panel would show
_MOST_PLANES = 3  # of output, for which the lanes lie along a line


class _Shares(NamedTuple):
    """Each of `panels`, of `columns` channels in `vectors` registers, is worked on in `parts`."""

    panels: int
    columns: int
    vectors: int
    parts: int


def is_kernel_gradient(params: Params) -> bool:
    """`jax.grad` calls the image's channels its batch. Either way gives the same sums."""
    batch_axis, feature_axis, *_ = params["dimension_numbers"].lhs_spec
    return bool(batch_axis > feature_axis)


def convolve(lhs: jax.Array, rhs: jax.Array, shape: tuple[int, ...], params: Params) -> jax.Array:
    """`conv_general_dilated` of one group, whose result has `shape`."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    positions, window = [shape[a] for a in out_spec[2:]], [rhs.shape[a] for a in rhs_spec[2:]]
    found = phases(positions, window, params)
    image = (lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    of_rhs = (rhs_spec[1], *rhs_spec[2:], rhs_spec[0])
    of_result = (out_spec[0], *out_spec[2:], out_spec[1])
    weights, features = rhs.shape, shape
    if is_gradient := is_kernel_gradient(params):
        image = (image[-1], *image[1:-1], image[0])
        found = [tuple(axis.swapped() for axis in phase) for phase in found]
        weights, features = features, weights
    shares = _shares(lhs, weights, features, shape[out_spec[1]], is_gradient)
    result = jax.ShapeDtypeStruct((shares.parts if is_gradient else 1, *shape), lhs.dtype)
    settings = ((image, of_rhs, of_result), found, shares, is_gradient)
    (partial_sums,) = writing.run(_write, settings, [lhs, rhs], [result])
    first, *others = (partial_sums[part] for part in range(len(partial_sums)))
    return sum(others, first)


def _shares(
    image: jax.Array,
    weights: Sequence[int],
    features: Sequence[int],
    outputs: int,
    is_gradient: bool,
) -> _Shares:
    lanes = writing.vector_bytes() // image.dtype.itemsize
    terms, positions = math.prod(weights) // outputs, math.prod(features) // outputs
    most_vectors = 4 if writing.vector_bytes() == 64 and terms <= _FEW_TERMS else 2
    vectors = even_part(math.ceil(outputs / lanes), most_vectors)
    columns = min(outputs, vectors * lanes)
    panels = math.ceil(outputs / columns)
    # Each part of a gradient has a result of its own, and more tasks than threads even them out.
    wanted = math.ceil((2 if is_gradient else 4) * writing.THREADS / panels)
    worthwhile = terms * positions * max(columns, lanes) // _PRODUCTS_WORTH_A_TASK
    parts = min(wanted, worthwhile, positions // _POSITIONS_WORTH_PACKING)
    if is_gradient:
        parts = min(parts, 1 + (image.size + math.prod(features)) // math.prod(weights))
    return _Shares(panels, columns, vectors, max(1, parts))


def _write(
    task: Task,
    orders: Sequence[Sequence[int]],
    found: Sequence[Phase],
    shares: _Shares,
    is_gradient: bool,
) -> int:
    panel, part = _divided(task.number, [shares.panels, shares.parts])
    lhs, rhs, results = task.buffers
    result = results.at(0, part if is_gradient else 0)
    image, given, made = map(Strided.in_order, (lhs, rhs, result), orders)
    # The last panel overlaps the one before it, and writes the same results there.
    first = (panel * shares.columns).intrinsic("umin", made.shape[-1] - shares.columns)
    given, made = (x.part(len(x.shape) - 1, first, shares.columns) for x in (given, made))
    weights, features = (made, given) if is_gradient else (given, made)
    for phase in found:
        pieces = _pieces(phase, image, weights, features)
        writers = [_PieceWriter(task, *piece, shares, part) for piece in pieces]
        if is_gradient:
            with writers[0].summing_weights() as totals:
                for writer in writers:
                    writer.add_weights_from_features(totals)
        else:
            for writer in writers:
                writer.features_from_weights()
        task.release_scratch()
    return shares.panels * shares.parts


def _pieces(
    phase: Phase, image: Strided, weights: Strided, features: Strided
) -> Iterator[tuple[Phase, Strided, Strided, Strided]]:
    """The phase, or for long lines their middle and their two ends, which read the padding.

    The middle is folded, along a new spatial axis that has a single tap.
    """
    *outer, last = phase
    inside, axis = last.inside(image.shape[-2]), len(phase)
    if (folds := len(inside) // _FOLDED_LENGTH) < 2:
        yield phase, image, weights, features
        return

    def folded(line: Axis, image: Strided, count: int) -> tuple[Phase, Strided, Strided, Strided]:
        across = Axis(0, Span(0, count, 1, 1), Span(0, 1, 1, 1))
        steps = (_FOLDED_LENGTH * each for each in (last.positions.reach, last.positions.step))
        image, made = (
            x.repeated(axis, count, n) for x, n in zip((image, features), steps, strict=True)
        )
        return (across, *outer, line), image, weights.repeated(axis, 1, 0), made

    middle, end = last.part(inside.start, _FOLDED_LENGTH), inside.start + folds * _FOLDED_LENGTH
    yield folded(middle._replace(start=0), image.part(axis, middle.start, middle.extent), folds)
    for first, length in ((0, inside.start), (end, last.positions.length - end)):
        if length:
            yield folded(last.part(first, length), image, 1)


def _divided(number: Reg, sizes: Sequence[int]) -> list[Reg]:
    """The index on each axis of element `number`, in row-major order."""
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(number.binary("urem", size))
        number = number.binary("udiv", size)
    return [number, *reversed(indices)]


class _PieceWriter:
    """Image and features are `[batch, *space, channel]`. Weights are `[input, *taps, output]`."""

    def __init__(
        self,
        task: Task,
        phase: Phase,
        image: Strided,
        weights: Strided,
        features: Strided,
        shares: _Shares,
        part: Reg,
    ) -> None:
        for at, axis in enumerate(phase, 1):
            weights = weights.part(at, *axis.taps[:3])
            features = features.part(at, *axis.positions[:3])
        self._task, self._phase, self._shares, self._part = task, phase, shares, part
        self._image, self._weights, self._features = image, weights, features
        self._lanes = task.lanes(image.dtype)
        self._width = shares.vectors * self._lanes
        self._lines, self._length = math.prod(features.shape[:-2]), features.shape[-2]
        self._inputs, *self._outer_taps, self._taps, _ = weights.shape

    def features_from_weights(self) -> None:
        task, axis, columns = self._task, self._phase[-1], self._shares.columns
        lies_in_planes = (
            columns <= _MOST_PLANES and axis.positions.reach == 1 and self._length >= self._lanes
        )
        rows = most_rows(task.code.vector_bytes, self._shares.vectors)
        lines = 1 if lies_in_planes else min(self._lines, max(1, rows // self._length))
        if lies_in_planes:
            sums = task.scratch((lines, columns, self._length), self._image.dtype).in_order(
                (0, 2, 1)
            )
        else:
            sums = task.scratch((lines, self._length, self._width), self._image.dtype)
        if has_terms := 0 not in self._weights.shape:
            slab, panel = (
                self._slab(lines, lies_in_planes),
                self._panel(columns if lies_in_planes else self._width),
            )
            if panel.shape[-1] > columns:
                task.clear(panel)
            task.copy(self._weights, panel.part(len(panel.shape) - 1, 0, columns))
        else:
            task.clear(sums)

        with task.share(math.ceil(self._lines / lines), self._part, self._shares.parts) as block:
            first = (block * lines).intrinsic("umin", self._lines - lines)
            if has_terms:
                with task.code.loop(lines) as line:
                    self._pack(first + line, slab.at(0, line))
                line_loop, position, channel, terms = self._loops(slab, panel, sums)
                if lies_in_planes:
                    most = most_rows(task.code.vector_bytes, columns) // 2
                    vectors = min(most, self._length // self._lanes)
                    kept = [
                        channel._replace(tile=columns),
                        position._replace(tile=vectors * self._lanes),
                    ]
                else:
                    position = position._replace(tile=even_part(self._length, rows))
                    kept = [line_loop._replace(tile=lines), position, channel]
                contract(task, (slab, panel, sums), kept, terms, adds_to_result=False)
            with task.code.loop(lines) as line:
                task.copy(sums.at(0, line).part(1, 0, columns), self._line(first + line))

    @contextlib.contextmanager
    def summing_weights(self) -> Iterator[Strided]:
        panel = self._panel(self._width)
        self._task.clear(panel)
        yield panel
        self._task.copy(panel.part(len(panel.shape) - 1, 0, self._shares.columns), self._weights)

    def add_weights_from_features(self, panel: Strided) -> None:
        task, columns = self._task, self._shares.columns
        if 0 not in self._features.shape:
            lines = even_part(self._lines, max(1, _POSITIONS_PER_BLOCK // self._length))
            slab = self._slab(lines, lies_in_planes=False)
            factors = task.scratch((lines, self._length, self._width), self._image.dtype)
            if self._width > columns:
                task.clear(factors)
            with task.share(
                math.ceil(self._lines / lines), self._part, self._shares.parts
            ) as block:
                with task.code.loop(lines) as line:
                    self._pack_both(block * lines + line, slab.at(0, line), factors.at(0, line))
                self._add_to(panel, slab, factors)

    def _pack_both(self, line: Reg, slab: Strided, factors: Strided) -> None:
        task = self._task
        with task.code.provided(line.compare("lt", self._lines)):
            self._pack(line, slab)
            task.copy(self._line(line), factors.part(1, 0, self._shares.columns))
        with task.code.provided(line.compare("ge", self._lines)):
            task.clear(slab)
            task.clear(factors)

    def _add_to(self, panel: Strided, slab: Strided, factors: Strided) -> None:
        task = self._task

        def add(first: Reg | int, count: int) -> None:
            reach = self._phase[-1].positions.reach
            arrays = (slab.part(2, first * reach, 1), factors.part(1, first, count), panel)
            line, position, channel, terms = self._loops(slab, panel, arrays[1])
            line, position, channel, *terms = (
                x._replace(second=x.result, result=x.second)
                for x in (line, position, channel, *terms)
            )
            room = most_rows(task.code.vector_bytes, self._shares.vectors)
            for at in reversed(range(len(terms))):
                terms[at] = terms[at]._replace(tile=even_part(terms[at].size, room))
                room //= terms[at].tile
            contract(task, arrays, [*terms, channel], [line, position], adds_to_result=True)

        runs, left = divmod(self._length, _LONGEST_RUN)
        if runs:
            with task.code.loop(runs, _LONGEST_RUN) as first:
                add(first, _LONGEST_RUN)
        if left:
            add(runs * _LONGEST_RUN, left)

    def _slab(self, lines: int, lies_in_planes: bool) -> Strided:
        """`[line, outer tap, place along the line, input]`, which starts as zeros."""
        task, inputs = self._task, self._inputs
        rows, extent = math.prod(self._outer_taps), self._phase[-1].extent
        # Places that lie a large power of two apart would share a few sets of the cache.
        pitch = inputs + self._lanes * (inputs % (4 * self._lanes) == 0)
        inner = (inputs, extent) if lies_in_planes else (extent, pitch)
        slab = task.scratch((lines, rows, *inner), self._image.dtype)
        task.clear(slab)
        return slab.in_order((0, 1, 3, 2)) if lies_in_planes else slab.part(3, 0, inputs)

    def _panel(self, width: int) -> Strided:
        """Packed weights, with their axes in the order of the unpacked ones."""
        inputs, *taps, _ = self._weights.shape
        if self._weights.strides[-2] == 1:  # then inputs and taps are one run, for a transposition
            return self._task.scratch((inputs, *taps, width), self._image.dtype)
        panel = self._task.scratch((*taps, inputs, width), self._image.dtype)
        return panel.in_order((len(taps), *range(len(taps)), len(taps) + 1))

    def _loops(
        self, slab: Strided, panel: Strided, features: Strided
    ) -> tuple[Loop, Loop, Loop, list[Loop]]:
        """Over lines, positions, outputs and the terms of a feature, in these three arrays."""
        axis, (line, row, place, channel) = self._phase[-1], slab.strides
        width = panel.shape[-1]
        return (
            Loop(features.shape[0], line, 0, features.strides[0]),
            Loop(features.shape[1], place * axis.positions.reach, 0, features.strides[1]),
            Loop(width, 0, 1, features.strides[2], tile=width),
            [
                Loop(slab.shape[1], row, panel.strides[-2] * self._taps),
                Loop(self._taps, place * axis.taps.reach, panel.strides[-2]),
                Loop(self._inputs, channel, panel.strides[0]),
            ],
        )

    def _line(self, line: Reg) -> Strided:
        features = self._features
        for index in _divided(line, features.shape[:-2]):
            features = features.at(0, index)
        return features

    def _pack(self, line: Reg, slab: Strided) -> None:
        """Copies the rows of the image that a line reads. The padding at their ends stays zero."""
        task, (*outer, last) = self._task, self._phase
        low, high = max(0, last.start), min(self._image.shape[-2], last.start + last.extent)
        if low >= high:
            return
        batch, *positions = _divided(line, self._features.shape[:-2])
        with task.code.loop(slab.shape[0]) as row:
            image, is_inside = self._image.at(0, batch), row.compare("ge", 0)
            taps = _divided(row, self._outer_taps)
            for axis, position, tap in zip(outer, positions, taps, strict=False):
                index = position * axis.positions.reach + tap * axis.taps.reach + axis.start
                is_inside &= index.compare("ge", 0) & index.compare("lt", image.shape[0])
                image = image.at(0, index)
            target = slab.at(0, row).part(0, low - last.start, high - low)
            with task.code.provided(is_inside):
                task.copy(image.part(0, low, high - low), target)
            with task.code.provided(~is_inside):
                task.clear(target)
