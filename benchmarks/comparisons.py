"""The rows of the benchmark: which program is run in which two ways."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

import tracer
from benchmarks import algebra, dense, embeddings, everyday, kernels, loops, structure, vision  # noqa: F401  (they register programs)
from benchmarks.case import PROGRAMS, Builder, Data, Goal
from benchmarks.flat_losses import FLAT_LOSSES
from benchmarks.measure import Side

_GRADIENT_COST = Goal(speed=1 / 1.03, memory=1 / 1.05)
_TRAINING_STEPS = ("mnist_mlp", "gpt", "cnn")


class Way(NamedTuple):
    compiler: Callable[..., Any]
    our_gradients: bool


def _enzyme_jit(fn: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, after Enzyme-JAX's own rewrites of the StableHLO."""
    from enzyme_ad.jax import enzyme_jax_ir

    return jax.jit(enzyme_jax_ir()(fn), **options)


@dataclass(frozen=True)
class Comparison:
    build: Builder
    base: Way
    ours: Way
    goal: Goal

    def sides(self, with_enzyme: bool) -> list[Side]:
        ways = [self.base, self.ours] + [Way(_enzyme_jit, False)] * with_enzyme
        return [Side(way.compiler, self.build(Data(way.our_gradients))) for way in ways]


def _comparisons() -> Iterator[tuple[str, Comparison]]:
    jit, compiled = Way(jax.jit, False), Way(tracer.compile, False)
    both = Way(tracer.compile, True)
    for name, (build, goal) in PROGRAMS.items():
        yield name, Comparison(build, jit, compiled, goal)
    for name, (build, goal) in PROGRAMS.items():
        if (
            goal.speed
            and goal.speed > 1
            and build.__module__ in (embeddings.__name__, vision.__name__)
        ):
            yield f"{name}/grad", Comparison(build, jit, both, replace(goal, cold_start=None))
    steps = {name: PROGRAMS[name][0] for name in _TRAINING_STEPS} | FLAT_LOSSES
    for name, build in steps.items():
        yield f"{name}/grad_cost", Comparison(build, compiled, both, _GRADIENT_COST)
        yield f"{name}/grad_cost_jit", Comparison(build, jit, Way(jax.jit, True), _GRADIENT_COST)


COMPARISONS = dict(_comparisons())
