"""Ten steps of a lid-driven cavity by finite differences on 128 by 128 points, in JAX alone.

Each step moves the velocity, then takes out its divergence with a pressure that conjugate gradients
find.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from benchmarks.case import Case, function_case

POINTS, STEPS = 128, 10
SPACING, TIME_STEP, VISCOSITY = 1 / POINTS, 1e-4, 0.1
INTERIOR = (slice(1, -1), slice(1, -1))


class Flow(NamedTuple):
    u: Array
    v: Array
    pressure: Array  # at the interior points


def d_dx(field: Array) -> Array:
    return (field[1:-1, 2:] - field[1:-1, :-2]) / (2 * SPACING)


def d_dy(field: Array) -> Array:
    return (field[2:, 1:-1] - field[:-2, 1:-1]) / (2 * SPACING)


def laplacian(field: Array) -> Array:
    neighbours = field[1:-1, 2:] + field[1:-1, :-2] + field[2:, 1:-1] + field[:-2, 1:-1]
    return (neighbours - 4 * field[INTERIOR]) / SPACING**2


def transported(field: Array, flow: Flow) -> Array:
    diffusion = VISCOSITY * laplacian(field)
    change = diffusion - flow.u[INTERIOR] * d_dx(field) - flow.v[INTERIOR] * d_dy(field)
    return field.at[INTERIOR].add(TIME_STEP * change)


def poisson_operator(pressure: Array) -> Array:
    return -laplacian(jnp.pad(pressure, 1))


def step(flow: Flow, _: None) -> tuple[Flow, None]:
    u = transported(flow.u, flow).at[-1].set(1.0)
    v = transported(flow.v, flow)
    divergence = d_dx(u) + d_dy(v)
    pressure, _ = cg(poisson_operator, -divergence / TIME_STEP, x0=flow.pressure, maxiter=50)
    padded = jnp.pad(pressure, 1)
    u = u.at[INTERIOR].add(-TIME_STEP * d_dx(padded))
    v = v.at[INTERIOR].add(-TIME_STEP * d_dy(padded))
    return Flow(u, v, pressure), None


def simulate(flow: Flow) -> Flow:
    return jax.lax.scan(step, flow, length=STEPS)[0]


def build() -> Case:
    still = jnp.zeros((POINTS, POINTS))
    return function_case(simulate, Flow(still.at[-1].set(1.0), still, still[INTERIOR]))
