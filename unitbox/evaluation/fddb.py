"""The official FDDB metric on pixel masks, as docs/evaluating.md specifies it, and its file formats."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from unitbox import boxes
from unitbox.datasets.fddb import FddbImage, compute_bounding_boxes
from unitbox.datasets.text import read_blocks, read_lines
from unitbox.errors import UnitBoxError
from unitbox.media.files import write_file

SHAPES = {5: "rect", 6: "ellipse"}
REPORTED_FALSE_POSITIVES = (50, 100, 200, 500, 1000)
_MAX_COORDINATE = 10**6  # Beyond any image, and within what OpenCV's integers hold.


@dataclass(frozen=True)
class Roc:
    """One row for each distinct score, in ascending order of threshold."""

    thresholds: np.ndarray
    false_positives: np.ndarray
    discrete: np.ndarray
    continuous: np.ndarray

    def get_rates_at(self, false_positives: int) -> tuple[float, float]:
        """Return the discrete and the continuous true positive rate at `false_positives`."""
        discrete, continuous = (
            get_rate_at(np.column_stack([rates, self.false_positives]), false_positives)
            for rates in (self.discrete, self.continuous)
        )
        return discrete, continuous

    def write_curves(self, directory: Path) -> None:
        files = {
            "DiscROC.txt": (self.discrete, self.false_positives, self.thresholds),
            "ContROC.txt": (self.continuous, self.false_positives),
        }
        for name, columns in files.items():
            write_file(
                directory / name, "".join(" ".join(f"{v:g}" for v in row) + "\n" for row in np.column_stack(columns))
            )


def get_rate_at(curve: np.ndarray, limit: int) -> float:
    """Return the first rate with at most `limit` false positives, from rows of both by ascending threshold."""
    return float(next(iter(curve[curve[:, 1] <= limit, 0]), 0.0))


def score_fddb(images: Sequence[FddbImage], detections: Sequence[np.ndarray]) -> Roc:
    """`detections` has an array for each image: rows of left, top, width, height, score, or of an ellipse and score."""
    increments = np.concatenate(
        [_compute_roc_increments(image, rows) for image, rows in zip(images, detections, strict=True)]
    )
    thresholds, rows = np.unique(increments[:, 0], return_inverse=True)
    totals = np.zeros((len(thresholds) + 1, 3))
    np.add.at(totals, rows, increments[:, 1:])
    totals, thresholds = totals[::-1].cumsum(axis=0)[::-1], np.append(thresholds, sys.float_info.max)
    if all(len(rows) for rows in detections):  # The official program's row of zeros comes from an empty image.
        totals, thresholds = totals[:-1], thresholds[:-1]
    active, matched, iou_sums = totals.T
    face_count = max(1, sum(len(image.ellipses) for image in images))
    return Roc(thresholds, active - matched, matched / face_count, iou_sums / face_count)


def _compute_roc_increments(image: FddbImage, rows: np.ndarray) -> np.ndarray:
    """Return a row for each detection: its score, and its increments of detections, matched faces and summed IoU."""
    order = boxes.argsort_by_score(rows[:, -1])
    rows = rows[order]
    ious = _compute_mask_ious(image, rows[:, :-1])
    increments = np.column_stack([rows[:, -1], np.ones(len(rows)), np.zeros((len(rows), 2))])
    overlapping_indices = np.flatnonzero(ious.any(axis=0))
    before = np.zeros(2)
    for count, detection_index in enumerate(overlapping_indices, 1):
        active = ious[:, overlapping_indices[:count]]
        pairs = active[linear_sum_assignment(active, maximize=True)]
        after = np.array([(pairs > 0.5).sum(), pairs.sum()])
        increments[detection_index, 2:] = after - before
        before = after
    return increments


def _compute_mask_ious(image: FddbImage, regions: np.ndarray) -> np.ndarray:
    canvas = np.zeros((image.height, image.width), np.uint8)
    faces = [_rasterise_region(canvas, ellipse) for ellipse in image.ellipses.tolist()]
    ious = np.zeros((len(faces), len(regions)))
    for column in np.flatnonzero(_is_near_face(regions, compute_bounding_boxes(image.ellipses))):
        (left, top, right, bottom), pixels, area = _rasterise_region(canvas, regions[column].tolist())
        for row, ((face_left, face_top, face_right, face_bottom), face_pixels, face_area) in enumerate(faces):
            x0, y0, x1, y1 = max(left, face_left), max(top, face_top), min(right, face_right), min(bottom, face_bottom)
            if x0 < x1 and y0 < y1:
                on_face = face_pixels[y0 - face_top : y1 - face_top, x0 - face_left : x1 - face_left]
                intersection = int(np.count_nonzero(on_face & pixels[y0 - top : y1 - top, x0 - left : x1 - left]))
                ious[row, column] = intersection / max(1, area + face_area - intersection)
    return ious


def _is_near_face(regions: np.ndarray, faces_xyxy: np.ndarray) -> np.ndarray:
    """Return a mask of the `regions` that may overlap a face. The others need not be rasterised."""
    regions = regions.clip(-_MAX_COORDINATE, _MAX_COORDINATE)
    if regions.shape[1] == 4:
        xyxy = boxes.cxcywh_to_xyxy(regions[:, :2] + regions[:, 2:] / 2, abs(regions[:, 2:]))
    else:
        xyxy = boxes.cxcywh_to_xyxy(
            regions[:, 3:], 2 * abs(regions[:, :2]).max(axis=1, keepdims=True).repeat(2, axis=1)
        )
    # OpenCV rounds an ellipse's centre to a pixel and its angle to a degree.
    margin = 4 + 0.02 * boxes.get_max_sides(faces_xyxy)[:, None]
    near = faces_xyxy + margin * [-1, -1, 1, 1]
    return ((xyxy[:, None, :2] <= near[:, 2:]) & (xyxy[:, None, 2:] >= near[:, :2])).all(axis=2).any(axis=1)


def _rasterise_region(canvas: np.ndarray, region: list[float]) -> tuple[tuple[int, int, int, int], np.ndarray, int]:
    """Return the bounds of `region` in the image, its mask within them, and its area. `canvas` is left zeroed."""
    if len(region) == 4:
        x, y, width, height = region
        x0, x1 = sorted([_round_coordinate(x), _round_coordinate(x + width)])
        y0, y1 = sorted([_round_coordinate(y), _round_coordinate(y + height)])
    else:
        major_radius, minor_radius, angle, x, y = region
        centre = _round_coordinate(x), _round_coordinate(y)
        axes = min(int(abs(major_radius)), _MAX_COORDINATE), min(int(abs(minor_radius)), _MAX_COORDINATE)
        # Drawn on the whole canvas, because clipping to a smaller one moves outline pixels.
        cv2.ellipse(canvas, centre, axes, 180 - (math.pi - angle) * 180 / math.pi, 0, 360, (1,), -1)
        radius = max(axes) + 2
        x0, y0, x1, y1 = centre[0] - radius, centre[1] - radius, centre[0] + radius, centre[1] + radius
    left, top = max(x0, 0), max(y0, 0)
    window = canvas[top : max(y1 + 1, 0), left : max(x1 + 1, 0)]
    pixels = np.ones_like(window) if len(region) == 4 else window.copy()
    window[:] = 0
    return (left, top, left + window.shape[1], top + window.shape[0]), pixels, int(np.count_nonzero(pixels))


def _round_coordinate(value: float) -> int:
    return round(float(np.float32(min(max(value, -_MAX_COORDINATE), _MAX_COORDINATE))))


def read_detections(path: Path, images: Sequence[FddbImage], other_names: set[str]) -> list[np.ndarray]:
    """Read an official detection file. It may also cover `other_names`, the images of the folds that are not scored."""
    names = {image.name for image in images}
    detections = {}
    expected_format = (
        "left, top, width, height and score, or two semi-axes, angle, x, y and score, the same in every row"
    )
    for name, rows in read_blocks(path, SHAPES, expected_format):
        if name.text not in names and name.text not in other_names:
            raise name.create_error("the name of an FDDB image, such as 2002/08/11/big/img_591")
        if name.text in detections:
            raise UnitBoxError(f"{name.location}: {name.text} is listed twice")
        detections[name.text] = rows
    if missing := [image for image in images if image.name not in detections]:
        raise UnitBoxError(
            f"{path}: lacks {len(missing)} images, such as {missing[0].name} of fold {missing[0].fold}; "
            "list an image without detections with a count of 0, or choose the folds with --folds"
        )
    return [detections[image.name] for image in images]


def write_detections(path: Path, images: Sequence[FddbImage], detections: Sequence[np.ndarray]) -> None:
    lines = []
    for image, rows in zip(images, detections, strict=True):
        lines += [image.name, str(len(rows)), *(" ".join(map(repr, row)) for row in rows.tolist())]
    write_file(path, "\n".join(lines) + "\n")


def read_published_curves(directory: Path, image_fraction: float = 1.0) -> dict[str, dict[str, np.ndarray]]:
    """Read NAME_DiscROC.txt and NAME_ContROC.txt, by measure and name: rows of rate and false positives.

    The false positives are scaled by `image_fraction`, the fraction of FDDB's images that is scored.
    """
    curves: dict[str, dict[str, np.ndarray]] = {"discrete": {}, "continuous": {}}
    for measure, suffix in (("discrete", "DiscROC.txt"), ("continuous", "ContROC.txt")):
        for path in sorted(directory.glob(f"*{suffix}")):
            rows = [
                line.parse_numbers([2, 3], "a rate and a count of false positives")[:2] for line in read_lines(path)
            ]
            rows.sort(key=lambda row: row[::-1], reverse=True)
            name = path.name.removesuffix(suffix).rstrip("_-") or directory.name
            curves[measure][name] = np.array(rows).reshape(-1, 2) * (1, image_fraction)
    if not any(curves.values()):
        raise UnitBoxError(f"{directory}: contains no files named NAME_DiscROC.txt or NAME_ContROC.txt")
    return curves
