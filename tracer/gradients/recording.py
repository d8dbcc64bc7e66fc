"""Capturing a function that is called eagerly, and so may branch on its values, as under jax.grad.

Operations on tracers are written into a graph and not run. Once the function could look at a result
(a comparison, an index, `stop_gradient`), all that is pending runs on plain values, silently.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from tracer.gradients.booleans import (
    USE_BOOLEANS,
    Booleans,
    labelled_as_cast,
    with_products_as_masks,
)
from tracer.gradients.buffers import Snapshots
from tracer.gradients.closures import Closures, constants_in, is_tracer, with_values_replaced
from tracer.gradients.intercepting import Intercepting, Process, kept_boolean
from tracer.gradients.masked import flatten
from tracer.gradients.tangents import with_tangents
from tracer.ir import compat
from tracer.ir.cleanup import without_debug_calls
from tracer.ir.graph import GRAPH_PARAMS, Constant, Graph, Node, Value
from tracer.ir.inlining import is_call, splice
from tracer.ir.jaxprs import as_function, bind_node, from_jaxpr, trace_graph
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
        return plain.to_concrete_value() if is_tracer(plain) else plain

    # Under jax.grad a value that has no tangent, such as a rounded one, is a plain array.
    def __float__(self) -> float:
        plain = self._trace.without_tangent(self.value)
        return super().__float__() if plain is None else float(plain)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        plain = self._trace.without_tangent(self.value)
        if plain is None:
            raise jax.errors.TracerArrayConversionError(self)
        return plain.__array__(*args, **kwargs)


class Recorder(Intercepting):
    def __init__(self, function: str) -> None:
        super().__init__()
        self._debug_info = core.DebugInfo("tracer.grad", function, None, None)
        self._inputs: dict[int, Value] = {}  # by the id of the operand
        self._operands: dict[Value, Any] = {}
        self._nodes: list[Node] = []
        self._plain: dict[Value, Any] = {}
        self._evaluated = 0
        self.relus = 0  # how many calls had JAX's own rule for one, which a graph does not show
        self._snapshots = Snapshots()
        self._recorded_casts: set[Value] = set()  # among the values that have been evaluated
        # The plain arrays that were cast from booleans, by id.
        self._casts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def lift(self, array: Any) -> Any:
        """Have operations on a plain array recorded too."""
        return _Recorded(self, self._value_of(jnp.asarray(self._snapshots.take(array))))

    def finish(self, results: Sequence[Any]) -> tuple[Graph, list[Any], Closures]:
        """The graph that computes `results`, its operands, and what its rules may close over."""
        self._snapshots.check_rules()
        outputs = tuple(map(self._value_of, results))
        graph = self._snapshots.as_watched(self._graph(self._nodes, outputs))
        operands = self._operands
        # A rule's closure may keep this trace alive, which must not keep the arrays alive too.
        self._operands, self._nodes, self._plain, self._recorded_casts = {}, [], {}, set()
        self._snapshots = Snapshots()
        return graph, list(operands.values()), Closures(graph, operands, self._find)

    def plain_value(self, value: Value) -> Any:
        """None if it depends on an effect, which must run only once."""
        with core.set_current_trace(self.parent_trace):
            for node in self._pending().nodes:
                self._evaluate(node)
            self._evaluated = len(self._nodes)
            return self._look_up(value)

    def _pending(self) -> Graph:
        """The nodes that have not run yet, with the masks that they will have in the end."""
        nodes = tuple(self._nodes[self._evaluated :])
        read = (value for node in nodes for value in node.inputs)
        casts = tuple(dict.fromkeys(value for value in read if value in self._recorded_casts))
        graph = self._snapshots.as_watched(Graph(casts, nodes, (), self._debug_info))
        given = frozenset(range(len(casts)))
        self._recorded_casts |= Booleans().within(graph, given)
        return with_products_as_masks(graph, given)

    def without_tangent(self, value: Value) -> Any:
        """Its plain value, or None if it has a tangent."""
        sources = [x for x, operand in self._operands.items() if _may_have_gradient(operand)]
        moving = with_tangents(self._graph(self._nodes, ()), sources)
        return None if value in moving else self.plain_value(value)

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, _Recorded):
            return value
        return self.parent_trace.stage_value(self._snapshots.take(value))

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        if getattr(primitive, "ref_primitive", False):
            raise UsesRefs
        operands = [self._snapshots.take(each) for each in operands]
        types = [jax.typeof(each) for each in operands]

        def process(trace: Any) -> Any:
            given = [self._showing_boolean(each) for each in operands]
            return primitive.bind_with_trace(trace, given, types, params)

        if any(map(_may_have_gradient, operands)) or primitive.abstract_eval(*types, **params)[1]:
            return self._record(process, plain=primitive.name == "stop_gradient")
        reads_boolean = any(self._is_cast(x) or jax.typeof(x).dtype == bool for x in operands)
        has_body = primitive.name in GRAPH_PARAMS or primitive.is_high(*types, **params)
        if not (has_body or (reads_boolean and primitive.name in USE_BOOLEANS)):
            return primitive.bind_with_trace(self.parent_trace, operands, types, params)
        # It runs at once, but it may make a mask, or apply one to plain data.
        graph, pack = self._trace(process)
        with core.set_current_trace(self.parent_trace):
            masked = with_products_as_masks(graph) if reads_boolean else graph
            if masked is not graph:
                return pack(as_function(flatten(masked))())
        results = primitive.bind_with_trace(self.parent_trace, operands, types, params)
        self._note_casts(Booleans().within(graph), graph, compat.flatten_results(results)[0])
        return results

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, operands: Any, /, **params: Any
    ) -> Any:
        self.relus += compat.is_rule_of_relu(jvp)
        return super().process_custom_jvp_call(primitive, fun, jvp, operands, **params)

    def hand_on(self, process: Process, has_rule: bool = False) -> Any:
        """These hold Python functions, which may close over tracers: only tracing them tells."""
        return self._record(process, has_rule=has_rule)

    def _trace(self, process: Process) -> tuple[Graph, Callable[[list[Any]], Any]]:
        """The graph of one operation, and the way from its results to the operation's."""
        packers = []

        def staged() -> list[Any]:
            results, pack = compat.flatten_results(process(core.find_top_trace(())))
            packers.append(pack)
            return results

        with core.set_current_trace(self.parent_trace):
            graph = from_jaxpr(jax.make_jaxpr(staged)())
            if self._casts:
                graph = graph.map_all(self._showing_booleans)
        return graph, packers[0]

    def _record(self, process: Process, plain: bool = False, has_rule: bool = False) -> Any:
        here = source_info_util.current()
        graph, pack = self._trace(process)
        if any(node.involves_refs for node in graph.nodes):
            raise UsesRefs
        self._snapshots.watch(graph, has_rule)
        for node in graph.nodes:
            source = called_from(node.source, here)
            self._nodes.append(replace(node, inputs=self._lifted(node.inputs), source=source))
        traced = [x for x in constants_in(graph) if _may_have_gradient(x.data)]
        reached = graph.reached_from(traced)
        results = [
            self._result(lifted, plain or value not in reached)
            for value, lifted in zip(graph.outputs, self._lifted(graph.outputs), strict=True)
        ]
        self._note_casts(self._recorded_casts, graph, results)
        return pack(results)

    def _note_casts(self, casts: set[Value], graph: Graph, results: Sequence[Any]) -> None:
        """A plain array does not show that it came from a boolean, so we remember it."""
        for value, result in zip(graph.outputs, results, strict=True):
            if value in casts and value.dtype != bool and not isinstance(result, _Recorded):
                self._casts[id(result)] = result

    def _is_cast(self, array: Any) -> bool:
        return self._casts.get(id(array)) is array

    def _showing_boolean(self, operand: Any) -> Any:
        """While an operation is traced: `operand`, in a form that shows where it came from."""
        return labelled_as_cast(operand) if self._is_cast(operand) else kept_boolean(operand)

    def _showing_booleans(self, graph: Graph) -> Graph:
        """The same for the arrays that a body closes over."""
        nodes: list[Node] = []
        replaced = {}
        for constant in constants_in(graph):
            readers = (node for node in graph.nodes if constant in node.inputs)
            if self._is_cast(constant.data) and (reader := next(readers, None)):
                body = trace_graph(lambda x: [labelled_as_cast(x)], [constant.type])
                added, (replaced[constant],) = splice(body, [constant], reader)
                nodes += added
        rest = with_values_replaced(graph, replaced)
        return graph.with_body([*nodes, *rest.nodes], rest.outputs)

    def _graph(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self._operands), tuple(nodes), tuple(outputs), self._debug_info)

    def _find(self, tracer: Any) -> Value | None:
        return tracer.value if isinstance(tracer, _Recorded) and tracer._trace is self else None

    def _lifted(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(
            self._value_of(self._snapshots.take(each.data))
            if isinstance(each, Constant) and not each.literal
            else each
            for each in values
        )

    def _value_of(self, array: Any) -> Value:
        if (own := self._find(array)) is not None:
            return own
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
            return jnp.asarray(value.data)
        found = self.plain_value(value) if plain or not value.is_inexact else None
        return _Recorded(self, value) if found is None else found

    def _evaluate(self, node: Node) -> None:
        operands = [self._look_up(value) for value in node.inputs]
        quiet = without_debug_calls(self._graph([node], ())).nodes if node.effects else (node,)
        if not quiet or quiet[0].effects or any(each is None for each in operands):
            return
        bodies = quiet[0].graphs()
        if is_call(node) and bodies[0].origin is None:  # XLA would compile a changed body each time
            results = as_function(flatten(bodies[0]))(*operands)
        else:
            results = bind_node(quiet[0], operands)
        self._plain.update(zip(node.outputs, results, strict=True))


def _may_have_gradient(operand: Any) -> bool:
    if not is_tracer(operand):
        return False
    return isinstance(operand, _Recorded) or jax.dtypes.issubdtype(operand.dtype, np.inexact)
