"""Rows of a YOLO label file: a class id, a geometry, and optionally a confidence and a track id.

The geometry is a box, a box with keypoints, or a polygon. Several of these can have the same number of values, so the
format is inferred once from all rows of the dataset.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from unitbox import boxes
from unitbox.datasets.records import Annotations
from unitbox.datasets.text import Line, read_lines

_ROW_FORMAT = (
    "a class id; then centre x, centre y, width and height with optional keypoints, or the points of a polygon; "
    "then an optional confidence and track id"
)
_MAX_FRACTION = 1.5  # A box may overhang the image, but larger values are pixels.
_BOX_LENGTH = 4
_POSE_LENGTHS = (_BOX_LENGTH + 5 * 2, _BOX_LENGTH + 5 * 3)
_VISIBILITY_FLAGS = {-1, 0, 1, 2}


class Row(NamedTuple):
    line: Line
    class_id: str
    values: list[float]


@dataclass(frozen=True)
class RowFormat:
    """`box_lengths` are the value counts of a box with its keypoints, if any. It is empty for polygons.

    Each polygon is followed by `polygon_suffix_length` values, or by one if its row has an odd count.
    """

    box_lengths: tuple[int, ...]
    polygon_suffix_length: int


def read_rows(path: Path) -> list[Row]:
    rows = []
    for line in read_lines(path):
        class_id, *values = line.parse_numbers(range(1 + _BOX_LENGTH, 100_000), _ROW_FORMAT)
        if class_id < 0 or not class_id.is_integer():
            raise line.create_error(_ROW_FORMAT)
        rows.append(Row(line, str(int(class_id)), values))
    return rows


def infer_row_format(rows: list[Row], keypoint_value_count: int) -> RowFormat:
    """`keypoint_value_count` is the product of `kpt_shape`, or 0 if the dataset declares none."""
    if keypoint_value_count:
        return RowFormat((_BOX_LENGTH + keypoint_value_count, _BOX_LENGTH, *_POSE_LENGTHS), 0)
    rows = [row for row in rows if _could_be_polygon(row.values)]
    even_rows = [row for row in rows if len(row.values) % 2 == 0]
    odd_rows = [row for row in rows if len(row.values) % 2]
    suffix_length = 2 if even_rows and all(row.values[-1].is_integer() for row in even_rows) else 0
    long_rows = [row for row in rows if len(row.values) > _BOX_LENGTH + 2]
    are_outlines = 2 * sum(_is_outline(_get_polygon(row.values, suffix_length)) for row in long_rows) > len(long_rows)
    box_format = RowFormat((_BOX_LENGTH, *_POSE_LENGTHS), 0)
    if not are_outlines and all(_get_box_length(row.values, box_format) for row in long_rows):
        for row in even_rows:
            if len(row.values) == _BOX_LENGTH + 2 and not row.values[-1].is_integer():
                raise row.line.create_error("a box, a confidence and an integer track id, or a triangle among polygons")
        return box_format
    if not are_outlines and (odd_rows or suffix_length or all(_has_points_in_box(row.values) for row in long_rows)):
        raise long_rows[0].line.create_error("a polygon's outline, or keypoints that kpt_shape in data.yaml declares")
    if suffix_length and all(row.values[-1] <= 1 for row in even_rows):
        raise even_rows[0].line.create_error("a polygon whose last value cannot also be a track id")
    if odd_rows and even_rows and not suffix_length:
        raise odd_rows[0].line.create_error("an x and a y for each polygon point, as in the other rows")
    return RowFormat((), suffix_length)


def parse_annotations(rows: list[Row], row_format: RowFormat) -> Annotations:
    """Return the boxes and landmarks of `rows`, in fractions of the image size."""
    xyxy = np.zeros((len(rows), 4))
    landmarks = np.full((len(rows), 5, 2), np.nan)
    for index, (line, _, values) in enumerate(rows):
        if length := _get_box_length(values, row_format):
            coordinates = np.array(values[:_BOX_LENGTH])
            if coordinates[2:].min() < 0:
                raise line.create_error(_ROW_FORMAT)
            xyxy[index] = boxes.cxcywh_to_xyxy(coordinates[None, :2], coordinates[None, 2:])
            if length in _POSE_LENGTHS:
                landmarks[index] = _parse_keypoints(values[_BOX_LENGTH:length])
                coordinates = np.append(coordinates, np.nan_to_num(landmarks[index]))
        elif row_format.box_lengths:
            raise line.create_error("a box and the keypoints that kpt_shape declares")
        else:
            coordinates = _get_polygon(values, row_format.polygon_suffix_length)
            length = coordinates.size
            xyxy[index] = np.concatenate([coordinates.min(axis=0), coordinates.max(axis=0)])
        if abs(coordinates).max() > _MAX_FRACTION:
            raise line.create_error("fractions of the image size, from 0 to 1, not pixels")
        if not all(0 <= value <= 1 or value.is_integer() for value in values[length:]):
            raise line.create_error("a confidence from 0 to 1 or an integer track id after the coordinates")
    return Annotations(xyxy, np.zeros(len(rows), bool), landmarks if np.isfinite(landmarks).any() else None)


def _get_box_length(values: list[float], row_format: RowFormat) -> int:
    """Return how many of `values` are a box and its keypoints, or 0 if they are a polygon."""
    if len(values) <= _BOX_LENGTH + max(1, row_format.polygon_suffix_length):
        return _BOX_LENGTH
    for length in row_format.box_lengths:
        if 0 <= len(values) - length <= 2:
            return length
    return len(values) if _has_visibility_flags(values) else 0


def _could_be_polygon(values: list[float]) -> bool:
    is_pose_with_suffix = 0 < len(values) - _POSE_LENGTHS[1] <= 2 and _has_visibility_flags(values[: _POSE_LENGTHS[1]])
    return len(values) > _BOX_LENGTH + 1 and not _has_visibility_flags(values) and not is_pose_with_suffix


def _has_visibility_flags(values: list[float]) -> bool:
    keypoints = values[_BOX_LENGTH:]
    return bool(keypoints) and len(keypoints) % 3 == 0 and set(keypoints[2::3]) <= _VISIBILITY_FLAGS


def _parse_keypoints(values: list[float]) -> np.ndarray:
    """Return five points (5, 2). A point at (0, 0), with a coordinate of -1 or with visibility <= 0 becomes NaN."""
    points = np.reshape(values, (5, -1))
    is_known = (points[:, :2] > 0).any(axis=1) & (points[:, :2] != -1).all(axis=1) & (points[:, 2:] > 0).all(axis=1)
    return np.where(is_known[:, None], points[:, :2], np.nan)


def _get_polygon(values: list[float], suffix_length: int) -> np.ndarray:
    return np.reshape(values[: len(values) - (1 if len(values) % 2 else suffix_length)], (-1, 2))


def _has_points_in_box(values: list[float]) -> bool:
    centre, size, *points = _get_polygon(values, 0)
    return bool((abs(points - centre) <= size).all())


def _is_outline(points: np.ndarray) -> bool:
    """Return whether `points` are nearly convex. In a pose row, the second point is the box size and lies far off."""
    points = points.clip(-9, 9).astype(np.float32)
    hull = cv2.convexHull(points)
    area = cv2.contourArea(points)
    return bool(
        points.min() >= 0
        and area > 0.8 * cv2.contourArea(hull)
        and cv2.arcLength(points, closed=True) < 1.25 * cv2.arcLength(hull, closed=True)
        and cv2.contourArea(cv2.convexHull(np.delete(points, 1, axis=0))) > 0.4 * area
    )
