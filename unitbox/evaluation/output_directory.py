"""Overwrite protection for the files of `unitbox eval --out`."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from unitbox.errors import UnitBoxError
from unitbox.media.files import compute_fingerprint, read_text, write_file

_MANIFEST_NAME = ".unitbox-eval"  # A JSON object from relative paths to fingerprints.


@contextmanager
def protect_outputs(directory: Path | None, names: Sequence[str], overwrite: bool) -> Iterator[None]:
    """Guard a block that writes the files `names` in `directory`, if `directory` is not None.

    On entry, raise if one exists and is not an unmodified output of an earlier evaluation. On exit, record the files.
    """
    if directory is None:
        yield
        return
    if directory.exists() and not directory.is_dir():
        raise UnitBoxError(f"{directory}: --out must be a directory, but this is a file")
    recorded = _read_manifest(directory)
    before = _compute_fingerprints(directory, names)
    for name, fingerprint in before.items():
        if not overwrite and recorded.get(name) != fingerprint:
            raise UnitBoxError(
                f"{directory / name}: output file exists and does not match the manifest "
                f"{directory / _MANIFEST_NAME}; pass --overwrite to replace it"
            )
    is_complete = False
    try:
        yield
        is_complete = True
    finally:
        after = _compute_fingerprints(directory, names)
        if written := {name: value for name, value in after.items() if is_complete or before.get(name) != value}:
            write_file(directory / _MANIFEST_NAME, json.dumps(_read_manifest(directory) | written))


def _compute_fingerprints(directory: Path, names: Sequence[str]) -> dict[str, str]:
    return {name: compute_fingerprint(directory / name) for name in names if os.path.lexists(directory / name)}


def _read_manifest(directory: Path) -> dict[str, str]:
    """A missing or invalid manifest counts as empty, so that every existing file is protected."""
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(read_text(directory / _MANIFEST_NAME)))
    return {}
