"""From a Python function to its graph."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.tree_util import PyTreeDef

from tracer.ir import compat
from tracer.ir.graph import Graph
from tracer.ir.jaxprs import as_function, from_jaxpr

_QUICK_TO_REPLAY = 100  # nodes


class Inner(enum.IntEnum):
    """What a compiled function does when it is called while another function is traced."""

    OPTIMISED = enum.auto()  # optimises itself
    CAPTURED = enum.auto()  # leaves that to the enclosing `compile`, unless it has own options
    PLAIN = enum.auto()  # acts as `jax.jit`


# Part of JAX's cache keys, so a trace made in one mode is never reused in another.
inner_functions = jax.make_user_context(Inner.OPTIMISED)


@dataclass(frozen=True)
class Call:
    """A function's graph, and how one call of it is wired up."""

    graph: Graph
    operands: tuple[Any, ...]  # arguments, and any tracers and refs that the function closes over
    leaves: tuple[int | None, ...]  # where an operand is among the leaves of (args, kwargs)
    donated: tuple[bool, ...]
    in_shardings: tuple[jax.sharding.Sharding | None, ...]
    out_shardings: tuple[jax.sharding.Sharding | None, ...]
    out_tree: PyTreeDef
    jit_params: Mapping[str, Any]  # of the traced call, if it is one plain jit

    def replay(self, graph: Graph) -> Any:
        """The call's result, computed by `graph`."""
        untouched = graph is self.graph and self.jit_params and compat.LATE_INLINING is not None
        if not (untouched and len(graph.nodes) > _QUICK_TO_REPLAY):
            return self.out_tree.unflatten(as_function(graph)(*self.operands))
        # Binding each operation again would add a tenth to a cold start.
        changes = {"inline": compat.LATE_INLINING, "donated_invars": (False,) * len(self.operands)}
        results = core.primitives.jit_p.bind(*self.operands, **{**self.jit_params, **changes})
        return self.out_tree.unflatten(results)


def trace_call(
    fn: Callable[..., Any],
    jit_options: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Call:
    """Trace `fn` on arguments whose dynamic leaves are tracers.

    A real `jax.jit` does the tracing, so static arguments, donation, caching and error messages
    are all JAX's, and libraries that watch the trace level (flax.nnx) see what they expect.
    """
    out_trees = []

    def call() -> list[Any]:
        with inner_functions(max(Inner.CAPTURED, inner_functions.value)), compat.classic_scans():
            leaves, tree = jax.tree.flatten(compat.jit(fn, **jit_options)(*args, **kwargs))
        out_trees.append(tree)
        return leaves

    outer = jax.make_jaxpr(call)()
    jaxpr, params = outer.jaxpr, {}
    if _is_one_call(jaxpr):
        closed_over = dict(zip(jaxpr.constvars, outer.consts, strict=True))
        operands = [closed_over[var] for var in jaxpr.eqns[0].invars]
        params = jaxpr.eqns[0].params
        graph = from_jaxpr(params["jaxpr"])
    else:  # The call has no result, or a pytree computes while it is rebuilt.
        operands = list(outer.consts)
        body = (jaxpr.outvars, jaxpr.eqns, jaxpr.effects, jaxpr.debug_info)
        graph = from_jaxpr(compat.closed_jaxpr({}, jaxpr.constvars, *body))

    position = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves((args, kwargs)))}
    return Call(
        graph=graph,
        operands=tuple(operands),
        leaves=tuple(position.get(id(operand)) for operand in operands),
        donated=tuple(params.get("donated_invars", [False] * len(operands))),
        in_shardings=given_shardings(params.get("in_shardings", [None] * len(operands))),
        out_shardings=given_shardings(params.get("out_shardings", ())),
        out_tree=out_trees[0],
        jit_params=params if params and compat.is_plain_jit(params, jaxpr.eqns[0].ctx) else {},
    )


def _is_one_call(jaxpr: core.Jaxpr) -> bool:
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive is not core.primitives.jit_p:
        return False
    (eqn,) = jaxpr.eqns
    has_literals = any(isinstance(atom, core.Literal) for atom in eqn.invars)
    return not has_literals and list(eqn.outvars) == list(jaxpr.outvars)


def given_shardings(shardings: Sequence[Any]) -> tuple[jax.sharding.Sharding | None, ...]:
    return tuple(each if isinstance(each, jax.sharding.Sharding) else None for each in shardings)
