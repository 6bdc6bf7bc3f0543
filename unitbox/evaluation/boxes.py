"""COCO average precision for one class, in memory linear in the number of faces.

COCO's own evaluators build a dense IoU matrix for each image, and do not expose the matches that a bootstrap needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from unitbox import boxes
from unitbox.datasets import Annotations, ImageRecord
from unitbox.errors import UnitBoxError
from unitbox.faces import Faces

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_ALL_SIZES = (0, 1e5)
_MAX_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Matches:
    """All detections of a dataset, by descending score.

    `image_indices` is (detections,), `is_true_positive` and `is_false_positive` are (IoU thresholds, detections), and
    `face_counts` is (images,). An ignored detection is neither a true nor a false positive.
    """

    image_indices: np.ndarray
    is_true_positive: np.ndarray
    is_false_positive: np.ndarray
    face_counts: np.ndarray


def score_boxes(
    records: Sequence[ImageRecord], detections: Sequence[Faces], sizes: tuple[float, float] = _ALL_SIZES
) -> dict[str, float]:
    """Return `ap50`, `ap50_95` and `miss_rate` over the faces whose square root of area is within `sizes`."""
    return compute_metrics(match_detections(records, detections, sizes))


def match_detections(
    records: Sequence[ImageRecord], detections: Sequence[Faces], sizes: tuple[float, float] = _ALL_SIZES
) -> Matches:
    """Match as COCO does, but without its limit of 100 detections for each image."""
    face_counts = np.array([_is_within_sizes(record.labels.faces, sizes).sum() for record in records])
    if not face_counts.any():
        raise UnitBoxError("the labels contain no face to score")
    masks = [_match_image(record.labels, faces, sizes) for record, faces in zip(records, detections, strict=True)]
    order = boxes.argsort_by_score(np.concatenate([faces.scores for faces in detections]))
    bits = 1 << np.arange(len(_IOU_THRESHOLDS), dtype=np.uint16)[:, None]
    is_true_positive, is_false_positive = (row & bits > 0 for row in np.concatenate(masks, axis=1)[:, order])
    image_indices = np.repeat(np.arange(len(records)), [len(faces) for faces in detections])[order]
    return Matches(image_indices, is_true_positive, is_false_positive, face_counts)


def compute_metrics(matches: Matches) -> dict[str, float]:
    """`miss_rate` is 1 - recall at IoU 0.5 and one false positive for each image."""
    image_count = len(matches.face_counts)
    (precisions,) = compute_average_precisions(matches, np.ones((1, image_count)))
    is_within_budget = matches.is_false_positive[0].cumsum() <= image_count
    recall = (matches.is_true_positive[0] & is_within_budget).sum() / matches.face_counts.sum()
    return {"ap50": float(precisions[0]), "ap50_95": float(precisions.mean()), "miss_rate": float(1 - recall)}


def compute_average_precisions(matches: Matches, image_weights: np.ndarray) -> np.ndarray:
    """Return the AP (samples, IoU thresholds) of each row of `image_weights` (samples, images).

    A weight says how many times the image occurs in that sample. Every sample must contain a face.
    """
    weights = image_weights.astype(np.float32)
    required_counts = _compute_required_counts(image_weights @ matches.face_counts)
    precisions = np.zeros((len(weights), len(_IOU_THRESHOLDS)))
    for column, (is_true, is_false) in enumerate(zip(matches.is_true_positive, matches.is_false_positive, strict=True)):
        true_images = matches.image_indices[is_true]
        if not len(true_images):
            continue
        # Interpolated precision peaks at true positives, so false positives are summed over the gaps between them.
        gap_indices = is_true.cumsum()[is_false]
        gap_counts = scipy.sparse.csr_array(
            (np.ones(len(gap_indices), np.float32), (gap_indices, matches.image_indices[is_false])),
            shape=(len(true_images) + 1, len(matches.face_counts)),
        )[:-1]
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // len(true_images))
        for start in range(0, len(weights), chunk_size):
            rows = slice(start, start + chunk_size)
            true_totals = weights[rows].take(true_images, axis=1).cumsum(axis=1)
            false_totals = np.ascontiguousarray((gap_counts @ weights[rows].T).T).cumsum(axis=1)
            precisions[rows, column] = _integrate_precision(true_totals, false_totals, required_counts[rows])
    return precisions


def _compute_required_counts(face_counts: np.ndarray) -> np.ndarray:
    """Return the number of true positives (samples, 101) that reaches each recall threshold, with COCO's rounding."""
    counts = np.round(face_counts[:, None] * _RECALL_THRESHOLDS)
    return (counts + (counts / face_counts[:, None] < _RECALL_THRESHOLDS)).astype(np.float32)


