"""What an operation costs under XLA and in a kernel, and whether a kernel should take it at all."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import jax
import numpy as np

from tracer.ir import compat, ops
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.inlining import is_call, is_sealed
from tracer.ir.printer import format_type
from tracer.rewrites.machines import Machine
from tracer.rewrites.work import trips

FACTORISATIONS = frozenset({"cholesky", "lu", "qr", "geqrf", "householder_product"})
_MATRIX_ROUTINES = FACTORISATIONS | {"triangular_solve"}
_CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print"})
_LEFT_TO_XLA = frozenset(
    {"conv_general_dilated", "fft", "eig", "eigh", "svd", "schur", "select_and_scatter_add"}
    | {"shard_map", "pallas_call", "ffi_call", "sharding_constraint", "reshard"}
    | {"psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_to_all", "ppermute"}
    | {"axis_index", "reduce_scatter", "layout_constraint", "tracer_routine"}
)
_FREE = ops.RESHAPES | ops.COPIES | {"stop_gradient", "name", "random_wrap", "random_unwrap"}
_FUSED_BY_XLA = ops.ELEMENTWISE | ops.CUTS | ops.JOINS | {"transpose", "iota", "rev", "pad"}
_READS_A_PART = ops.PICKS | ops.CUTS
_RANDOM = frozenset({"random_bits", "random_split", "random_fold_in", "threefry2x32"})
HIDDEN_LOOPS = frozenset({"random_gamma", "igamma", "igammac", "regularized_incomplete_beta"})
_ELEMENT_TYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
)
_LANES = 16


@dataclass(slots=True)
class Cost:
    """Times, in the machine's units. `obstacle` names what keeps the work out of a kernel."""

    in_xla: float = 0
    native: float = 0
    obstacle: str | None = None
    on_elements: float = 0  # the part of `native` that goes to passes over small arrays

    def __add__(self, other: "Cost") -> "Cost":
        obstacle = self.obstacle or other.obstacle
        on_elements = self.on_elements + other.on_elements
        return Cost(self.in_xla + other.in_xla, self.native + other.native, obstacle, on_elements)

    def __mul__(self, times: float) -> "Cost":
        return Cost(
            self.in_xla * times, self.native * times, self.obstacle, self.on_elements * times
        )


