"""Moving matrix products out of a scan, where one large product replaces a small one per step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
from jax import Array, lax

from tracer.ir.cleanup import remove_dead_code
from tracer.ir.graph import Constant, Node, Value, has_fixed_sizes
from tracer.ir.jaxprs import array_of, as_if_at, replay
from tracer.ir.ops import ADDITIONS, ELEMENTWISE, REARRANGEMENTS, Dot, Scan
from tracer.rewrites.costs import Estimate, Limit, Memory, Range, is_irrelevant
from tracer.rewrites.machines import Machine
from tracer.rewrites.rewriter import Arrays, Decline
from tracer.rewrites.rule import CPU_ONLY, node_rule
from tracer.rewrites.site import Site
from tracer.rules.accuracy import MOST_SUMMED

ByValue = dict[Value, Array]

# A sum commutes with these. A broadcast would do too, but would then be summed in full.
_REARRANGE = (REARRANGEMENTS - {"broadcast_in_dim"}) | {"split"}
_CHEAP = ELEMENTWISE | REARRANGEMENTS | {"split", "concatenate", "slice", "pvary"}


def _plain_scan(site: Site) -> Scan | None:
    scan, node = Scan(site.node), site.node
    # Newer JAX may pass operands that the body does not take, and forward them.
    counts = len(scan.body.inputs), len(scan.body.outputs)
    if counts != (len(node.inputs), len(node.outputs)) or not isinstance(scan.length, int):
        return None
    is_short = scan.length == 0 or is_irrelevant([_steps(scan, site.machine)], site.machine)
    return None if is_short else scan


def _steps(scan: Scan, machine: Machine) -> Range:
    return Range("the scan has {} steps", scan.length, least=machine.least_scan_steps)


def _run(
    scan: Scan,
    nodes: Sequence[Node],
    *,
    fixed: ByValue,
    carried: ByValue,
    sliced: ByValue,
    stacked: Sequence[Value],
) -> tuple[ByValue, ByValue]:
    """Scan over those of `nodes` that are needed. Returns the last carries, and the stacks."""
    following = dict(zip(scan.split(scan.body.inputs)[1], scan.body.outputs, strict=False))
    wanted = [*(following[each] for each in carried), *stacked]
    needed = remove_dead_code(scan.body.with_body(nodes, wanted))

    def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        given = dict(zip((*carried, *sliced), (*carry, *xs), strict=True))
        arrays = replay(needed.nodes, fixed | given)
        results = [array_of(value, arrays) for value in wanted]
        return results[: len(carry)], results[len(carry) :]

    options = {name: scan.node.params[name] for name in ("length", "reverse", "unroll")}
    last, stacks = lax.scan(step, list(carried.values()), list(sliced.values()), **options)
    return dict(zip(carried, last, strict=True)), dict(zip(stacked, stacks, strict=True))


def _operands(scan: Scan, arrays: Arrays) -> list[ByValue]:
    """The constants, the first carries and the sequences, by the body's inputs."""
    parts = zip(scan.split(scan.body.inputs), scan.split(scan.node.inputs), strict=True)
    return [dict(zip(inner, arrays.of(outer), strict=True)) for inner, outer in parts]


def _is_plain_product(node: Node) -> bool:
    return node.op == "dot_general" and not Dot(node).batch_rank and has_fixed_sizes(node.inputs)


def _matrix_size(product: Node, machine: Machine) -> Range:
    largest = max(value.size for value in (*product.inputs, *product.outputs))
    return Range("the matrix has {} elements", largest, least=machine.least_scan_weights)


def _worth_moving(
    products: Iterable[Node], sizes: Callable[[Node], Range], machine: Machine
) -> set[Node]:
    """The products that are large enough to move, or else the near misses."""
    near = {each for each in products if not is_irrelevant([sizes(each)], machine)}
    return {each for each in near if sizes(each).miss <= 1} or near


