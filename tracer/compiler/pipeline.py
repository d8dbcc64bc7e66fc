"""The stages from a captured graph to the one that runs, and what happens when one fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tracer.compiler.options import Options
from tracer.compiler.partitioning import partition
from tracer.ir.checker import check_pass
from tracer.ir.graph import Graph
from tracer.rewrites.driver import (
    AnyRule,
    Decision,
    RuleFault,
    RuleSet,
    rewrite_graph,
    substitute_once,
)
from tracer.rewrites.scope import Scope
from tracer.rules import BUILT_IN, LAST

Pass = Callable[[Graph, Scope, RuleSet], tuple[Graph, list[Decision]]]


class PassSkippedWarning(UserWarning):
    """Part of the optimiser failed and was left out. The program still runs, and is right."""


def stages(options: Options) -> list[tuple[str, Pass, Sequence[AnyRule]]]:
    return [
        ("rewrite", rewrite_graph, (*options.extra, *BUILT_IN)),
        ("partition", partition, ()),
        ("lower", substitute_once, LAST),
    ]


@dataclass
class Pipeline:
    """One run of the stages over a program, and the record of it."""

    options: Options
    decisions: list[Decision] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    _broken_rules: set[str] = field(default_factory=set)

    def optimise(self, graph: Graph, scope: Scope) -> Graph:
        """The graph after every stage; the very same graph if nothing was worth changing."""
        for name, run, rules in stages(self.options):
            graph = self.run_stage(name, run, rules, graph, scope)
        return graph

    def fired(self, rule: AnyRule) -> bool:
        return any(each.rule == rule.name and each.reason is None for each in self.decisions)

    def skip(self, what: str, error: Exception) -> None:
        if not any(fault.startswith(f"Skipped {what}:") for fault in self.faults):
            kind = "" if isinstance(error, RuleFault) else f"{type(error).__name__}: "
            self.faults.append(f"Skipped {what}: {kind}{error}")

    def run_stage(
        self, name: str, run: Pass, rules: Sequence[AnyRule], graph: Graph, scope: Scope
    ) -> Graph:
        while True:
            sound = [rule for rule in rules if rule.name not in self._broken_rules]
            try:
                result, decisions = run(
                    graph,
                    scope,
                    RuleSet(
                        sound,
                        self.options.disabled,
                        self.options.only,
                        self.options.bold,
                        self.options.slower,
                    ),
                )
                with scope.axes_bound():
                    check_pass(graph, result)
            except RuleFault as fault:
                self.skip(f"{' and '.join(fault.rules)} in the pass {name!r}", fault)
                if not any(rule.name in fault.rules for rule in sound):
                    return graph  # the pass brought that rule itself, so another try ends alike
                self._broken_rules.update(fault.rules)
            except Exception as error:
                self.skip(f"the pass {name!r}", error)
                return graph
            else:
                self.decisions += decisions
                return result
