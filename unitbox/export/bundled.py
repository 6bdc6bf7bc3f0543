"""The bundled standalone files, and their default threshold. This module needs neither PyTorch nor `onnx`."""

import struct
from pathlib import Path

from unitbox.metadata import WEIGHTS_DIRECTORY

# The end of the serialised initialiser `threshold`: its name, then the tag and length of its four bytes of data.
_THRESHOLD_PREFIX = b"\x42\x09threshold\x4a\x04"


def get_standalone_path(landmarks: bool) -> Path:
    return WEIGHTS_DIRECTORY / ("lite-standalone-landmarks.onnx" if landmarks else "lite-standalone.onnx")


def replace_default_threshold(model: bytes, threshold: float) -> bytes:
    """Return the standalone file `model` with another default for its input `threshold`."""
    before, after = model.split(_THRESHOLD_PREFIX)
    return before + _THRESHOLD_PREFIX + struct.pack("<f", threshold) + after[4:]
