"""Where an `SpmdConfig` meets a call: which config holds, on which mesh, and what lies where."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from sharding import SpmdConfig, placement
from sharding.config import View, configured_by_flags, merged, startup, without_flags_placing
from sharding.layouts import as_returned, evenly, from_spec, to_spec
from sharding.placement import AnyMesh, Named
from sharding.propagation import constrained
from tracer.ir import compat
from tracer.ir.tracing import Call, trace_call

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def config_in_force(given: SpmdConfig | None, jit_options: Mapping[str, Any]) -> SpmdConfig | None:
    """`given` with what the flags add. None leaves partitioning to XLA."""
    flagged = configured_by_flags()
    config = merged(given, flagged) if given else flagged
    startup.start(config)
    if config and not {"in_shardings", "device", "backend"}.isdisjoint(jit_options):
        return without_flags_placing(config)
    return config


@dataclass(frozen=True)
class MeshPlacement:
    """A config, and the mesh that one call runs on."""

    config: SpmdConfig
    mesh: AnyMesh | None

    @staticmethod
    def of_call(
        config: SpmdConfig,
        jit_options: Mapping[str, Any],
        arguments: Arguments,
        allow_abstract_mesh: bool,
    ) -> "MeshPlacement":
        asked = jax.tree.leaves(
            [jit_options.get(each) for each in ("in_shardings", "out_shardings")]
        )
        held = (
            getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
            for x in jax.tree.leaves(arguments)
        )
        around = compat.concrete_mesh()
        shardings = (NamedSharding(around, jax.P()), *asked, *held)
        mesh = placement.mesh_for(config, shardings, allow_abstract_mesh)
        if around.empty or mesh == around or not (isinstance(mesh, Mesh) and compat.at_top_level()):
            return MeshPlacement(config, mesh)
        if View(in_code := without_flags_placing(config)).mesh is None:  # code beats flags
            return MeshPlacement(
                in_code, placement.mesh_for(in_code, shardings, allow_abstract_mesh)
            )
        raise ValueError(
            f"{View(config).origin('mesh')}: this is {mesh}, but jax.set_mesh has set {around}. "
            "Give both the same mesh, or leave it out of the config."
        )

    def placed(self, fn: Callable[..., Any], arguments: Arguments, abstractly: bool) -> Arguments:
        """The arguments, moved to where they belong."""
        view = View(self.config)
        if self.mesh is None or not (view.mesh or view.partition):
            return arguments
        leaves = placement.placed(
            self.config, self.mesh, placement.named_arguments(fn, *arguments), abstractly
        )
        return jax.tree.unflatten(jax.tree.structure(arguments), leaves)

    def trace(
        self, fn: Callable[..., Any], jit_options: Mapping[str, Any], arguments: Arguments
    ) -> Call:
        """`trace_call`, with the shardings that the partition rules ask for."""
        inputs = placement.named_arguments(fn, *arguments)
        ruled = self._shardings(inputs, even=False)
        call = trace_call(fn, jit_options, *held_to(ruled, arguments))
        types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in call.graph.outputs]
        outputs = placement.named_leaves(call.out_tree.unflatten(types), "result")
        placement.check_rules_match(self.config, self.mesh, [*inputs, *outputs])
        by_operand = [None if at is None else ruled[at] for at in call.leaves]
        by_output = itertools.zip_longest(call.out_shardings, self._shardings(outputs, even=True))
        passed_on = dict(zip(call.graph.inputs, by_operand, strict=True))
        uneven = [_evened(passed_on.get(value), value.shape) for value in call.graph.outputs]
        return replace(
            call,
            in_shardings=tuple(a or b for a, b in zip(by_operand, call.in_shardings, strict=True)),
            out_shardings=tuple(a or b or c for (a, b), c in zip(by_output, uneven, strict=True)),
        )

    def _shardings(self, leaves: Named, even: bool) -> list[NamedSharding | None]:
        """What the partition rules ask for these leaves."""
        if (mesh := self.mesh) is None:
            return [None] * len(leaves)
        if not even:
            placement.warn_of_uneven_splits(self.config, mesh, leaves)
        layouts = placement.ruled_layouts(self.config, leaves)
        return [
            None
            if x is None
            else NamedSharding(mesh, to_spec(evenly(x, leaf.shape, mesh.shape) if even else x))
            for x, (_, leaf) in zip(layouts, leaves, strict=True)
        ]


def _evened(sharding: NamedSharding | None, shape: Sequence[int]) -> NamedSharding | None:
    """For an argument that is returned as it came. None unless it is split unevenly."""
    if sharding is None:
        return None
    layout = from_spec(sharding.spec, len(shape))
    returned = as_returned(layout, shape, sharding.mesh.shape)
    return None if returned == layout else NamedSharding(sharding.mesh, to_spec(returned))


def held_to(shardings: Sequence[Any], tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    if not any(shardings):
        return tree
    return jax.tree.unflatten(structure, map(_held, leaves, shardings))


def _held(array: Any, sharding: Any) -> Any:
    """Along Explicit axes the array's type must change. Along the others XLA is constrained."""
    if not isinstance(sharding, NamedSharding) or not (mesh := sharding.mesh).explicit_axes:
        return constrained(array, sharding)

    def along(kept: Sequence[str]) -> NamedSharding:
        axes = from_spec(sharding.spec, array.ndim)
        layout = tuple(tuple(axis for axis in each if axis in kept) for each in axes)
        return NamedSharding(mesh, to_spec(evenly(layout, array.shape, mesh.shape)))

    typed, hinted = along(mesh.explicit_axes), along(mesh.auto_axes)
    if any(typed.spec) or any(jax.typeof(array).sharding.spec):
        array = jax.sharding.reshard(array, typed)
    return jax.lax.with_sharding_constraint(array, hinted) if any(hinted.spec) else array
