"""Looking into StableHLO's portable bytes."""

from typing import Any

from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.interpreters import mlir

# These only annotate a program, or spell an operation for sizes that are not yet known. They are
# gone before it runs, so they need no kernel.
_ANNOTATIONS = (
    "Sharding",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "annotate_device_placement",
    "shape_assertion",
)
_ANNOTATION_PREFIXES = ("stablehlo.", "xla.sdy.")


def as_text(portable: bytes) -> str:
    with mlir.make_ir_context():
        module = deserialize_portable_artifact(portable)
        return str(module.operation.get_asm(enable_debug_info=True))


def custom_calls(portable: bytes) -> list[str]:
    """The kernels that it calls by name. StableHLO promises nothing about what a name means."""
    targets = set()

    def note(operation: Any) -> ir.WalkResult:
        if operation.name == "stablehlo.custom_call":
            targets.add(ir.StringAttr(operation.attributes["call_target_name"]).value)
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        module = deserialize_portable_artifact(portable)
        module.operation.walk(note)
    kernels = (each for each in targets if not each.startswith(_ANNOTATION_PREFIXES))
    return sorted(each for each in kernels if each not in _ANNOTATIONS)
