"""Regenerate the derived files in unitbox/weights/ from the checkpoints there.

Run it after changing a checkpoint, its metadata, or the pyramid's code.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from unitbox.export.bundled import get_standalone_path
from unitbox.export.calibration import find_calibration_images
from unitbox.export.external_data import create_external_data_model
from unitbox.export.graph import create_network_model
from unitbox.export.standalone import create_standalone_model
from unitbox.media.files import write_file
from unitbox.metadata import BUNDLED_CHECKPOINT, LANDMARKS_ONNX, resolve_model_path

TARGETS = ("paper", "lite", "landmarks", "standalone")


def save_model(path, model):
    write_file(path, model.SerializeToString(), durable=True)
    print(f"{path}: {path.stat().st_size:,} bytes", flush=True)


def store_kernels_as_float16(graph):
    """Halve the download. A runtime folds each Cast when it loads the model."""
    for tensor in graph.initializer:
        if len(tensor.dims) == 4:
            name = tensor.name
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), f"{name}.stored"))
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", type=Path, help="a directory of training images (default: synthetic mosaics)")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=TARGETS)
    options = parser.parse_args()
    images = find_calibration_images(options.calibration)
    if "paper" in options.only:
        save_model(
            resolve_model_path("paper"), create_external_data_model(resolve_model_path("paper", checkpoint=True))
        )
    for name in ("lite", "landmarks"):  # In this order: the new lite.onnx detects the faces that calibrate landmarks.
        if name in options.only:
            save_model(
                resolve_model_path(name), create_network_model(resolve_model_path(name, checkpoint=True), images)
            )
    if "standalone" in options.only:
        # In WebAssembly, float32 arithmetic is faster than INT8.
        detector = create_network_model(BUNDLED_CHECKPOINT)
        store_kernels_as_float16(detector.graph)
        save_model(get_standalone_path(landmarks=False), create_standalone_model(detector))
        save_model(get_standalone_path(landmarks=True), create_standalone_model(detector, onnx.load(LANDMARKS_ONNX)))


if __name__ == "__main__":
    main()
