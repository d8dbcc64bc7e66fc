"""Lays devices out as a mesh, also where they lie on several hosts or slices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh


def new_mesh(
    sizes: Sequence[int], names: Sequence[str], types: Sequence[AxisType], devices: Sequence[Any]
) -> Mesh:
    """The first axes cross the slow network between slices, as far as their sizes allow.

    To JAX, each host of GPUs is a slice.
    """
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return jax.make_mesh(tuple(sizes), tuple(names), tuple(types), devices=devices)
    between: list[int] = []
    for size in sizes:
        between.append(math.gcd(size, slices // math.prod(between)))
    if math.prod(between) != slices:
        raise ValueError(f"A mesh of {len(devices)} devices does not divide among {slices} hosts.")
    within = [size // across for size, across in zip(sizes, between, strict=True)]
    grid = mesh_utils.create_hybrid_device_mesh(
        within, between, devices, allow_split_physical_axes=True
    )
    return Mesh(grid, tuple(names), tuple(types))
