"""A large-vocabulary head and its loss, a few tokens at a time, so that no array has all logits."""

import math
from dataclasses import dataclass, field
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters.ad import zeros_like_aval

from tracer.ir.axes import bind_within, operand_axes, resized
from tracer.ir.graph import Node, Value, has_fixed_sizes
from tracer.ir.jaxprs import bind_node, typed_like
from tracer.ir.sources import user_line
from tracer.rewrites.editor import Arrays, Editor, graph_rule
from tracer.rewrites.rule import Decline
from tracer.rewrites.site import Site

_LEAST_LOGITS = 2**23
_LEAST_WIDENING = 4  # classes for each feature
_TOKENS = 256  # in a chunk; with far fewer, adding to the head's gradient would dominate
_CHUNKS = range(2, 1025)
_FEW_CHUNKS = 4  # fewer save little memory, so they are the last resort
_MAX_DEPTH = 6  # of the small operations that follow a sum over the classes

Axes = list[int | None]


@dataclass
class _Plan:
    """Each of `axes` is cut in `chunks` equal parts."""

    chunks: int
    axes: dict[Value, int] = field(default_factory=dict)
    steps: dict[Node, Axes] = field(default_factory=dict)  # with the cut axis of each operand
    totals: list[Value] = field(default_factory=list)  # summed over the chunks


def _cuts(node: Node) -> list[tuple[int, int]] | None:
    """If `node` may be a head, the numbers of chunks and the axes to try, the best first."""
    if node.op != "dot_general" or not has_fixed_sizes((*node.inputs, *node.outputs)):
        return None
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    (logits,), shape = node.outputs, node.outputs[0].shape
    if batch or len(summed) != 1 or len(shape) < 2 or logits.size < _LEAST_LOGITS:
        return None
    # The weights are on the right in flax, and on the left in equinox.
    sides = zip(node.inputs, (0, len(shape) - 1), strict=True)
    least = _LEAST_WIDENING * node.inputs[0].shape[summed[0]]
    tokens = {
        classes: logits.size // shape[classes]
        for weights, classes in sides
        if len(weights.shape) == 2 and least <= shape[classes] <= logits.size // (2 * _TOKENS)
    }
    cuts = [
        (n < _FEW_CHUNKS, abs(math.log(count / n / _TOKENS)), n, axis)
        for classes, count in tokens.items()
        for axis, length in enumerate(shape)
        for n in _CHUNKS
        if axis != classes and length % n == 0 and count // n >= _TOKENS // 4
    ]
    return [each[2:] for each in sorted(cuts)] if tokens and logits.is_inexact else None


def _read_along(node: Node, axis: int, chunks: int) -> Axes | None:
    """As `operand_axes`, but equal parts also survive a reshape that merges or splits the axis."""
    if node.op == "pvary":
        return [axis]
    if node.op != "reshape" or node.params["dimensions"] is not None:
        return operand_axes(node, axis)
    old, before = node.inputs[0].shape, math.prod(node.outputs[0].shape[:axis])
    fits = [a for a, n in enumerate(old) if math.prod(old[:a]) == before and n % chunks == 0]
    return [fits[0]] if fits else None


def _summed_along(node: Node, plan: _Plan) -> Axes | None:
    """The cut axes of the operands, if `node` adds up the chunks."""
    known = [plan.axes.get(value) for value in node.inputs]
    if node.op == "reduce_sum":
        return known if known[0] in node.params["axes"] else None
    pairs = (
        zip(*node.params["dimension_numbers"][0], strict=True) if node.op == "dot_general" else ()
    )
    fitting = (x for x in pairs if all(a in (None, b) for a, b in zip(known, x, strict=True)))
    return list(next(fitting, ())) or None


def _agrees(node: Node, read: Axes, plan: _Plan) -> bool:
    """Whether those operands of `node` that are already cut are cut as it reads them."""
    return all(plan.axes.get(x, axis) == axis for x, axis in zip(node.inputs, read, strict=True))


def _followed(node: Node, plan: _Plan) -> tuple[int | None, Axes] | None:
    if not (
        node.pure and len(node.outputs) == 1 and has_fixed_sizes((*node.inputs, *node.outputs))
    ):
        return None
    for axis, length in enumerate(node.outputs[0].shape):
        read = None if length % plan.chunks else _read_along(node, axis, plan.chunks)
        if read and _agrees(node, read, plan):
            return axis, read
    return (None, read) if (read := _summed_along(node, plan)) else None


