"""Moving matrix products out of a scan, where one large product replaces a small one per step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from tracer.ir import compat
from tracer.ir.cleanup import remove_dead_code
from tracer.ir.graph import Constant, Graph, Node, Value, has_fixed_sizes
from tracer.ir.jaxprs import array_of, bind_node, replay
from tracer.ir.ops import ELEMENTWISE
from tracer.rewrites.costs import MOST_SUMMED, doubt
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Decline, rewrite
from tracer.rewrites.site import Site

_LEAST_STEPS = 8
_LEAST_WEIGHTS = 2**14
_LEAST_RATIO = 12  # of the elements of the matrix that a step is spared to those that it stacks
_FEW_ROWS = range(2, 17)  # XLA fuses a product of one row into the sum that follows it
_LEAST_THIN_WEIGHTS = 64  # XLA makes one kernel of a loop with fewer
_MOST_STACKED_BYTES = 2**25
_MOST_CACHED_BYTES = 2**22
_REARRANGE = frozenset({"reshape", "squeeze", "transpose", "split"})
_CHEAP = ELEMENTWISE | _REARRANGE | {"broadcast_in_dim", "concatenate", "slice", "pvary"}


@dataclass(frozen=True)
class _Scan:
    node: Node
    body: Graph
    carries: range

    @staticmethod
    def at(site: Site) -> "_Scan | None":
        node, length = site.node, site.node.params["length"]
        body = node.params["jaxpr"]
        # Newer JAX may pass operands that the body does not take, and forward them.
        is_plain = (len(body.inputs), len(body.outputs)) == (len(node.inputs), len(node.outputs))
        if not (is_plain and isinstance(length, int) and length >= _LEAST_STEPS):
            return None
        return _Scan(node, body, compat.scan_carries(node.params))

    def parts(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The constants, the carries and the sequences."""
        start, stop = self.carries.start, self.carries.stop
        return list(operands[:start]), list(operands[start:stop]), list(operands[stop:])

    def run(self, nodes: Sequence[Node], fixed: Any, carried: Any, sliced: Any, ys: Any) -> Any:
        """Scan over the part of the body that is needed. The dicts are by the body's inputs."""
        following = dict(zip(self.parts(self.body.inputs)[1], self.body.outputs, strict=False))
        wanted = [*(following[each] for each in carried), *ys]
        needed = remove_dead_code(self.body.with_body(nodes, wanted))

        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            given = dict(zip((*carried, *sliced), (*carry, *xs), strict=True))
            arrays = replay(needed.nodes, fixed | given)
            results = [array_of(value, arrays) for value in wanted]
            return results[: len(carry)], results[len(carry) :]

        options = {name: self.node.params[name] for name in ("length", "reverse", "unroll")}
        last, stacks = lax.scan(step, list(carried.values()), list(sliced.values()), **options)
        return dict(zip(carried, last, strict=True)), dict(zip(ys, stacks, strict=True))


def _is_plain_product(node: Node | None) -> bool:
    if node is None or node.op != "dot_general" or node.params["dimension_numbers"][1][0]:
        return False
    return has_fixed_sizes(node.inputs)


def _is_large(product: Node) -> bool:
    return max(value.size for value in (*product.inputs, *product.outputs)) >= _LEAST_WEIGHTS


def _depth(product: Node) -> int:
    (summed, _), _ = product.params["dimension_numbers"]
    return math.prod(product.inputs[0].shape[axis] for axis in summed)


def _is_thin(product: Node) -> bool:
    """Whether a step spends more on launching and adding up this product than on its terms."""
    return _depth(product) in _FEW_ROWS and product.outputs[0].size >= _LEAST_THIN_WEIGHTS


