"""The Helen dataset, with the 68 landmarks of Sagonas et al. in a .pts file beside each image."""

from pathlib import Path

import numpy as np

from unitbox import boxes
from unitbox.faces import Faces

_MIN_IOU = 0.3  # The points leave out the forehead, so they fill only part of a box.


def match_helen_face(image_path: Path, faces: Faces) -> tuple[int, np.ndarray] | None:
    """Return the index in `faces` of the labelled face and its five landmarks (5, 2), or None if none matches."""
    # The files count pixels from 1.
    points = np.loadtxt(image_path.with_suffix(".pts"), comments=("version", "n_points", "{", "}")) - 0.5
    ious = boxes.compute_iou(faces.xyxy, np.concatenate([points.min(axis=0), points.max(axis=0)]))
    if ious.max(initial=0) < _MIN_IOU:
        return None
    eyes = points[36:48].reshape(2, 6, 2).mean(axis=1)
    return int(ious.argmax()), np.concatenate([eyes, points[[30, 48, 54]]])
