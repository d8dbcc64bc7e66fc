"""The bytes of an artifact: a header, a manifest in JSON, and each platform's StableHLO.

Every version starts with the magic and the version number. docs/export.md gives the layout.
"""

import hashlib
import itertools
import json
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

VERSION = 2
_MAGIC = b"\x89TRACER\n"
_HEADER = struct.Struct("<8sIQ32s")  # the magic, the version, the body's length and its SHA-256


class ArtifactError(ValueError):
    """A file cannot be loaded: it is no artifact, or it is truncated, corrupt or too new."""


def pack(manifest: Mapping[str, Any], blobs: Sequence[bytes]) -> bytes:
    line = json.dumps({**manifest, "sizes": [len(each) for each in blobs]}).encode()
    body = b"".join([line, b"\n", *blobs])
    return _HEADER.pack(_MAGIC, VERSION, len(body), hashlib.sha256(body).digest()) + body


def unpack(path: Path) -> tuple[int, dict[str, Any], list[bytes]]:
    """The version, manifest and programs. Nothing is parsed before the checksum holds."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise ArtifactError(f"{path} is not a tracer artifact, or its start is corrupt.")
        if len(header) < _HEADER.size:
            raise ArtifactError(f"{path} is truncated: it has only {len(header)} bytes.")
        _, version, length, checksum = _HEADER.unpack(header)
        if version > VERSION:
            raise ArtifactError(
                f"{path} has format version {version}, which is newer than the {VERSION} that this "
                "tracer reads. Upgrade tracer; if there is no newer one, the file is corrupt."
            )
        body = file.read()
    if len(body) < length:
        raise ArtifactError(
            f"{path} is truncated or corrupt: it has {len(header) + len(body):,} bytes "
            f"of {len(header) + length:,}. Copy or export it again."
        )
    if not version or len(body) > length or hashlib.sha256(body).digest() != checksum:
        raise ArtifactError(f"{path} is corrupt: its checksum is wrong. Copy or export it again.")
    line, _, rest = body.partition(b"\n")
    manifest = json.loads(line)
    ends = itertools.accumulate(manifest.pop("sizes"), initial=0)
    return version, manifest, [rest[start:end] for start, end in itertools.pairwise(ends)]
