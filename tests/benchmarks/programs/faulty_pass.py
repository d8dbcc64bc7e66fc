"""Compiling it gives the warning of a pass that was skipped."""

import warnings

import jax.numpy as jnp

import tracer
from benchmarks.case import function_case


def double(x):
    warnings.warn("a pass was skipped", tracer.PassSkippedWarning, stacklevel=1)
    return 2 * x


def build():
    return function_case(double, jnp.ones(4))
