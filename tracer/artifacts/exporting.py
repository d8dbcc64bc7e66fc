"""`export`: plans a function once for each platform, and writes down what calling it takes."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from tracer.artifacts import signatures, stablehlo, statics, trees
from tracer.artifacts.artifact import Artifact
from tracer.ir import compat
from tracer.ir.sources import function_name, user_line
from tracer.jit.arguments import named
from tracer.jit.decorator import Compiled
from tracer.jit.inspection import as_compiled
from tracer.jit.targets import planning_for, this_export
from tracer.reporting import explain
from tracer.rewrites.target import PLATFORMS, Target


class CustomCallWarning(UserWarning):
    """An exported program calls a kernel by name, which a later JAX may no longer have."""


def export(
    fn: Callable[..., Any],
    /,
    *args: Any,
    platforms: str | Iterable[str] | None = None,
    path: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Artifact:
    """`fn`, compiled for these arguments, as an artifact that runs without its source.

    Nothing runs, so arguments may be `jax.ShapeDtypeStruct`s, with symbolic sizes too.

    Args:
      platforms: any of "cpu", "cuda", "rocm" and "tpu", whether or not this machine has them.
        By default, the one that a call would run on.
      path: where to write the artifact, atomically. `tracer.load` reads it.

    Example:
      >>> vector = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
      >>> total = tracer.export(lambda x: x.sum(), vector, platforms=["cpu", "tpu"])
      >>> print(total.platforms, total(jnp.ones(5)))
      ('cpu', 'tpu') 5.0
    """
    chosen = None if platforms is None else checked_platforms(platforms)
    step, bound = as_compiled(fn, reads_jits=False)  # the artifact must not start to donate
    if bound:
        raise TypeError(
            f"A method cannot be exported with its self. Export {fn.__qualname__} "
            "from the class, and pass the object as its first argument."
        )
    artifact = artifact_of(step, args, kwargs, chosen)
    _warn_of_custom_calls(function_name(step.fn), artifact)
    if path is not None:
        artifact.save(path)
    return artifact


def artifact_of(step: Compiled, args: Any, kwargs: Any, platforms: list[Any] | None) -> Artifact:
    untouched = _describe_arguments(step, args, kwargs, {})
    programs, blobs = [], []
    for platform in platforms or [None]:
        with planning_for(platform), this_export(object()), _without_folders():
            program, exported, traced = _for_platform(step, args, kwargs)
        programs.append(program)
        blobs.append(exported.mlir_module_serialized)

    # Tracing may fill a static value's own caches. It is the same value with and without them.
    known: dict[Any, int] = {}
    arguments = statics.merged(untouched, _describe_arguments(step, args, kwargs, known))
    manifest = {
        "function": function_name(step.fn),
        "jax": jax.__version__,
        "arguments": arguments,
        "result": trees.describe(traced.out_info, known, True),
        "donated": [at for at, x in enumerate(jax.tree.leaves(traced.args_info)) if x.donated],
        "programs": programs,
    }
    return Artifact(manifest, blobs)


def _describe_arguments(step: Compiled, args: Any, kwargs: Any, known: dict[Any, int]) -> list[Any]:
    described = []
    for each in named(step.fn, step.jit_options, args, kwargs):
        if each.is_static:
            contents = statics.of_argument(each.value)
        else:
            contents = {"tree": trees.describe(each.value, known, False)}
        described.append({"key": each.key, "name": each.name, **contents})
    return described


def _warn_of_custom_calls(name: str, artifact: Artifact) -> None:
    for platform in artifact.platforms:
        if calls := artifact.custom_calls(platform):
            warnings.warn(
                f"The {platform} program of {name} calls {', '.join(calls)}. StableHLO's promise "
                "of compatibility does not cover custom calls, so the artifact runs only where "
                "those kernels exist, and a later jaxlib may drop its own. Keep the source.",
                CustomCallWarning,
                stacklevel=3,
            )


def checked_platforms(given: str | Iterable[str]) -> list[Any]:
    names = given.split(",") if isinstance(given, str) else given
    platforms = list(dict.fromkeys(str(each).strip().lower() for each in names))
    for each in platforms or [""]:
        if each not in PLATFORMS:
            raise ValueError(f"There is no platform {each!r}. Choose from {', '.join(PLATFORMS)}.")
    return platforms


@contextmanager
def _without_folders() -> Iterator[None]:
    """Operations keep their file and line, for profiles, but not the paths on this machine."""
    setting = "jax_hlo_source_file_canonicalization_regex"
    before = jax.config.values[setting]
    jax.config.update(setting, r".*[/\\]")
    try:
        yield
    finally:
        jax.config.update(setting, before)


def _for_platform(step: Compiled, args: Any, kwargs: Any) -> tuple[dict[str, Any], Any, Any]:
    report = explain(step, *args, **kwargs)
    plan = report._plan
    for node in (node for each in plan.captured.walk() for node in each.nodes):
        if "callback" in node.op or node.op == "debug_print":
            raise ValueError(
                f"{user_line([node.source])}: {node.op} calls back into Python, which an artifact "
                "does not hold. Leave it out of the function that you export."
            )
    if not all(each.is_array for each in plan.captured.inputs):
        raise ValueError("A function that takes or closes over a ref cannot be exported.")
    traced = step.trace(*args, **kwargs)
    # We name custom calls where JAX would refuse them. But we could not keep their side effects.
    any_target = jax.export.DisabledSafetyCheck.custom_call("ALL")
    effects = [each for each in traced.jaxpr.effects if not compat.is_collective_effect(each)]
    exporter = jax.export.export(
        step, platforms=[plan.target.platform], disabled_checks=[] if effects else [any_target]
    )
    exported = exporter(*args, **kwargs)
    if exported.ordered_effects:
        raise ValueError(f"A function with the effect {effects[0]} cannot be exported.")
    program = {
        "platform": plan.target.platform,
        "rewrites": [each.rule for each in report.rewrites],
        "xla_hints": sorted(plan.xla_hints),
        "custom_calls": stablehlo.custom_calls(exported.mlir_module_serialized),
        "mesh": _mesh(exported, plan.target),
        "signature": signatures.describe(exported),
    }
    return program, exported, traced


def _mesh(exported: jax.export.Exported, target: Target) -> list[Any] | None:
    if exported.nr_devices == 1:
        return None
    typed = (each.sharding for each in (*exported.in_avals, *exported.out_avals))
    meshes = (getattr(x, "mesh", None) for x in (*target.layouts, *target.out_layouts, *typed))
    mesh = next((each for each in meshes if each and each.size == exported.nr_devices), None)
    if mesh is None:
        return [["devices", exported.nr_devices, "Auto"]]
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    return [[name, size, kind.name] for name, size, kind in axes]
