"""Loads a cached executable on another core while its function is still being traced.

JAX knows which executable it wants only after tracing and lowering, and loading then takes as long
again. So we guess that it wants the one of last time. It is used only if JAX asks for just that.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import jax

from lowering.native import runtime
from tracer.ir import compat


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, value: bytes) -> None: ...


class _Guess(NamedTuple):
    module: str  # how JAX's key for the function starts
    entry: str  # where the guess is stored
    request: bytes | None  # what JAX asked for last time
    loading: Future[Any] | None


class Prefetcher:
    """Only for programs on one CPU device: nothing else has been measured."""

    def __init__(self, store: Store) -> None:
        self._store, self._latest = store, threading.local()
        self._worker = ThreadPoolExecutor(1, "tracer-prefetch")

    def expect(self, name: str, arguments: Any) -> None:
        """A function of this name is about to be traced on these arguments."""
        traced = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.core.Tracer))
        facts = (jax.__version__, name, [str(jax.typeof(each)) for each in traced])
        entry = f"guess-{hashlib.sha256(repr(facts).encode()).hexdigest()}"
        if (guess := getattr(self._latest, "guess", None)) and guess.entry == entry:
            return  # it is traced again, for another plan
        loading = None
        if stored := self._store.get(entry):
            key, options, ids, *may_call_kernels = json.loads(stored)
            if any(may_call_kernels):
                runtime.expect_kernels()
            devices = [each for each in jax.local_devices() if each.id in ids]
            loading = self._worker.submit(compat.load_cached, key, bytes.fromhex(options), devices)
        self._latest.guess = _Guess(compat.cache_key_prefix(name), entry, stored, loading)

    def read(
        self, key: str, options: bytes, devices: Sequence[Any], load: Callable[[], Any]
    ) -> Any:
        """What `load` returns, which is JAX's way to read the executable for `key`."""
        guess: _Guess | None = getattr(self._latest, "guess", None)
        if guess is None or not key.startswith(guess.module):
            return load()
        self._latest.guess = None
        # The key alone will not do: newer versions of JAX give every device the same one.
        ids = [each.id for each in devices]
        request = json.dumps([key, options.hex(), ids, runtime.is_registered()]).encode()
        if guess.request == request and guess.loading and not guess.loading.exception():
            return guess.loading.result()
        if [each.platform for each in devices] == ["cpu"] and jax.process_count() == 1:
            with suppress(OSError):
                self._store.put(guess.entry, request)
        return load()