class Estimator:
    """Costs for one machine.

    Args:
      batch: the length of an axis along which a kernel would be cut into tiles, if it would be.
        What counts as small is then a tile of each array.
      refused: operations that were found not to translate, with the reason.
    """

    def __init__(self, machine: Machine, batch: int | None, refused: dict[Node, str]) -> None:
        self._machine, self._batch, self._refused = machine, batch, refused
        self._graphs: dict[tuple[Graph, bool], Cost] = {}
        self._nodes: dict[tuple[Node, bool], Cost] = {}
        self._kinds: dict[Hashable, Cost] = {}

    def of_graph(self, graph: Graph, is_rare: bool = False) -> Cost:
        """`is_rare` says that it lies in a branch that may well never be taken."""
        if (graph, is_rare) not in self._graphs:
            costs = (self.of_node(node, graph, is_rare) for node in graph.nodes)
            self._graphs[graph, is_rare] = sum(costs, Cost())
        return self._graphs[graph, is_rare]

    def of_node(self, node: Node, graph: Graph, is_rare: bool = False) -> Cost:
        if (node, is_rare) not in self._nodes:
            obstacle = self._obstacle(node, is_rare)
            cost = Cost()
            if node.graphs():
                cost = self._of_bodies(node, graph, is_rare)
            elif all(value.is_static for value in node.inputs + node.outputs):
                cost = self._of_kind(node)
            if is_call(node):  # the operation inside tells a user more than the call does
                obstacle = cost.obstacle or obstacle
            self._nodes[node, is_rare] = Cost(obstacle=obstacle) + cost if obstacle else cost
        return self._nodes[node, is_rare]

    def is_large(self, value: Value) -> bool:
        return not value.is_static or value.size > self._machine.most_native_elements

    def _in_tile(self, amount: float, value: Value) -> float:
        return (
            amount * _LANES / self._batch if self._batch and self._batch in value.shape else amount
        )

    def _obstacle(self, node: Node, is_rare: bool) -> str | None:
        if node in self._refused:
            return self._refused[node]
        if node.op in _CALLBACKS:
            return None if is_rare else f"{node.op}, which may be called on every step"
        if node.op in _LEFT_TO_XLA or (node.op == "jit" and not is_call(node)):
            return "a function with options of its own" if node.op == "jit" else node.op
        if is_sealed(node) or (node.effects and not node.graphs()):
            return node.op
        for value in node.inputs + node.outputs:
            if not _is_covered(value):
                return f"{node.op} on {format_type(value)}"
            if isinstance(value, Constant) and value.size > self._machine.most_native_constant:
                return f"a constant {format_type(value)}"
        return None

    def _of_bodies(self, node: Node, graph: Graph, is_rare: bool) -> Cost:
        machine = self._machine
        is_rare = is_rare or (node.op == "cond" and _may_be_rare(node, graph))
        once = sum((self.of_graph(body, is_rare) for body in node.graphs()), Cost())
        if node.op not in ops.CONTROL_FLOW:
            return once
        moved = len(node.outputs) + (len(node.inputs) if node.op == "scan" else 0) / 4
        once += Cost(machine.dispatch * (2 + moved / 2), machine.native_step * moved / 4)
        if node.op == "cond":
            return once * trips(node, machine)
        in_xla = once.in_xla + once.on_elements * (machine.looped_element_factor - 1)
        if _is_one_kernel_in_xla(node, machine):
            # It is as quick either way, so it must not hide a gain in the loop around it.
            return Cost(once.native, once.native, once.obstacle)
        if node.op == "while" and self._batch_of_loop(node) > 2 * _LANES:
            # Each tile stops by itself, where XLA runs them all until the last has stopped.
            in_xla *= 2
        return Cost(in_xla, once.native, once.obstacle) * trips(node, machine)

    @staticmethod
    def _batch_of_loop(node: Node) -> int:
        (goes_on,) = node.params["cond_jaxpr"].outputs
        return goes_on.size if goes_on.is_static else 1

    def _of_kind(self, node: Node) -> Cost:
        """Most of a large graph is the same few elementwise operations on the same few types."""
        if node.op not in ops.ELEMENTWISE:
            return self._of_operation(node)
        kind = (node.op, *[(x.type.shape, x.type.dtype) for x in node.inputs + node.outputs])
        if kind not in self._kinds:
            self._kinds[kind] = self._of_operation(node)
        return self._kinds[kind]

    def _of_operation(self, node: Node) -> Cost:
        machine, op = self._machine, node.op
        if op in _CALLBACKS or not node.outputs:
            return Cost()
        touched = node.inputs + node.outputs
        if op in _READS_A_PART:
            touched = node.outputs
        elif op == "dynamic_update_slice" or op.startswith("scatter"):
            touched = node.inputs[1:]
        largest = max(touched, key=lambda value: value.size)
        excess = max(self._in_tile(x.size, x) for x in touched) / machine.most_native_elements
        if op in _FREE:
            cost, excess = Cost(), 0
        elif op == "dot_general":
            products = ops.Dot(node).depth * node.outputs[0].size
            excess = self._in_tile(products, node.outputs[0]) / machine.most_native_products
            weights = max(self._in_tile(x.size, x) for x in node.inputs)
            excess = max(excess, weights / machine.most_native_weights)
            cost = self._of_product(node, products)
        elif op in _MATRIX_ROUTINES:
            cost = self._of_matrices(node)
            if max(node.inputs[0].shape[-2:]) > machine.longest_native_matrix_side:
                excess = math.inf
        else:
            cost = self._of_elements(node, largest.size)
        if self._mixes_batch(node):
            return cost + Cost(obstacle=f"{op} along the batch")
        if excess <= 1:
            return cost
        # XLA shares a large operation among threads. A loop may repay one or two that are not huge.
        obstacle = (
            f"{op} on {format_type(largest)}" if excess > machine.most_native_excess else None
        )
        return Cost(cost.in_xla / min(excess, machine.threads), cost.native, obstacle)

    def _mixes_batch(self, node: Node) -> bool:
        if not any(self._batch in value.shape for value in node.inputs):
            return False
        return not all(self._batch in value.shape for value in node.outputs)

    def _of_product(self, node: Node, products: int) -> Cost:
        machine = self._machine
        reading = sum(value.size for value in node.inputs) * machine.native_element
        (left, _), (batch_axes, _) = node.inputs, node.params["dimension_numbers"][1]
        calls = math.prod(left.shape[axis] for axis in batch_axes)
        # XLA turns a product with nothing to sum into one elementwise multiplication.
        is_one_kernel = compat.BATCHES_TINY_PRODUCTS or ops.Dot(node).depth == 1
        each = 0 if is_one_kernel else machine.batched_product
        in_xla = machine.library_call + calls * each + products / machine.products_per_element
        native = machine.native_step + products / machine.native_products_per_element
        return Cost(in_xla + reading, native + reading)

    def _of_matrices(self, node: Node) -> Cost:
        machine, matrices = self._machine, node.inputs[0]
        arithmetic = node.inputs[-1].size * min(matrices.shape[-2:]) * machine.native_element
        calls = math.prod(matrices.shape[:-2])
        in_xla = machine.library_call * (1 + calls / 2) + arithmetic / 2
        side = min(matrices.shape[-2:])
        if calls < _LANES / 2 and matrices.size > machine.most_register_elements:
            # With no batch to fill the lanes, each step gathers a column and makes several passes.
            arithmetic = 4 * arithmetic + calls * side * (20 * machine.native_step + 24 * side)
        return Cost(in_xla, machine.native_step * side * 4 + arithmetic)

    def _of_sort(self, node: Node, elements: int) -> Cost:
        """A kernel sorts with a network, even for `top_k`, where XLA needs only one pass."""
        machine = self._machine
        levels = math.log2(max(2, node.inputs[0].shape[node.params.get("dimension", -1)]))
        rounds = levels * (levels + 1) / 2
        native = rounds * (4 * machine.native_step + 2 * elements * machine.gathered_element)
        each = (
            machine.gathered_element if node.op == "top_k" else levels * machine.sorted_id_per_level
        )
        each *= machine.sorting_together if len(node.inputs) > 1 else 1
        return Cost(machine.library_call + elements * each, native)

    def _of_elements(self, node: Node, elements: int) -> Cost:
        machine, op = self._machine, node.op
        kernels, each = (1 / 4 if op in _FUSED_BY_XLA else 1), machine.native_element
        if op in HIDDEN_LOOPS:
            work = elements * each * machine.assumed_trips * 16
            return Cost(machine.dispatch * machine.assumed_trips + 4 * work, work)
        if op in _RANDOM:
            kernels, each = 8, 16 * each
        elif op in ("sort", "top_k"):
            return self._of_sort(node, elements)
        elif op.startswith(("reduce_window", "cum")):
            window = math.prod(node.params.get("window_dimensions", ()))
            work = elements * each * (window if window > 1 else 2 * math.log2(2 + elements))
            return Cost(machine.dispatch + work, machine.native_step + work)
        elif ops.needs_c_library(node):
            # Some versions of XLA have these in vector form.
            work = elements * machine.library_element
            return Cost(kernels * machine.dispatch + work / 4, machine.native_step + work)
        elif op == "gather" or op.startswith("scatter"):
            each *= machine.gathered_element
        work = elements * each
        return Cost(kernels * machine.dispatch + work, machine.native_step + work, None, work)


