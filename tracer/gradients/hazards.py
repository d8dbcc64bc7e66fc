"""Which values have a tangent, and which may have an infinite derivative behind them.

A mask costs time in each layer that it passes, so a `relu` makes one only where it may mend
something. Apart from `MOVES` these are guesses. A wrong one costs time or leaves JAX's NaN.
"""

import enum
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tracer.gradients.markers import Reach
from tracer.ir import compat, ops
from tracer.ir.graph import Constant, Graph, Node, Value

_LARGEST_EPSILON = 0.01
_SEARCH_DEPTH = 8
_MOST_NARROW = 8  # units of a layer, all of which may well lose at once

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_NARROWING = ops.REDUCTIONS | ops.CUTS | ops.PICKS
_OVERFLOW = frozenset({"exp", "exp2", "expm1", "sinh", "cosh"})
_SMOOTH_IF_POSITIVE = frozenset({"sqrt", "rsqrt", "cbrt", "log", "log2", "log1p", "pow"})
_KEEP_POSITIVE = ops.KEEP_CONSTANTS | ops.SCALINGS | {"reduce_sum", "sqrt", "abs"}
# Their derivatives are finite wherever their operands are.
TAME = ops.SINGLE_INSTRUCTIONS | ops.REARRANGEMENTS | ops.COPIES | ops.PICKS | ops.CUTS | ops.JOINS
TAME |= {"dot_general", "reduce_sum", "pad", "iota", "stop_gradient", "conj", "real", "imag"}
_GENTLE = TAME | _PRODUCTS | _OVERFLOW | ops.ANNOTATIONS | ops.STEPS | ops.REDUCTIONS
_GENTLE |= {"tanh", "logistic", "erf", "erfc", "sin", "cos", "clamp", "cumsum", "sort", "top_k"}
_GENTLE |= {"scatter", "scatter-add", "dynamic_update_slice", "tile", "fft", "one_minus_square"}
_GENTLE |= {"reduce_window_sum", "reduce_window_max", "reduce_window_min", "psum", "psum_invariant"}
_GENTLE |= {"all_gather", "all_to_all", "ppermute", "reduce_scatter", "reduce_precision", "atan"}


class Trait(enum.Flag):
    NONE = 0
    MOVES = enum.auto()  # it may have a tangent
    LAYERED = enum.auto()  # it follows from a matmul or a convolution, which we take to be finite
    STEEP = enum.auto()  # since the last of those came an operation whose slope can be infinite
    UNBOUNDED = enum.auto()  # since the last of those, it may have become infinite
    BURIED = enum.auto()  # a steep operation came before the last of those
    WIDE = enum.auto()  # the last of those has many units, and nothing has reduced them since


class Hazards:
    """The traits of the values in a graph, at any depth. A shared body has those of all uses."""

    def __init__(self, graph: Graph, active: Iterable[Value]) -> None:
        self._traits: dict[Value, Trait] = dict.fromkeys(active, Trait.MOVES)
        self._visited: set[Graph] = set()
        self._visit(graph)
        self.any_steep = any(Trait.STEEP in each for each in self._traits.values())

    def of(self, value: Value) -> Trait:
        return self._traits.get(value, Trait.NONE)

    def moves(self, value: Value) -> bool:
        return Trait.MOVES in self.of(value)

    def reach_needed(self, value: Value) -> Reach:
        """How far back a zero cotangent of `value` may meet an infinite factor.

        An input of a wide layer is dropped only if every unit loses, which is too rare to pay for.
        """
        traits = self.of(value)
        if Trait.LAYERED not in traits or (Trait.BURIED in traits and Trait.WIDE not in traits):
            return Reach.ALL
        return Reach.LAYER if traits & (Trait.STEEP | Trait.UNBOUNDED) else Reach.NONE

    def _visit(self, graph: Graph) -> None:
        self._visited.add(graph)
        producers = {value: node for node in graph.nodes for value in node.outputs}
        for node in graph.nodes:
            if node.graphs():
                self._enter(node)
            else:
                self._add(node.outputs, [self._after(node, producers)] * len(node.outputs))

    def _enter(self, node: Node) -> None:
        for body in node.graphs()[1:] if node.op == "while" else node.graphs():
            operands = node.inputs[len(node.inputs) - len(body.inputs) :]
            changed = self._add(body.inputs, [self.of(each) for each in operands])
            carries = _carries(node, body)
            while changed or body not in self._visited:
                self._visit(body)
                # All carries at once, or a chain of them would take one visit for each link.
                carried = self._union(body.outputs[: len(carries)])
                changed = self._add(carries, [carried] * len(carries))
            self._add(node.outputs, [self.of(each) for each in body.outputs])
            self._add(node.outputs[: len(carries)], [self.of(each) for each in carries])

    def _after(self, node: Node, producers: Mapping[Value, Node]) -> Trait:
        traits = self._union(node.inputs)
        if node.op == "stop_gradient" or node.op in ops.STEPS:
            return traits & ~(Trait.MOVES | Trait.STEEP | Trait.BURIED)
        if node.op in _PRODUCTS:
            return self._after_product(node, traits)
        if node.op in _NARROWING and node.outputs[0].shape != node.inputs[0].shape:
            traits &= ~Trait.WIDE
        if node.op in _OVERFLOW or self._adds_data(node, producers):
            return traits | Trait.UNBOUNDED
        for value in _singular_operands(node, producers):
            if self.moves(value):
                traits |= Trait.STEEP
            elif value.shape:
                traits |= Trait.UNBOUNDED
        return traits

    def _adds_data(self, node: Node, producers: Mapping[Value, Node]) -> bool:
        """Whether it brings in an infinite constant, or an array of data that may hold one."""
        if node.op not in ("add", "sub", "select_n"):
            return False
        for value in node.inputs:
            is_data = value.is_inexact and not self.of(value) & (Trait.MOVES | Trait.LAYERED)
            if is_data and _may_be_infinite(value, node.outputs[0], producers):
                return True
        return False

    def _after_product(self, node: Node, traits: Trait) -> Trait:
        found = (traits & Trait.MOVES) | Trait.LAYERED
        steep = [at for at in (0, 1) if self.of(node.inputs[at]) & (Trait.STEEP | Trait.BURIED)]
        if steep:
            found |= Trait.BURIED
        if steep and all(_units(node, at) > _MOST_NARROW for at in steep):
            found |= Trait.WIDE
        return found

    def _union(self, values: Iterable[Value]) -> Trait:
        return functools.reduce(operator.or_, map(self.of, values), Trait.NONE)

    def _add(self, values: Sequence[Value], traits: Sequence[Trait]) -> bool:
        """Returns whether that was news."""
        changed = False
        for value, added in zip(values, traits, strict=True):
            if added not in self.of(value) and value.is_inexact:
                self._traits[value] = self.of(value) | added
                changed = True
        return changed


