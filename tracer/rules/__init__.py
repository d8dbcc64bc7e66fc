"""The rewrite engine, and the rules that ship with it."""

from tracer.rewrites.driver import AnyRule
from tracer.rules.cpu.gradients import average_pool_gradient, flatten_weight_gradient
from tracer.rules.cpu.short_axes import unroll_short_product, unroll_short_sum
from tracer.rules.linalg.gathers import gather_first, sampled_product
from tracer.rules.linalg.matrices import low_rank_update, solve_for_inverse
from tracer.rules.linalg.reordering import reorder_products
from tracer.rules.linalg.slices import slice_first
from tracer.rules.loops.rerolling import reroll_loop
from tracer.rules.loops.scans import hoist_from_scan, sink_from_scan
from tracer.rules.lowerings import LOWERINGS
from tracer.rules.nn.chunked_head import chunk_head
from tracer.rules.nn.cross_entropy import pick_class, sum_of_scatter
from tracer.rules.nn.normalisation import softmax_gradient, variance_gradient
from tracer.rules.nn.one_hot import one_hot_product
from tracer.rules.sorting import top_of_sort
from tracer.rules.sparse.optimisers import sparse_optimiser
from tracer.rules.sparse.updates import sparse_update
from tracer.rules.splits.hoisting import cancel_split, hoist_over_concatenate, hoist_over_split
from tracer.rules.stability.stabilisers import STABILISERS

BUILT_IN: tuple[AnyRule, ...] = (
    # These see a whole graph, each in turn, before the rest see it an operation at a time.
    hoist_over_split,
    reroll_loop,
    sparse_optimiser,
    chunk_head,
    #
    cancel_split,
    hoist_over_concatenate,
    sparse_update,
    one_hot_product,
    reorder_products,
    slice_first,
    gather_first,
    sampled_product,
    low_rank_update,
    solve_for_inverse,
    top_of_sort,
    hoist_from_scan,
    sink_from_scan,
    softmax_gradient,
    variance_gradient,
    pick_class,
    sum_of_scatter,
    *STABILISERS,
)

# These hide the patterns of the others, so they come last, once the program is partitioned.
LAST: tuple[AnyRule, ...] = (
    flatten_weight_gradient,
    unroll_short_product,
    unroll_short_sum,
    average_pool_gradient,
    *LOWERINGS,
)

RULES = BUILT_IN + LAST

__all__ = ["BUILT_IN", "LAST", "LOWERINGS", "RULES"]
