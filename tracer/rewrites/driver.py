"""Applies rules to a graph and the graphs within it, in one sweep from inputs to outputs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from jax.extend.core import InconclusiveDimensionOperation

from tracer.ir.cleanup import merge_duplicates, remove_dead_code
from tracer.ir.graph import Graph, Node, Value
from tracer.ir.inlining import inline_calls, is_sealed, repeated_calls, splice
from tracer.ir.sources import Line, user_line
from tracer.rewrites.costs import require_cpu
from tracer.rewrites.editor import Editor, GraphRule
from tracer.rewrites.patterns import Bindings, matches
from tracer.rewrites.rule import Decline, Doubt, Rule, split_reason
from tracer.rewrites.scope import Scope
from tracer.rewrites.site import Site
from tracer.rules.masking import masks_as_selects

# How often rules may fire on one operation and on all that replaces it. Beyond that, each earlier
# operation lends one firing, so that a long chain can be undone from its end. These bounds are what
# makes the sweep end, and in time proportional to the graph.
MAX_FIRINGS = 64
_QUICK_TO_SWEEP = 1000  # nodes; a larger graph is swept again only if that could halve it

AnyRule = Rule | GraphRule


@dataclass(frozen=True)
class Decision:
    """A rule's pattern matched. It fired, or it declined for `reason`."""

    rule: str
    line: Line
    reason: str | None = None
    doubtful: bool = False  # it declined only because the gain is not sure

    @property
    def source(self) -> str:
        return f"{self.line.path}:{self.line.number}" if self.line.path else str(self.line)


class RuleFault(Exception):
    """The named rules are broken. The others can still run."""

    def __init__(self, rules: Iterable[str], problem: str) -> None:
        super().__init__(problem)
        self.rules = sorted(set(rules))


@dataclass(frozen=True)
class RuleSet:
    rules: Sequence[AnyRule]
    disabled: Collection[str] = ()
    only: Collection[tuple[str, Line]] | None = None
    bold: Collection[str] = ()  # these fire where their gain is in doubt
    slower: Collection[str] = ()


def rewrite_graph(graph: Graph, scope: Scope, rules: RuleSet) -> tuple[Graph, list[Decision]]:
    """Apply rules across calls, and to what rules produce, until none is left to fire."""
    repeated = repeated_calls(graph)
    too_large = graph.too_large_to_inline
    sweep = _Sweep(rules, revisit=True)
    result = sweep.run(inline_calls(graph, keep=repeated if too_large else ()), scope)
    if not sweep.firings:
        return graph, sweep.decisions

    # Now that it is known which calls had to be opened, start again and keep the others whole.
    untouched = repeated - sweep.opened
    saved = sum(call.params["jaxpr"].expanded_size for call in untouched)
    is_worth_it = graph.expanded_size < max(_QUICK_TO_SWEEP, 2 * saved)
    if untouched and is_worth_it and not too_large:
        again = _Sweep(rules, revisit=True)
        compact = again.run(inline_calls(graph, keep=untouched), scope)
        if again.firings >= sweep.firings:
            result = compact
    return result, sweep.decisions


def substitute_once(graph: Graph, scope: Scope, rules: RuleSet) -> tuple[Graph, list[Decision]]:
    """Give each operation to the rules once. Calls stay calls, and replacements are final."""
    sweep = _Sweep(rules, revisit=False)
    return sweep.run(graph, scope), sweep.decisions