def _may_be_infinite(data: Value, result: Value, producers: Mapping[Value, Node]) -> bool:
    """An unknown array that is broadcast is taken for a frozen bias."""
    is_full = data.shape == result.shape
    while (node := producers.get(data)) and node.op in ops.KEEP_CONSTANTS:
        data = node.inputs[0]
    if isinstance(data, Constant) and (data.literal or isinstance(data.data, np.ndarray)):
        return bool(np.isinf(np.asarray(data.data)).any())
    return is_full and data.size == result.size


def _units(product: Node, side: int) -> int:
    """How many results read each element of one operand, at the least. A symbolic size is 1."""
    other = product.inputs[1 - side].shape
    if product.op == "dot_general":
        sizes = [other[axis] for axis in ops.Dot(product).free(1 - side)]
        return math.prod(size for size in sizes if isinstance(size, int))
    free = other[product.params["dimension_numbers"][1 - side][0]]
    groups = product.params["feature_group_count"] * product.params["batch_group_count"]
    return free // groups if isinstance(free, int) else 1


def _carries(node: Node, body: Graph) -> Sequence[Value]:
    if node.op == "scan":
        return ops.Scan(node).split(body.inputs)[1]
    return body.inputs[node.params["body_nconsts"] :] if node.op == "while" else ()


def _singular_operands(node: Node, producers: Mapping[Value, Node]) -> Sequence[Value]:
    """Those that may lie at a pole or at the edge of the operation's domain."""
    if node.op == "pow" and (literal_in(node.inputs[1], producers) or 0) >= 1:
        return ()
    if node.op == "div":
        operand = node.inputs[1]
    elif node.op in _SMOOTH_IF_POSITIVE or (node.op == "integer_pow" and node.params["y"] < 0):
        operand = node.inputs[0]
    else:
        return () if node.op in _GENTLE else node.inputs
    return () if _looks_positive(operand, producers, _SEARCH_DEPTH) else (operand,)


def _looks_positive(value: Value, producers: Mapping[Value, Node], depth: int) -> bool:
    if (number := literal_in(value, producers)) is not None:
        return number > 0
    node = producers.get(value)
    if node is None or not depth:
        return False
    if node.op in ("exp", "exp2"):
        return True
    operands = node.inputs
    if node.op == "add":
        # A small constant is there to keep a sum from zero. A large one, as in 1 + x, is not.
        operands = tuple(x for x in operands if (literal_in(x, producers) or 0) <= _LARGEST_EPSILON)
    found = (_looks_positive(each, producers, depth - 1) for each in operands)
    if node.op in ("add", "max"):
        return any(found)
    return node.op in _KEEP_POSITIVE and all(found)


def function_of_jax(call: Node) -> str | None:
    """The name of a `custom_jvp` of JAX's. A user's around one has that name too, but gets None."""
    body = call.graphs()[0]
    if any(node.op == "custom_jvp_call" for each in body.walk() for node in each.nodes):
        return None
    return compat.name_in_jax(body.debug_info)


def literal_in(value: Value, producers: Mapping[Value, Node]) -> float | None:
    """The real literal that fills `value`, if one does."""
    while (node := producers.get(value)) and node.op in ops.KEEP_CONSTANTS:
        value = node.inputs[0]
    if not (isinstance(value, Constant) and value.literal) or value.shape:
        return None
    return None if np.iscomplexobj(value.data) else float(np.asarray(value.data))
