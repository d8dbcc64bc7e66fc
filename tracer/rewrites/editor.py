"""Rules that change many operations at once, such as all the steps of an unrolled loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import jax
from jax import Array
from jax.extend import source_info_util

from tracer.ir.cleanup import remove_dead_code
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.inlining import splice
from tracer.rewrites.rule import summary_of
from tracer.rewrites.site import Site

Arrays = dict[Value, Array]
Attempt = Callable[[Site, Callable[[], None]], bool]


@dataclass(frozen=True, eq=False)
class GraphRule:
    name: str
    edit: Callable[["Editor"], None]
    exact: ClassVar[bool] = False
    partitionable: ClassVar[bool] = False
    cpu_only: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"<rewrite {self.name}>"

    @property
    def summary(self) -> str:
        return summary_of(self.edit)


def graph_rule(edit: Callable[["Editor"], None]) -> GraphRule:
    """Define a rule that reads a whole graph, and makes each change inside `editor.attempt`."""
    return GraphRule(edit.__name__, edit)


class Editor:
    """Collects new operations and the values that they replace. The graph stays as it is."""

    def __init__(self, graph: Graph, site: Site, attempt: Attempt) -> None:
        self.graph, self.site, self._attempt = graph, site, attempt
        self._added: list[Node] = []
        self._replaced: dict[Value, Value] = {}

    @cached_property
    def position(self) -> Mapping[Node, int]:
        return {node: at for at, node in enumerate(self.graph.nodes)}

    def attempt(self, node: Node, change: Callable[[], None]) -> bool:
        """Run `change`, if the options allow it at `node`. It may decline before it replaces."""
        self.site.visit(node)
        return self._attempt(self.site, change)

    def emit(
        self, at: Node, build: Callable[[Arrays], Sequence[Array]], reads: Iterable[Value]
    ) -> list[Value]:
        """Add what `build` computes from some of `reads`, with the source and settings of `at`."""
        reads = dict.fromkeys(reads)
        literals = {x: x.data for x in reads if isinstance(x, Constant) and x.literal}
        inputs = [value for value in reads if value not in literals]
        # A function may turn x64 on for a stretch of itself, and it is off again by now.
        is_wide = any(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype, True) for x in reads)
        width = jax.enable_x64(True) if is_wide else nullcontext()
        with at.context.manager, source_info_util.reset_name_stack(), width:
            body = self.site.scope.trace(
                lambda *arrays: build(literals | dict(zip(inputs, arrays, strict=True))), inputs
            )
        nodes, results = splice(remove_dead_code(body), inputs, at)
        self._added += nodes
        return results

    def replace(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        for before, after in zip(old, new, strict=True):
            if not after.can_replace(before):
                raise TypeError(f"it made {after.type} in place of {before.type}")
            self._replaced[before] = after

    def result(self) -> Graph:
        """The changed graph, with each new operation just before the first that needs it."""
        if not self._replaced:
            return self.graph
        every = [
            node.with_inputs([self._current(value) for value in node.inputs])
            for node in (*self.graph.nodes, *self._added)
        ]
        outputs = [self._current(value) for value in self.graph.outputs]
        producers = {value: node for node in every for value in node.outputs}
        effectful = [node for node in every if not node.pure]
        roots = [*effectful, *(producers[value] for value in outputs if value in producers)]
        live = set(_in_order(roots, producers))
        nodes = _in_order([node for node in every if node in live], producers)
        if [node for node in nodes if not node.pure] != effectful:
            raise ValueError("it would reorder side effects")
        return self.graph.with_body(nodes, outputs)

    def _current(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value


def _in_order(roots: Sequence[Node], producers: Mapping[Value, Node]) -> list[Node]:
    """`roots` and all that they need, each after what it reads."""
    done: dict[Node, None] = {}
    started: set[Node] = set()
    pending = [(node, False) for node in reversed(roots)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            if node in started:
                raise ValueError("it made an operation depend on its own result")
            started.add(node)
            pending.append((node, True))
            pending += [(producers[x], False) for x in reversed(node.inputs) if x in producers]
    return list(done)
