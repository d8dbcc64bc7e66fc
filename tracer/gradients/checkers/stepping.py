"""Runs a graph on actual values one operation at a time, through calls, branches and loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tracer.gradients.capturing import NEEDS_VALUES, capture_call, is_float
from tracer.gradients.closures import Closures, closures_of
from tracer.gradients.intercepting import intercepted
from tracer.ir import compat
from tracer.ir.cleanup import without_debug_calls
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.jaxprs import bind_node, from_jaxpr
from tracer.ir.ops import Scan
from tracer.ir.tracing import Inner, inner_functions


class Noted(NamedTuple):
    array: Any
    notes: Any = None  # an integer array of the same shape, which goes through loops with it


class Stepper:
    """Subclasses watch each operation in `step`."""

    def __init__(self) -> None:
        self.enclosing: list[tuple[Graph, Node]] = []  # the last is the node at hand

    def step(self, node: Node, operands: list[Noted]) -> list[Noted]:
        raise NotImplementedError

    def run(self, graph: Graph, operands: Sequence[Noted]) -> list[Noted]:
        held = dict(zip(graph.inputs, operands, strict=True))

        def read(value: Value) -> Noted:
            return Noted(value.data) if isinstance(value, Constant) else held[value]

        for node in graph.nodes:
            self.enclosing.append((graph, node))
            results = self.step(node, list(map(read, node.inputs)))
            held.update(zip(node.outputs, results, strict=True))
            self.enclosing.pop()
        return list(map(read, graph.outputs))

    @staticmethod
    def can_enter(node: Node) -> bool:
        return bool(node.graphs()) and node.op != "shard_map" and node.params.get("length") != 0

    def enter(self, node: Node, operands: list[Noted]) -> list[Noted]:
        bodies = node.graphs()
        if node.op == "scan":
            return self._scan(node, operands)
        if node.op == "cond":
            return self.run(bodies[int(operands[0].array)], operands[1:])
        if node.op != "while":
            return self.run(bodies[0], operands)
        tested = node.params["cond_nconsts"]
        carried = tested + node.params["body_nconsts"]
        carry = operands[carried:]
        if bodies[0].outputs[0].shape:  # under vmap, where each example stops at its own time
            return [Noted(each) for each in evaluate(node, operands)]
        while self.run(bodies[0], operands[:tested] + carry)[0].array:
            carry = self.run(bodies[1], operands[tested:carried] + carry)
        return carry

    def _scan(self, node: Node, operands: list[Noted]) -> list[Noted]:
        scan = Scan(node)
        fixed, carry, sequences = scan.split(operands)
        order = -1 if node.params["reverse"] else 1
        rows = []
        for at in range(scan.length)[::order]:
            sliced = jax.tree.map(lambda whole, at=at: whole[at], sequences)
            results = self.run(scan.body, [*fixed, *carry, *sliced])
            carry, row = results[: len(carry)], results[len(carry) :]
            rows.append(row)
        return carry + [_stack(column) for column in zip(*rows[::order], strict=True)]


def evaluate(node: Node, operands: Sequence[Noted]) -> list[Any]:
    return bind_node(node, [each.array for each in operands])


def _stack(rows: Sequence[Noted]) -> Noted:
    stacked = jnp.stack([each.array for each in rows])
    if all(each.notes is None for each in rows):
        return Noted(stacked)
    blank = jnp.zeros(stacked.shape[1:], jnp.int32)
    return Noted(stacked, jnp.stack([blank if x.notes is None else x.notes for x in rows]))


class OfFloats(NamedTuple):
    graph: Graph  # without its debug calls
    operands: list[Any]
    leaves: list[int | None]  # which leaf of the arguments each operand is
    closures: Closures


def capture_floats(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> OfFloats:
    """`fn` as a function of its float arguments."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    leaves = [jnp.asarray(each) if is_float(each) else each for each in leaves]
    floats = {at: each for at, each in enumerate(leaves) if is_float(each)}

    def of_floats(given: dict[int, Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(
            tree, [given.get(at, each) for at, each in enumerate(leaves)]
        )
        return [each for each in jax.tree.leaves(fn(*args, **kwargs)) if is_float(each)]

    def staged(given: dict[int, Any]) -> list[Any]:
        with intercepted():
            return of_floats(given)

    try:
        with inner_functions(Inner.PLAIN), compat.classic_scans():
            jaxpr = jax.make_jaxpr(staged)(floats)
    except NEEDS_VALUES:
        captured = capture_call(of_floats, (floats,), {})
        graph, operands, closures = captured.graph, list(captured.operands), captured.closures
        positions = {id(each): at for at, each in floats.items()}
        places = [positions.get(id(each)) for each in operands]
    else:
        graph, operands, places = from_jaxpr(jaxpr), list(floats.values()), list(floats)
        closures = closures_of(graph, jaxpr, {})
    return OfFloats(without_debug_calls(graph), operands, places, closures)
