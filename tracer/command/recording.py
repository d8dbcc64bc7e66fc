"""What `tracer run` learns of a script's functions, and how it tells."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from tracer.command.rerunning import Profiler, replaying
from tracer.command.watching import Watched
from tracer.ir import compat
from tracer.ir.cleanup import without_debug_calls
from tracer.ir.sources import Line, function_name
from tracer.jit.decorator import Compiled
from tracer.jit.inspection import capture
from tracer.jit.recompiling import WARN_AT
from tracer.jit.staging import Outcome
from tracer.profiling import profile
from tracer.reporting import page, report_on, text
from tracer.reporting.markup import Content, tag
from tracer.verification.bisection import VerificationError, verify

_MOST_REPORTS = 4  # for one function, each with other rewrites


@dataclass
class _Function:
    """All the function objects that one line of the script makes."""

    name: str
    origin: Line | None
    reports: dict[Any, list[str]] = field(default_factory=dict)  # as text, by what was decided
    sections: list[Content] = field(default_factory=list)
    recompilations: list[str] = field(default_factory=list)
    objects: int = 0
    is_interesting: bool = False
    ran_alone: bool = False  # whether a call could be verified or profiled
    verdict: str | None = None
    fault: str | None = None  # why its report is missing
    seconds: float = 0  # of a call, if it was profiled
    times: list[str] = field(default_factory=list)
    timed_section: Content = ()

    def remarks(self) -> Iterator[str]:
        yield from text.recompilations(self.recompilations)
        if self.objects >= WARN_AT:
            yield (
                f"{self.origin or 'A library'} made {self.objects} such functions, and each was "
                "compiled anew. Make one, and pass what differs as an argument."
            )
        yield from filter(None, (self.verdict, self.fault))


class Wishes(NamedTuple):
    verifies: bool = False
    profiles: bool = False
    draws: bool = False
    all_declines: bool = False


class Recorder:
    def __init__(self, wishes: Wishes) -> None:
        self._wishes, self._profiler = wishes, Profiler(self._profile)
        self._functions: dict[tuple[str, Line | None], _Function] = {}
        self._seen = weakref.WeakSet[Any]()
        self.disagreed = False

    def before_call(self, step: Watched, args: Any, kwargs: Any) -> None:
        if self._wishes.profiles or self._wishes.verifies:
            self._function(step).ran_alone = True
        if self._wishes.profiles:
            self._profiler.note_call(step, args, kwargs)
        if not self._wishes.verifies or step.identity in self._seen:
            return
        self._seen.add(step.identity)
        function = self._function(step)
        try:
            function.verdict = _verdict(step.unwatched(), args, kwargs)
        except VerificationError as error:
            function.verdict, self.disagreed = f"DISAGREES with jax.jit: {error}", True
            function.is_interesting = True
            raise
        except Exception as error:  # if it is the script's fault, the call will show it
            function.verdict = f"Not verified: {text.first_line(error)}"

    def after_call(self, step: Watched, args: Any, kwargs: Any, traces: list[Outcome]) -> None:
        function = self._function(step)
        function.recompilations = step.recompilations or function.recompilations
        if not traces:
            return
        try:
            self._record(function, traces[0], step, args, kwargs)
        except Exception as error:  # a report is not worth the script's run
            function.fault = f"No full report: {text.first_line(error)}"

    def after_error(self, step: Watched, error: Exception) -> None:
        function = self._function(step)
        if not (function.reports or function.verdict):
            function.fault = f"It raised before it was compiled. {text.first_line(error)}"

    def finish(self) -> None:
        self._profiler.finish()
        wanted = {"verified": self._wishes.verifies, "profiled": self._wishes.profiles}
        missed = " or ".join(name for name, is_wanted in wanted.items() if is_wanted)
        for function in self._functions.values():
            if missed and function.reports and not function.ran_alone:
                function.verdict = f"Not {missed}: it ran only inside a pmap or the like."

    def _profile(self, step: Watched, args: Any, kwargs: Any) -> None:
        function = self._function(step)
        try:
            found = profile(step.unwatched(), *args, **kwargs)
        except Exception as error:  # if it is the script's fault, the call will show it
            function.times = [f"{function.name} is not profiled: {text.first_line(error)}"]
            return
        function.seconds, function.times = found.seconds, str(found).splitlines()
        if self._wishes.draws:
            function.timed_section = page.section(found.report, found)

    def _record(
        self, function: _Function, outcome: Outcome, step: Watched, args: Any, kwargs: Any
    ) -> None:
        function.objects += outcome.plan.target.outermost and not step.recompilations
        decided = (outcome.plan.target.outermost, *outcome.plan.decisions)
        if decided in function.reports or len(function.reports) == _MOST_REPORTS:
            return
        report = report_on(outcome, step.unwatched(), args, kwargs)
        report = replace(report, recompilations=(), would_recompile=None)
        function.is_interesting |= not text.is_empty(report) or bool(report.faults)
        function.reports[decided] = list(text.lines(report, self._wishes.all_declines))
        if self._wishes.draws and (function.origin or function.is_interesting):
            function.sections.append(page.section(report))

    def lines(self) -> Iterator[str]:
        shown = self._shown()
        if not shown:
            yield "tracer: the script called no function of its own that jax.jit had compiled."
        for function in shown:
            for first, *rest in function.reports.values() or [[function.name]]:
                yield from ("", f"tracer: {first}", *rest)
            yield from function.remarks()
        for function in sorted(shown, key=lambda each: each.seconds):
            if function.times:
                yield from ("", f"tracer: {function.times[0]}", *function.times[1:])

    def html(self, title: str) -> str:
        contents: list[Content] = []
        for function in sorted(self._shown(), key=lambda x: (-x.seconds, not x.is_interesting)):
            remarks = [tag("p", f"{function.name}: {each}") for each in function.remarks()]
            timed = function.timed_section
            contents += [[timed, function.sections[1:]] if timed else function.sections, remarks]
        return page.document(title, contents or [tag("p", self.lines())])

    def _shown(self) -> list[_Function]:
        """Libraries compile helpers of their own, which are noise unless a rule matched."""
        functions = self._functions.values()
        told = (x for x in functions if x.reports or x.verdict or x.fault or x.times)
        return [x for x in told if x.origin or x.is_interesting or x.seconds]

    def _function(self, step: Watched) -> _Function:
        key = function_name(step.fn), step.origin
        return self._functions.setdefault(key, _Function(*key))


def _verdict(step: Compiled, args: Any, kwargs: Any) -> str:
    """Verifying runs the function again, which the script must not notice."""
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((args, kwargs))):
        return "Not verified: it was compiled ahead of time, for shapes without values."
    graph = capture(step, *args, **kwargs)
    silent = without_debug_calls(graph)
    nodes = (node for each in silent.walk() for node in each.nodes if not node.involves_refs)
    if any(not compat.is_collective_effect(each) for node in nodes for each in node.effects):
        return "Not verified: running it again would repeat its side effects."
    verify(replaying(step, graph, silent), *args, **kwargs)
    return "Verified: its first call agrees with jax.jit."
