"""A standalone ONNX file's accuracy and CPU time, beside `Detector`'s, both at the threshold of evaluation."""

import argparse
import time
from pathlib import Path

import numpy as np
from accuracy_and_time import compute_fddb_accuracy, compute_wider_accuracy
from timing import use_one_thread

from unitbox import Detector, Faces, read_image
from unitbox.datasets.fddb import read_fddb
from unitbox.detection.backends.runtime import open_session
from unitbox.evaluation import EVALUATION_THRESHOLD
from unitbox.evaluation.wider import read_ground_truth
from unitbox.export.bundled import get_standalone_path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("standalone", type=Path, nargs="?", default=get_standalone_path(landmarks=False))
    parser.add_argument("--model", help="the same model, for Detector (default: lite)")
    for name in ("--wider", "--fddb"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--every", type=int, default=1, help="use every Nth image")
    options = parser.parse_args()
    print(use_one_thread())
    session = open_session(options.standalone.read_bytes(), 1)
    threshold = np.array(EVALUATION_THRESHOLD, np.float32)

    def run_standalone(pixels):
        return Faces(
            *session.run(["boxes", "scores"], {"pixels": pixels, "threshold": threshold}), *pixels.shape[1::-1]
        )

    detectors = {
        "standalone": run_standalone,
        "Detector": Detector(options.model, threshold=EVALUATION_THRESHOLD, threads=1),
    }
    for title, images, compute_accuracy in (
        ("WIDER FACE, mean AP", read_ground_truth(options.wider)[:: options.every], compute_wider_accuracy),
        ("FDDB, discrete rate (%)", read_fddb(options.fddb)[:: options.every], compute_fddb_accuracy),
    ):
        detections = {name: [] for name in detectors}
        seconds = dict.fromkeys(detectors, 0.0)
        for image in images:
            pixels = read_image(image.path)
            for name, detect in detectors.items():
                start_time = time.process_time()
                detections[name].append(detect(pixels))
                seconds[name] += time.process_time() - start_time
        results = (
            f"{name} {compute_accuracy(images, faces):.2f} in {1000 * seconds[name] / len(images):.1f} ms"
            for name, faces in detections.items()
        )
        print(f"{title}, {len(images)} images: {', '.join(results)}")


if __name__ == "__main__":
    main()
