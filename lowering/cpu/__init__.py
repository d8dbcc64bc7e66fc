"""Lowerings for XLA:CPU. Importing a module registers its lowerings."""

from lowering.cpu import cumulative, pooling

__all__ = ["cumulative", "pooling"]
