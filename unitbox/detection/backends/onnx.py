"""ONNX Runtime on the CPU."""

import importlib
import json
import os
import threading
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from unitbox.errors import UnitBoxError, format_exception_reason
from unitbox.media.resizing import to_nchw_float
from unitbox.metadata import WEIGHTS_DIRECTORY, ModelMetadata
from unitbox.parallel import is_thread_pool_active

# The import runs while the caller decodes its first image.
_import_thread = threading.Thread(target=importlib.import_module, args=["unitbox.detection.backends.runtime"])
_import_thread.start()
_session_lock = threading.Lock()  # Otherwise each thread of a pool would load its own copy of the model.
if hasattr(os, "register_at_fork"):
    # A child would inherit the import's lock, or this one, without the thread that releases it.
    os.register_at_fork(before=_import_thread.join)
    os.register_at_fork(
        before=_session_lock.acquire, after_in_parent=_session_lock.release, after_in_child=_session_lock.release
    )


class OnnxBackend:
    batch_size = 1

    def __init__(self, path: Path, model: bytes, threads: int) -> None:
        self._path, self._model, self._threads, self.checksum = path, model, threads, zlib.crc32(model)
        self._sessions: dict[tuple[int, int], tuple[Any, str, list[str]]] = {}
        checkpoint = path.with_suffix(".safetensors")
        # The paper's graph reads its weights from its checkpoint, so that the package holds them once.
        self._weights_path = checkpoint if path == WEIGHTS_DIRECTORY / "paper.onnx" else None
        if path.parent == WEIGHTS_DIRECTORY and checkpoint.exists():  # Its header has the same metadata.
            with checkpoint.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self.metadata = ModelMetadata.from_metadata(header["__metadata__"], path)
            return
        session, _, output_names = self._get_session()
        self.metadata = ModelMetadata.from_metadata(session.get_modelmeta().custom_metadata_map, path)
        required = ["landmarks"] if self.metadata.network == "landmarks" else ["scores", "distances_tblr"]
        if not set(required) <= set(output_names):
            raise UnitBoxError(f"{path}: its outputs must include {required}, got {output_names}")

    def run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        session, input_name, output_names = self._get_session()
        try:
            outputs = session.run(
                output_names, {input_name: pixels if input_name == "pixels" else to_nchw_float(pixels)}
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise UnitBoxError(f"{self._path}: the model cannot be run: {format_exception_reason(error)}") from error
        return dict(zip(output_names, outputs, strict=True))

    def _get_session(self) -> tuple[Any, str, list[str]]:
        """Return a session, its input name and its output names. A forked child lacks its parent's threads."""
        key = (0, 1) if self._threads == 1 or is_thread_pool_active() else (os.getpid(), self._threads)
        if key not in self._sessions:
            with _session_lock:
                if key not in self._sessions:
                    self._sessions[key] = self._open_session(key[1])
        return self._sessions[key]

    def _open_session(self, threads: int) -> tuple[Any, str, list[str]]:
        from unitbox.detection.backends.runtime import open_session

        try:
            session = open_session(self._model, threads, self._weights_path)
        except Exception as error:
            raise UnitBoxError(f"{self._path}: not a whole ONNX or safetensors model") from error
        return session, session.get_inputs()[0].name, [x.name for x in session.get_outputs()]
