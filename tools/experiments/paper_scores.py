"""Score models as the UnitBox paper does: FDDB's true positive rates, and box IoU against face height (figure 5).

The IoU is that of the box predicted at a face's centre, for the same WIDER FACE validation faces at each height.
"""

import argparse
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from unitbox import Detector, boxes, read_image
from unitbox.datasets import read_evaluation_split
from unitbox.datasets.fddb import FOLDS, read_fddb
from unitbox.detection.backends import Backend, open_backend
from unitbox.detection.batching import predict
from unitbox.evaluation import EVALUATION_THRESHOLD
from unitbox.evaluation.ellipses import to_rectangle_rows
from unitbox.evaluation.fddb import REPORTED_FALSE_POSITIVES, score_fddb
from unitbox.metadata import resolve_model_path
from unitbox.parallel import get_cpu_count

FACE_HEIGHTS = (16, 32, 64, 128, 256, 384)
MIN_SOURCE_HEIGHT = 64


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fddb", type=Path, required=True)
    parser.add_argument("--folds", type=int, nargs="+", default=FOLDS, help="false positive counts scale with these")
    parser.add_argument("--faces", type=int, default=200, help="the number of faces that the IoU is averaged over")


def predict_box(backend: Backend, pixels: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return the xyxy box that the cell at `point` (x, y) predicts."""
    (prediction,) = predict(backend, [pixels])
    columns, rows = (point[:, None] // backend.metadata.stride).astype(int)
    return prediction.decode_boxes(rows, columns)[0]


def compute_centre_iou(backend: Backend, pixels: np.ndarray, box: np.ndarray, face_height: int) -> float:
    scale, radius = face_height / (box[3] - box[1]), max(128, face_height)
    shift = radius - (box[:2] + box[2:]) / 2 * scale
    if scale < 0.7:  # `warpAffine` does not antialias.
        pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 / scale)
    crop = cv2.warpAffine(pixels, np.column_stack([np.eye(2) * scale, shift]), (2 * radius, 2 * radius))
    predicted = predict_box(backend, crop, np.array([radius, radius]))
    return float(boxes.compute_iou(predicted, box * scale + np.tile(shift, 2)))


def score_model(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Return the FDDB `curve` and `rates` (discrete and continuous), and the mean `ious` at `FACE_HEIGHTS`."""
    backend = open_backend(path, options.device, get_cpu_count())
    images = read_fddb(options.fddb, options.folds)
    detections = Detector(path, threshold=EVALUATION_THRESHOLD, device=options.device).stream(
        image.path for image in images
    )
    roc = score_fddb(images, to_rectangle_rows(list(detections)))
    faces = (
        (read_image(record.path), box)
        for record in read_evaluation_split(options.data)[1].records
        for box in record.labels.faces[:2]
        if box[3] - box[1] > MIN_SOURCE_HEIGHT
    )
    ious = [
        [compute_centre_iou(backend, pixels, box, height) for height in FACE_HEIGHTS]
        for pixels, box in itertools.islice(faces, options.faces)
    ]
    return {
        "curve": [roc.false_positives.tolist(), roc.discrete.tolist()],
        "rates": [roc.get_rates_at(count * len(options.folds) // len(FOLDS)) for count in REPORTED_FALSE_POSITIVES],
        "face_count": len(ious),
        "ious": np.mean(ious, axis=0).tolist(),
    }


def print_table(scores_by_name: Mapping[str, Mapping[str, Any]]) -> None:
    headings = [f"FDDB at {count}" for count in REPORTED_FALSE_POSITIVES] + ["Continuous"]
    headings += [f"IoU at {height} px" for height in FACE_HEIGHTS]
    print("| Model |", " | ".join(headings), "|\n" + "|---" * (len(headings) + 1) + "|")
    for name, scores in scores_by_name.items():
        values = [*(discrete for discrete, _ in scores["rates"]), scores["rates"][-1][1], *scores["ious"]]
        print(f"| {name} |", " | ".join(f"{value:.3f}" for value in values), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="checkpoints, or paper")
    parser.add_argument("--data", type=Path, required=True, help="WIDER FACE")
    parser.add_argument("--device", default="cpu")
    add_scoring_arguments(parser)
    options = parser.parse_args()
    print_table({name: score_model(resolve_model_path(name, checkpoint=True), options) for name in options.models})


if __name__ == "__main__":
    main()
