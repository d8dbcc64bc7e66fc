"""Keeps the cache within its size, by removing the entries that were used longest ago.

Processes share a cache without a lock. An entry is one file, which appears whole, and a reader that
finds it gone has a miss. Each writer trims after it writes, so the last one leaves the cache within
its limit. A file's modification time is the time of its last use.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracer.jit.files import SCRATCH_PREFIX

_ABANDONED_AFTER = 24 * 3600  # seconds

# Listing many entries takes longer than a small compilation. So a process lists them again only
# when it has added this share of the limit.
_QUICK_TO_LIST, _SLACK = 1000, 0.01


class _Entry(NamedTuple):
    last_used: int
    size: int
    path: str


def note_use(path: Path) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)  # anyone who may write can do this, but its clock is coarse
        now = time.time_ns()
        os.utime(path, ns=(now, now))


class Evictor:
    """For the files that have such names in these folders."""

    def __init__(self, folders: Sequence[Path], names: re.Pattern[str]) -> None:
        self._folders, self._names = folders, names
        self._count = self._added = 0  # entries at the last trim, and our bytes since

    def note_added(self, size: int, limit: int) -> None:
        self._added += size
        if self._count < _QUICK_TO_LIST or self._added > _SLACK * limit:
            self.trim(limit)

    def trim(self, limit: int) -> None:
        """Until the entries hold at most `limit` bytes together."""
        entries = sorted(x for folder in self._folders for x in _entries(folder, self._names))
        self._count, self._added = len(entries), 0
        excess = sum(each.size for each in entries) - limit
        for entry in entries:
            if excess <= 0:
                return
            with suppress(OSError):  # it is not ours to remove
                Path(entry.path).unlink(missing_ok=True)
                excess -= entry.size


def _entries(folder: Path, names: re.Pattern[str]) -> Iterator[_Entry]:
    """On the way, it removes what a writer that was killed has left."""
    with suppress(OSError), os.scandir(folder) as listing:
        for each in listing:
            with suppress(OSError):  # another process has removed it
                status = each.stat(follow_symlinks=False)
                is_old = time.time() - status.st_mtime > _ABANDONED_AFTER
                if each.is_file(follow_symlinks=False) and names.fullmatch(each.name):
                    yield _Entry(status.st_mtime_ns, status.st_size, each.path)
                elif is_old and each.name.startswith(SCRATCH_PREFIX):
                    shutil.rmtree(each.path)