def _is_thin(product: Node, machine: Machine) -> bool:
    """Whether a step spends more on launching and adding up this product than on its terms."""
    is_large = product.outputs[0].size >= machine.least_thin_scan_weights
    return is_large and Dot(product).depth in machine.few_rows


def has_few_rows(product: Node, machine: Machine) -> bool:
    """Whether it is so thin that the gradient of its weights is best summed after the loop."""
    dot = Dot(product)
    return (
        _is_plain_product(product) and min(dot.depth, dot.rows(0), dot.rows(1)) in machine.few_rows
    )


def _stacked_bytes(values: Iterable[Value], scan: Scan) -> int:
    return scan.length * sum(value.size * value.dtype.itemsize for value in set(values))


def _room(kept: int, machine: Machine) -> Memory:
    reason = f"it would keep {kept >> 20} MiB, and may keep {machine.spare_bytes / 2**20:.0f}"
    return Memory(kept, machine.spare_bytes, reason)


def _few_rows(matrix: Value, stacked: Iterable[Value], machine: Machine) -> Limit:
    """A step with few rows spends its time on reading or writing the matrix, not on products."""
    most = matrix.size / machine.least_weights_per_stacked
    rows = sum(value.size for value in stacked)
    return Limit(rows, most, "each step has rows enough to use the matrix well")


class _InputProducts(NamedTuple):
    early: list[Node]  # the cheap operations of the body that need no carry
    products: list[Node]  # of what those make of a sequence, with weights


def _input_products(site: Site) -> _InputProducts | None:
    if (scan := _plain_scan(site)) is None:
        return None
    _, carried, sliced = scan.split(scan.body.inputs)
    changing = scan.body.reached_from([*carried, *sliced])
    known, early, products = set(scan.body.inputs) - set(carried), [], []
    for node in scan.body.nodes:
        if all(each in known or isinstance(each, Constant) for each in node.inputs):
            has_weights = sum(each in changing for each in node.inputs) == 1
            if _is_plain_product(node) and has_weights:
                products.append(node)
            elif node.op in _CHEAP:
                early.append(node)
                known.update(node.outputs)
    moved = _worth_moving(products, partial(_matrix_size, machine=site.machine), site.machine)
    products = [each for each in products if each in moved]
    return _InputProducts(early, products) if products and carried else None


def _hoisting_costs(found: _InputProducts, node: Node, machine: Machine) -> Iterator[Estimate]:
    scan = Scan(node)
    changing = scan.body.reached_from(scan.split(scan.body.inputs)[2])
    values = [value for each in found.products for value in (*each.inputs, *each.outputs)]
    yield _steps(scan, machine)
    yield _room(_stacked_bytes(changing.intersection(values), scan), machine)
    for product in found.products:
        weights, rows = sorted(product.inputs, key=lambda value: value in changing)
        yield _matrix_size(product, machine)
        yield _few_rows(weights, (rows, *product.outputs), machine)


@node_rule("scan", _input_products, _hoisting_costs, platforms=CPU_ONLY)
def hoist_from_scan(found: _InputProducts, node: Node, arrays: Arrays) -> list[Array]:
    """x @ w, for each x of a sequence, is one product of the whole sequence with w."""
    scan, (early, products) = Scan(node), found
    results = [product.outputs[0] for product in products]
    before = remove_dead_code(scan.body.with_body([*early, *products], results))
    fixed, first, sequences = _operands(scan, arrays)

    def ahead(*rows: Array) -> list[Array]:
        made = replay(before.nodes, fixed | dict(zip(sequences, rows, strict=True)))
        return [made[value] for value in results]

    sliced = sequences | dict(zip(results, jax.vmap(ahead)(*sequences.values()), strict=True))
    rest = [each for each in scan.body.nodes if each not in products]
    ys = scan.body.outputs[len(first) :]
    last, stacks = _run(scan, rest, fixed=fixed, carried=first, sliced=sliced, stacked=ys)
    return [*last.values(), *(stacks[value] for value in ys)]


