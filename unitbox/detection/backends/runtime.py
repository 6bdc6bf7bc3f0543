"""ONNX Runtime sessions, with telemetry off."""

import ctypes
import os
import weakref
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.

import onnxruntime
from onnxruntime import InferenceSession

onnxruntime.disable_telemetry_events()

_threaded: weakref.WeakSet[InferenceSession] = weakref.WeakSet()


def open_session(model: bytes, threads: int, weights_path: Path | None = None) -> InferenceSession:
    """`weights_path` is the file that holds the model's external data, if it has any."""
    options = onnxruntime.SessionOptions()
    if weights_path:
        weights = weights_path.read_bytes()
        options.add_external_initializers_from_files_in_memory([weights_path.name], [weights], [len(weights)])
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_mem_pattern = False  # It keeps a plan for every input size that it has ever seen.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    if threads > 1:
        _threaded.add(session)
    return session


def _never_free_inherited_sessions() -> None:
    """Freeing one waits for its threads, which a forked child does not have."""
    for session in _threaded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited_sessions)
