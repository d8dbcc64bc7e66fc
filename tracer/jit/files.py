"""Writing a file that others may be reading."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    """Whatever goes wrong, `path` holds its old contents or all of the new."""
    path = path.resolve()  # a link stays a link
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(contents)
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tracer-") as scratch:
        with (part := Path(scratch, "part")).open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
