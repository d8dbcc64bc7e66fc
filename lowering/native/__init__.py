"""Compiles StableHLO to one native function, which XLA calls through its FFI."""

from lowering.native.calling import call
from lowering.native.compiling import Draft, keep_kernels_in
from lowering.native.machine_code import why_unavailable
from lowering.native.program import UnsupportedError

__all__ = ["Draft", "UnsupportedError", "call", "keep_kernels_in", "why_unavailable"]
