"""The pass that finds gathers, scatters and slices of split arrays, and has each one planned."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from sharding import access
from sharding.access import Situation
from sharding.config import View
from sharding.layouts import Layout
from sharding.planner import Choice, choose
from sharding.strategies import Plan, Strategy
from tracer.compiler.partitioning.operation import Operation, held_as
from tracer.compiler.partitioning.probing import access_of, propagate, repeated_reads
from tracer.ir.cleanup import merge_duplicates, remove_dead_code
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import inline_calls, repeated_calls
from tracer.rewrites.driver import Swept, substitute_once
from tracer.rewrites.policy import Decision, Policy
from tracer.rewrites.rewriter import Arrays
from tracer.rewrites.rule import Rule, node_rule
from tracer.rewrites.scope import Scope
from tracer.rewrites.site import Site

NAME = "partition"
_ROUNDS = 'sums and products of floats could round otherwise, and numerics="strict"'


@dataclass(frozen=True)
class PlannedSite(Decision):
    """A gather, scatter or slice of which something is split, and the strategy that it gets."""

    op: str = field(kw_only=True)
    situation: Situation = field(kw_only=True, repr=False)
    choice: Choice = field(kw_only=True, repr=False)

    @property
    def strategy(self) -> str:
        """Where mesh axes take different strategies, their names are joined by "+"."""
        return self.choice.chosen.strategy


def partition(graph: Graph, scope: Scope, rules: Sequence[Rule], policy: Policy) -> Swept:
    if scope.target.mesh is None or not all(each in scope.layouts for each in graph.inputs):
        return graph, []
    flat = inline_calls(graph, keep=repeated_calls(graph) if graph.too_large_to_inline else ())
    flat = flat.map_all(lambda each: merge_duplicates(remove_dead_code(each)))
    planner = _Planner(scope, propagate(flat, scope), repeated_reads(flat))
    rule = node_rule(access.COMBINERS, planner.match, name=NAME, exact=True, partitionable=True)(
        _run
    )
    result, decisions = substitute_once(flat, scope, [rule], policy)
    if result is flat:
        return graph, [*decisions, *planner.sites]
    return _with_outputs_pinned(result, planner), [*decisions, *planner.sites]


class _Planned(NamedTuple):
    operation: Operation
    plan: Plan | None  # None leaves it to XLA, once its operands are repaired


def _run(found: _Planned, node: Node, arrays: Arrays) -> jax.Array:
    operation, operands = found.operation, arrays.of(node.inputs)
    return operation.run(found.plan, operands) if found.plan else operation.run_repaired(operands)


class _Planner:
    def __init__(
        self, scope: Scope, layouts: dict[Any, Layout | None], reads: dict[Value, int]
    ) -> None:
        self.scope, self.layouts, self.mesh = scope, layouts, scope.target.mesh
        self.sites: list[PlannedSite] = []
        self._reads = reads
        self._view = View(scope.target.spmd)
        self._choices: dict[Any, Choice | None] = {}

    def match(self, site: Site) -> _Planned | None:
        node, (result,) = site.node, site.node.outputs
        keys = [*((result, at) for at in range(len(node.inputs))), result]
        layouts = [found for key in keys if (found := self.layouts.get(key)) is not None]
        described = access_of(node)
        if described is None or len(layouts) < len(keys):
            return None
        operation = Operation(site, described, layouts, self.mesh)
        line = site.line
        scopes = (*reversed(site.scope.enclosing), node.source)
        names = "/".join(x.name for each in scopes for x in each.name_stack.stack)
        preferred = self._view.preferred(described.writes, *line, names)
        if described.op in access.SLICES and operation.spans_shards:
            preferred = ()  # XLA only shifts it between neighbours, and any strategy would move all
        strict = site.target.numerics == "strict" and not described.keeps_every_value
        preferred = (Strategy.XLA,) if strict else preferred
        choice = self._choose(operation, preferred, self._reads.get(result, 1))
        if choice is None:
            return None
        choice = replace(choice, reasons=(_ROUNDS,)) if strict else choice
        op = "scatter-add" if node.primitive is access.add_rows_p else node.op
        self.sites.append(PlannedSite(NAME, line, op=op, situation=operation.at, choice=choice))
        is_ours = choice.chosen.plan is not None or operation.needs_repair
        return _Planned(operation, choice.chosen.plan) if is_ours else None

    def _choose(
        self, operation: Operation, preferred: Sequence[Strategy], reads: int
    ) -> Choice | None:
        key = (operation.at, operation.key, preferred, reads)
        if key not in self._choices:
            measure = None if isinstance(self.mesh, AbstractMesh) else operation.measure
            self._choices[key] = choose(
                operation.at, preferred, self._view.topology, measure, reads
            )
        return self._choices[key]


def _with_outputs_pinned(graph: Graph, planner: _Planner) -> Graph:
    """A `shard_map` can sway the layout that XLA picks for a result."""
    mesh, nodes, outputs = planner.mesh.abstract_mesh, list(graph.nodes), list(graph.outputs)
    for at, value in enumerate(graph.outputs):
        layout = planner.layouts.get(("output", at))
        if layout is None or mesh.explicit_axes or value in graph.inputs or not value.shape:
            continue
        pin = planner.scope.trace(lambda x, layout=layout: [held_as(x, mesh, layout)], [value])
        nodes.append(pin.nodes[0].with_inputs([value]))
        outputs[at] = pin.outputs[0]
    return graph.with_body(nodes, outputs)
