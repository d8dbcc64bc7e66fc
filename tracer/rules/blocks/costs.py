"""What a group costs under XLA, and as one kernel."""

from collections import Counter
from collections.abc import Sequence

from tracer.ir import ops
from tracer.ir.graph import Node
from tracer.rewrites.costs import Gain, Work
from tracer.rewrites.machines import Machine
from tracer.rules.blocks.cuts import ON_BITS, POSITIONS, VIEWS
from tracer.rules.blocks.groups import Group, bytes_of

_QUICK = ops.SINGLE_INSTRUCTIONS | ON_BITS | {"div", "sqrt", "concatenate", "pad", "is_finite"}
# XLA's library for reductions works these out on the way. Any other term is stored first.
_FUSED_INTO_SUMS = ops.SUMS | {"mul", "div", "neg", "abs", "square", "exp", "broadcast_in_dim"}

# Along long rows it takes these too, and the products on either side, a few rows at a time.
FUSED_ALONG_ROWS = (
    _FUSED_INTO_SUMS
    | VIEWS
    | {"max", "min", "sqrt", "rsqrt", "log", "tanh", "logistic", "integer_pow"}
    | {"reduce_sum", "reduce_max", "reduce_min", "dot_general"}
)


def is_blocked_by_xla(group: Group, machine: Machine) -> bool:
    """Whether XLA stores no more than we would: for a softmax of long rows, or a product's sums."""
    reductions = [node for node in group.cuts if node.op in ops.REDUCTIONS]
    terms = max((node.inputs[0].size for node in reductions), default=0)
    large = [x for x in group.cuts if any(v.size >= terms for v in (*x.inputs, *x.outputs))]
    is_normalisation = any(node.outputs[0].size >= terms for node in group.results)
    if any(node.op in ("random_bits", "rem") for node in large):
        return False
    if any(_meets_a_transposed_array(node, group) for node in large):
        return False
    if is_normalisation and len(group.results) > 1:
        return False
    is_fused = all(node.op in FUSED_ALONG_ROWS for node in large)
    if not (is_normalisation or group.reads_a_product) and _shares_terms(large, terms):
        return False
    are_rows_long = all(
        _is_along_rows(node) and not _is_short(node, machine)
        for node in large
        if node.op in ops.REDUCTIONS
    )
    return (is_fused and group.reads_a_product) or (
        are_rows_long and (is_fused or is_normalisation)
    )


def _shares_terms(nodes: Sequence[Node], terms: int) -> bool:
    """Whether several read one large array that is computed, which XLA then stores."""
    reads = Counter(value for node in nodes for value in set(node.inputs))
    computed = (node.outputs[0] for node in nodes if node.op not in VIEWS)
    return any(value.size >= terms and reads[value] > 1 for value in computed)


def gain_of(group: Group, machine: Machine) -> Gain:
    boundary = [value for value, _ in group.operands] + [x.outputs[0] for x in group.results]
    moved = bytes_of(boundary) / 4
    common = sum(_arithmetic(node, machine) for node in group.cuts)
    in_xla, natively = moved + common, moved + common + machine.library_call
    reductions = [node for node in group.cuts if node.op in ops.REDUCTIONS]
    in_xla -= max((node.inputs[0].size for node in reductions), default=0)  # counted in `moved`
    # A result that depends on a reduction takes another pass.
    in_xla += sum(x.outputs[0].size for x in group.results if reductions)
    reads = Counter(value for node in group.cuts for value in set(node.inputs))
    computed = {node.outputs[0] for node in group.cuts if node.op not in VIEWS}
    stored = {node.outputs[0] for node in group.results}
    for node in group.cuts:
        (result,) = node.outputs
        if node.op == "random_bits":
            in_xla += result.size * machine.random_element
            natively += result.size * machine.native_random_element
        elif _meets_a_transposed_array(node, group):
            in_xla += result.size * machine.crossed_element
            natively += result.size
        elif node.op == "rem" and result.is_inexact:
            in_xla += result.size * machine.library_element
        elif node.op in ops.REDUCTIONS and (terms := node.inputs[0]).size > result.size:
            each = _term_in_xla(node, terms in computed and terms not in stored, machine)
            # XLA has no library for integers, and works a few of them out in one loop.
            is_one_loop = _is_short(node, machine) and not terms.is_inexact
            in_xla += 0 if is_one_loop else terms.size * (each + 2 * (terms in stored))
            in_xla += machine.reduction_start * (terms.size >= machine.least_fused_elements)
            natively += terms.size * _native_term(node, group, machine)
        is_fused = node.op in _FUSED_INTO_SUMS | VIEWS | ops.REDUCTIONS
        is_shared = reads[result] > 1 and node.op not in VIEWS
        follows_stored = any(x in stored and x.size >= result.size for x in node.inputs)
        if not is_fused or is_shared or follows_stored:
            stored.add(result)
    return Gain(Work(elements=in_xla), Work(elements=natively))


def _meets_a_transposed_array(node: Node, group: Group) -> bool:
    """Whether one operand runs along memory and another across it."""
    large = [value for value in node.inputs if value.size == node.outputs[0].size]
    if node.op not in ops.ELEMENTWISE or len(set(large)) < 2:
        return False
    turned = {x.outputs[0] for x in group.cuts if x.op == "transpose" and _moves_last_axis(x)}
    return 0 < len(turned.intersection(large)) < len(set(large))


def _moves_last_axis(transposition: Node) -> bool:
    (source,), (result,) = transposition.inputs, transposition.outputs
    is_moved = transposition.params["permutation"][-1] != len(source.shape) - 1
    return is_moved and min(source.shape[-1], result.shape[-1]) >= 16


def _arithmetic(node: Node, machine: Machine) -> float:
    if node.op in VIEWS or node.op in ops.REDUCTIONS:
        return 0
    each = machine.quick_operation if node.op in _QUICK else machine.slow_operation
    return node.outputs[0].size * each


def _is_short(reduction: Node, machine: Machine) -> bool:
    return reduction.inputs[0].size <= machine.longest_short_reduction * reduction.outputs[0].size


def _is_along_rows(reduction: Node) -> bool:
    shape = reduction.inputs[0].shape
    return all(length == 1 for length in shape[max(reduction.params["axes"]) + 1 :])


def _term_in_xla(reduction: Node, is_fused: bool, machine: Machine) -> float:
    if reduction.op in POSITIONS:
        length = reduction.inputs[0].size // reduction.outputs[0].size
        is_slow = _is_along_rows(reduction) and length >= machine.least_scalar_argmax
        return machine.scalar_argmax_term if is_slow else 1
    if not _is_short(reduction, machine):
        return machine.fused_column_term if is_fused and not _is_along_rows(reduction) else 1
    if _is_along_rows(reduction):
        return machine.short_row_term if reduction.op == "reduce_sum" or is_fused else 1
    return machine.short_column_term


def _native_term(reduction: Node, group: Group, machine: Machine) -> float:
    if reduction.op in POSITIONS:
        return 2 * machine.slow_operation
    if reduction.op == "reduce_sum":
        return machine.quick_operation
    # Short rows that are only computed can lie across the lanes, but stored ones must be turned.
    is_stored = any(value.size >= reduction.inputs[0].size for value, _ in group.operands)
    return 2 if is_stored and _is_short(reduction, machine) and _is_along_rows(reduction) else 0.5
