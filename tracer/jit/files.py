"""Writing a file that others may be reading."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

SCRATCH_PREFIX = ".tracer-"


def write_atomically(path: Path, contents: bytes) -> None:
    """Whatever goes wrong, `path` holds its old contents or all of the new."""
    path = path.resolve()  # a link stays a link
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(contents)
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=SCRATCH_PREFIX) as scratch:
        with (part := Path(scratch, "part")).open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        _copy_permissions(path, part)
        part.replace(path)


def _copy_permissions(old: Path, new: Path) -> None:
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    if hasattr(os, "chown"):
        # Separately, because anyone may choose among their own groups, but only root an owner.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    with suppress(PermissionError):  # some file systems have no modes
        new.chmod(stat.S_IMODE(status.st_mode))
