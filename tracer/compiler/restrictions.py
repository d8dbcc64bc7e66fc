"""Keeps what a compiled function forbids in force after `tracer.grad` has opened it.

Its call is put in a named scope, because that survives JAX's caches and its transformations.
"""

from tracer.compiler.options import Options
from tracer.ir import compat
from tracer.ir.graph import Graph
from tracer.ir.sources import OWN_SCOPE

_BY_SCOPE: dict[str, Options] = {}


def scope_for(options: Options) -> str | None:
    """The name of a scope that stands for what `options` forbid; None if they forbid nothing."""
    if options.numerics != "strict" and not options.disabled:
        return None
    name = OWN_SCOPE + ",".join([options.numerics, *sorted(options.disabled)])
    _BY_SCOPE[name] = Options(numerics=options.numerics, disabled=options.disabled)
    return name


def restricted(options: Options, graph: Graph) -> Options:
    """`options`, less whatever a scope in `graph` forbids. A match may span a scope's edge."""
    if not _BY_SCOPE:
        return options
    nodes = (node for each in graph.walk() for node in each.nodes)
    scopes = {name for node in nodes for name in compat.names_in(node.source)[0]}
    for inner in (_BY_SCOPE[name] for name in scopes if name in _BY_SCOPE):
        options = options.restricted_by(inner)
    return options
