"""The identity of a source file. It holds only hashes, because manifests are published along with their outputs."""

import hashlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from unitbox.errors import FileError
from unitbox.media.files import compute_fingerprint


class SourceIdentity(NamedTuple):
    """`status_hash` covers the file's size, inode and timestamps. `fingerprint` is empty for a pipe."""

    path_hash: str
    status_hash: str
    fingerprint: str


def compute_hash(value: object) -> str:
    """Return a 64-bit hash of `ascii(value)`, in hexadecimal."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def compute_path_hash(path: Path) -> str:
    return compute_hash(os.path.abspath(path))  # noqa: PTH100


def identify_source(path: Path, known: SourceIdentity | None = None) -> SourceIdentity:
    """Return the identity of `path`. The content is not read if the file's status is the same as in `known`."""
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise FileError.of(path, error) from error
    path_hash = compute_path_hash(path)
    if not stat.S_ISREG(status.st_mode):
        return SourceIdentity(path_hash, "", "")
    status_hash = compute_hash((path_hash, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    if known and known.status_hash == status_hash:
        return known
    return SourceIdentity(path_hash, status_hash, compute_fingerprint(path))


def check_source_unchanged(path: Path, identity: SourceIdentity) -> None:
    if identify_source(path, identity).fingerprint != identity.fingerprint:
        raise FileError(path, "the file changed while it was being processed; run again once it is complete")