@dataclass
class _Sweep:
    rules: RuleSet
    revisit: bool
    decisions: list[Decision] = field(default_factory=list)
    firings: int = 0
    opened: set[Node] = field(default_factory=set)  # the calls that held part of a match

    def __post_init__(self) -> None:
        self._done: dict[tuple[Graph, Scope], Graph] = {}
        self._by_op: dict[str, list[Rule]] = defaultdict(list)
        self._graph_rules = [rule for rule in self.rules.rules if isinstance(rule, GraphRule)]
        for rule in (each for each in self.rules.rules if isinstance(each, Rule)):
            for name in rule.pattern.names:
                self._by_op[name].append(rule)

    def run(self, graph: Graph, scope: Scope) -> Graph:
        """The rewritten graph; the very same graph if no rule fired in it."""
        if (graph, scope) not in self._done:
            concerned = (node.op in self._by_op or node.graphs() for node in graph.nodes)
            worthwhile = self._graph_rules or any(concerned)
            self._done[graph, scope] = self._rewrite(graph, scope) if worthwhile else graph
        return self._done[graph, scope]

    def _rewrite(self, original: Graph, scope: Scope) -> Graph:
        graph = remove_dead_code(original)
        graph = merge_duplicates(graph) if self.revisit else graph
        graph = masks_as_selects(graph, scope, keep_one_hots=self.revisit)
        firings = self.firings
        graph = self._edit(graph, scope)
        edited, site = self.firings > firings, Site(graph, scope)
        replaced: dict[Value, Value] = {}

        def current(value: Value) -> Value:
            while value in replaced:
                value = replaced[value]
            return value

        nodes: list[Node] = []
        borrowed = 0
        for earlier, start in enumerate(graph.nodes):
            pending, fired = [self._enter(start, scope)], list[str]()
            while pending:
                node = pending.pop()
                node = (
                    node.with_inputs([current(each) for each in node.inputs]) if replaced else node
                )
                site.visit(node)
                outcome = self._first_to_fire(site) if self.revisit or not fired else None
                if outcome is None:
                    site.keep(node)
                    nodes.append(node)
                    continue
                rule, new_nodes, results = outcome
                fired.append(rule.name)
                borrowed += len(fired) > MAX_FIRINGS
                if borrowed > earlier:
                    culprits = fired[len(fired) // 2 :]
                    raise RuleFault(culprits, f"rewriting never settles at {_line(site)}")
                site.swap(node, new_nodes, results)
                self.opened.update(*(each.inlined_from for each in (node, *site.inspected)))
                replaced.update(zip(node.outputs, results, strict=True))
                pending.extend(reversed(new_nodes))
        result = graph.with_body(nodes, [current(value) for value in graph.outputs])
        return original if result is graph and not edited else remove_dead_code(result)

    def _edit(self, graph: Graph, scope: Scope) -> Graph:
        site = None
        for rule in self._graph_rules:
            site = site or Site.after(graph, scope)
            editor = Editor(graph, site, partial(self._decide, rule))
            try:
                rule.edit(editor)
                result = editor.result()
            except Exception as error:
                raise RuleFault([rule.name], f"{type(error).__name__}: {error}") from error
            if result is not graph:
                kept = {node.outputs for node in result.nodes}
                self.opened.update(*(x.inlined_from for x in graph.nodes if x.outputs not in kept))
                graph, site = result, None
        return graph

    def _enter(self, node: Node, scope: Scope) -> Node:
        if is_sealed(node):
            return node
        return node.map_graphs(lambda body: self.run(body, scope.inside(node, body)))

    def _first_to_fire(self, site: Site) -> tuple[Rule, list[Node], list[Value]] | None:
        for rule in self._by_op.get(site.node.op, ()):
            try:
                outcome = self._attempt(rule, site)
            except Exception as error:
                problem = f"{type(error).__name__} at {_line(site)}: {error}"
                raise RuleFault([rule.name], problem) from error
            if outcome is not None:
                return (rule, *outcome)
        return None

    def _attempt(self, rule: Rule, site: Site) -> tuple[list[Node], list[Value]] | None:
        if not rule.when(site):
            return None
        outcomes: list[tuple[list[Node], list[Value]]] = []

        def replace(bindings: Bindings) -> None:
            body, operands = rule.build(bindings, site)
            if not all(node.pure for node in body.nodes):
                raise TypeError("its replacement has side effects")
            outcomes.append(splice(remove_dead_code(body), operands, site.node))

        refusals = []
        for bindings in matches(rule.pattern, site.node, site, {}):
            if (refusal := self._refusal(rule, site, partial(replace, bindings))) is None:
                self._record(rule, site, None)
                return outcomes[0]
            refusals.append(refusal)
        if refusals:
            self._record(rule, site, refusals[0])
        return None

    def _decide(self, rule: GraphRule, site: Site, change: Callable[[], None]) -> bool:
        refusal = self._refusal(rule, site, change)
        self._record(rule, site, refusal)
        return refusal is None

    def _record(self, rule: AnyRule, site: Site, refusal: Decline | None) -> None:
        self.firings += refusal is None
        reason = None if refusal is None else str(refusal) or "no reason given"
        self.decisions.append(Decision(rule.name, _line(site), reason, isinstance(refusal, Doubt)))

    def _refusal(self, rule: AnyRule, site: Site, change: Callable[[], None]) -> Decline | None:
        """Make the change if the options allow it. If they or the rule refuse, say why."""
        if rule.name in self.rules.disabled:
            return Decline("it is named in disable_rewrites")
        if rule.name in self.rules.slower:
            return Decline("autotune timed the program as faster without it")
        if site.target.numerics == "strict" and not rule.exact:
            return Decline('it can change floating-point results, and numerics="strict"')
        if self.rules.only is not None and (rule.name, _line(site)) not in self.rules.only:
            return Decline("it is left out for bisection")
        if site.scope.partitioned and not rule.partitionable:
            return Decline(split_reason(site))
        site.bold = rule.name in self.rules.bold
        try:
            if rule.cpu_only:
                require_cpu(site)
            change()
        except Decline as refusal:
            return refusal.with_traceback(None)
        except InconclusiveDimensionOperation:
            return Decline("whether it pays depends on a symbolic dimension")
        return None


def _line(site: Site) -> Line:
    return user_line([site.node.source, *site.scope.enclosing])
