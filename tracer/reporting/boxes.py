"""What a picture of a graph shows: a box for each operation, or for each scope if they are many."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from tracer.ir.cleanup import merge_duplicates, remove_dead_code
from tracer.ir.graph import Graph, Node, Value, has_fixed_sizes
from tracer.ir.inlining import inline_calls, repeated_calls, splice
from tracer.ir.jaxprs import from_jaxpr
from tracer.ir.optimised import optimised_p
from tracer.ir.printer import format_type
from tracer.ir.sources import Line, user_frames, user_line

MOST_BOXES = 40
_FEWEST_SCOPES = 8
_MOST_GRAPHS = 6
_MOST_ARGUMENTS = 6
_MOST_LINES = 8


@dataclass(eq=False)
class Box:
    title: str
    detail: str
    tooltip: str = ""
    kind: str = "operation"  # or "argument", "scope" or "rewritten"
    reads: list["Box"] = field(default_factory=list)


def as_it_runs(graph: Graph, platform: str) -> Graph:
    """Without calls and dead code, and with only this platform's side of each choice."""

    def opened(each: Graph) -> Graph:
        nodes, renamed = list[Node](), dict[Value, Value]()
        for original in each.nodes:
            node = original.with_inputs([renamed.get(value, value) for value in original.inputs])
            if (body := _chosen_body(node, platform)) is None:
                nodes.append(node)
                continue
            inner, results = splice(body, node.inputs[len(node.inputs) - len(body.inputs) :], node)
            nodes += inner
            renamed.update(zip(node.outputs, results, strict=True))
        outputs = [renamed.get(value, value) for value in each.outputs]
        return merge_duplicates(remove_dead_code(each.with_body(nodes, outputs)))

    return inline_calls(graph, repeated_calls(graph) if graph.too_large_to_inline else ()).map_all(
        opened
    )


def _chosen_body(node: Node, platform: str) -> Graph | None:
    if node.primitive is optimised_p:
        body = from_jaxpr(node.params["optimised"])
        return None if body.too_large_to_inline else as_it_runs(body, platform)
    choices = zip(node.graphs(), node.params.get("branches_platforms") or (), strict=False)
    return next((body for body, names in choices if names is None or platform in names), None)


def parts(graph: Graph) -> list[tuple[str, Graph]]:
    """The graph, and the largest bodies of its loops and branches, each with a caption."""
    bodies = {
        body: f"Inside {node.op} at {user_line([node.source])}"
        for each in graph.walk()
        for node in each.nodes
        for body in node.graphs()
        if body.nodes
    }
    largest = sorted(bodies, key=lambda body: -len(body.nodes))[: _MOST_GRAPHS - 1]
    return [("", graph), *((bodies[body], body) for body in bodies if body in largest)]


def boxes(graph: Graph, rewritten: Collection[Line]) -> list[Box]:
    """In an order in which each comes after those that it reads."""
    is_folded = len(graph.nodes) > MOST_BOXES
    maker: dict[Value, Box] = {}
    if not is_folded and len(graph.inputs) <= _MOST_ARGUMENTS:
        names = graph.debug_info.safe_arg_names(len(graph.inputs))
        for at, (value, name) in enumerate(zip(graph.inputs, names, strict=True)):
            maker[value] = Box(name or f"input {at}", format_type(value), kind="argument")
    found = list(maker.values())
    for title, nodes in _folded(graph.nodes) if is_folded else (("", [x]) for x in graph.nodes):
        box = _box(title, nodes, rewritten)
        read = (maker[value] for node in nodes for value in node.inputs if value in maker)
        box.reads = list(dict.fromkeys(read))
        maker.update({value: box for node in nodes for value in node.outputs})
        found.append(box)
    if is_folded:
        _drop_shortcuts(found)
    return found


def _box(title: str, nodes: Sequence[Node], rewritten: Collection[Line]) -> Box:
    lines = Counter(user_line([node.source]) for node in nodes)
    where = ", ".join(str(line) for line, _ in lines.most_common(_MOST_LINES))
    marked = "" if lines.keys().isdisjoint(rewritten) else "rewritten"
    if len(nodes) == 1:
        types = ", ".join(map(format_type, nodes[0].outputs))
        return Box(nodes[0].op, types, f"{types}\n{where}", marked or "operation")
    counts = Counter(node.op for node in nodes).most_common()
    tooltip = "\n".join([title, where, *(f"{count} {op}" for op, count in counts)])
    made = [x for node in nodes for x in node.outputs if has_fixed_sizes([x])]
    largest = f", up to {format_type(max(made, key=lambda value: value.size))}" if made else ""
    return Box(title, f"{len(nodes)} ops{largest}", tooltip, marked or "scope")


def _folded(nodes: Sequence[Node]) -> Iterator[tuple[str, list[Node]]]:
    """Runs of neighbours that share a scope: the finest that fit. Such runs form no cycle."""
    paths = [_scope(node) for node in nodes]
    starts = [0]
    for depth in range(1, max(map(len, paths)) + 1):
        finer = [0, *(n for n in range(1, len(paths)) if paths[n][:depth] != paths[n - 1][:depth])]
        if len(finer) > MOST_BOXES:
            if len(starts) < _FEWEST_SCOPES:
                starts = finer[:: -(-len(finer) // MOST_BOXES)]
            break
        starts = finer
    for start, end in itertools.pairwise([*starts, len(nodes)]):
        yield _title(paths[start:end]), list(nodes[start:end])


def _scope(node: Node) -> tuple[str, ...]:
    """The direction, the named scopes, then the user's calls from the outermost in."""
    names = [each.name for each in node.source.name_stack.stack]
    scopes = [name for name in names if name not in ("jvp", "transpose", "vmap")]
    calls = [f"{name}:{line.number}" for name, line in reversed(user_frames(node.source))]
    places = [*scopes, *calls] or [os.path.basename(user_line([node.source]).path)]  # a library's
    return ("gradient of" if "transpose" in names else "", *places)


def _title(paths: Sequence[tuple[str, ...]]) -> str:
    levels = zip(*paths, strict=False)
    shared = [each[0] for each in itertools.takewhile(lambda x: len(set(x)) == 1, levels)]
    if len(shared) > 1:
        scopes = [each for each in shared[1:] if ":" not in each]  # a call has a line number
        return f"{shared[0]} {'/'.join(scopes[-2:]) or shared[-1]}".strip()
    return f"{''.join(shared)} {Counter(path[-1] for path in paths).most_common(1)[0][0]}…".strip()


def _drop_shortcuts(found: Sequence[Box]) -> None:
    """An arrow says nothing new where a longer path leads the same way."""
    above: dict[Box, set[Box]] = {}
    for box in found:
        indirect = set[Box]().union(*(above[each] for each in box.reads))
        above[box] = indirect.union(box.reads)
        box.reads = [each for each in box.reads if each not in indirect]
