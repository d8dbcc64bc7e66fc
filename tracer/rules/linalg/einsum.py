"""Nested products and sums, read as one sum of products over labelled axes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import lax

from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.ops import Dot
from tracer.rewrites.costs import Work
from tracer.rewrites.site import Site
from tracer.rules.linalg.identities import identity_axes

Labels = tuple[int | None, ...]  # one for each axis; None for an axis of length 1

MAX_FACTORS = 7  # the search for the best order is exponential in their number
_MAX_DEPTH = 32
_NARROW = 8
_LINKS = frozenset(
    {"mul", "div", "square", "integer_pow", "select_n", "convert_element_type", "stop_gradient"}
    | {"broadcast_in_dim", "transpose", "reduce_sum"}
)


def follows_a_product(node: Node, site: Site, depth: int = 0) -> bool:
    """Whether an einsum at `node` could reach a matrix product before it. A quick test."""
    known = site.memo.setdefault(__name__, {})
    if node not in known:
        makers = [each for each in map(site.producers.get, node.inputs) if each]
        links = (each for each in makers if each.op in _LINKS and depth < _MAX_DEPTH)
        known[node] = any(each.op == "dot_general" for each in makers) or any(
            follows_a_product(each, site, depth + 1) for each in links
        )
    return bool(known[node])


class Factor(NamedTuple):
    value: Value
    labels: Labels
    inverted: bool = False


@dataclass
class Einsum:
    """The product of `factors`, summed over every label that is not in `result`."""

    site: Site
    result: Labels = ()
    factors: list[Factor] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # by label
    work: Work = field(default_factory=Work)  # what it costs as it is written, at least
    dots: int = 0
    precisions: list[Any] = field(default_factory=list)  # that its products and sums had
    joined: dict[int, int] = field(default_factory=dict)  # labels that a diagonal makes one
    _open: int = 1  # the factors, with the operands that are still to be read

    @staticmethod
    def at(site: Site) -> "Einsum":
        einsum, (result,) = Einsum(site), site.node.outputs
        einsum.result = tuple(map(einsum._fresh, result.shape))
        einsum._read(result, site.node, einsum.result, alone=True, depth=0)
        einsum.factors = [x._replace(labels=einsum._same(x.labels)) for x in einsum.factors]
        return einsum

    def _fresh(self, length: int) -> int | None:
        self.lengths.append(length)
        return None if length == 1 else len(self.lengths) - 1

    def _same(self, labels: Labels) -> Labels:
        while not self.joined.keys().isdisjoint(labels):
            labels = tuple(None if x is None else self.joined.get(x, x) for x in labels)
        return labels

    def _read(
        self, value: Value, node: Node | None, labels: Labels, alone: bool, depth: int
    ) -> None:
        """`alone`: nothing outside the einsum needs `value`."""
        has_room = depth < _MAX_DEPTH and node and self._open + len(node.inputs) <= MAX_FACTORS + 1
        parts = self._parts(node, labels, alone) if node and has_room else None
        if parts is None:
            self.factors.append(Factor(value, labels))
            return
        self._open += len(parts) - 1
        for part in parts:
            pairs = zip(part.labels, part.value.shape, strict=False)
            own = tuple(None if length == 1 else label for label, length in pairs)
            if part.inverted:
                self.factors.append(part._replace(labels=own))
            else:
                # A sum that is used twice stays whole: expanded, its square's terms would cancel.
                is_alone = alone and self.site.uses(part.value) == parts.count(part) == 1
                is_alone |= depth == 0 and self._only_narrowed(part.value)
                self._read(part.value, self.site.producer(part.value), own, is_alone, depth + 1)

    def _only_narrowed(self, value: Value) -> bool:
        """Whether `value` is a product that a few others shrink, as a low-rank factor's gradient
        does the full one. Each will do without it, so none has to pay for it."""
        node, readers = self.site.producer(value), self.site.readers.get(value, [])
        if node and node.op == "transpose" and self.site.uses(node.inputs[0]) == 1:
            node = self.site.producer(node.inputs[0])
        if not (node and node.op == "dot_general" and self.site.uses(value) == len(readers) == 2):
            return False
        others = [x for each in readers for x in (*each.inputs, *each.outputs) if x is not value]
        if any(each.op != "dot_general" for each in readers) or not has_fixed_sizes(others):
            return False
        least = min(value.size, *(value.size for value in node.inputs))
        thin = len(others) == 4 and all(_NARROW * each.size <= value.size for each in others)
        return thin and Work.of_dot(node).products >= _NARROW * least

    def _parts(self, node: Node, labels: Labels, alone: bool) -> list[Factor] | None:
        """The factors that make up the result of `node`; None if it is to be taken as it is."""
        inputs, params, dtype = node.inputs, node.params, node.outputs[0].dtype
        if not has_fixed_sizes((*inputs, *node.outputs)):
            return None
        if node.op == "select_n" and len(inputs) == 3 and self.site.constant(inputs[1]) == 0:
            return [Factor(inputs[2], labels)] if self._join(inputs[0], labels) else None
        if node.op == "convert_element_type" and self._join(inputs[0], labels):
            return []
        if any(each.dtype != dtype for each in inputs):
            return None
        if node.op in ("mul", "convert_element_type", "stop_gradient"):
            return [Factor(each, labels) for each in inputs]
        if node.op == "square" or (node.op == "integer_pow" and params["y"] == 2):
            return None if self._open >= MAX_FACTORS else [Factor(inputs[0], labels)] * 2
        if node.op == "div" and inputs[1].size < inputs[0].size:
            return [Factor(inputs[0], labels), Factor(inputs[1], labels, inverted=True)]
        return self._moved(node, labels, alone)

    def _moved(self, node: Node, labels: Labels, alone: bool) -> list[Factor] | None:
        params, source = node.params, node.inputs[0] if node.inputs else None
        if source is None:
            return None
        if node.op == "broadcast_in_dim":
            return [Factor(source, tuple(labels[a] for a in params["broadcast_dimensions"]))]
        if node.op == "transpose":
            order = params["permutation"]
            return [Factor(source, tuple(labels[order.index(a)] for a in range(len(order))))]
        if node.op == "reduce_sum" and alone:
            if not self.work.elements:  # further in, XLA may fuse it with what reads it
                self.work += Work(source.size, source.size)
            # Elsewhere a product may drop digits that a sum keeps. On CPU that only costs time.
            is_cpu = self.site.target.platform == "cpu"
            self.precisions.append(None if is_cpu else lax.Precision.HIGHEST)
            rest, lengths = iter(labels), enumerate(source.shape)
            own = (self._fresh(n) if axis in params["axes"] else next(rest) for axis, n in lengths)
            return [Factor(source, tuple(own))]
        return self._dot(node, labels, alone) if node.op == "dot_general" else None

    def _dot(self, node: Node, labels: Labels, alone: bool) -> list[Factor] | None:
        dot = Dot(node)
        if dot.names_an_algorithm or (dot.contracted_rank and not alone):
            return None
        if self.site.is_hoisted(node):
            return None
        self.work += Work.of_dot(node) if alone else Work()
        self.dots += 1
        self.precisions += node.params["precision"] or [None]
        summed = [self._fresh(node.inputs[0].shape[axis]) for axis in dot.contracted[0]]
        return list(map(Factor, node.inputs, dot.operand_labels(labels, summed)))

    def _join(self, mask: Value, labels: Labels) -> bool:
        """If `mask` is an identity matrix, make its two labels one."""
        if (axes := identity_axes(mask, self.site)) is None:
            return False
        pair = self._same(tuple(labels[axis] for axis in axes))
        if None in pair:
            return False
        kept, gone = sorted(each for each in pair if each is not None)  # the result's come first
        if gone in self.result or kept == gone or self.lengths[kept] != self.lengths[gone]:
            return False
        self.joined[gone] = kept
        return True
