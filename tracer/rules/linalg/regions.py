"""The work that serves only one reader, which keeps a small part of its result."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax import Array

from tracer.ir.axes import Window, bind_within, operand_windows
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.rewrites.costs import MOST_SUMMED, Work, require_gain, work_of_dot
from tracer.rewrites.rule import Decline, Reads
from tracer.rewrites.site import Site
from tracer.rules.linalg.einsum import names_an_algorithm

_LARGEST_UNBLOCKED = 4  # elements of a result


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
    ) -> tuple["Region", Reads] | None:
        """What serves only `window` of the first operand at `site`, if a product is among it.

        `together`: the cuts make sense only for an array that has them all.
        """
        asked: dict[Value, list[Window]] = defaultdict(list)
        steps, pending, count = [], [(site.node.inputs[0], window)], _cuts(window)
        while pending:
            value, window = pending.pop()
            asked[value].append(window)
            if (
                not _cuts(window)
                or len(asked[value]) < site.uses(value)
                or len(set(asked[value])) > 1
            ):
                continue
            node = site.producer(value)
            if node is None or not node.pure or not has_fixed_sizes((value, *node.inputs)):
                continue
            operands = None if site.is_hoisted(node) else operand_windows(node, window)
            if operands and not (together and any(0 < _cuts(each) < count for each in operands)):
                steps.append(_Step(node, window, operands))
                pending += zip(node.inputs, operands, strict=True)
        if not any(step.node.op == "dot_general" for step in steps):
            return None
        made = {step.node.outputs[0] for step in steps}
        outside = (value for step in steps for value in step.node.inputs if value not in made)
        return Region(steps[::-1], lengths), Reads.of(outside)

    def narrowed(self, arrays: Reads, cut: Callable[[Array, Window], Array], site: Site) -> Array:
        """The window of the last result, from `cut` of what the region reads. It may decline."""
        dots = [step for step in self.steps if step.node.op == "dot_general"]
        for step in dots:
            shapes = list(map(self._shape, step.node.inputs, step.operands))
            require_same_digits(step.node, shapes, site)
        before = sum((work_of_dot(step.node) for step in dots), Work())
        require_gain(before, sum(map(self._work, dots), Work()), site)
        made: dict[Value, Array] = {}
        for step in self.steps:
            (result,), pairs = step.node.outputs, zip(step.node.inputs, step.operands, strict=True)
            operands = [made[x] if x in made else cut(arrays[x], window) for x, window in pairs]
            made[result] = bind_within(step.node, operands, self._shape(result, step.window))
        return made[result]

    def _shape(self, value: Value, window: Window) -> tuple[int, ...]:
        pairs = zip(value.shape, window, strict=True)
        return tuple(length if cut is None else self.lengths[cut] for length, cut in pairs)

    def _work(self, step: _Step) -> Work:
        values, windows = (*step.node.inputs, *step.node.outputs), (*step.operands, step.window)
        sizes = [math.prod(self._shape(*each)) for each in zip(values, windows, strict=True)]
        copied = sum(n for n, value in zip(sizes[:-1], values, strict=False) if n < value.size)
        products = work_of_dot(step.node).products * sizes[-1] / values[-1].size
        return Work(products, sum(sizes) + 2 * copied)


def _adds_in_sequence(rows: int, columns: int) -> bool:
    """XLA:CPU adds in blocks or pairs, except for a result that is a vector or a tiny matrix."""
    return rows * columns > 1 and (min(rows, columns) == 1 or rows * columns <= _LARGEST_UNBLOCKED)


def require_same_digits(product: Node, shapes: Sequence[Sequence[int]], site: Site) -> None:
    """Decline unless `product` would round as well for operands of these `shapes`."""
    if names_an_algorithm(product.params["precision"]):
        raise Decline("the product names an algorithm, which XLA may lack for a thinner one")
    summed, batch = product.params["dimension_numbers"]

    def is_sequential(shapes: Sequence[Sequence[int]]) -> bool:
        rows, columns = (
            math.prod(n for axis, n in enumerate(shape) if axis not in (*own, *paired))
            for shape, own, paired in zip(shapes, summed, batch, strict=True)
        )
        return _adds_in_sequence(rows, columns)

    depth = math.prod(shapes[0][axis] for axis in summed[0])
    is_long = depth > MOST_SUMMED and product.outputs[0].is_inexact
    becomes_so = is_sequential(shapes) and not is_sequential([x.shape for x in product.inputs])
    if is_long and becomes_so and site.target.platform == "cpu":
        raise Decline(f"a thinner product adds {depth} terms in sequence, which loses digits")


def _cuts(window: Window) -> int:
    return sum(cut is not None for cut in window)
