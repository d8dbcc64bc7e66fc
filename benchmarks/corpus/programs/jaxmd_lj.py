"""Five steps of 1,000 Lennard-Jones particles at constant energy, with JAX MD's neighbour list."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax_md import energy, simulate, space

from benchmarks.case import Case, function_case

PER_SIDE, SPACING, BOX, STEPS = 10, 1.1, 11.0, 5


def jittered_lattice() -> Array:
    side = SPACING * np.arange(PER_SIDE)
    sites = np.stack(np.meshgrid(side, side, side), axis=-1).reshape(-1, 3)
    jitter = np.random.default_rng(0).normal(scale=0.02, size=sites.shape)
    return jnp.asarray(sites + 0.5 + jitter, jnp.float32)


def build() -> Case:
    displacement, shift = space.periodic(BOX)
    neighbour_list, potential = energy.lennard_jones_neighbor_list(displacement, BOX)
    initialise, integrate = simulate.nve(potential, shift, dt=1e-3)

    def step(_: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        particles, neighbours = carry
        neighbours = neighbours.update(particles.position)
        return integrate(particles, neighbor=neighbours), neighbours

    def run(particles: Any, neighbours: Any) -> tuple[Any, Any]:
        return jax.lax.fori_loop(0, STEPS, step, (particles, neighbours))

    positions = jittered_lattice()
    neighbours = neighbour_list.allocate(positions)
    particles = initialise(jax.random.PRNGKey(0), positions, kT=1.0, neighbor=neighbours)
    return function_case(run, particles, neighbours)
