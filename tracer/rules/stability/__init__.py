"""Forms of log and exp that overflow or underflow needlessly, and equal forms that do not."""

from tracer.rules.stability.sigmoids import (
    log_add_exp,
    log_of_sigmoid,
    log_one_plus_exp,
    sigmoid_by_hand,
    sigmoid_by_reciprocal,
)
from tracer.rules.stability.softmaxes import log_of_softmax, log_sum_exp, softmax_by_hand

STABILISERS = (
    log_one_plus_exp,
    log_of_sigmoid,
    sigmoid_by_hand,
    sigmoid_by_reciprocal,
    softmax_by_hand,
    log_of_softmax,
    log_sum_exp,
    log_add_exp,
)

__all__ = ["STABILISERS"]
