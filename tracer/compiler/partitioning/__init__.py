"""Brings the `sharding` package to bear on a graph."""

from tracer.compiler.partitioning.sites import NAME, PlannedSite, partition

__all__ = ["NAME", "PlannedSite", "partition"]
