"""Decoders: a `DensePrediction` and a threshold to float32 rows of left, top, right, bottom and score.

The ellipse decoder appends two semi-axes, the first one's angle in radians, and the centre.
"""

from collections.abc import Callable

import cv2
import numpy as np

from unitbox import boxes
from unitbox.detection.prediction import DensePrediction

_REGION_LEVELS = (0.75, 0.5, 0.2, 0.05)
_CORE_RATIO, _CORE_EXPONENT = 0.4, 0.25


def decode_ellipses(prediction: DensePrediction, threshold: float) -> np.ndarray:
    """The paper's decoder: threshold the map, fit an ellipse to each region, and read the box at its centre.

    The fit is by moments, which works down to one cell. One low level would join neighbouring faces, so the map is
    cut at 0.75, and a lower level only adds the regions that never reach the level above it. A region's score is a
    weighted geometric mean of its mean confidence and of that in its box's core, which is low if the two disagree.
    """
    parts = []
    for level, level_above in zip(_REGION_LEVELS, (np.inf, *_REGION_LEVELS), strict=False):
        if level_above > threshold:
            peaks, moments = _measure_regions(prediction.scores, level)
            parts.append(moments[(peaks >= threshold) & (peaks < level_above)])
    moments = np.concatenate(parts)
    columns, rows = np.rint(moments[:, :2]).astype(int).T
    xyxy = prediction.decode_boxes(rows, columns)
    means = moments[:, 5]
    scores = np.minimum(means ** (1 - _CORE_EXPONENT) * _measure_cores(prediction, xyxy) ** _CORE_EXPONENT, means)
    rows = np.column_stack([xyxy, scores, _fit_ellipses(moments[:, :5], xyxy, prediction.stride)]).astype(np.float32)
    return rows[rows[:, 4] >= threshold]


def _measure_cores(prediction: DensePrediction, xyxy: np.ndarray) -> np.ndarray:
    """Return the mean confidence in the central part of each box."""
    xyxy = xyxy / prediction.stride
    sizes = np.maximum(boxes.get_box_sizes(xyxy) * _CORE_RATIO, 1)
    cores = np.floor(boxes.cxcywh_to_xyxy(boxes.get_box_centres(xyxy), sizes) + 0.5).clip(0).astype(int)
    windows = (prediction.scores[top:bottom, left:right] for left, top, right, bottom in cores.tolist())
    return np.array([window.sum() / max(1, window.size) for window in windows])


def _measure_regions(scores: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """For each region at or over `level`: its peak (n,), and the means (n, 6) of x, y, x², xy, y² and confidence."""
    inside = scores >= level
    count, regions = cv2.connectedComponents(inside.view(np.uint8))
    y, x = np.divmod(np.flatnonzero(inside), scores.shape[1])
    owners, peaks = regions[y, x].astype(int) - 1, np.zeros(count - 1, np.float32)
    np.maximum.at(peaks, owners, scores[y, x])
    sums = np.column_stack([np.bincount(owners, term, count - 1) for term in (x, y, x * x, x * y, y * y, scores[y, x])])
    return peaks, sums / np.bincount(owners, minlength=count - 1)[:, None]


def _fit_ellipses(moments: np.ndarray, xyxy: np.ndarray, stride: int) -> np.ndarray:
    """A region covers only its face's core, so each ellipse is grown to the area of the one inside its box."""
    x, y, xx, xy, yy = moments.T
    across, shared, down = xx - x * x + 1 / 12, xy - x * y, yy - y * y + 1 / 12  # A cell's own variance is 1/12.
    middle, spread = (across + down) / 2, np.hypot((across - down) / 2, shared)
    stretch, radius = ((middle + spread) / (middle - spread)) ** 0.25, np.sqrt(abs(boxes.compute_box_areas(xyxy))) / 2
    angle = np.arctan2(2 * shared, across - down) / 2
    columns = [radius * stretch, radius / stretch, angle, (x + 0.5) * stride, (y + 0.5) * stride]
    return np.column_stack(columns).astype(np.float32)


def decode_cells(prediction: DensePrediction, threshold: float) -> np.ndarray:
    """Return the box of every cell that reaches `threshold`, for NMS to merge."""
    scores = prediction.scores
    is_candidate = scores >= threshold
    if prediction.stride == 1:  # Adjacent pixels always see the same face, and there are millions of them.
        is_candidate &= scores >= cv2.dilate(scores, np.ones((3, 3), np.uint8))
    rows, columns = np.nonzero(is_candidate)
    return np.concatenate([prediction.decode_boxes(rows, columns), scores[rows, columns, None]], axis=1)


DECODERS: dict[str, Callable[[DensePrediction, float], np.ndarray]] = {"ellipse": decode_ellipses, "nms": decode_cells}
