"""Keeping the memory that XLA frees, so that the next call need not fault it in again."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # of glibc's `mallopt`
_MOST_BYTES = 2**31 - 1  # it takes a C int


def keep_memory(most_bytes: int = 2**30) -> bool:
    """Have this process keep freed memory, and return whether it can. That needs glibc.

    XLA frees a program's temporaries after each call, and glibc hands large blocks back to the
    system, so each call pays for page faults. This changes the allocator of the whole process, for
    good. Call it before JAX first runs anything, since threads that exist keep their own heaps.

    Args:
        most_bytes: Once this much is free at the end of the heap, it goes back to the system. Gaps
            between blocks that are in use are kept too, so the process never grows past its peak.
    """
    if not isinstance(most_bytes, int) or not 0 <= most_bytes <= _MOST_BYTES:
        raise ValueError(
            f"most_bytes is a whole number from 0 to {_MOST_BYTES}, not {most_bytes!r}."
        )
    if platform.libc_ver()[0] != "glibc":
        return False
    settings = {_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: most_bytes}
    return all(ctypes.CDLL(None).mallopt(*each) for each in settings.items())
