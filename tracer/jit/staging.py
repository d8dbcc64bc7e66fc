"""The function that `jax.jit` is really given: it captures, plans and replays the user's."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from tracer.compiler.options import Options
from tracer.compiler.pipeline import PassSkippedWarning, Pipeline
from tracer.compiler.planning import plan
from tracer.ir import compat
from tracer.ir.graph import Graph
from tracer.ir.inlining import SEALED
from tracer.ir.sources import function_name
from tracer.ir.tracing import Call, trace_call
from tracer.jit.caching import expect_compilation
from tracer.jit.placement import Spread, held_to
from tracer.jit.recompiling import History
from tracer.jit.tuning import tuned
from tracer.rewrites.target import Placement, Target, depends_on_placement, describe_target
from tracer.rules.sparse.optimisers import sparse_optimiser
from tracer.rules.sparse.updates import sparse_update

# The arguments of `jax.jit` that tracing needs. The others concern only the outermost jit.
_TRACING_OPTIONS = (
    "static_argnums",
    "static_argnames",
    "donate_argnums",
    "donate_argnames",
    "in_shardings",
    "out_shardings",
)


class PlacementNeeded(Exception):
    """The plan depends on where the arguments lie, and the caller has not looked."""


class InPlaceNeeded(Exception):
    """The plan updates in place, and the caller has not set `compat.IN_PLACE_OPTIONS`."""


@dataclass(frozen=True)
class Circumstances:
    """The facts about a call that JAX's trace cache does not tell apart."""

    outermost: bool
    placement: Placement | None = None  # None: not read
    in_place: bool = False  # whether XLA gets `compat.IN_PLACE_OPTIONS`
    spread: Spread | None = None
    may_time: bool = False  # whether it is called by `with_real_arguments`


@dataclass(frozen=True)
class Outcome:
    """What came of one trace of a compiled function."""

    fn: Callable[..., Any]
    options: Options  # as they were given; the pipeline holds them as they were tuned
    captured: Graph
    planned: Graph
    target: Target
    pipeline: Pipeline
    out_tree: PyTreeDef

    @property
    def writes_rows(self) -> bool:
        return self.pipeline.fired(sparse_update) or self.pipeline.fired(sparse_optimiser)


# While this holds a list, each trace adds its outcome.
outcomes: ContextVar[list[Outcome] | None] = ContextVar("outcomes", default=None)
_REAL_ARGUMENTS: ContextVar[Any] = ContextVar("real_arguments")


def with_real_arguments(jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `jitted`, so that the autotuner finds the arrays for which it traces."""
    token = _REAL_ARGUMENTS.set((args, kwargs))
    try:
        return jitted(*args, **kwargs)
    finally:
        _REAL_ARGUMENTS.reset(token)


class Staged:
    """Looks like the user's function to `jax.jit`, and refers to it only weakly.

    JAX keeps traces and executables for as long as the function that it was given lives, and we
    keep that for as long as the user's function lives. A strong reference would keep both forever.
    """

    __slots__ = ("__weakref__", "_circumstances", "_fn", "_history", "_jit_options", "_options")

    def __init__(
        self,
        fn: Callable[..., Any],
        jit_options: Mapping[str, Any],
        options: Options,
        circumstances: Circumstances,
        history: History | None = None,
    ) -> None:
        self._fn, self._history = weakref.ref(fn), history
        self._jit_options, self._options, self._circumstances = jit_options, options, circumstances

    @property
    def __wrapped__(self) -> Any:
        return self._fn()

    @property
    def __name__(self) -> str:
        sealed = not self._circumstances.outermost and self._options != Options()
        return function_name(self.__wrapped__) + (SEALED if sealed else "")

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Under disable_jit, and when it hunts for a NaN, JAX runs the function eagerly.
        if compat.at_top_level() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self.__wrapped__(*args, **kwargs)
        if self._circumstances.outermost:
            expect_compilation(self.__name__, (args, kwargs))
        call, target = self.capture(args, kwargs)
        pipeline = Pipeline(self._options)
        try:
            pipeline.options = tuned(call.graph, target, self._options, self._real_operands(call))
        except Exception as error:
            pipeline.skip("autotuning", error)
        graph = plan(call.graph, target, pipeline)
        could_ask = compat.IN_PLACE_OPTIONS and target.outermost and target.platform == "cpu"
        outcome = Outcome(
            self.__wrapped__, self._options, call.graph, graph, target, pipeline, call.out_tree
        )
        if could_ask and outcome.writes_rows and not self._circumstances.in_place:
            raise InPlaceNeeded
        if (watched := outcomes.get()) is not None:
            watched.append(outcome)
        if self._history and target.outermost:
            self._history.note_trace()
        for fault in pipeline.faults:
            _warn(self.__wrapped__, fault)
        return held_to(call.out_shardings if self._circumstances.spread else (), call.replay(graph))

    def _real_operands(self, call: Call) -> list[Any] | None:
        if not self._circumstances.may_time:
            return None
        leaves = jax.tree.leaves(_REAL_ARGUMENTS.get())
        pairs = zip(call.operands, call.leaves, strict=True)
        return [held if at is None else leaves[at] for held, at in pairs]

    def capture(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Call, Target]:
        given = self._jit_options
        needed = {name: given[name] for name in _TRACING_OPTIONS if name in given}
        outermost, placement = self._circumstances.outermost, self._circumstances.placement
        if spread := self._circumstances.spread:
            call = spread.trace(self.__wrapped__, needed, (tuple(args), dict(kwargs)))
        else:
            call = trace_call(self.__wrapped__, needed, args, kwargs)
        if outermost and placement is None and depends_on_placement(call):
            raise PlacementNeeded
        return call, describe_target(
            call,
            placement or (),
            self._options.numerics,
            outermost=outermost,
            pinned=given.get("device") or given.get("backend"),
            spmd=spread.config if spread else None,
        )


def _warn(fn: Any, fault: str) -> None:
    message = f"tracer, compiling {function_name(fn)}: {fault}"
    warnings.warn(message, PassSkippedWarning, stacklevel=2)
