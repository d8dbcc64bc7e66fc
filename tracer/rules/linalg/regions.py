"""The work that serves only one reader, which keeps a small part of its result."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax import Array

from tracer.ir.axes import Window, bind_within, operand_windows
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.ops import Dot
from tracer.rewrites.costs import Gain, Work
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.site import Site
from tracer.rules.accuracy import require_same_digits


@dataclass(frozen=True)
class _Step:
    """An operation whose result is needed only within `window`."""

    node: Node
    window: Window
    operands: Sequence[Window]


@dataclass(frozen=True)
class Region:
    steps: Sequence[_Step]  # in the order of computing
    lengths: Sequence[int]  # of each cut, by its label

    @staticmethod
    def before(
        site: Site, window: Window, lengths: Sequence[int], together: bool = False
    ) -> "Region | None":
        """What serves only `window` of the first operand at `site`, if a product is among it.

        `together`: the cuts make sense only for an array that has them all.
        """
        asked: dict[Value, list[Window]] = defaultdict(list)
        steps, pending, count = [], [(site.node.inputs[0], window)], _cuts(window)
        while pending:
            value, window = pending.pop()
            asked[value].append(window)
            all_readers_agree = len(asked[value]) >= site.uses(value) and len({*asked[value]}) == 1
            if not (_cuts(window) and all_readers_agree):
                continue
            node = site.producer(value)
            if node is None or not node.pure or not has_fixed_sizes((value, *node.inputs)):
                continue
            operands = None if site.is_hoisted(node) else operand_windows(node, window)
            if operands and not (together and any(0 < _cuts(each) < count for each in operands)):
                steps.append(_Step(node, window, operands))
                pending += zip(node.inputs, operands, strict=True)

        region = Region(steps[::-1], lengths)
        for step in region.products:
            shapes = list(map(region._shape, step.node.inputs, step.operands))
            require_same_digits(Dot(step.node), shapes, site.target.platform)
        return region if region.products else None

    @property
    def products(self) -> list[_Step]:
        return [step for step in self.steps if step.node.op == "dot_general"]

    def gain(self, cost_per_run: float = 0) -> Gain:
        """`cost_per_run`: for each stretch of neighbouring elements that is cut out."""
        before = sum((Work.of_dot(step.node) for step in self.products), Work())
        after = sum((self._work(step, cost_per_run) for step in self.products), Work())
        return Gain(before, after)

    def narrowed(self, arrays: Arrays, cut: Callable[[Array, Window], Array]) -> Array:
        """The window of the last result, from `cut` of what the region reads."""
        made: dict[Value, Array] = {}
        for step in self.steps:
            (result,) = step.node.outputs
            pairs = zip(step.node.inputs, step.operands, strict=True)
            operands = [made[x] if x in made else cut(arrays[x], window) for x, window in pairs]
            made[result] = bind_within(step.node, operands, self._shape(result, step.window))
        return made[result]

    def _shape(self, value: Value, window: Window) -> tuple[int, ...]:
        pairs = zip(value.shape, window, strict=True)
        return tuple(length if cut is None else self.lengths[cut] for length, cut in pairs)

    def _work(self, step: _Step, cost_per_run: float) -> Work:
        (result,) = step.node.outputs
        written = math.prod(self._shape(result, step.window))
        moved: float = written
        for value, window in zip(step.node.inputs, step.operands, strict=True):
            read = math.prod(self._shape(value, window))
            moved += read
            if read < value.size:  # a part is copied out first
                last_cut = max(axis for axis, cut in enumerate(window) if cut is not None)
                runs = read / math.prod(value.shape[last_cut + 1 :])
                moved += 2 * read + cost_per_run * runs
        return Work(Dot(step.node).depth * written, moved)


def _cuts(window: Window) -> int:
    return sum(cut is not None for cut in window)
