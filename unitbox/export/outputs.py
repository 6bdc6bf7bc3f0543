"""Which existing files `unitbox export` may replace. This module needs neither PyTorch nor `onnx`."""

import json
import re
from pathlib import Path

from unitbox.errors import FileError, UnitBoxError
from unitbox.metadata import WEIGHTS_DIRECTORY

_MAX_METADATA_BYTES = 2**24
# Protocol Buffers serialise an ONNX model's metadata last: the key `unitbox`, then the length and text of its value.
_ONNX_METADATA = re.compile(rb'\x0a\x07unitbox\x12[\x80-\xff]*[\x00-\x7f]\{"format_version"[ -~]*\}\Z')


def check_output_path(out: Path, checkpoint: Path, overwrite: bool) -> None:
    """Raise an error if `out` is `checkpoint` or, unless `overwrite` is true, a file that export did not write."""
    if not out.exists():
        return
    if checkpoint.exists() and out.samefile(checkpoint):
        raise UnitBoxError(f"{out}: is the input checkpoint itself; choose another --out")
    if not out.is_file():
        raise UnitBoxError(f"{out}: --out must be a regular file")
    if not overwrite and (out.resolve().parent == WEIGHTS_DIRECTORY.resolve() or not _is_exported_file(out)):
        raise UnitBoxError(f"{out}: output file exists and is not an earlier export; pass --overwrite to replace it")


def _is_exported_file(path: Path) -> bool:
    """Return whether `path` is one of our ONNX files, or a float16 checkpoint, which training never writes."""
    try:
        with path.open("rb") as file:
            head = file.read(_MAX_METADATA_BYTES)
            file.seek(max(0, path.stat().st_size - _MAX_METADATA_BYTES))
            tail = file.read()
    except OSError as error:
        raise FileError.of(path, error) from error
    if head[8:10] != b'{"':  # safetensors: eight bytes of length, then JSON
        return _ONNX_METADATA.search(tail) is not None
    try:
        header = json.loads(head[8 : 8 + int.from_bytes(head[:8], "little")])
        return "unitbox" in header.pop("__metadata__") and any(entry["dtype"] == "F16" for entry in header.values())
    except (ValueError, KeyError, TypeError):
        return False
