"""Whether our result is `jax.jit`'s, as far as the program's own rounding lets anyone tell.

No fixed tolerance suits whole programs: Adam turns the rounding in a zero gradient into a full
step, and a sampler's chain parts from itself after one close decision. So an output that is off by
more than the tolerance is held against how far `jax.jit`'s own output moves when the last bits of
the arguments change. An output that moves a long way cannot be checked, and most must be checked.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_NUDGES = 4
_NUDGE_ULPS = 8
_MARGIN = 4  # how many times further than the nudges rounding may move an output
_MOST_DRIFT = 0.02  # an output that the nudges move further is decided by rounding


class Agreement(NamedTuple):
    error: float  # of the worst output that can be checked
    disagreement: str | None = None
    unchecked_outputs: int = 0


def compare(reference: Callable[..., Any], args: Sequence[Any], actual: Any) -> Agreement:
    expected = reference(*args)
    if _types(actual) != _types(expected):
        return Agreement(np.inf, "the outputs differ in structure, shape or type")
    errors = _distances(expected, actual)
    tolerances = np.array([_tolerance(leaf) for leaf in jax.tree.leaves(expected)])
    if (errors <= tolerances).all():
        return Agreement(float(errors.max()))

    random = np.random.default_rng(0)
    nudged = [_distances(expected, reference(*_nudge(args, random))) for _ in range(_NUDGES)]
    drifts = np.max(nudged, axis=0)
    # Rounding excuses no new NaN or infinity.
    unchecked = (errors > tolerances) & (drifts > _MOST_DRIFT) & np.isfinite(errors)
    count = int(unchecked.sum())
    if count > len(errors) / 2:
        reason = f"rounding decides {count} of {len(errors)} outputs, which leaves too few to check"
        return Agreement(float(errors.max()), reason, count)

    errors[unchecked] = 0
    allowed = tolerances + _MARGIN * np.minimum(drifts, _MOST_DRIFT)
    worst = np.argmax(errors - allowed)
    reason = None
    if errors[worst] > allowed[worst]:
        path = jax.tree_util.keystr(jax.tree.leaves_with_path(expected)[worst][0])
        reason = f"result{path} is off by {errors[worst]:.1e}, not at most {allowed[worst]:.1e}"
    return Agreement(float(errors.max()), reason, count)


def _types(tree: Any) -> list[Any]:
    return [(path, leaf.shape, leaf.dtype) for path, leaf in jax.tree.leaves_with_path(tree)]


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _tolerance(leaf: jax.Array) -> float:
    """Half of a float's digits must agree, and all of anything else."""
    return float(jnp.finfo(leaf.dtype).eps) ** 0.5 if _is_float(leaf) else 0.0


def _nudge(args: Sequence[Any], random: np.random.Generator) -> Any:
    def of_leaf(leaf: Any) -> Any:
        if not _is_float(leaf):
            return leaf
        ulps = random.uniform(-_NUDGE_ULPS, _NUDGE_ULPS, leaf.shape)
        factors = 1 + ulps * float(jnp.finfo(leaf.dtype).eps)
        return (np.asarray(leaf) * factors).astype(leaf.dtype)

    return jax.tree.map(of_leaf, args)


def _distances(expected: Any, actual: Any) -> np.ndarray:
    pairs = zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True)
    return np.array([_distance(_numbers(a), _numbers(b)) for a, b in pairs])


def _distance(expected: np.ndarray, actual: np.ndarray) -> float:
    """Relative, in the Euclidean norm. Infinite unless NaNs and infinities are the same."""
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return np.inf
    expected, actual = expected[finite], actual[finite]
    size = max(np.linalg.norm(expected), np.linalg.norm(actual))
    return float(np.linalg.norm(expected - actual) / size) if size else 0.0


def _numbers(leaf: jax.Array) -> np.ndarray:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf).astype(np.complex128 if jnp.iscomplexobj(leaf) else np.float64)
