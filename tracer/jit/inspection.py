"""Looking at a function's graph without running it."""

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from tracer.ir.compat import at_top_level, jit, options_of_jit
from tracer.ir.graph import Graph
from tracer.ir.jaxprs import as_function
from tracer.ir.printer import format_graph
from tracer.jit.decorator import Compiled, compile
from tracer.jit.staging import DispatchKey, Staged
from tracer.jit.targets import read_placement
from tracer.rewrites.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class CapturedGraph(Graph):
    """A graph that prints itself, and takes the arguments of the function that it came from."""

    target: Target = field(kw_only=True)
    in_tree: PyTreeDef = field(kw_only=True)
    out_tree: PyTreeDef = field(kw_only=True)
    leaves: tuple[int | None, ...] = field(kw_only=True)  # per input, its place in `in_tree`
    closed_over: Mapping[int, Any] = field(kw_only=True)  # the inputs that have no such place
    static: Mapping[int, Any] = field(kw_only=True)  # the leaves that are no input
    bound: tuple[Any, ...] = field(kw_only=True, default=())  # a method's `self`

    def __repr__(self) -> str:
        return format_graph(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        operands = self.operands(args, kwargs)
        for value, operand in zip(self.inputs, operands, strict=True):
            given = jax.typeof(operand)
            if (given.shape, given.dtype) != (value.shape, value.dtype):
                raise TypeError(f"This graph was captured for {value.type}, but was given {given}.")
        return self.out_tree.unflatten(as_function(self)(*operands))

    def operands(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        leaves, tree = jax.tree.flatten(((*self.bound, *args), kwargs))
        if tree != self.in_tree:
            raise TypeError(f"This graph was captured for {self.in_tree}, but was given {tree}.")
        for at, fixed in self.static.items():
            if leaves[at] is not fixed and leaves[at] != fixed:
                raise TypeError(
                    f"This graph was captured for the static {fixed!r}, not {leaves[at]!r}."
                )
        return [
            self.closed_over[index] if at is None else leaves[at]
            for index, at in enumerate(self.leaves)
        ]


def capture(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CapturedGraph:
    """The graph of `fn` on these arguments, before any rewrite. Print it, or call it like `fn`.

    Nothing runs, so arguments may be `jax.ShapeDtypeStruct`s. For static arguments, pass a
    function that was compiled with them, by `compile` or `jax.jit`.

    >>> graph = tracer.capture(lambda x: jnp.sin(x) + 1, jnp.zeros(2))
    >>> [node.op for node in graph.nodes]
    ['sin', 'add']
    """
    step, bound = as_compiled(fn)
    on_mesh, (args, kwargs) = step._place(((*bound, *args), kwargs), runs=False)
    key = DispatchKey(at_top_level(), read_placement(args, kwargs), on_mesh=on_mesh)
    probe = _Probe(step.fn, step.jit_options, step.options, key)
    probe.bound = bound
    with jax.disable_jit(False):
        jit(probe, **step.jit_options).trace(*args, **kwargs)
    return probe.graph


def as_compiled(
    fn: Callable[..., Any], reads_jits: bool = True
) -> tuple[Compiled, tuple[Any, ...]]:
    """`fn` compiled, if it is not yet, and the `self` to pass it if it is a compiled method.

    With `reads_jits`, a `jax.jit` keeps its static and its donated arguments.
    """
    own, bound = (fn.__func__, (fn.__self__,)) if isinstance(fn, types.MethodType) else (fn, ())
    if isinstance(own, Compiled):
        return own, bound
    if reads_jits and (options := options_of_jit(own)):
        return compile(own, **options), bound
    return compile(fn), ()


class _Probe(Staged):
    """Captures as a real call would, and stops before the pipeline."""

    __slots__ = ("bound", "graph")
    bound: tuple[Any, ...]
    graph: CapturedGraph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, target = self.capture(args, kwargs)
        graph = call.graph
        leaves, in_tree = jax.tree.flatten((args, kwargs))
        self.graph = CapturedGraph(
            inputs=graph.inputs,
            nodes=graph.nodes,
            outputs=graph.outputs,
            debug_info=graph.debug_info,
            origin=graph.origin,
            target=target,
            in_tree=in_tree,
            out_tree=call.out_tree,
            leaves=call.leaves,
            closed_over={i: call.operands[i] for i, at in enumerate(call.leaves) if at is None},
            static={
                i: x for i, x in enumerate(leaves) if not isinstance(x, jax.core.Tracer | jax.Ref)
            },
            bound=self.bound,
        )
        return call.replay(graph)
