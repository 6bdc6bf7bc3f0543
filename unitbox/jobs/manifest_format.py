"""The format of `.unitbox`: JSON lines `[source, event, value]`, where `source` is a name relative to the job's root.

    kind     the directory's kind of output, such as "blur"
    begin    [job id, *SourceIdentity]
    file     [output name, checksum, fingerprint]
    result   one frame's `Result.to_record()`
    gone     the name of a deleted output
    done     the cache key: a hash of the source's fingerprint and the job's settings

Version 1 had no `kind`, a null `begin`, and no fingerprint in `file`. See `migration.py` for what replaces them.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

MANIFEST_NAME = ".unitbox"
_CHECKSUM_BLOCK_BYTES = 2**16


class Entry(NamedTuple):
    source: str
    event: str
    value: Any

    def encode(self) -> bytes:
        return json.dumps(self, separators=(",", ":")).encode() + b"\n"


def read_entries(path: Path, start: int = 0, stop: float = float("inf")) -> Iterator[tuple[Entry | None, int]]:
    """Yield each complete line between the byte offsets `start` and `stop` (None if invalid), and its end offset."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(start)
        for line in file:
            if start >= stop or not line.endswith(b"\n"):
                return
            start += len(line)
            yield _parse_entry(line), start


def _parse_entry(line: bytes) -> Entry | None:
    """A manifest is untrusted input, so an output name that leads out of its directory is invalid."""
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case [str(source), "file", ([str(name), int()] | [str(name), int(), str()]) as value]:
                if not Path(name).anchor and ".." not in Path(name).parts:
                    return Entry(source, "file", value)
            case [str(source), "begin", None | [str(), str(), str(), str()] as value]:
                if value is None or value[0].isalnum():
                    return Entry(source, "begin", value)
            case [str(source), "kind" | "done" | "gone" as event, str(value)]:
                return Entry(source, event, value)
            case [str(source), "result", dict(value)]:
                return Entry(source, "result", value)
    return None


def compute_checksum(path: Path) -> int | None:
    """Combine the size of `path` with a CRC of its first and last 64 KiB. Return None if it is not a readable file."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(_CHECKSUM_BLOCK_BYTES)
            size = os.fstat(file.fileno()).st_size
            file.seek(max(len(head), size - _CHECKSUM_BLOCK_BYTES))
            return size << 32 | zlib.crc32(head + file.read())
    except (OSError, ValueError):
        return None
