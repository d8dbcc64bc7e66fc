"""Capturing a function that is called eagerly, and so may branch on its values, as under jax.grad.

Operations on tracers are written into a graph and not run. Once the function could look at a result
(a comparison, an index, `stop_gradient`), all that is pending runs on plain values, silently.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from tracer.ir import compat
from tracer.ir.cleanup import without_debug_calls
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.jaxprs import bind_node, from_jaxpr
from tracer.ir.sources import called_from


class UsesRefs(Exception):
    """What a ref holds cannot be known before the recorded writes have run."""


class _Recorded(jax.core.Tracer):  # type: ignore[type-arg]
    __slots__ = ("value",)

    def __init__(self, recorder: "Recorder", value: Value) -> None:
        super().__init__(recorder, value.type)
        self.value = value

    def to_concrete_value(self) -> Any:
        plain = self._trace.plain_value(self.value)
        return plain.to_concrete_value() if isinstance(plain, jax.core.Tracer) else plain


class Recorder(jax.core.Trace):
    def __init__(self, function: str) -> None:
        super().__init__()
        self._debug_info = core.DebugInfo("tracer.grad", function, None, None)
        self._outer = core.find_top_trace(())
        self.requires_low = self._outer.requires_low
        self._inputs: dict[int, Value] = {}  # by the id of the operand
        self._operands: dict[Value, Any] = {}
        self._nodes: list[Node] = []
        self._plain: dict[Value, Any] = {}
        self._evaluated = 0

    def lift(self, array: Any) -> Any:
        """Have operations on a plain array recorded too."""
        return _Recorded(self, self._value_of(jax.numpy.asarray(array)))

    def finish(self, results: Sequence[Any]) -> tuple[Graph, list[Any]]:
        """The graph that computes `results`, and its operands."""
        outputs = tuple(map(self._value_of, results))
        graph = Graph(tuple(self._operands), tuple(self._nodes), outputs, self._debug_info)
        return graph, list(self._operands.values())

    def plain_value(self, value: Value) -> Any:
        """None if it depends on an effect, which must run only once."""
        with core.set_current_trace(self._outer):
            for node in self._nodes[self._evaluated :]:
                self._evaluate(node)
            self._evaluated = len(self._nodes)
            return self._look_up(value)

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, _Recorded) else self._outer.stage_value(value)

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        def process(trace: Any) -> Any:
            return primitive.bind_with_trace(trace, operands, types, params)

        types = [jax.typeof(each) for each in operands]
        if getattr(primitive, "ref_primitive", False):
            raise UsesRefs
        if any(map(_may_have_gradient, operands)) or primitive.abstract_eval(*types, **params)[1]:
            return self._record(process, plain=primitive.name == "stop_gradient")
        return process(self._outer)

    # These hold Python functions, which may close over tracers: only tracing them tells.
    def process_call(self, *args: Any, **params: Any) -> Any:
        return self._record(lambda trace: trace.process_call(*args, **params))

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        return self._record(lambda trace: trace.process_custom_jvp_call(*args, **params))

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        return self._record(lambda trace: trace.process_custom_vjp_call(*args, **params))

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        return self._record(lambda trace: trace.process_shard_map(*args, **params))

    def _record(self, process: Callable[[Any], Any], plain: bool = False) -> Any:
        trees = []

        def staged() -> list[Any]:
            results, tree = compat.flatten_results(process(core.find_top_trace(())))
            trees.append(tree)
            return results

        here = source_info_util.current()
        with core.set_current_trace(self._outer):
            graph = from_jaxpr(jax.make_jaxpr(staged)())
        if any(node.involves_refs for node in graph.nodes):
            raise UsesRefs
        for node in graph.nodes:
            source = called_from(node.source, here)
            self._nodes.append(replace(node, inputs=self._lifted(node.inputs), source=source))
        return trees[0]([self._result(each, plain) for each in self._lifted(graph.outputs)])

    def _lifted(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(
            self._value_of(each.data) if isinstance(each, Constant) and not each.literal else each
            for each in values
        )

    def _value_of(self, array: Any) -> Value:
        if isinstance(array, _Recorded) and array._trace is self:
            return array.value
        value = self._inputs.setdefault(id(array), Value(jax.typeof(array)))
        self._operands[value] = array
        return value

    def _look_up(self, value: Value) -> Any:
        if value in self._operands and value not in self._plain:
            operand = self._operands[value]
            self._plain[value] = lax.stop_gradient(operand) if value.is_inexact else operand
        return value.data if isinstance(value, Constant) else self._plain.get(value)

    def _result(self, value: Value, plain: bool) -> Any:
        if isinstance(value, Constant):
            return jax.numpy.asarray(value.data)
        found = self.plain_value(value) if plain or not value.is_inexact else None
        return _Recorded(self, value) if found is None else found

    def _evaluate(self, node: Node) -> None:
        operands = [self._look_up(value) for value in node.inputs]
        quiet = (
            without_debug_calls(Graph((), (node,), (), self._debug_info)).nodes
            if node.effects
            else (node,)
        )
        if quiet and not quiet[0].effects and all(each is not None for each in operands):
            self._plain.update(zip(node.outputs, bind_node(quiet[0], operands), strict=True))


def _may_have_gradient(operand: Any) -> bool:
    if not isinstance(operand, jax.core.Tracer):
        return False
    return isinstance(operand, _Recorded) or jax.dtypes.issubdtype(operand.dtype, np.inexact)
