"""Stabilisers of sums of exponentials, which subtract the largest exponent first."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import bind_node, replay
from tracer.ir.ops import ELEMENTWISE, PICKS, REARRANGEMENTS
from tracer.rewrites.costs import Estimate, Limit, Memory
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import node_rule
from tracer.rewrites.site import Site
from tracer.rules.stability import exponentials
from tracer.rules.stability.exponentials import Exponentials
from tracer.rules.stability.forms import as_offset, fit, is_large

_MAX_FUSED = 32  # operations that are followed back from the exponents


class _Sum(NamedTuple):
    terms: Exponentials
    fused: list[Node]  # the work that makes the exponents, which XLA need not store
    is_costly: bool  # whether the time of a pass for the largest exponent matters
    picks: list[Node]

    @property
    def sources(self) -> list[Value]:
        """The stored values that the exponents are made from."""
        made = {value for node in self.fused for value in node.outputs}
        read = [value for node in self.fused for value in node.inputs]
        return [value for value in (*read, self.terms.x) if value not in made]


def _fused_work(x: Value, site: Site) -> list[Node]:
    """In the order of computing."""
    nodes: dict[Node, None] = {}
    seen: set[Node] = set()

    def visit(value: Value) -> None:
        node = site.producer(value)
        if node and node not in seen and len(seen) < _MAX_FUSED and _is_fusable(node):
            seen.add(node)
            for operand in node.inputs:
                visit(operand)
            nodes[node] = None

    visit(x)
    return list(nodes)


def _is_fusable(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op in REARRANGEMENTS or node.op == "iota"


def _costs(found: _Sum, node: Node, machine: Machine) -> Iterator[Estimate]:
    """A second reader makes XLA store the exponents, which may far outnumber their sources."""
    terms = found.terms
    if terms.shifted or not terms.x.is_static:
        return
    stored = [*node.outputs, *found.sources]
    largest = max(value.size for value in stored if value.is_static)
    needed = (terms.x.size - largest) * terms.dtype.itemsize
    reason = f"it would store the exponents, {needed >> 20} MiB, which the program never does"
    yield Memory(needed, machine.spare_bytes, reason)


def _largest(x: Array, axes: tuple[int, ...]) -> Array:
    return as_offset(lax.expand_dims(lax.reduce_max(lax.stop_gradient(x), axes), axes))


def _shifted_total(x: Array, terms: Exponentials) -> tuple[Array, Array]:
    """An offset, and the sum of exp(x - offset), which is within range."""
    x = x.astype(terms.dtype)
    offset = _largest(x, terms.axes)
    return offset, lax.exp(x - offset).sum(terms.axes, keepdims=True)


def _shifted_if_need_be(found: _Sum, arrays: Arrays) -> tuple[Array, Array]:
    """As `_shifted_total`, but a branch skips the pass for the offset if zero will do."""
    terms = found.terms

    def shifted() -> tuple[Array, Array]:
        # As an operand of the branch, the exponents would be stored on every call.
        sources = {value: arrays.or_literal(value) for value in found.sources}
        return _shifted_total(replay(found.fused, sources)[terms.x], terms)

    total = lax.exp(arrays[terms.x].astype(terms.dtype)).sum(terms.axes, keepdims=True)
    limits = jnp.finfo(terms.dtype)
    least = limits.tiny / limits.eps * terms.x.size  # so that terms which underflow cannot matter
    is_in_range = jnp.all((total > least) & (total <= limits.max))
    return lax.cond(is_in_range, lambda: (jnp.zeros_like(total), total), shifted)


def _written_softmax(site: Site) -> _Sum | None:
    if (terms := exponentials.unshifted_softmax(site)) is None:
        return None
    # `log_of_softmax` goes on to save more than this costs.
    is_costly = terms.x.is_static and not _is_logged(site.node.outputs[0], site)
    return _Sum(terms, _fused_work(terms.x, site), is_costly, [])


def _is_logged(value: Value, site: Site) -> bool:
    readers = site.readers.get(value, [])
    while len(readers) == 1 and readers[0].op in PICKS | REARRANGEMENTS:
        readers = site.readers.get(readers[0].outputs[0], [])
    return any(each.op == "log" for each in readers)


def _softmax_costs(found: _Sum, node: Node, machine: Machine) -> Iterator[Estimate]:
    yield from _costs(found, node, machine)
    if found.is_costly:
        reason = "a pass for the largest exponent would slow it down; jax.nn.softmax is stable"
        yield Limit(found.terms.x.size, machine.most_stabilised_softmax, reason)


@node_rule("div", _written_softmax, _softmax_costs)
def softmax_by_hand(found: _Sum, node: Node, arrays: Arrays) -> Array:
    """Subtracting the largest exponent divides the numerator and the sum alike."""
    x, axes = arrays[found.terms.x].astype(found.terms.dtype), found.terms.axes
    terms = lax.exp(x - _largest(x, axes))
    return fit(terms / terms.sum(axes, keepdims=True), node)


def _logged_softmax(site: Site) -> _Sum | None:
    if (picked := exponentials.picked_softmax(site)) is None:
        return None
    return _Sum(picked.softmax, _fused_work(picked.softmax.x, site), False, picked.picks)


@node_rule("log", _logged_softmax, _costs)
def log_of_softmax(found: _Sum, node: Node, arrays: Arrays) -> Array:
    """log(exp(x) / sum) = x - log(sum), and picking elements commutes with the logarithm."""
    softmax = found.terms
    x = arrays[softmax.x].astype(softmax.dtype)
    x = x if softmax.shifted else x - _largest(x, softmax.axes)
    result = x - lax.log(lax.exp(x).sum(softmax.axes, keepdims=True))
    result = result.astype(node.outputs[0].dtype)
    for pick in found.picks:
        (result,) = bind_node(pick, [result, *arrays.of(pick.inputs[1:])])
    return result


def _logged_sum(site: Site) -> _Sum | None:
    if (terms := exponentials.unshifted_sum(site)) is None:
        return None
    return _Sum(terms, _fused_work(terms.x, site), is_large(terms.x, site), [])


@node_rule("log", _logged_sum, _costs)
def log_sum_exp(found: _Sum, node: Node, arrays: Arrays) -> Array:
    """log(sum(exp(x))) = m + log(sum(exp(x - m))) for any m. So too for a mean."""
    if found.is_costly:
        offset, total = _shifted_if_need_be(found, arrays)
    else:
        offset, total = _shifted_total(arrays[found.terms.x], found.terms)
    divisor = found.terms.divisor
    result = lax.log(total if divisor == 1 else total / divisor) + offset
    return fit(result.reshape(node.outputs[0].shape), node)
