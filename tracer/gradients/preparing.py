"""The stages from a captured graph to the function that has our derivatives."""

import warnings
from collections.abc import Callable
from typing import Any

from tracer.compiler.options import Options
from tracer.compiler.pipeline import PassSkippedWarning, Pipeline
from tracer.gradients.booleans import with_products_as_masks
from tracer.gradients.closures import Closures
from tracer.gradients.masked import flatten, masked_function
from tracer.gradients.norms import SQUARED_NORMS, with_flat_norms
from tracer.gradients.registry import Rules
from tracer.ir.graph import Graph
from tracer.ir.jaxprs import as_function
from tracer.rewrites.driver import substitute_once
from tracer.rewrites.scope import Scope
from tracer.rewrites.target import Target
from tracer.rules.stability import STABILISERS


def prepare(graph: Graph, rules: Rules, function: str) -> Graph:
    """Rules go on first, so that no stabiliser takes away an operation that has one."""
    graph = _with_boolean_masks(flatten(rules.attach(graph, function)), function)
    unknown = (None,) * len(graph.inputs), (False,) * len(graph.inputs)
    # A gradient must not depend on where it is computed, so the target says nothing of that.
    target = Target("", "relaxed", *unknown, partitioned=False, outermost=False)
    pipeline, scope = Pipeline(Options()), Scope.outermost(graph, target)
    stabilisers = (*STABILISERS, *SQUARED_NORMS)
    graph = pipeline.run_stage("stabilise", substitute_once, stabilisers, graph, scope)
    for fault in pipeline.faults:
        warn(function, fault)
    return graph.map_all(lambda each: with_flat_norms(each, scope))


def _with_boolean_masks(graph: Graph, function: str) -> Graph:
    try:
        return with_products_as_masks(graph)
    except Exception as error:
        warn(function, f"Skipped the pass 'boolean products': {type(error).__name__}: {error}")
        return graph


def with_our_derivatives(
    graph: Graph, function: str, closures: Closures | None
) -> Callable[..., list[Any]]:
    if any(node.involves_refs for node in graph.nodes):
        warn(function, "Skipped the pass 'masks': the function uses refs.")
        return as_function(graph)
    return masked_function(graph, closures)


def warn(function: str, problem: str) -> None:
    message = f"tracer, differentiating {function}: {problem}"
    warnings.warn(message, PassSkippedWarning, stacklevel=2)
