"""NumPy arrays that a function changes in place after it has used them.

Under an eager `jax.grad` each operation reads its operands at once. We run it later, so it must get
what the array held at the time.
"""

from typing import Any

import numpy as np

from tracer.gradients.closures import constants_in, with_values_replaced
from tracer.ir import compat
from tracer.ir.graph import Constant, Graph


class ChangedUnderRule(Exception):
    """A custom derivative rule runs after the function, and would read the later contents."""


class Snapshots:
    def __init__(self) -> None:
        self._latest: dict[Any, np.ndarray[Any, Any]] = {}  # by the memory that it was taken of
        self._watched: dict[Constant, np.ndarray[Any, Any]] = {}
        self._read_by_rules: set[Constant] = set()

    def take(self, operand: Any) -> Any:
        """A NumPy array as it is now, and anything else as it is."""
        if not isinstance(operand, np.ndarray) or getattr(operand, "weak_type", False):
            return operand
        memory = (operand.ctypes.data, operand.shape, operand.strides, operand.dtype, type(operand))
        if memory not in self._latest or not _same(self._latest[memory], operand):
            self._latest[memory] = compat.copy_of(operand)
        return self._latest[memory]

    def watch(self, graph: Graph, has_rule: bool) -> None:
        """Note what the arrays in `graph` hold. Its bodies stay the same, for JAX's caches."""
        for body in graph.walk():
            for constant in constants_in(body):
                if isinstance(constant.data, np.ndarray) and not _is_promoted_scalar(constant):
                    self._watched[constant] = self.take(constant.data)
                    if has_rule:
                        self._read_by_rules.add(constant)

    def as_watched(self, graph: Graph) -> Graph:
        """`graph`, with what each array held when its operation was recorded."""
        within = (constant for body in graph.walk() for constant in constants_in(body))
        changed = {
            constant: Constant(constant.type, self._watched[constant], constant.literal)
            for constant in within
            if constant in self._watched and self._has_changed(constant)
        }
        return graph.map_all(lambda body: with_values_replaced(body, changed)) if changed else graph

    def check_rules(self) -> None:
        if any(map(self._has_changed, self._read_by_rules)):
            raise ChangedUnderRule(
                "a custom_jvp or custom_vjp function closes over a NumPy array that then changes."
            )

    def _has_changed(self, constant: Constant) -> bool:
        return not _same(self._watched[constant], constant.data)


def _is_promoted_scalar(constant: Constant) -> bool:
    return constant.literal and constant.type.weak_type


def _same(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    return a.tobytes() == b.tobytes()
