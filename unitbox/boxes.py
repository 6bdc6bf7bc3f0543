"""Geometry of xyxy boxes, (n, 4) arrays in continuous pixel coordinates."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from unitbox.errors import UnitBoxError

NMS_IOU_THRESHOLD = 0.4
MAX_FACES = 50_000
MAX_CANDIDATES = 8 * MAX_FACES
_AVERAGING_IOU_THRESHOLD = 0.55
AVERAGING_SCORE_RATIO = 0.7
_NMS_STRIP_SIZE = 2000
_CHUNK_SIZE, _MAX_UNSORTED_PAIRS = 128, 8000


# Subscripts are named because mypy takes about a second for each one inside a NumPy operation.
def _get_corners(xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return xyxy[:, :2], xyxy[:, 2:]


def _get_edges(xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return xyxy[..., 0], xyxy[..., 1], xyxy[..., 2], xyxy[..., 3]


def get_box_sizes(xyxy: np.ndarray) -> np.ndarray:
    """Widths and heights, (n, 2)."""
    starts, stops = _get_corners(xyxy)
    return stops - starts


def get_max_sides(xyxy: np.ndarray) -> np.ndarray:
    """The longer sides, (n,)."""
    left, top, right, bottom = _get_edges(xyxy)
    return np.maximum(right - left, bottom - top)


def is_valid_box(xyxy: np.ndarray) -> np.ndarray:
    """Which boxes are at least one pixel wide and high, (n,)."""
    return get_box_sizes(xyxy).min(axis=1) >= 1


def get_box_centres(xyxy: np.ndarray) -> np.ndarray:
    starts, stops = _get_corners(xyxy)
    return (starts + stops) / 2


def compute_box_areas(xyxy: np.ndarray) -> np.ndarray:
    left, top, right, bottom = _get_edges(xyxy)
    return (right - left) * (bottom - top)


def from_xywh(xywh: np.ndarray) -> np.ndarray:
    starts, sizes = xywh[:, :2], xywh[:, 2:]
    return np.concatenate([starts, starts + sizes], axis=1)


def to_xywh(xyxy: np.ndarray) -> np.ndarray:
    return np.concatenate([xyxy[:, :2], get_box_sizes(xyxy)], axis=1)


def cxcywh_to_xyxy(centre_xy: np.ndarray, size_wh: np.ndarray) -> np.ndarray:
    return np.concatenate([centre_xy - size_wh / 2, centre_xy + size_wh / 2], axis=1)


def clip(xyxy: np.ndarray, width: float, height: float) -> np.ndarray:
    limits = np.array([width, height, width, height], xyxy.dtype)
    return np.minimum(np.maximum(xyxy, 0), limits)


def round_outwards(xyxy: np.ndarray) -> np.ndarray:
    """The smallest integer boxes that contain `xyxy`."""
    starts, stops = _get_corners(xyxy)
    return np.hstack([np.floor(starts), np.ceil(stops)]).astype(int)


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area shared by boxes (..., 4), which broadcast against each other."""
    left, top, right, bottom = _get_edges(first)
    other_left, other_top, other_right, other_bottom = _get_edges(second)
    left, right = np.maximum(left, other_left), np.minimum(right, other_right)
    top, bottom = np.maximum(top, other_top), np.minimum(bottom, other_bottom)
    width, height = right - left, bottom - top
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of boxes (..., 4), which broadcast against each other."""
    intersections = compute_intersections(first, second)
    return intersections / np.maximum(compute_box_areas(first) + compute_box_areas(second) - intersections, 1e-9)


def argsort_by_score(scores: np.ndarray) -> np.ndarray:
    """Return the indices by descending score. Equal scores keep their order."""
    return np.argsort(-scores, kind="stable")


def nms(xyxy: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the boxes that non-maximum suppression keeps, by descending score.

    Large inputs are first suppressed in horizontal strips, so that the time is nearly linear in the box count.
    """
    if len(xyxy) <= min(_NMS_STRIP_SIZE, MAX_FACES):
        return _run_nms(xyxy, scores)
    order = (xyxy[:, 1] + xyxy[:, 3]).argsort()
    strips = np.array_split(order, -(-len(xyxy) // _NMS_STRIP_SIZE))
    indices = np.concatenate([strip[_run_nms(xyxy[strip], scores[strip])] for strip in strips])
    if len(indices) > MAX_FACES:
        raise UnitBoxError(f"{len(indices)} possible faces exceed the limit of {MAX_FACES}; set max_size")
    order = argsort_by_score(scores[indices])
    indices = indices[order]
    kept, is_suppressed = xyxy[indices], np.zeros(len(indices), bool)
    for chunk, others in iterate_overlap_chunks(kept, kept):
        is_duplicate = compute_iou(kept[chunk, None], kept[others]) > NMS_IOU_THRESHOLD
        is_suppressed[chunk] = (is_duplicate & (others < chunk[:, None])).any(axis=1)
    return indices[~is_suppressed]


def _run_nms(xyxy: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.dnn.NMSBoxes(to_xywh(xyxy), scores, 0.0, NMS_IOU_THRESHOLD), dtype=int)  # type: ignore[arg-type]


def nms_with_averaging(xyxy: np.ndarray, scores: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that `nms` keeps at `threshold`, and each of those boxes averaged with its near duplicates.

    Boxes under one pixel wide or high are dropped. The result does not depend on boxes that score under
    `AVERAGING_SCORE_RATIO` times `threshold`.
    """
    valid = np.flatnonzero(is_valid_box(xyxy) & (scores > 0))
    xyxy, scores = xyxy[valid], scores[valid]
    indices = np.flatnonzero(scores >= threshold)
    if not len(indices):
        return indices, xyxy[:0]
    indices = indices[nms(xyxy[indices], scores[indices])]
    averaged = xyxy[indices]
    for chunk, others in iterate_overlap_chunks(xyxy[indices], xyxy):
        iou = compute_iou(averaged[chunk, None], xyxy[others])
        # In float64, so that the order of summation does not show in the result.
        weights = compute_averaging_weights(iou, scores[indices[chunk]], scores[others]).astype(float)
        # einsum, since a matrix product would start BLAS threads.
        averaged[chunk] = np.einsum("mn,kn->mk", weights, xyxy[others].T.astype(float, order="C")) / weights.sum(
            axis=1, keepdims=True
        )
    return valid[indices], averaged


def compute_averaging_weights(iou: Any, kept_scores: Any, scores: Any) -> Any:
    """Return the weights (m, n) of n boxes in the averages of m kept boxes. Takes arrays or tensors."""
    return ((iou > _AVERAGING_IOU_THRESHOLD) & (scores >= kept_scores[:, None] * AVERAGING_SCORE_RATIO)) * (
        scores * scores
    )


def match_by_iou(xyxy: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each box of `xyxy`, the index of the box in `others` with the highest IoU, and that IoU."""
    indices, best_iou = np.zeros(len(xyxy), int), np.zeros(len(xyxy))
    for chunk, other_indices in iterate_overlap_chunks(xyxy, others):
        iou = compute_iou(xyxy[chunk, None], others[other_indices])
        indices[chunk], best_iou[chunk] = other_indices[iou.argmax(axis=1)], iou.max(axis=1)
    return indices, best_iou


def iterate_overlap_chunks(xyxy: np.ndarray, others: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of a chunk of `xyxy`, from the top down, and of the `others` that overlap it vertically."""
    if 0 < len(xyxy) * len(others) <= _MAX_UNSORTED_PAIRS:  # Sorting so few would cost more than it saves.
        yield np.arange(len(xyxy)), np.arange(len(others))
        return
    order = np.argsort(xyxy[:, 1])
    for start in range(0, len(order), _CHUNK_SIZE):
        chunk = order[start : start + _CHUNK_SIZE]
        other_indices = np.flatnonzero((others[:, 3] >= xyxy[chunk[0], 1]) & (others[:, 1] <= xyxy[chunk, 3].max()))
        if len(other_indices):
            yield chunk, other_indices
