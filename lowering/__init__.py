"""The operations that we lower better than XLA does on some platform.

This package speaks JAX's vocabulary (primitives, params, functions on arrays) and knows nothing
of tracer's graphs. It is internal: users import `tracer`.
"""

from lowering import cpu
from lowering.registry import Context, Lowering, Unsuitable, registered

__all__ = ["Context", "Lowering", "Unsuitable", "cpu", "registered"]
