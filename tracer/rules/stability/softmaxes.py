"""Stabilisers of sums of exponentials, which subtract the largest exponent first.

Finding it is one more pass. So for a large array, a branch does that only if the written sum has
left the range of floats.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tracer.ir.graph import Node, Value
from tracer.ir.jaxprs import array_of, bind_node, replay
from tracer.ir.ops import ELEMENTWISE, PICKS, REARRANGEMENTS
from tracer.rewrites.costs import Estimate, Memory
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
    is_lazy: bool  # whether a branch decides on the shift
    picks: list[Node]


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
    made = {value for each in found.fused for value in each.outputs}
    read = [value for each in found.fused for value in each.inputs if value not in made]
    stored = [*node.outputs, *(read if found.fused else [terms.x])]
    largest = max(value.size for value in stored if value.is_static)
    needed = (terms.x.size - largest) * terms.dtype.itemsize
    reason = f"it would store the exponents, {needed >> 20} MiB, which the program never does"
    yield Memory(needed, machine.spare_bytes, reason)


def _largest(x: Array, axes: tuple[int, ...]) -> Array:
    return as_offset(lax.expand_dims(lax.reduce_max(lax.stop_gradient(x), axes), axes))


def _shifted_total(found: _Sum, arrays: Arrays) -> tuple[Array, Array]:
    """An offset, and the sum of exp(x - offset), which is within range."""
    terms = found.terms

    def shifted(x: Array) -> tuple[Array, Array]:
        x = x.astype(terms.dtype)
        offset = _largest(x, terms.axes)
        return offset, lax.exp(x - offset).sum(terms.axes, keepdims=True)

    def shifted_anew() -> tuple[Array, Array]:
        # As an operand of the branch, the exponents would be stored on every call.
        made = {value for node in found.fused for value in node.outputs}
        read = [value for node in found.fused for value in node.inputs if value not in made]
        sources = {value: arrays.or_literal(value) for value in read if found.fused}
        return shifted(array_of(terms.x, replay(found.fused, sources)) if made else arrays[terms.x])

    if not found.is_lazy:
        return shifted(arrays[terms.x])
    total = lax.exp(arrays[terms.x].astype(terms.dtype)).sum(terms.axes, keepdims=True)
    limits = jnp.finfo(terms.dtype)
    least = limits.tiny / limits.eps * terms.x.size  # so that terms which underflow cannot matter
    is_in_range = jnp.all((total > least) & (total <= limits.max))
    return lax.cond(is_in_range, lambda: (jnp.zeros_like(total), total), shifted_anew)


def _written_softmax(site: Site) -> _Sum | None:
    if (terms := exponentials.unshifted_softmax(site)) is None:
        return None
    # `log_of_softmax` could not see through the branch.
    readers = site.readers.get(site.node.outputs[0], ())
    may_be_logged = any(each.op in PICKS | REARRANGEMENTS | {"log"} for each in readers)
    is_lazy = is_large(terms.x, site) and not may_be_logged
    return _Sum(terms, _fused_work(terms.x, site), is_lazy, [])


@node_rule("div", _written_softmax, _costs)
def softmax_by_hand(found: _Sum, node: Node, arrays: Arrays) -> Array:
    """Subtracting the largest exponent divides the numerator and the sum alike."""
    x, axes = arrays[found.terms.x].astype(found.terms.dtype), found.terms.axes
    if found.is_lazy:
        offset, total = _shifted_total(found, arrays)
        return fit(lax.exp(x - offset) / total, node)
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
    (offset, total), divisor = _shifted_total(found, arrays), found.terms.divisor
    result = lax.log(total if divisor == 1 else total / divisor) + offset
    return fit(result.reshape(node.outputs[0].shape), node)
