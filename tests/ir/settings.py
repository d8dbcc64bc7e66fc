"""The settings that JAX means to turn on by default."""

from contextlib import contextmanager

import jax

_NAMES = ["jax_remat3", "jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3"]
PRESENT = [name for name in _NAMES if hasattr(jax.config, name)]
COMING_DEFAULTS = [*([name] for name in PRESENT), PRESENT]


@contextmanager
def switched_on(names):
    """Meanwhile these are on, and the others off."""
    before = {name: getattr(jax.config, name) for name in PRESENT}
    try:
        for name in PRESENT:
            jax.config.update(name, name in names)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
