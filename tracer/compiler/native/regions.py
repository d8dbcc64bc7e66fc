"""Chooses what runs as native kernels: whole loops where it can, and else stretches within them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from lowering.native import Draft, UnsupportedError, why_unavailable
from tracer.compiler.native.estimates import FACTORISATIONS, HIDDEN_LOOPS, Cost, Estimator
from tracer.compiler.native.grouping import extract, groups, shared_nodes
from tracer.compiler.native.primitive import draft_of, native_node
from tracer.ir import compat, ops
from tracer.ir.cleanup import remove_dead_code
from tracer.ir.graph import Constant, Graph, Node, Value
from tracer.ir.inlining import is_sealed
from tracer.rewrites.costs import Estimate, Gain, Objection, Verdict, Work
from tracer.rewrites.driver import Swept
from tracer.rewrites.policy import Decision, Policy
from tracer.rewrites.rule import CPU_ONLY, Rule
from tracer.rewrites.scope import Scope
from tracer.rewrites.site import Site
from tracer.rewrites.work import trips

_SURELY_COVERED = ops.SINGLE_INSTRUCTIONS | ops.REARRANGEMENTS | ops.PICKS | ops.REDUCTIONS


def run_natively(graph: Graph, scope: Scope, rules: Sequence[Rule], policy: Policy) -> Swept:
    """Runs a loop, or a stretch, of small operations as one kernel of machine code.

    XLA:CPU starts each operation by itself, and calls a library even for a tiny product or solve.
    A kernel keeps small values in registers, and puts a batch in the vector lanes.
    """
    is_off = native_kernel.name in policy.disabled and not policy.reports_disabled
    if is_off or scope.target.platform != "cpu" or native_kernel not in rules:
        return graph, []
    refused = dict(_unexpanded_in_shard_maps(graph, scope))
    while True:
        try:
            chooser = _Chooser(graph, scope, policy, refused)
            return chooser.choose(graph, scope, 1), chooser.decisions
        except _Refusals as found:
            refused.update(found.reasons)


def _unexpanded_in_shard_maps(graph: Graph, scope: Scope) -> Iterator[tuple[Node, str]]:
    """JAX traces these again to lower them, which it cannot do apart from their shard_map."""
    maps = (node for each in graph.walk() for node in each.nodes if node.op == "shard_map")
    for body in [graph] if scope.manual_axes else [node.params["jaxpr"] for node in maps]:
        for node in (node for each in body.walk() for node in each.nodes if not node.graphs()):
            if node.primitive.is_high(*(value.type for value in node.inputs), **node.params):
                yield node, f"{compat.name_of(node)} inside a shard_map"


# It has a stage of its own, so the driver never matches or builds it.
native_kernel = Rule(
    "native_kernel", run_natively, None, lambda _: (), lambda *_: None, platforms=CPU_ONLY
)


@dataclass
class _Refusals(Exception):
    """Operations that turned out not to translate. The choice starts again without them."""

    reasons: dict[Node, str] = field(default_factory=dict)


class _Chooser:
    def __init__(
        self, graph: Graph, scope: Scope, policy: Policy, refused: dict[Node, str]
    ) -> None:
        self.decisions: list[Decision] = []
        self._policy, self._refused, self._machine = policy, refused, scope.target.machine
        self._estimator = Estimator(self._machine, None, refused)
        whole = self._estimator.of_graph(graph).in_xla
        self._least_saving = whole * self._machine.least_native_share
        self._chosen: dict[tuple[Graph, Scope], Graph] = {}
        self._calls = Counter(x for each in graph.walk() for n in each.nodes for x in n.graphs())

    def choose(self, graph: Graph, scope: Scope, runs: float) -> Graph:
        """`graph` with its regions. It is run `runs` times in one call of the program."""
        if (graph, scope) not in self._chosen:
            runs *= max(1, self._calls[graph])
            result = graph
            if self._is_worth_a_look(self._estimator.of_graph(graph).in_xla * runs):
                for batch in self._batches(graph):
                    estimator = Estimator(self._machine, batch, self._refused)
                    result = self._with_regions(result, scope, runs, estimator, batch)
                result = self._with_regions(result, scope, runs, self._estimator, None)
                result = self._within_the_rest(result, scope, runs)
            self._chosen[graph, scope] = result
        return self._chosen[graph, scope]

    def _is_worth_a_look(self, saving: float) -> bool:
        if self._machine.ignores_costs:
            return self._machine.least_native_share < math.inf
        return saving >= max(self._least_saving, self._machine.least_saving)

    def _batches(self, graph: Graph) -> list[int]:
        """The lengths of large batches of what XLA does one member at a time."""
        lengths = set()
        for node in (node for each in graph.walk() for node in each.nodes):
            batch: Sequence[int] = ()
            if node.op in FACTORISATIONS or node.op == "triangular_solve":
                batch = node.inputs[0].shape[:-2]
            elif node.op == "while":
                batch = node.params["cond_jaxpr"].outputs[0].shape
            elif node.op == "dot_general":
                batch = node.outputs[0].shape[: len(node.params["dimension_numbers"][1][0])]
            elif node.op in HIDDEN_LOOPS:
                batch = node.outputs[0].shape
            if batch and all(x.is_static for x in node.outputs) and self._has_large(node):
                lengths.add(max(batch))
        return [length for length in sorted(lengths) if length >= self._machine.least_native_batch]

    def _has_large(self, node: Node) -> bool:
        return any(map(self._estimator.is_large, node.inputs + node.outputs))

    def _with_regions(
        self, graph: Graph, scope: Scope, runs: float, estimator: Estimator, batch: int | None
    ) -> Graph:
        def fits(node: Node) -> bool:
            cost = estimator.of_node(node, graph)
            if cost.obstacle or (cost.native > cost.in_xla and not self._machine.ignores_costs):
                return False
            if batch is not None:
                return any(batch in value.shape for value in node.outputs) or not node.graphs()
            # XLA may never store a large operand, and updates one in place. A loop repays a copy.
            return node.op in ("scan", "while") or not self._has_large(node)

        shared, site = shared_nodes(graph), Site(graph, scope)
        uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
        nodes, is_changed = list(shared.values()), False
        apart = set() if batch else self._long_loops(graph, fits)
        for inside, after in groups(graph, shared, fits, apart):
            costs = [estimator.of_node(node, graph) for node in inside]
            total = sum(costs, Cost())
            if inside and self._is_worth_a_look((total.in_xla - total.native) * runs):
                site.visit(_most_gaining(inside, graph, estimator))
                body, operands = extract(inside, graph, shared, uses)
                if draft := self._draft(body, total, runs, site, is_batch=batch is not None):
                    inside = [native_node(body, draft, operands, site.node)]
                    is_changed = True
            nodes += inside + after
        return remove_dead_code(graph.with_body(nodes, graph.outputs)) if is_changed else graph

    def _long_loops(self, graph: Graph, fits: Callable[[Node], bool]) -> set[Node]:
        """As a kernel each, they can run at once, and nothing around them ties a batch together."""
        loops = [node for node in graph.nodes if node.op in ("scan", "while") and node.pure]
        least = self._machine.least_threaded_loop
        return {x for x in loops if self._estimator.of_node(x, graph).native >= least and fits(x)}

    def _draft(
        self, body: Graph, cost: Cost, runs: float, site: Site, is_batch: bool
    ) -> Draft | None:
        """The kernel for `body`, if there should be one. The decision is recorded."""
        if not body.outputs:
            return None
        objection = self._policy.objection(native_kernel, self._gain(body, cost, runs), site)
        if objection is None and (reason := why_unavailable()):
            objection = Objection(Verdict.LOSES, reason)
        if objection is None:
            try:
                draft = draft_of(body)
            except UnsupportedError as error:
                if reasons := dict(self._untranslatable(body)):
                    raise _Refusals(reasons) from None
                objection = Objection(Verdict.LOSES, f"XLA is needed for {error}")
            else:
                if is_batch and not draft.interface.tiles:
                    return None
                self.decisions.append(Decision.at(site, native_kernel.name))
                return draft
        if not is_batch or objection.verdict is Verdict.UNCERTAIN or self._is_prohibited(site):
            is_doubtful = objection.verdict is Verdict.UNCERTAIN
            self.decisions.append(
                Decision.at(site, native_kernel.name, objection.reason, is_doubtful)
            )
        return None

    def _is_prohibited(self, site: Site) -> bool:
        return self._policy.prohibition(native_kernel, site) is not None

    def _gain(self, body: Graph, cost: Cost, runs: float) -> list[Estimate]:
        machine = self._machine
        buffers = len(body.inputs) + len(body.outputs)
        native = cost.native + machine.dispatch * (2 + buffers / 8)
        return [Gain(Work(elements=cost.in_xla * runs), Work(elements=native * runs))]

    def _untranslatable(self, body: Graph) -> Iterator[tuple[Node, str]]:
        """Tries each kind of operation by itself."""
        tried: dict[object, str | None] = {}
        for node in (node for each in body.walk() for node in each.nodes):
            if node.graphs() or node.op in _SURELY_COVERED or node in self._refused:
                continue
            kind = (node.primitive, id(node.params), *(value.type for value in node.inputs))
            if node.op in ops.ELEMENTWISE:
                kind = (node.primitive, node.outputs[0].dtype)
            if kind not in tried:
                tried[kind] = None if "callback" in node.op else _why_not(node, body)
            if reason := tried[kind]:
                yield node, reason

    def _within_the_rest(self, graph: Graph, scope: Scope, runs: float) -> Graph:
        site, nodes = Site(graph, scope), []
        for node in graph.nodes:
            if node.graphs() and not is_sealed(node):
                self._say_what_kept(node, site, runs)
                often = runs * trips(node, self._machine)
                node = node.map_graphs(
                    lambda body, node=node, often=often: self.choose(  # type: ignore[misc]
                        body, scope.inside(node, body), often
                    )
                )
            nodes.append(node)
        return graph.with_body(nodes, graph.outputs)

    def _say_what_kept(self, node: Node, site: Site, runs: float) -> None:
        """Names the operation that keeps with XLA a loop which would otherwise have gained."""
        if node.op in ("scan", "while"):
            cost = self._estimator.of_node(node, site.graph)
            if cost.obstacle and self._is_worth_a_look((cost.in_xla - cost.native) * runs):
                site.visit(node)
                reason = f"the loop holds {cost.obstacle}"
                self.decisions.append(Decision.at(site, native_kernel.name, reason))


def _why_not(node: Node, around: Graph) -> str | None:
    inputs = {x: Value(x.type) for x in node.inputs if not isinstance(x, Constant)}
    alone = node.with_inputs([inputs.get(value, value) for value in node.inputs])
    try:
        draft_of(Graph(tuple(inputs.values()), (alone,), node.outputs, around.debug_info))
    except UnsupportedError as error:
        return f"{node.op} ({error})"
    return None


def _most_gaining(nodes: Sequence[Node], graph: Graph, estimator: Estimator) -> Node:
    """It stands for its region in reports. A gradient takes the line of its costliest part."""

    def gain(node: Node) -> float:
        cost = estimator.of_node(node, graph)
        return cost.in_xla - cost.native

    best = max(nodes, key=gain)
    if best.op != "tracer_derived" or not (body := best.graphs()[0]).nodes:
        return best
    return replace(best, source=_most_gaining(body.nodes, body, estimator).source)
