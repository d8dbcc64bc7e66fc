"""From a captured graph to the function that stands in for it.

The operation that protects derivatives cannot hold refs. So a graph is cut at each operation on
a ref, and the stretches between are optimised and protected in turn. Most graphs are one stretch.
"""

import gc
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tracer.compiler.options import Options
from tracer.compiler.pipeline import Pipeline, warn_of_faults
from tracer.compiler.restrictions import restricted
from tracer.ir import compat
from tracer.ir.cleanup import remove_dead_code
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.inlining import is_sealed
from tracer.ir.optimised import with_derivatives_of
from tracer.rewrites.policy import Decision
from tracer.rewrites.scope import Scope
from tracer.rewrites.target import Target


@dataclass(frozen=True)
class Plan:
    """What the compiler makes of a graph. Compiling, reports, tuning and export all read this."""

    captured: Graph
    graph: Graph  # the one to run: `captured` itself if nothing was worth changing
    target: Target
    options: Options  # with what the autotuner found
    decisions: tuple[Decision, ...]
    faults: tuple[str, ...]

    @property
    def xla_hints(self) -> frozenset[str]:
        """What the rules that fired ask of XLA, in words that outlast its versions."""
        fired = {each.rule for each in self.decisions if each.reason is None}
        hints = (rule.xla_hints for rule in self.options.rules if rule.name in fired)
        return frozenset[str]().union(*hints)

    @property
    def xla_options(self) -> dict[str, Any]:
        """The hints as this XLA's compiler options. Only the outermost jit may have any."""
        if not self.target.outermost:
            return {}
        return compat.xla_options(self.xla_hints, self.target.platform)


def plan(graph: Graph, target: Target, options: Options) -> Plan:
    if (narrower := restricted(options, graph)) != options:
        options, target = narrower, replace(target, numerics=narrower.numerics)
    pipeline = Pipeline(options)
    try:
        with _collector_paused():
            planned = _plan(graph, Scope.outermost(graph, target), pipeline)
    except Exception as error:
        pipeline.skip("the pass 'plan'", error)
        pipeline.decisions.clear()
        planned = graph
    return Plan(graph, planned, target, options, tuple(pipeline.decisions), tuple(pipeline.faults))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Passes make many objects that live on, and Python would keep scanning its whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _plan(graph: Graph, scope: Scope, pipeline: Pipeline) -> Graph:
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}
    changed = False
    asked = dict(
        zip(graph.outputs, () if scope.enclosing else scope.target.out_layouts, strict=False)
    )
    for stretch in _stretches(remove_dead_code(graph)):
        out_layouts = [asked.get(each) for each in stretch.outputs]
        planned = _plan_stretch(stretch, replace(scope, out_layouts=out_layouts), pipeline)
        changed |= planned is not stretch
        renamed.update(
            zip(planned.inputs, (renamed.get(v, v) for v in stretch.inputs), strict=True)
        )
        nodes += [
            node.with_inputs([renamed.get(v, v) for v in node.inputs]) for node in planned.nodes
        ]
        results = [renamed.get(value, value) for value in planned.outputs]
        renamed.update(zip(stretch.outputs, results, strict=True))
    if not changed:
        return graph
    return graph.with_body(nodes, [renamed.get(value, value) for value in graph.outputs])


def _plan_stretch(stretch: Graph, scope: Scope, pipeline: Pipeline) -> Graph:
    first = stretch.nodes[0]
    if first.involves_refs:
        if is_sealed(first):
            return stretch
        node = first.map_graphs(lambda body: _plan(body, scope.inside(first, body), pipeline))
        return stretch.with_body([node], stretch.outputs)
    optimised = pipeline.optimise(stretch, scope)
    if optimised is stretch:
        return stretch
    elsewhere = partial(_optimised_for, stretch, scope, pipeline.options)
    fired = {each.rule for each in pipeline.decisions if each.reason is None}
    is_portable = all(rule.is_portable for rule in pipeline.options.rules if rule.name in fired)
    return with_derivatives_of(stretch, optimised, scope.target.platform, elsewhere, is_portable)


def _optimised_for(stretch: Graph, scope: Scope, options: Options, platform: str) -> Graph:
    """For a trace that is exported, or lowered for another platform than it was planned for."""
    untuned = replace(options, forced=frozenset(), slower=frozenset())
    pipeline = Pipeline(untuned)
    target = replace(scope.target, platform=platform, must_be_portable=True)
    optimised = pipeline.optimise(stretch, replace(scope, target=target))
    warn_of_faults(f"{stretch.name} for {platform}", pipeline.faults)
    return optimised


def _stretches(graph: Graph) -> Iterator[Graph]:
    """Each operation on a ref alone, and each run of other operations, as graphs of their own.

    They take only what they read, so that JAX still sees which arguments go unused.
    """
    runs: list[Sequence[Node]] = []
    for stateful, group in itertools.groupby(graph.nodes, key=lambda node: node.involves_refs):
        nodes = list(group)
        runs += [[node] for node in nodes] if stateful else [nodes]
    last_use = {value: at for at, run in enumerate(runs) for node in run for value in node.inputs}
    last_use.update(dict.fromkeys(graph.outputs, len(runs)))
    for at, run in enumerate(runs):
        made = dict.fromkeys(value for node in run for value in node.outputs)
        read = dict.fromkeys(value for node in run for value in node.inputs)
        inputs = [v for v in read if v not in made and not isinstance(v, Constant)]
        outputs = [value for value in made if last_use.get(value, at) > at]
        yield Graph(tuple(inputs), tuple(run), tuple(outputs), graph.debug_info)
