"""Keeps the machine code of kernels for as long as Python or an executable can reach it.

XLA cannot forget a handler, so there is one for all kernels, and a call names its kernel by a key.
An executable from the warm-start cache may be loaded before its kernel is.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jax

from lowering.native import machine_code
from lowering.native.buffers import aligned
from lowering.native.kernel import TASK, Interface

TARGET = "tracer_native"

_LOCK = threading.RLock()
_CONTROL_SIZE = 64


class _Record(ctypes.Structure):
    """`%Kernel` in handler.ll."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("task", "pins", "tasks", "workers", "scratch_size", "head_size")
    ]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Compiled code. It stays loaded while this object or an executable that calls it lives."""

    key: str
    interface: Interface
    scratch_size: int
    """Of all its workers, with the handler's own part."""


_records: dict[str, _Record] = {}
_libraries: dict[str, Any] = {}
_kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()


def _kept_for_good(thing: Any) -> Any:
    """XLA may still let go of an executable while Python is shutting down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _record(key: str) -> _Record:
    if key not in _records:
        _records[key] = _kept_for_good(_Record())
    return _records[key]


@functools.cache
def register() -> None:
    """Tells XLA of the handler."""
    text = resources.files(__package__).joinpath("handler.ll").read_text()
    names = ["instantiate", "execute", "pin", "unpin", "state_type", "find_and_pin"]
    handler = machine_code.load(machine_code.compile_text(text, machine_code.host()), names)
    pin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(handler["pin"])

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    def find_and_pin(key: int, length: int) -> int:
        with _LOCK:
            address = ctypes.addressof(_record(ctypes.string_at(key, length).decode()))
            pin(address)
        return address

    callback = ctypes.cast(find_and_pin, ctypes.c_void_p).value
    ctypes.c_void_p.from_address(handler["find_and_pin"]).value = callback
    type_info = (ctypes.c_int64 * 3)(24, 0, handler["unpin"])
    _kept_for_good((handler, find_and_pin, type_info))
    state = {"type_id": handler["state_type"], "type_info": ctypes.addressof(type_info)}
    stages = {name: handler[name] for name in ("instantiate", "execute")}
    jax.ffi.register_ffi_type(TARGET, _capsules(state), platform="cpu")
    jax.ffi.register_ffi_target(TARGET, _capsules(stages), platform="cpu")


def is_registered() -> bool:
    return register.cache_info().currsize > 0


def expect_kernels() -> None:
    """Lets XLA load an executable that calls kernels, before any of them is loaded."""
    if not machine_code.why_unavailable():
        with _LOCK:
            register()


def _capsules(addresses: dict[str, int]) -> Any:
    return {name: jax.ffi.pycapsule(ctypes.c_void_p(at)) for name, at in addresses.items()}


def loaded(key: str) -> Kernel | None:
    return _kernels.get(key)


def load(key: str, object_file: bytes, interface: Interface) -> Kernel:
    head_size = _CONTROL_SIZE + aligned(8 * (interface.buffer_count + 2))
    with _LOCK:
        register()
        size = head_size + interface.workers * interface.scratch_size
        kernel = _kernels.setdefault(key, Kernel(key, interface, size))
        free_unused()
        if key not in _libraries:
            _libraries[key] = machine_code.load(object_file, [TASK])
            record = _record(key)
            record.tasks, record.workers = interface.tasks, interface.workers
            record.scratch_size, record.head_size = interface.scratch_size, head_size
            record.task = _libraries[key][TASK]
    return kernel


def free_unused() -> int:
    """Frees the code that nothing can call any more, and gives the number of kernels left."""
    with _LOCK:
        for key in [key for key in _libraries if key not in _kernels and not _records[key].pins]:
            _records[key].task = 0
            _libraries.pop(key).close()
        return len(_libraries)
