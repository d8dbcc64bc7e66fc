"""Each side traces another function, which stands in for a wrong rewrite."""

import itertools

import jax.numpy as jnp

from benchmarks.case import function_case


def build():
    factors = itertools.count(1)
    return function_case(lambda x: {"scaled": x * next(factors)}, jnp.ones(4))