def has_few_rows(product: Node) -> bool:
    """Whether it is so thin that the gradient of its weights is best summed after the loop."""
    if not (_is_plain_product(product) and (depth := _depth(product))):
        return False
    return min(depth, *(each.size // depth for each in product.inputs)) in _FEW_ROWS


def _require_room(stacked: Iterable[Value], scan: _Scan) -> int:
    """The bytes that these values of every step take."""
    total: int = scan.node.params["length"] * sum(x.size * x.dtype.itemsize for x in set(stacked))
    if total > _MOST_STACKED_BYTES:
        raise Decline(f"it would keep {total >> 20} MiB, and may keep {_MOST_STACKED_BYTES >> 20}")
    return total


def _require_gain(matrix: Value, stacked: Sequence[Value], site: Site) -> None:
    """A step with few rows spends its time on reading or writing the matrix, not on products."""
    if matrix.size < _LEAST_RATIO * sum(value.size for value in stacked):
        doubt(site, "each step has rows enough to use the matrix well")


def _input_products(site: Site) -> tuple[_Scan, list[Node], list[Node]] | None:
    """The scan, what in it needs no carry, and among that the products of an input and weights."""
    if (scan := _Scan.at(site)) is None:
        return None
    _, carried, sliced = scan.parts(scan.body.inputs)
    changing = scan.body.reached_from([*carried, *sliced])
    known, early, products = set(scan.body.inputs) - set(carried), [], []
    for node in scan.body.nodes:
        if all(each in known or isinstance(each, Constant) for each in node.inputs):
            has_weights = sum(each in changing for each in node.inputs) == 1
            if _is_plain_product(node) and _is_large(node) and has_weights:
                products.append(node)
            elif node.op in _CHEAP:
                early.append(node)
                known.update(node.outputs)
    return (scan, early, products) if products and carried else None


@rewrite(op("scan").seen_as("found", _input_products), partitionable=False, cpu_only=True)
def hoist_from_scan(
    found: tuple[_Scan, list[Node], list[Node]], operands: Sequence[Array], site: Site
) -> list[Array]:
    """x @ w, for each x of a sequence, is one product of the whole sequence with w."""
    scan, early, products = found
    constants, carried, sliced = scan.parts(scan.body.inputs)
    changing = scan.body.reached_from(sliced)
    before = remove_dead_code(
        scan.body.with_body([*early, *products], [node.outputs[0] for node in products])
    )
    triples = [(*sorted(x.inputs, key=changing.__contains__), *x.outputs) for x in products]
    _require_room((each for _, *stacked in triples for each in stacked), scan)
    for weights, *stacked in triples:
        _require_gain(weights, stacked, site)
    fixed, first, xs = scan.parts(operands)
    given = dict(zip(constants, fixed, strict=True))

    def ahead(*rows: Array) -> list[Array]:
        arrays = replay(before.nodes, given | dict(zip(sliced, rows, strict=True)))
        return [arrays[value] for value in before.outputs]

    sequences = dict(zip((*sliced, *before.outputs), (*xs, *jax.vmap(ahead)(*xs)), strict=True))
    rest, ys = [x for x in scan.body.nodes if x not in products], scan.body.outputs[len(first) :]
    last, stacks = scan.run(rest, given, dict(zip(carried, first, strict=True)), sequences, ys)
    return [*last.values(), *(stacks[value] for value in ys)]


class _Sum(NamedTuple):
    """A carry to which each step only adds a product, or a rearranged part of one."""

    carry: int
    product: Node
    path: tuple[Node, ...]  # from the product to the term
    part: int  # which result of the path's end that is


def _summed_products(site: Site) -> tuple[_Scan, list[_Sum]] | None:
    if (scan := _Scan.at(site)) is None:
        return None
    inside, sums = Site.after(scan.body, site.scope), []
    carried, moved = scan.parts(scan.body.inputs)[1], set()
    for at, (carry, result) in enumerate(zip(carried, scan.body.outputs, strict=False)):
        total = inside.producer(result)
        if not (total and total.op in ("add", "add_any") and carry in total.inputs):
            continue
        term = total.inputs[1 - total.inputs.index(carry)]
        private, path, node = [carry, result, term], list[Node](), inside.producer(term)
        while node and node.op in _REARRANGE:
            private.append(node.inputs[0])
            path, node = [node, *path], inside.producer(node.inputs[0])
        is_alone = all(inside.uses(each) == 1 for each in private)
        if not (node and _is_plain_product(node) and is_alone and term.shape == carry.shape):
            continue
        if _is_large(node) or _is_thin(node):
            sums.append(_Sum(at, node, tuple(path), (node, *path)[-1].outputs.index(term)))
            moved.update(private)
    # A product of which the steps need another part would stay in the loop as well.
    needed = {
        each.product
        for each in sums
        if any(inside.uses(x) and x not in moved for node in each.path for x in node.outputs)
    }
    sums = [each for each in sums if each.product not in needed]
    return (scan, sums) if sums else None


@rewrite(op("scan").seen_as("found", _summed_products), partitionable=False, cpu_only=True)
def sink_from_scan(
    found: tuple[_Scan, list[_Sum]], operands: Sequence[Array], site: Site
) -> list[Array]:
    """The sum of a[t] @ b[t] over all steps is one product that contracts the steps too."""
    scan, sums = found
    constants, carried, sliced = scan.parts(scan.body.inputs)
    products = list(dict.fromkeys(each.product for each in sums))
    if max(map(_depth, products)) * scan.node.params["length"] > MOST_SUMMED:
        raise Decline("one product would add too many terms in sequence")
    kept = _require_room((each for product in products for each in product.inputs), scan)
    for product in products:
        if not (_is_thin(product) and kept <= _MOST_CACHED_BYTES):
            _require_gain(product.outputs[0], product.inputs, site)
    fixed, first, xs = (
        dict(zip(*pair, strict=True))
        for pair in zip((constants, carried, sliced), scan.parts(operands), strict=True)
    )
    totals = {carried[each.carry]: first.pop(carried[each.carry]) for each in sums}
    ys = scan.body.outputs[len(carried) :]
    factors = [x for each in sums for x in each.product.inputs if x not in xs]
    last, stacks = scan.run(scan.body.nodes, fixed, first, xs, list(dict.fromkeys([*ys, *factors])))
    whole = {
        product.outputs[0]: _over_all_steps(product, [(xs | stacks)[x] for x in product.inputs])
        for product in products
    }
    for at, product, path, part in sums:
        term = (product, *path)[-1].outputs[part]
        last[carried[at]] = totals[carried[at]] + replay(path, whole)[term]
    return [*(last[value] for value in carried), *(stacks[value] for value in ys)]


def _over_all_steps(product: Node, stacks: Sequence[Array]) -> Array:
    summed, batch = product.params["dimension_numbers"]
    numbers = (tuple((0, *(axis + 1 for axis in each)) for each in summed), batch)
    params = {**product.params, "dimension_numbers": numbers}
    return bind_node(replace(product, params=params), stacks)[0]
