"""A rule fires in it."""

import jax

from benchmarks.case import function_case
from tests.support import normal, pool_gradient


def optimised_pool_gradient(x):
    assert not jax.config.read("jax_disable_most_optimizations"), "timed without optimisations"
    return pool_gradient(x)


def build():
    print("Libraries print things.")
    return function_case(optimised_pool_gradient, normal(64, 64))