def _integrate_precision(true_totals: np.ndarray, false_totals: np.ndarray, required_counts: np.ndarray) -> np.ndarray:
    """Return each row's mean interpolated precision, from cumulative counts (samples, true positives)."""
    # The extra column is the precision at a recall that is never reached.
    precisions = np.pad(true_totals / np.maximum(true_totals + false_totals, 1), ((0, 0), (0, 1)))
    starts = np.array([row.searchsorted(counts) for row, counts in zip(true_totals, required_counts, strict=True)])
    starts += np.arange(len(starts))[:, None] * precisions.shape[1]
    segment_maxima = np.maximum.reduceat(precisions.ravel(), starts.ravel()).reshape(starts.shape)
    return np.maximum.accumulate(segment_maxima[:, ::-1], axis=1).mean(axis=1, dtype=float)


def _match_image(labels: Annotations, faces: Faces, sizes: tuple[float, float]) -> np.ndarray:
    """Return the true-positive and false-positive masks (2, detections), with one bit for each IoU threshold."""
    is_counted = ~labels.ignored & _is_within_sizes(labels.xyxy, sizes)
    true_masks, matched_masks = [0] * len(faces), [0] * len(faces)
    taken_masks = [0] * len(labels.xyxy)
    for detection, face, mask in _find_candidate_pairs(labels, faces, is_counted):
        mask &= ~(matched_masks[detection] | taken_masks[face])
        matched_masks[detection] |= mask
        if is_counted[face]:
            true_masks[detection] |= mask
        if not labels.ignored[face]:  # An ignored box is a crowd region, which any number of detections may match.
            taken_masks[face] |= mask
    false_masks = ~np.array(matched_masks, np.uint16) * _is_within_sizes(faces.xyxy, sizes)
    return np.array([true_masks, false_masks], np.uint16)


def _find_candidate_pairs(labels: Annotations, faces: Faces, is_counted: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield (detection, face, mask of the IoU thresholds reached), in the order of COCO's greedy matching."""
    detected, labelled = faces.xyxy.astype(float), labels.xyxy.astype(float)
    chunks = []
    for rows, columns in boxes.iterate_overlap_chunks(detected, labelled):
        intersections = boxes.compute_intersections(detected[rows, None], labelled[columns])
        other_areas = (boxes.compute_box_areas(labelled[columns]) - intersections) * ~labels.ignored[columns]
        ious = intersections / np.maximum(boxes.compute_box_areas(detected[rows, None]) + other_areas, 1e-9)
        row_indices, column_indices = np.nonzero(ious >= _IOU_THRESHOLDS[0])
        chunks.append((rows[row_indices], columns[column_indices], ious[row_indices, column_indices]))
    if chunks:
        rows, columns, ious = map(np.concatenate, zip(*chunks, strict=True))
        order = np.lexsort((-columns, -ious, ~is_counted[columns], rows, -faces.scores[rows]))
        masks = (1 << np.searchsorted(_IOU_THRESHOLDS, ious, side="right")) - 1
        yield from zip(rows[order].tolist(), columns[order].tolist(), masks[order].tolist(), strict=True)


def _is_within_sizes(xyxy: np.ndarray, sizes: tuple[float, float]) -> np.ndarray:
    areas = boxes.compute_box_areas(xyxy)
    return (sizes[0] ** 2 <= areas) & (areas <= sizes[1] ** 2)
