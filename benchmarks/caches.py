"""Hands executables from one worker process to the next, through JAX's persistent cache.

JAX stores none that calls back into Python, as Diffrax's do, so each process compiles those.
"""

from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def use_cache(root: str | None, *folders: str) -> None:
    """From now on keep executables in that folder under `root`, or nowhere if there is no root."""
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", root and str(Path(root, *folders)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
