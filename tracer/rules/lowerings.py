"""The platform lowerings as rules, so that they are explained, disabled and bisected alike."""

import jax

import lowering
from tracer.rewrites.patterns import op
from tracer.rewrites.rule import Decline, Rule
from tracer.rewrites.site import Site


def _as_rule(entry: lowering.Lowering) -> Rule:
    def concerned(site: Site) -> bool:
        types = [value.type for value in site.node.inputs]
        return site.target.platform == entry.platform and entry.concerns(types, site.node.params)

    def lower(operands: tuple[jax.Array, ...], site: Site) -> jax.Array:
        context = lowering.Context(site.scope.maybe_in_control_flow)
        try:
            return lowering.emit(entry, context, operands, site.node.params)
        except lowering.Unsuitable as refusal:
            raise Decline(str(refusal)) from None

    lower.__doc__ = entry.compute.__doc__
    limits = {"partitionable": False, "cpu_only": entry.platform == "cpu"}
    return Rule(entry.name, op(entry.primitive), entry.exact, lower, concerned, **limits)


LOWERINGS = tuple(map(_as_rule, lowering.registered()))
