"""`SpmdConfig`, the flags and files that fill it in, and the start-up that they ask for."""

from sharding.config.files import presets
from sharding.config.spmd import (
    Source,
    SpmdConfig,
    View,
    _Setting,
    configured_by_flags,
    merged,
    without_cpu_devices,
    without_flags_placing,
)

__all__ = [
    "Source",
    "SpmdConfig",
    "View",
    "_Setting",  # pickles made by version 0.1.0 look for it here
    "configured_by_flags",
    "merged",
    "presets",
    "without_cpu_devices",
    "without_flags_placing",
]