def _is_covered(value: Value) -> bool:
    if not value.is_static:
        return False
    return value.dtype in _ELEMENT_TYPES or jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _may_be_rare(cond: Node, graph: Graph) -> bool:
    """A callback that is chosen by counting, as a progress bar's is, will surely be called."""
    if all(any(node.op in _CALLBACKS for node in branch.nodes) for branch in cond.graphs()):
        return False
    if not cond.effects:  # error checks are pure callbacks, and many of them test a count
        return True
    floats = [x for node in graph.nodes for x in node.inputs if x.is_inexact or x.dtype == bool]
    sources = [x for x in floats if x.is_inexact or x in graph.inputs]
    return cond.inputs[0] in graph.reached_from(sources)


def _is_one_kernel_in_xla(loop: Node, machine: Machine) -> bool:
    """XLA:CPU compiles a loop as a whole if its body is plain and touches very few bytes."""
    touched = 0
    if loop.op == "scan" and not compat.FUSES_SMALL_SCANS:
        touched = sum(value.size for value in loop.inputs + loop.outputs if value.is_static)
    for node in (node for body in loop.graphs() for each in body.walk() for node in each.nodes):
        values = [value for value in node.inputs + node.outputs if value.is_static]
        if node.op in _MATRIX_ROUTINES or node.op.startswith(("scatter", "sort")) or node.effects:
            return False
        touched += 0 if node.op in _FREE or node.graphs() else sum(x.size for x in values)
        if touched > machine.most_elements_in_xla_loop:
            return False
    return True
