"""What outlives a process: XLA's executables, and the autotuner's decisions."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from tracer.ir import compat
from tracer.jit.files import write_atomically
from tracer.jit.prefetching import Prefetcher

_chosen: Path | None = None
_prefetcher: Prefetcher | None = None


def enable_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled programs and tuning decisions on disk, so that later processes start warm.

    This turns on JAX's persistent compilation cache, for `jax.jit` too. Processes may share the
    directory, which is by default `$TRACER_CACHE_DIR` or else `~/.cache/tracer`. It holds machine
    code, so only those whom you trust may write to it.
    """
    global _chosen, _prefetcher
    root = Path(directory).expanduser().absolute() if directory else _usual_directory()
    store = _Executables(root / "executables")
    try:
        store._path.mkdir(parents=True, exist_ok=True)
        if not any(store._path.iterdir()):  # a filled cache is of use even if it is read-only
            tempfile.TemporaryFile(dir=store._path).close()
    except OSError as error:
        raise OSError(error.errno, f"Cannot keep a cache in {root}: {error.strerror}") from None
    compat.keep_executables_in(store)
    _chosen, _prefetcher = root, None
    with suppress(compat.MissingInternalError):  # warm starts are then only slower
        prefetcher = Prefetcher(store)
        compat.load_executables_with(prefetcher.read)
        _prefetcher = prefetcher
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", str(store._path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def expect_compilation(name: str, arguments: Any) -> None:
    if _prefetcher:
        _prefetcher.expect(name, arguments)


def cache_directory() -> Path:
    return _chosen or _usual_directory()


def _usual_directory() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("TRACER_CACHE_DIR") or caches / "tracer").absolute()


class _Executables:
    """In place of JAX's own files, which it writes in place, never mends, and may not check."""

    def __init__(self, path: Path) -> None:
        self._path = path  # JAX reads it by this name

    def get(self, key: str) -> bytes | None:
        try:
            entry = self._file(key).read_bytes()
        except OSError:
            return None
        checksum, value = entry[:32], entry[32:]
        return value if checksum == _checksum(key, value) else None

    def put(self, key: str, value: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        write_atomically(self._file(key), _checksum(key, value) + value)

    def _file(self, key: str) -> Path:
        return self._path / key[-200:]  # a key starts with the function's name, of any length


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
