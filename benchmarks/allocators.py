"""The two ways in which a benchmark's process can get its memory.

By default glibc hands large blocks back to the kernel, so every call pays page faults for its
temporaries, and a program that needs fewer of them gains. With freed memory kept neither side pays,
and what is left is the gain in computation. glibc reads these settings when a process starts.
"""

import os
import platform

DEFAULT, KEPT = "default", "kept"
DESCRIPTIONS = {DEFAULT: "with the allocator as it comes", KEPT: "with freed memory kept"}
_KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 * 2**30),
}


def is_available(allocator: str) -> bool:
    return allocator == DEFAULT or platform.libc_ver()[0] == "glibc"


def environment(allocator: str) -> dict[str, str]:
    """This process's environment, with that allocator's settings in place of any that it has."""
    others = {name: value for name, value in os.environ.items() if name not in _KEEP_FREED_MEMORY}
    return others | _KEEP_FREED_MEMORY if allocator == KEPT else others
