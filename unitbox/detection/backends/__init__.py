"""The runtimes that run a model."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from unitbox.errors import UnitBoxError, require_extra
from unitbox.media.files import read_bytes
from unitbox.metadata import ModelMetadata


class Backend(Protocol):
    metadata: ModelMetadata
    batch_size: int  # How many frames are worth gathering for one call of the loop.
    checksum: int  # Of the model's weights and metadata.

    def run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """Return the network's outputs, by the names of an exported file, for RGB uint8 `pixels` (n, h, w, 3)."""
        ...


def open_backend(model: Path | Any, device: str, threads: int) -> Backend:
    """Open an ONNX file, a checkpoint or a `unitbox.nn` model."""
    content = read_bytes(model) if isinstance(model, Path) else None
    if content is None or content[8:10] == b'{"':  # safetensors: eight bytes of length, then JSON
        with require_extra("train", f"{model}: a checkpoint" if device == "cpu" else f"device {device}"):
            from unitbox.detection.backends.pytorch import open_torch_backend
        return open_torch_backend(model, device, threads)
    if device != "cpu":
        raise UnitBoxError(f"{model}: an ONNX model runs on the CPU; for device {device}, give its checkpoint")
    from unitbox.detection.backends.onnx import OnnxBackend

    return OnnxBackend(model, content, threads)
