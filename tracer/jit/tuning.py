"""`autotune=True`: settles the doubtful choices by timing them, and remembers the outcome."""

import hashlib
import json
import math
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import jax
from jax.extend import backend

from tracer.compiler.options import Options
from tracer.compiler.pipeline import Pipeline
from tracer.compiler.planning import plan
from tracer.ir import compat
from tracer.ir.cleanup import without_debug_calls
from tracer.ir.graph import Graph
from tracer.ir.jaxprs import as_function
from tracer.ir.printer import format_graph
from tracer.jit.caching import cache_directory
from tracer.jit.files import write_atomically
from tracer.rewrites.driver import Decision
from tracer.rewrites.target import Target
from tracer.rules import RULES
from tracer.rules.stability.stabilisers import STABILISERS

_FORMAT = 1
_LEAST_GAIN = 1.05  # to overturn the cost model, a choice must beat the noise
_TURNS, _TURN_SECONDS = 5, 0.02
# A stabiliser is there for the result, not for speed.
_TUNED = frozenset(rule.name for rule in RULES if rule not in STABILISERS)

_ONE_AT_A_TIME = threading.RLock()  # two searches would disturb each other's timings
_UNWRITTEN: dict[Path, str] = {}  # the entries that the disk refused


def tuned(
    graph: Graph, target: Target, options: Options, operands: Sequence[Any] | None
) -> Options:
    """`options`, with what was timed before, or is timed now if there are `operands` to run on."""
    if not options.autotune or obstacle(graph, target):
        return options
    path = cache_directory() / "tuning" / f"{_fingerprint(graph, target, options)}.json"
    if (known := _read(path, options)) or operands is None:
        return known or options
    with _ONE_AT_A_TIME, jax.core.eval_context():
        if known := _read(path, options):  # another thread was first
            return known
        best = _search(without_debug_calls(graph), target, options, operands)
        _write(path, best)
    return best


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


def _search(graph: Graph, target: Target, options: Options, operands: Sequence[Any]) -> Options:
    """Try each doubtful rule, then doing without each rule, and keep what is faster."""
    tried = set()
    fastest: Callable[[], float] | None

    def trial(options: Options) -> tuple[list[Decision], Callable[[], float] | None]:
        """No timer if the same rules fire as in an earlier trial."""
        pipeline = Pipeline(options)
        planned = plan(graph, target, pipeline)
        decisions = [each for each in pipeline.decisions if each.rule in _TUNED]
        firings = tuple(each for each in decisions if each.reason is None)
        is_new = firings not in tried
        tried.add(firings)
        return decisions, _timer(planned, target, operands) if is_new else None

    def consider(other: Options) -> None:
        nonlocal options, fastest
        timer = trial(other)[1]
        if timer and fastest and _beats(timer, fastest):
            options, fastest = other, timer

    decisions, fastest = trial(options)
    for name in sorted({each.rule for each in decisions if each.doubtful}):
        consider(replace(options, bold=options.bold | {name}))
    for name in sorted({each.rule for each in decisions if each.reason is None}):
        consider(replace(options, slower=options.slower | {name}, bold=options.bold - {name}))
    consider(replace(options, slower=_TUNED, bold=frozenset()))  # the untouched program
    return options


def _timer(graph: Graph, target: Target, operands: Sequence[Any]) -> Callable[[], float]:
    """Times one run of `graph`. It is given copies of the arguments that the user donates."""
    donated = [at for at, gone in enumerate(target.donated) if gone]
    settings = compat.IN_PLACE_OPTIONS if donated and target.platform == "cpu" else {}
    run = jax.jit(as_function(graph), donate_argnums=donated, compiler_options=dict(settings))
    placed: list[Any] = [x if isinstance(x, jax.Ref) else jax.device_put(x) for x in operands]

    def seconds() -> float:
        given = jax.block_until_ready(
            [x.copy() if at in donated else x for at, x in enumerate(placed)]
        )
        start = time.perf_counter()
        jax.block_until_ready(run(*given))
        return time.perf_counter() - start

    return seconds


def _beats(challenger: Callable[[], float], holder: Callable[[], float]) -> bool:
    times: dict[Callable[[], float], list[float]] = {challenger: [], holder: []}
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
    rules = (sorted(_TUNED - options.disabled), [rule.name for rule in options.extra])
    facts = (_FORMAT, machine, rules, target.numerics, target.donated, program)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _read(path: Path, options: Options) -> Options | None:
    """A missing or damaged entry is a miss."""
    try:
        entry = json.loads(_UNWRITTEN.get(path) or path.read_bytes())
        bold, slower = frozenset(entry["bold"]), frozenset(entry["slower"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return replace(options, bold=bold, slower=slower) if bold | slower <= _TUNED else None


def _write(path: Path, options: Options) -> None:
    """Atomic, because processes may share the directory. Failing that, this process remembers."""
    text = _UNWRITTEN[path] = json.dumps(
        {"bold": sorted(options.bold), "slower": sorted(options.slower)}
    )
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())
        del _UNWRITTEN[path]
