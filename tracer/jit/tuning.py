"""`autotune=True`: settles the doubtful choices by timing them, and remembers the outcome."""

import hashlib
import json
import math
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jax
from jax.extend import backend

from tracer.compiler.options import Options
from tracer.compiler.pipeline import skipped
from tracer.compiler.planning import Plan, plan
from tracer.ir import compat
from tracer.ir.cleanup import without_debug_calls
from tracer.ir.graph import Graph
from tracer.ir.jaxprs import as_function
from tracer.ir.printer import format_graph
from tracer.jit.caching import cache_directory, read_entry, write_entry
from tracer.rewrites.policy import Decision
from tracer.rewrites.target import Target
from tracer.rules import PREPARATIONS
from tracer.rules.stability import STABILISERS

_FORMAT = 2
_LEAST_GAIN = 1.05  # to overturn the cost model, a choice must beat the noise
_TURNS, _TURN_SECONDS = 5, 0.02

Timer = Callable[[], float]
_ONE_AT_A_TIME = threading.RLock()  # two searches would disturb each other's timings
_UNWRITTEN: dict[Path, str] = {}  # the entries that the disk refused


def tuned_plan(
    graph: Graph,
    target: Target,
    options: Options,
    operands: Sequence[Any] | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Plan:
    """The plan, with what was timed before, or is timed now if there are `operands` to run on."""
    try:
        options = _tuned(graph, target, options, operands, compiler_options or {})
    except Exception as error:
        untuned = plan(graph, target, options)
        return replace(untuned, faults=(skipped("autotuning", error), *untuned.faults))
    return plan(graph, target, options)


def _tuned(
    graph: Graph,
    target: Target,
    options: Options,
    operands: Sequence[Any] | None,
    compiler_options: Mapping[str, Any],
) -> Options:
    if not options.autotune or obstacle(graph, target):
        return options
    path = cache_directory() / "tuning" / f"{_fingerprint(graph, target, options)}.json"
    if (known := _read(path, options)) or operands is None:
        return known or options
    with _ONE_AT_A_TIME, jax.core.eval_context():
        if known := _read(path, options):  # another thread was first
            return known
        time_plan = partial(_timer, operands=operands, compiler_options=compiler_options)
        best = _search(without_debug_calls(graph), target, options, time_plan)
        _write(path, best)
    return replace(best, is_tuned=True)


def obstacle(graph: Graph, target: Target) -> str | None:
    """Why the graph cannot be timed."""
    if not target.outermost:
        return "an outer transformation hides the arguments"
    if target.platform not in backend.backends():
        return f"this machine has no {target.platform} device"
    if target.partitioned or jax.process_count() > 1:
        return "the program is split among devices"
    nodes = (node for each in without_debug_calls(graph).walk() for node in each.nodes)
    if any(not node.pure or "callback" in node.op for node in nodes):
        return "timing would repeat its side effects"
    return None


def _search(
    graph: Graph, target: Target, options: Options, time_plan: Callable[[Plan], Timer]
) -> Options:
    """Try each doubtful rule, then doing without each rule, and keep what is faster."""
    first = plan(graph, target, options)
    tried, fastest = {_firings(first)}, time_plan(first)

    def consider(other: Options) -> None:
        nonlocal options, fastest
        planned = plan(graph, target, other)
        if _firings(planned) not in tried:
            tried.add(_firings(planned))
            if _beats(timer := time_plan(planned), fastest):
                options, fastest = other, timer

    essential = (*STABILISERS, *PREPARATIONS)  # they are there for the result, not for speed
    optional = frozenset(rule.name for rule in options.rules if rule not in essential)
    for name in sorted({each.rule for each in first.decisions if each.doubtful}):
        consider(replace(options, forced=options.forced | {name}))
    for name in sorted(optional.intersection(each.rule for each in _firings(first))):
        consider(replace(options, slower=options.slower | {name}, forced=options.forced - {name}))
    consider(replace(options, slower=optional, forced=frozenset()))  # the untouched program
    return options


def _firings(planned: Plan) -> tuple[Decision, ...]:
    return tuple(each for each in planned.decisions if each.reason is None)


def _timer(planned: Plan, operands: Sequence[Any], compiler_options: Mapping[str, Any]) -> Timer:
    """Times one run of a plan. It is given copies of the arguments that the user donates."""
    donated = [at for at, gone in enumerate(planned.target.donated) if gone]
    settings = {**planned.xla_options, **compiler_options}
    run = compat.jit(as_function(planned.graph), donate_argnums=donated, compiler_options=settings)
    placed: list[Any] = [x if isinstance(x, jax.Ref) else jax.device_put(x) for x in operands]

    def seconds() -> float:
        given = jax.block_until_ready(
            [x.copy() if at in donated else x for at, x in enumerate(placed)]
        )
        start = time.perf_counter()
        jax.block_until_ready(run(*given))
        return time.perf_counter() - start

    return seconds


def _beats(challenger: Timer, holder: Timer) -> bool:
    times: dict[Timer, list[float]] = {challenger: [], holder: []}
    for timer in times:
        timer()  # compiles
    for _ in range(_TURNS):
        for timer, taken in times.items():
            # The first run of a turn pays for freeing the other side's memory.
            taken += [timer() for _ in range(min(100, math.ceil(_TURN_SECONDS / timer())))]
    return _LEAST_GAIN * median(times[challenger]) < median(times[holder])


def _fingerprint(graph: Graph, target: Target, options: Options) -> str:
    program = re.sub(r"  # .*", "", format_graph(graph))  # moving a line changes no timing
    device = jax.devices(target.platform)[0].device_kind
    machine = (platform.node(), platform.machine(), os.cpu_count(), device, jax.__version__)
    rules = [rule.name for rule in options.rules if rule.name not in options.disabled]
    facts = (_FORMAT, machine, rules, target.numerics, target.donated, program)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _read(path: Path, options: Options) -> Options | None:
    """A missing or damaged entry is a miss."""
    try:
        entry = json.loads(_UNWRITTEN.get(path) or read_entry(path))
        forced, slower = frozenset(entry["forced"]), frozenset(entry["slower"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    known = {rule.name for rule in options.rules}
    tuned = replace(options, forced=forced, slower=slower, is_tuned=True)
    return tuned if forced | slower <= known else None


def _write(path: Path, options: Options) -> None:
    """Atomic, because processes may share the directory. Failing that, this process remembers."""
    text = _UNWRITTEN[path] = json.dumps(
        {"forced": sorted(options.forced), "slower": sorted(options.slower)}
    )
    with suppress(OSError):
        if write_entry(path, text.encode()):
            del _UNWRITTEN[path]
