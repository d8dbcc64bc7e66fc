"""Measures one row of `python -m benchmarks`: a program that shows a single pattern."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.comparisons import COMPARISONS
from benchmarks.job import Job, Result
from benchmarks.measure import compile_sides, time_sides

MAX_ERROR = 1e-3


def measure_program(name: str, job: Job) -> Result:
    sides = COMPARISONS[name].sides(job.settings["enzyme"])
    compile_sides(name, sides, job)
    error = _relative_error(*[side.caller()() for side in sides[:2]])
    disagreement = None if error <= MAX_ERROR else f"an output is off by {error:.0e}"
    return time_sides(sides, job.seconds, error, disagreement=disagreement)


def _relative_error(expected: Any, actual: Any) -> float:
    """The worst leaf's largest difference, relative to its largest magnitude."""

    def of_leaf(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.abs(a - b).max() / jnp.maximum(jnp.abs(a).max(), 1e-30)

    return float(jnp.stack(jax.tree.leaves(jax.tree.map(of_leaf, expected, actual))).max())
