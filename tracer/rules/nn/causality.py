"""Shows that the keys which a causal mask hides add nothing to attention, or to its gradients.

The *future* of a query is every key after its own place. If there are more keys than queries, it
is counted from the last of each. What an array holds there is followed from the mask to the exits.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tracer.ir import ops
from tracer.ir.axes import Window, operand_windows
from tracer.ir.graph import Node, Value
from tracer.rewrites.site import Site
from tracer.rules.nn.attention import Attention

_HIGHEST_FILL = -1e4
_VANISHING_GAP = 800  # whose `exp` underflows even in float64
_LONGEST_MASK = 24  # operations that spell it
_MOVES = ops.REARRANGEMENTS | {"stop_gradient"}


class Causal(NamedTuple):
    """The future may be skipped wherever the result of `peak` is above `floor`."""

    peak: Node  # the greatest score of each query
    floor: float  # -inf if the mask fills in -inf, which no score is under

    def keys_seen(self, attention: Attention, queries: int) -> int:
        """By that many of the first queries."""
        return min(attention.shape[attention.keys], queries + _lead(attention))


class _Future(Enum):
    FILLED = auto()  # with the mask's very low number
    VANISHING = auto()  # that, less the peak
    ZERO = auto()


def _lead(attention: Attention) -> int:
    return max(0, attention.shape[attention.keys] - attention.shape[attention.queries])


def causality_of(attention: Attention, site: Site) -> Causal | None:
    return _Analysis(attention, site).run()


class _Analysis:
    def __init__(self, attention: Attention, site: Site) -> None:
        self._attention, self._site = attention, site
        self._futures: dict[Value, _Future | None] = {}
        self._peaks: list[Node] = []
        self._fills: list[float] = []
        self._may_hide_all = False  # whether the mask may leave some query no key

    def run(self) -> Causal | None:
        attention = self._attention
        for node, step in attention.steps.items():
            given = list(map(self._future, node.inputs))
            if not step.reduced:
                self._futures[node.outputs[0]] = self._carried(node, given)
            elif node.op == "reduce_max" and given == [_Future.FILLED]:
                self._peaks.append(node)
            elif node.op not in ("reduce_sum", "dot_general") or _Future.ZERO not in given:
                return None
        whole = (x.outputs[0] for x in attention.results if not attention.is_exit(x))
        if len(self._peaks) != 1 or any(self._future(x) is not _Future.ZERO for x in whole):
            return None
        fill = max(self._fills)
        # A query that sees no key spreads evenly over the future too, and padding has many.
        if self._may_hide_all and math.isfinite(fill):
            return None
        return Causal(self._peaks[0], fill + _VANISHING_GAP)

    def _future(self, value: Value) -> _Future | None:
        if value in self._futures:
            return self._futures[value]
        return _Future.ZERO if self._site.constant(value) == 0 else None

    def _carried(self, node: Node, given: Sequence[_Future | None]) -> _Future | None:
        first, op = given[0], node.op
        if op == "select_n":
            return self._selected(node, given[1:])
        if op in _MOVES or _is_exact_cast(node):
            return first
        if op == "sub" and first is _Future.FILLED and self._is_peak(node):
            return _Future.VANISHING
        if op == "exp":
            return _Future.ZERO if first is _Future.VANISHING else None
        is_zero = [each is _Future.ZERO for each in given]
        keeps_zero = op in ("div", "neg", "convert_element_type") and is_zero[0]
        keeps_zero |= (op == "mul" and any(is_zero)) or (op in ops.SUMS and all(is_zero))
        return _Future.ZERO if keeps_zero else None

    def _selected(self, node: Node, cases: Sequence[_Future | None]) -> _Future | None:
        if all(case is _Future.ZERO for case in cases):
            return _Future.ZERO
        mask, window = node.inputs[0], self._attention.steps[node].operands[0]
        choice = self._truth(mask, window, _lead(self._attention))
        if choice is None or mask.dtype != bool:
            return None
        number = self._number(node.inputs[1 + choice])
        if number is None or not number <= _HIGHEST_FILL:
            return cases[choice]
        self._fills.append(number)
        hides_all_from_first_query = self._truth(mask, window, lead=-1) == choice
        self._may_hide_all |= hides_all_from_first_query
        return _Future.FILLED

    def _number(self, value: Value) -> float | None:
        """The float that fills `value`, even if it has been cast."""
        if value.dtype.kind == "c":
            return None
        node = self._site.producers.get(value)
        if node is None or not (node.op in ops.RESHAPES or node.op == "convert_element_type"):
            return self._site.constant(value)
        number = self._number(node.inputs[0]) if node.inputs[0].is_inexact else None
        with np.errstate(over="ignore"):
            return None if number is None else float(np.asarray(number).astype(value.dtype))

    def _is_peak(self, subtraction: Node) -> bool:
        """Whether each score loses the peak of its own query."""
        value, window = subtraction.inputs[1], self._attention.steps[subtraction].operands[1]
        while (node := self._site.producers.get(value)) and node not in self._peaks:
            others = [at for at, x in enumerate(node.inputs) if self._site.constant(x) != -math.inf]
            windows = operand_windows(node, window) if node.op in _MOVES | {"max"} else None
            if windows is None or len(others) != 1:
                return False
            value, window = node.inputs[others[0]], windows[others[0]]
        return node is not None and window == self._attention.steps[node].result

    def _truth(
        self, mask: Value, window: Window, lead: int, depth: int = _LONGEST_MASK
    ) -> bool | None:
        """What `mask` is wherever a key is more than `lead` places after its query."""
        if (number := self._site.constant(mask)) is not None:
            return bool(number) if number in (0, 1) else None
        node = self._site.producers.get(mask)
        windows = operand_windows(node, window) if node and depth else None
        if node is None or windows is None:
            return None
        if node.op in ("lt", "le", "gt", "ge"):
            return self._order(node, windows, lead)
        is_known = node.op in _MOVES | {"convert_element_type", "select_n", "ne", "eq"}
        if not (is_known or (node.op in ("not", "and", "or") and mask.dtype == bool)):
            return None
        pairs = zip(node.inputs, windows, strict=True)
        given = [self._truth(*pair, lead, depth - 1) for pair in pairs]
        if node.op in ("and", "or", "select_n") and lead >= 0:
            self._may_hide_all |= None in given  # as padding may
        if node.op in ("and", "or"):
            decisive = node.op == "or"
            return decisive if decisive in given else None
        if given[0] is None:
            return None
        if node.op == "select_n":
            return given[1 + given[0]] if len(given) == 3 else None
        if node.op in ("eq", "ne"):
            return None if given[1] is None else (given[0] == given[1]) == (node.op == "eq")
        return given[0] != (node.op == "not")

    def _order(self, comparison: Node, windows: Sequence[Window], lead: int) -> bool | None:
        attention = self._attention
        sides = [self._place(*pair) for pair in zip(comparison.inputs, windows, strict=True)]
        offsets = dict(filter(None, sides))
        if offsets.keys() != {attention.queries, attention.keys}:
            return None
        least_excess = lead + 1 + offsets[attention.keys] - offsets[attention.queries]
        is_key_first = next(iter(offsets)) == attention.keys
        if_key_is_greater = (comparison.op in ("gt", "ge")) == is_key_first
        if_tied = comparison.op in ("le", "ge")
        is_uniform = least_excess > 0 or (least_excess == 0 and if_tied == if_key_is_greater)
        return if_key_is_greater if is_uniform else None

    def _place(self, value: Value, window: Window) -> tuple[int | None, int] | None:
        """The label whose index `value` holds, and the number that is added to that."""
        offset = 0
        while (node := self._site.producers.get(value)) and value.dtype.name in ("int32", "int64"):
            if node.op == "iota":
                return window[node.params["dimension"]], offset
            if (windows := operand_windows(node, window)) is None:
                break
            shift = self._site.constant(node.inputs[1]) if node.op in ("add", "sub") else None
            if shift is not None:
                offset += shift if node.op == "add" else -shift
            elif node.op not in _MOVES and not _is_exact_cast(node):
                break
            if abs(offset) > 2**30:
                break
            value, window = node.inputs[0], windows[0]
        return None


def _is_exact_cast(node: Node) -> bool:
    if node.op != "convert_element_type":
        return False
    (source,), (result,) = node.inputs, node.outputs
    is_wider = source.dtype.itemsize < result.dtype.itemsize
    return source.dtype == result.dtype or (is_wider and source.is_inexact == result.is_inexact)