def _as_large(product: Node, site: Site) -> list[Node]:
    """`product`, and the operations that make more arrays of its size from it."""
    found, seen = [product], {product}
    for node in found:
        for reader in site.readers.get(node.outputs[0], ()):
            fits = len(reader.outputs) == 1 and _is_like(reader.outputs[0], product)
            if fits and reader not in seen and reader.op != "dot_general":
                seen.add(reader)
                found.append(reader)
    return found


def _is_like(value: Value, product: Node) -> bool:
    """Nearly as large counts too: the last token's logits are often sliced off."""
    return has_fixed_sizes([value]) and 2 * value.size > product.outputs[0].size


def _needs_all_tokens(node: Node) -> Decline:
    return Decline(f"{node.op} at {user_line([node.source])} needs all tokens at once")


def _has_softmax(large: list[Node], site: Site) -> bool:
    readers = [x for n in large if n.op == "exp" for x in site.readers.get(n.outputs[0], ())]
    widened = [x.outputs[0] for x in readers if x.op == "convert_element_type"]
    readers += [x for value in widened for x in site.readers.get(value, ())]
    return any(x.op == "reduce_sum" for x in readers)


class _Head:
    """`nodes` make or read a large array, or lie between two that do."""

    def __init__(self, editor: Editor, large: list[Node]) -> None:
        self.editor, self.product, self.site = editor, large[0], editor.site
        self.large = {node.outputs[0] for node in large}
        touching = {*large, *(x for value in self.large for x in self.site.readers.get(value, ()))}
        places = [editor.position[node] for node in touching]
        between = editor.graph.with_body(editor.graph.nodes[min(places) : max(places) + 1], ())
        reached, needed = between.reached_from(self.product.outputs), set[Value]()
        self.nodes: list[Node] = []
        self.awaited: list[Node] = []  # effects that would have to come before the first chunk
        earlier: set[Value] = set()
        for node in reversed(between.nodes):
            if node in touching or any(x in needed and x in reached for x in node.outputs):
                self.nodes.append(node)
                needed.update(node.inputs)
            elif any(x in needed or x in earlier for x in node.outputs):
                self.awaited += [] if node.pure else [node]
                earlier.update(node.inputs)
        self.nodes.reverse()

    def feeds(self, other: "_Head") -> bool:
        reached = self.editor.graph.reached_from(self.product.outputs)
        return any(not reached.isdisjoint(node.inputs) for node in other.nodes)

    def chunk(self, cuts: list[tuple[int, int]], done: list["_Head"]) -> None:
        if not self.large.isdisjoint(self.editor.graph.outputs):
            raise Decline("the function returns an array as large as the logits")
        for node in self.awaited:
            raise Decline(f"the effect at {user_line([node.source])} must keep its place")
        if any(self.feeds(x) for x in done) and any(x.feeds(self) for x in done):
            raise Decline("it and another head each need the other's loss")
        refusals = []
        for chunks, axis in cuts:
            try:
                plan = self._plan(chunks, axis)
                self._require_gain(plan)
            except Decline as refusal:
                refusals.append(refusal)
            else:
                return self._emit(plan)
        raise refusals[0] if refusals else Decline("the tokens do not divide into equal chunks")

    def _require_gain(self, plan: _Plan) -> None:
        logits = self.product.outputs[0].size
        if sum(value.size for value in plan.totals) > logits - logits // plan.chunks:
            raise Decline("adding up the head's gradient would take more memory than the logits")
        taken_in = plan.steps.keys() - self.nodes
        if any(node.op == "dot_general" for node in taken_in):
            made = (node.outputs[0] for node in plan.steps if node in taken_in)
            if any(_is_like(x, self.product) and self._is_needed_outside(x, plan) for x in made):
                raise Decline("another product as large as the logits would be computed twice")

    def _is_needed_outside(self, value: Value, plan: _Plan) -> bool:
        readers = self.site.readers.get(value, ())
        return value in self.editor.graph.outputs or any(x not in plan.steps for x in readers)

    def _plan(self, chunks: int, axis: int) -> _Plan:
        plan = _Plan(chunks, {self.product.outputs[0]: axis})
        plan.steps[self.product] = operand_axes(self.product, axis) or []
        for node in self.nodes[1:]:
            found = None if any(x in plan.totals for x in node.inputs) else _followed(node, plan)
            if found is None:
                raise _needs_all_tokens(node)
            own, read = found
            self._take_in(node, read, plan)
            if own is None:
                plan.totals.append(node.outputs[0])
            else:
                plan.axes[node.outputs[0]] = own
        return plan

    def _take_in(self, node: Node, read: Axes, plan: _Plan) -> None:
        """Add `node`, after the large arrays that it reads, such as one-hot labels."""
        for value, axis in zip(node.inputs, read, strict=True):
            maker = self.site.producer(value)
            if maker and maker.op == "iota" and axis is None:
                plan.steps.setdefault(maker, [])  # so that `pick_class` sees one-hot labels
            if not maker or maker in plan.steps or axis is None or not self._follows_large(value):
                continue
            inner = _read_along(maker, axis, plan.chunks) if len(maker.outputs) == 1 else None
            if inner and _agrees(maker, inner, plan):
                self._take_in(maker, inner, plan)
                plan.axes[value] = axis
        if not _agrees(node, read, plan):
            raise _needs_all_tokens(node)
        plan.steps[node] = read

    def _follows_large(self, value: Value) -> bool:
        """Whether `value` is large, or sums up something large, which would then be stored."""
        for _ in range(_MAX_DEPTH):
            maker = self.site.producer(value)
            if _is_like(value, self.product):
                return True
            if not (maker and maker.inputs) or maker.op == "dot_general":
                break
            value = maker.inputs[-1]
        return False

    def _emit(self, plan: _Plan) -> None:
        own = (node.outputs[0] for node in self.nodes)
        stacked = [x for x in own if x in plan.axes and self._is_needed_outside(x, plan)]
        reads, inside = [], set[Value]()
        for node in plan.steps:
            reads += [value for value in node.inputs if value not in inside]
            inside.update(node.outputs)
        made = self.editor.emit(self.product, partial(_in_chunks, plan, stacked), reads)
        self.editor.replace([*stacked, *plan.totals], made)