class _Sum(NamedTuple):
    """A carry to which each step only adds a product, or a rearranged part of one."""

    carry: int
    product: Node
    path: tuple[Node, ...]  # from the product to the term
    part: int  # which result of the path's end that is


def _summed_products(site: Site) -> list[_Sum] | None:
    if (scan := _plain_scan(site)) is None:
        return None
    inside, sums = Site.after(scan.body, site.scope), []
    carried, moved = scan.split(scan.body.inputs)[1], set()
    for at, (carry, result) in enumerate(zip(carried, scan.body.outputs, strict=False)):
        total = inside.producer(result)
        if not (total and total.op in ADDITIONS and carry in total.inputs):
            continue
        term = total.inputs[1 - total.inputs.index(carry)]
        private, path, node = [carry, result, term], list[Node](), inside.producer(term)
        while node and node.op in _REARRANGE:
            private.append(node.inputs[0])
            path, node = [node, *path], inside.producer(node.inputs[0])
        is_alone = all(inside.uses(each) == 1 for each in private)
        if node and _is_plain_product(node) and is_alone and term.shape == carry.shape:
            sums.append(_Sum(at, node, tuple(path), (node, *path)[-1].outputs.index(term)))
            moved.update(private)

    # A product of which the steps need another part would stay in the loop as well.
    needed = {
        each.product
        for each in sums
        if any(inside.uses(x) and x not in moved for node in each.path for x in node.outputs)
    }
    free = {each.product for each in sums} - needed
    products = _worth_moving(free, partial(_summed_size, machine=site.machine), site.machine)
    if any(Dot(each).depth * scan.length > MOST_SUMMED for each in products):
        raise Decline("one product would add too many terms in sequence")
    return [each for each in sums if each.product in products] or None


def _summed_size(product: Node, machine: Machine) -> Range:
    size = _matrix_size(product, machine)
    return size._replace(least=0) if _is_thin(product, machine) else size


def _sinking_costs(sums: list[_Sum], node: Node, machine: Machine) -> Iterator[Estimate]:
    scan, products = Scan(node), dict.fromkeys(each.product for each in sums)
    kept = _stacked_bytes((value for product in products for value in product.inputs), scan)
    yield _steps(scan, machine)
    yield _room(kept, machine)
    for product in products:
        yield _summed_size(product, machine)
        if not (_is_thin(product, machine) and kept <= machine.cache_bytes):
            yield _few_rows(product.outputs[0], product.inputs, machine)


@node_rule("scan", _summed_products, _sinking_costs, platforms=CPU_ONLY)
def sink_from_scan(sums: list[_Sum], node: Node, arrays: Arrays) -> list[Array]:
    """The sum of a[t] @ b[t] over all steps is one product that contracts the steps too."""
    scan = Scan(node)
    fixed, first, sliced = _operands(scan, arrays)
    carried = list(first)
    totals = {each.carry: first.pop(carried[each.carry]) for each in sums}
    ys = scan.body.outputs[len(carried) :]
    factors = [x for each in sums for x in each.product.inputs if x not in sliced]
    stacked = list(dict.fromkeys([*ys, *factors]))
    last, stacks = _run(
        scan, scan.body.nodes, fixed=fixed, carried=first, sliced=sliced, stacked=stacked
    )

    whole = {}
    for product in dict.fromkeys(each.product for each in sums):
        operands = [(sliced | stacks)[x] for x in product.inputs]
        contracted = tuple((0, *(axis + 1 for axis in axes)) for axes in Dot(product).contracted)
        with as_if_at(product):
            whole[product.outputs[0]] = Dot(product).apply(operands, contracted)
    for carry, product, path, part in sums:
        term = (product, *path)[-1].outputs[part]
        last[carried[carry]] = totals[carry] + replay(path, whole)[term]
    return [*(last[value] for value in carried), *(stacks[value] for value in ys)]
