"""The traces under which a function is captured, so that it behaves as it does under `jax.grad`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax import lax
from jax.extend import core

from tracer.ir import compat

Process = Callable[[Any], Any]  # hands one operation to the trace that it is given


class Intercepting(jax.core.Trace):
    """Stands between the function and the trace `parent_trace`."""

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace = core.find_top_trace(())
        self.requires_low = self.parent_trace.requires_low

    def hand_on(self, process: Process, has_rule: bool = False) -> Any:
        raise NotImplementedError

    def process_call(self, *args: Any, **params: Any) -> Any:
        return self.hand_on(lambda trace: trace.process_call(*args, **params))

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        return self.hand_on(lambda trace: trace.process_shard_map(*args, **params))

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, operands: Any, /, **params: Any
    ) -> Any:
        with core.set_current_trace(self.parent_trace):
            fun = compat.batched_like_jvp(fun, jvp, operands)
        args = (primitive, fun, jvp, operands)
        return self.hand_on(
            lambda trace: trace.process_custom_jvp_call(*args, **params), has_rule=True
        )

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, forward: Any, backward: Any, operands: Any, /, **params: Any
    ) -> Any:
        with core.set_current_trace(self.parent_trace):
            fun = compat.batched_like_vjp(fun, forward, operands, params["out_trees"])

        def custom_vjp(*given: Any) -> Any:
            trace = core.find_top_trace(())
            return trace.process_custom_vjp_call(primitive, fun, forward, backward, given, **params)

        return self.call_custom_vjp(custom_vjp, operands)

    def call_custom_vjp(self, call: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return self.hand_on(lambda _: call(*operands), has_rule=True)


class _Staging(Intercepting):
    """Its parent is writing a jaxpr, and gets every operation."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def hand_on(self, process: Process, has_rule: bool = False) -> Any:
        return process(self.parent_trace)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(value)

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        if primitive.name in ("jit", "convert_element_type"):
            with core.set_current_trace(self.parent_trace):
                operands = [kept_boolean(each) for each in operands]
        types = [jax.typeof(each) for each in operands]
        return primitive.bind_with_trace(self.parent_trace, operands, types, params)

    def call_custom_vjp(self, call: Callable[..., Any], operands: Sequence[Any]) -> Any:
        # JAX refuses a rule that closes over a value of the very jaxpr that holds the call.
        with core.set_current_trace(self.parent_trace):
            return compat.jit(call)(*operands)


@contextmanager
def intercepted() -> Iterator[None]:
    """For the body of a function whose jaxpr is being written."""
    with core.set_current_trace(_Staging()):
        yield


def kept_boolean(operand: Any) -> Any:
    """JAX would fold the cast of a constant boolean into a number, which is no mask."""
    is_flag = compat.is_literal(operand) and jax.typeof(operand).dtype == bool
    return lax.copy_p.bind(operand) if is_flag else operand