@graph_rule
def chunk_head(editor: Editor) -> None:
    """A token's loss and gradient need only its own logits, and the rest are sums over tokens."""
    done: list[_Head] = []
    for node in editor.graph.nodes:
        cuts = _cuts(node)
        if cuts is not None and _has_softmax(large := _as_large(node, editor.site), editor.site):
            head = _Head(editor, large)
            is_free = all(set(each.nodes).isdisjoint(head.nodes) for each in done)
            if is_free and editor.attempt(node, partial(head.chunk, cuts, done)):
                done.append(head)


def _in_chunks(plan: _Plan, stacked: list[Value], arrays: Arrays) -> list[Array]:
    def step(totals: list[Array], number: Array) -> tuple[list[Array], list[Array]]:
        made: dict[Value, Array] = {}

        def read(value: Value, axis: int | None) -> Array:
            if value in made or axis is None:
                return made[value] if value in made else arrays[value]
            length = value.shape[axis] // plan.chunks
            return lax.dynamic_slice_in_dim(arrays[value], number * length, length, axis)

        for node, axes in plan.steps.items():
            (result,), operands = node.outputs, list(map(read, node.inputs, axes))
            if (axis := plan.axes.get(result)) is None:
                (made[result],) = bind_node(node, operands)
            else:
                shape = resized(result.shape, axis, result.shape[axis] // plan.chunks)
                made[result] = bind_within(node, operands, shape)
        pairs = zip(totals, plan.totals, strict=True)
        totals = [total + made[value].astype(total.dtype) for total, value in pairs]
        return totals, [made[value] for value in stacked]

    zeros = [_accumulator(x) for x in plan.totals]
    totals, stacks = lax.scan(step, zeros, jnp.arange(plan.chunks))
    pairs = zip(stacks, stacked, strict=True)
    results = [jnp.moveaxis(stack, 0, plan.axes[x]).reshape(x.shape) for stack, x in pairs]
    results += [total.astype(x.dtype) for total, x in zip(totals, plan.totals, strict=True)]
    return list(map(typed_like, results, [*stacked, *plan.totals]))


def _accumulator(total: Value) -> Array:
    """Narrow floats are added up in float32, as one product would add them."""
    is_narrow = total.is_inexact and total.dtype.itemsize < 4
    return zeros_like_aval(total.type).astype("float32" if is_narrow else total.dtype)
