"""OTT's entropic transport cost between two clouds of 1,000 points, and its gradient."""

import jax
from jax import Array
from ott.geometry.pointcloud import PointCloud
from ott.solvers import linear

from benchmarks.case import Case, function_case

CLOUD = (1000, 3)


def transport_cost(source: Array, target: Array) -> Array:
    return linear.solve(PointCloud(source, target, epsilon=0.05)).reg_ot_cost


def build() -> Case:
    source = jax.random.uniform(jax.random.PRNGKey(0), CLOUD)
    target = 0.3 + jax.random.uniform(jax.random.PRNGKey(1), CLOUD)
    return function_case(jax.value_and_grad(transport_cost), source, target)
