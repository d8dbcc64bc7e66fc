"""Seeded programs that lean towards a rule's pattern and its near misses."""

from tests.fuzz.programs import algebra, kernels, large, matrices, stability, structure, training
from tests.fuzz.programs.program import Program

# Each family, with the rules that it must make fire, and how far results may differ by rounding.
FAMILIES = {
    algebra.products: (["reorder_products"], 1e-6),  # squares outgrow a float's whole numbers
    algebra.slices: (["slice_first"], 0),
    algebra.gathers: (["gather_first"], 0),
    algebra.entries: (["sampled_product"], 0),
    algebra.sorts: (["top_of_sort"], 0),
    algebra.one_hots: (["one_hot_product"], 0),
    algebra.low_ranks: (["low_rank_update"], 0),
    algebra.inverses: (["solve_for_inverse"], 1e-5),
    structure.splits: (["hoist_over_split"], 0),
    structure.joins: (["hoist_over_concatenate"], 0),
    structure.round_trips: (["cancel_split"], 0),
    structure.unrolled_loops: (["reroll_loop"], 1e-5),
    structure.scans: (["hoist_from_scan", "sink_from_scan"], 1e-5),
    training.optimisers: (["sparse_optimiser"], 1e-4),
    training.softmaxes: (["softmax_gradient"], 1e-5),
    training.variances: (["variance_gradient"], 1e-5),
    training.losses: (["pick_class", "sum_of_scatter"], 1e-5),
    training.heads: (["chunk_head"], 1e-5),
    kernels.short_sums: (["unroll_short_sum"], 0),
    kernels.short_products: (["unroll_short_product"], 0),
    kernels.weight_gradients: (["flatten_weight_gradient"], 0),
    kernels.pools: (["average_pool_gradient"], 0),
    kernels.filters: (["short_convolution"], 0),
    kernels.running_sums: (["compensated_cumsum"], 0),
    stability.sigmoids: (["log_one_plus_exp", "sigmoid_by_hand"], 2e-6),
    stability.sums_of_exponentials: (["log_sum_exp"], 1e-5),
    stability.masked_products: (["slice_first"], 0),
    matrices.shared_weights: (["shared_operand"], 0),
    matrices.summed_examples: (["sum_over_examples"], 0),
    matrices.kroneckers: (["kronecker_product"], 0),
    matrices.kronecker_systems: (["kronecker_solve"], 1e-5),
    matrices.diagonals: (["diagonal_matrix"], 1e-5),
    large.attentions: (["block_attention"], 1e-4),
    large.convolutions: (["direct_convolution"], 0),
    large.whole_sorts: (["radix_sort"], 0),
    large.bisections: (["binary_search"], 0),
    large.counted_searches: (["count_comparisons"], 0),
    large.cholesky_gradients: (["cholesky_gradient"], 1e-5),
    large.running_totals: (["running_total"], 1e-5),
    large.thin_products: (["thin_product"], 0),
    large.reductions: (["block_fusion"], 1e-4),
}

__all__ = ["FAMILIES", "Program"]
