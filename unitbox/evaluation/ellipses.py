"""Conversion of boxes to FDDB detection rows. FDDB's ellipses cover the whole head; boxes end at the hairline."""

import math
from collections.abc import Sequence

import numpy as np

from unitbox import boxes
from unitbox.datasets.fddb import FddbImage, compute_bounding_boxes
from unitbox.errors import UnitBoxError
from unitbox.faces import Faces

_MIN_IOU = 0.35


def to_rectangle_rows(detections: Sequence[Faces]) -> list[np.ndarray]:
    return [np.column_stack([boxes.to_xywh(faces.xyxy), faces.scores]).astype(float) for faces in detections]


def to_ellipse_rows(images: Sequence[FddbImage], detections: Sequence[Faces]) -> list[np.ndarray]:
    """Return upright ellipses. Each fold's coefficients are fitted on the other folds, as FDDB's protocol allows."""
    folds = {image.fold for image in images}
    pairs = [
        (image.fold, _collect_training_pairs(image, faces)) for image, faces in zip(images, detections, strict=True)
    ]
    coefficients = {fold: _fit_coefficients([rows for other, rows in pairs if other != fold]) for fold in folds}
    rows = []
    for image, faces in zip(images, detections, strict=True):
        sides = boxes.get_box_sizes(faces.xyxy)
        half_width, half_height, shift = (sides @ coefficients[image.fold]).T
        x, y = boxes.get_box_centres(faces.xyxy).T
        angle = np.full(len(faces), math.pi / 2)
        rows.append(np.column_stack([abs(half_height), abs(half_width), angle, x, y + shift, faces.scores]))
    return rows


def _collect_training_pairs(image: FddbImage, faces: Faces) -> np.ndarray:
    """Return a row for each detected face: box width and height, ellipse semi-axes, and vertical centre offset."""
    if not len(faces):
        return np.zeros((0, 5))
    ground_truth = compute_bounding_boxes(image.ellipses)
    is_match = boxes.compute_iou(ground_truth[:, None], faces.xyxy) > _MIN_IOU
    ground_truth, xyxy = ground_truth[is_match.any(axis=1)], faces.xyxy[is_match.argmax(axis=1)[is_match.any(axis=1)]]
    rows = np.column_stack(
        [
            boxes.get_box_sizes(xyxy),
            boxes.get_box_sizes(ground_truth) / 2,
            (boxes.get_box_centres(ground_truth) - boxes.get_box_centres(xyxy))[:, 1],
        ]
    )
    return rows / rows[:, 1:2]  # In box heights, so that large faces do not outweigh small ones.


def _fit_coefficients(pairs: list[np.ndarray]) -> np.ndarray:
    if sum(map(len, pairs)) < 2:
        raise UnitBoxError("ellipses are fitted on the other folds, so at least two folds must have detected faces")
    rows = np.concatenate(pairs)
    return np.linalg.lstsq(rows[:, :2], rows[:, 2:], rcond=None)[0]
