"""Random programs give jax.jit's values and derivatives. `make fuzz` runs 20,000 of them."""

import math
import os
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracer
from tests.fuzz.programs import FAMILIES, Program, training
from tests.support import EFFORT, fired
from tracer.rewrites.machines import CPU, MACHINES
from tracer.rules.stability.stabilisers import STABILISERS

PER_FAMILY = math.ceil(int(os.environ.get("PROGRAMS", 10 * len(FAMILIES) * EFFORT)) / len(FAMILIES))
BATCH = 100  # programs in one test, so that a long run spreads over the cores


def fire_at_any_size(patch):
    names = "least_gain least_loop_nodes least_nodes_to_stack least_thin_nodes_to_stack least_scan_weights least_table_elements least_rows_per_id least_class_elements least_classes least_logits least_unrolled_terms least_signal_per_tap least_sorted_elements least_fused_elements".split()
    patch.setitem(
        MACHINES,
        "cpu",
        replace(
            CPU,
            least_saving=-math.inf,
            most_kept_of_sort=1,
            least_cumsum_length=1,
            least_cumsum_elements=1,
            tokens_per_chunk=4,
            least_weights_per_stacked=1e-9,
            **dict.fromkeys(names, 0),
        ),
    )


def with_gradient(program):
    """The program's results, and the gradients of a weighted sum of the first."""

    def total(floats, args):
        results = program(*(floats.get(at, each) for at, each in enumerate(args)))
        weights = jnp.arange(results[0].size).reshape(results[0].shape) % 3
        return (jnp.real(results[0]).astype(np.float32) * weights).sum()

    def gradients(*args):
        floats = {at: x for at, x in enumerate(args) if x.dtype == np.float32}
        return program(*args), jax.grad(total)(floats, args)

    return gradients


def assert_agree(actual, expected, tolerance, may_heal):
    """`may_heal`: a NaN or Inf of `expected` may differ, as where zero multiplied an unused one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        ours, theirs = (np.asarray(each).astype(np.complex128) for each in (ours, theirs))
        finite = np.isfinite(theirs)
        ours, theirs = (np.where(finite | (not may_heal), each, 0) for each in (ours, theirs))
        scale = np.abs(theirs[finite]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def check(family, seed):
    """The rules that fired."""
    program = Program(family, seed)
    fn = with_gradient(program) if seed % 5 == 3 else program
    numerics = "strict" if seed % 10 == 9 else "relaxed"
    donated = range(len(program.args)) if family is training.optimisers else ()
    compiled = tracer.compile(fn, numerics=numerics, donate_argnums=donated)
    if rules := fired(compiled, *program.args):
        is_relaxed = numerics == "relaxed"
        may_heal = is_relaxed and not HEALING.isdisjoint(rules)
        results = (each(*program.args) for each in (compiled, jax.jit(fn)))
        assert_agree(*results, FAMILIES[family][1] * is_relaxed, may_heal)
    return set(rules)


# These skip products with zero, or add up infinities in another order.
HEALING = {
    *("reorder_products", "one_hot_product", "low_rank_update", "solve_for_inverse", "pick_class"),
    *("sparse_update", "sparse_optimiser", "softmax_gradient", "variance_gradient"),
    "short_convolution",
    *(rule.name for rule in STABILISERS),
}


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("first", range(0, PER_FAMILY, BATCH))
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_programs(family, first, monkeypatch, record_property):
    fire_at_any_size(monkeypatch)
    cases, firings = range(first, min(first + BATCH, PER_FAMILY)), Counter()
    for seed in cases:
        try:
            firings.update(check(family, seed))
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    if len(cases) == BATCH:
        jax.clear_caches()
    record_property("firings", {"(programs)": len(cases), **firings})
    assert all(firings[rule] >= 0.05 * len(cases) for rule in FAMILIES[family][0]), firings
