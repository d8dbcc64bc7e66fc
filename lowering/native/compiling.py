"""Compiles and loads a kernel, unless it is in memory or on disk already."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from typing import Protocol

from jax.extend.mlir import ir

from lowering.native import machine_code, runtime
from lowering.native.kernel import Interface, Source, write_kernel
from lowering.native.reading import read
from lowering.native.tiling import Tiling


class Store(Protocol):
    """Bytes by key, which outlive the process. It gives back only what is whole."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


_COMPILER = ThreadPoolExecutor(1, "tracer-llvm")  # llvmlite does one thing at a time
_store: Store | None = None
_drafts: weakref.WeakValueDictionary[str, Draft] = weakref.WeakValueDictionary()


def keep_kernels_in(store: Store) -> None:
    global _store
    _store = store


@functools.cache
def _compiler_digest() -> bytes:
    """Changes with anything but the program that decides the machine code."""
    digest = hashlib.sha256(repr((machine_code.host(), machine_code.llvm_version())).encode())
    package = resources.files(__package__)
    files = [*package.iterdir(), *package.joinpath("routines").iterdir()]
    for file in sorted(files, key=lambda file: file.name):
        if file.is_file():
            digest.update(file.read_bytes())
    return digest.digest()


class Draft:
    """A kernel whose code is written. Another thread compiles it while the passes go on."""

    @staticmethod
    def named(name: str, write: Callable[[], Source]) -> Draft:
        """`name` must say all that decides what `write` writes."""
        key = hashlib.sha256(_compiler_digest() + name.encode()).hexdigest()
        return _drafts.get(key) or _drafts.setdefault(key, Draft(key, write))

    @staticmethod
    def of(module: ir.Module, cancels_exponentials: bool, tiling: Tiling | None = None) -> Draft:
        """It changes `module`. `cancels_exponentials`: whether XLA takes `log(exp(x))` for `x`.

        With a `tiling`, the module is for one tile, and its last argument is where that starts.

        Raises:
            UnsupportedError: If the module holds something that kernels do not cover.
        """

        def write() -> Source:
            program = read(module, cancels_exponentials)
            return write_kernel(program, machine_code.host().vector_bytes, tiling=tiling)

        text = str(module.operation.get_asm(enable_debug_info=False))
        return Draft.named(f"{cancels_exponentials} {tiling} {text}", write)

    def __init__(self, key: str, write: Callable[[], Source]) -> None:
        self.key, self._lock = key, threading.Lock()
        self._kernel = runtime.loaded(self.key)
        self._object_file: Callable[[], bytes]
        if self._kernel is not None:
            self.interface = self._kernel.interface
        elif _store is not None and (entry := _store.get(self.key)):
            header, _, object_file = entry.partition(b"\n")
            self.interface = Interface(**json.loads(header))
            self._object_file = lambda: object_file
        else:
            source = write()
            self.interface = source.interface
            compiling = _start_compiling(source.text)
            weakref.finalize(self, compiling.cancel)
            self._object_file = functools.partial(_kept, key, source.interface, compiling)

    def kernel(self) -> runtime.Kernel:
        with self._lock:
            if self._kernel is None:
                self._kernel = runtime.load(self.key, self._object_file(), self.interface)
                self._object_file = bytes  # lets go of the object file
        return self._kernel


def _start_compiling(text: str) -> Future[bytes]:
    try:
        return _COMPILER.submit(machine_code.compile_text, text, machine_code.host())
    except RuntimeError:  # pools take no work once the main thread has ended, though others go on
        done: Future[bytes] = Future()
        done.set_result(machine_code.compile_text(text, machine_code.host()))
        return done


def _kept(key: str, interface: Interface, compiling: Future[bytes]) -> bytes:
    """The object file, which goes into the store now that a program needs it."""
    object_file = compiling.result()
    if _store is not None:
        header = json.dumps(dataclasses.asdict(interface)).encode()
        _store.put(key, header + b"\n" + object_file)
    return object_file
