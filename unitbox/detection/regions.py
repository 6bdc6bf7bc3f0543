"""Regions of a pyramid level: proposed from the coarser level's focus map, and packed into canvases."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from unitbox import boxes
from unitbox.detection.prediction import DensePrediction
from unitbox.media.resizing import resize_region
from unitbox.pyramid import (
    EDGE_TOLERANCE,
    SCALE_FACTOR,
    PyramidConfig,
    PyramidLevel,
    compute_margins,
    compute_score_weights,
    needs_finer_level,
)

_CELL = 8  # Proposals lie on this grid, so a region's sides are multiples of 16 in the next level.
_MAX_PACKED_PIXELS = 16_000  # For a larger region, the gaps in a shared canvas cost more than a call of its own.

Region = tuple[int, int, int, int]  # xyxy, in level pixels


class Canvas(NamedTuple):
    """One input of the network: `regions` (n, 4) of `level`, each placed at its row of `positions` (n, 4)."""

    pixels: np.ndarray
    level: PyramidLevel
    regions: np.ndarray | None = None  # None for a whole level
    positions: np.ndarray | None = None

    def map_to_level(self, xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for boxes (n, 4) in the canvas, the offsets (n, 4) into the level, and which are not truncated."""
        assert self.regions is not None and self.positions is not None
        indices = boxes.compute_intersections(xyxy[:, None], self.positions).argmax(axis=1)
        regions, positions = self.regions[indices], self.positions[indices]
        is_inner_edge = regions != (0, 0, self.level.width, self.level.height)
        tolerances = boxes.get_max_sides(xyxy)[:, None] * EDGE_TOLERANCE
        is_truncated = ((xyxy - positions) * (1, 1, -1, -1) < tolerances) & is_inner_edge
        return regions - positions, ~is_truncated.any(axis=1)


def propose_regions(
    canvases: Sequence[Canvas], predictions: Sequence[DensePrediction], config: PyramidConfig
) -> list[Region]:
    """Return the regions of the next finer level that cover the focus cells of one level's `canvases`."""
    level = canvases[0].level
    mask = np.zeros((-(-level.height // _CELL), -(-level.width // _CELL)), np.uint8)
    for canvas, prediction in zip(canvases, predictions, strict=True):
        rows, columns = _select_focus_cells(prediction, config.proposal_threshold)
        if not len(rows):
            continue
        sizes = boxes.get_max_sides(prediction.decode_boxes(rows, columns))
        weighted_scores = None
        if prediction.focus is None:
            weighted_scores = prediction.scores[rows, columns] * compute_score_weights(sizes, level, config)
        is_proposed = needs_finer_level(sizes, weighted_scores)
        cells = np.array([columns, rows, columns + 1, rows + 1]).T[is_proposed] * prediction.stride
        if canvas.regions is not None:
            cells = cells + canvas.map_to_level(cells)[0]
        margins = compute_margins(sizes[is_proposed], config)[:, None] * (-1, -1, 1, 1)
        for left, top, right, bottom in np.rint((cells + margins) / _CELL).clip(0).astype(int).tolist():
            mask[top:bottom, left:right] = 1
    if not mask.any():
        return []
    components = cv2.connectedComponentsWithStats(mask, connectivity=4)[2][1:, :4] * (_CELL * SCALE_FACTOR)
    width, height = level.width * SCALE_FACTOR, level.height * SCALE_FACTOR
    regions = [(x, y, min(width, x + w), min(height, y + h)) for x, y, w, h in components.tolist()]
    # Bounding boxes of components may overlap, and must never cost more than the whole level.
    if sum((right - left) * (bottom - top) for left, top, right, bottom in regions) >= width * height:
        return [(0, 0, width, height)]
    return regions


def _select_focus_cells(prediction: DensePrediction, threshold: float) -> tuple[np.ndarray, ...]:
    """Return rows and columns. Without a focus map, these are the peaks of the confidence map."""
    if prediction.focus is not None:
        return np.nonzero(prediction.focus >= threshold)
    peaks = cv2.dilate(prediction.scores, np.ones((3, 3), np.uint8))
    return np.nonzero((prediction.scores == peaks) & (peaks >= threshold))


def pack_regions(image: np.ndarray, level: PyramidLevel, regions: Sequence[Region]) -> list[Canvas]:
    """Resample `regions` of `level` from `image`. Small ones share a canvas, since each call has a fixed cost."""
    groups: list[list[Region]] = [[]]
    packed_pixels = 0
    for region in sorted(regions, key=lambda region: region[1] - region[3]):
        pixel_count = (region[2] - region[0]) * (region[3] - region[1])
        if pixel_count > _MAX_PACKED_PIXELS:
            groups.insert(0, [region])
            continue
        if packed_pixels > 8 * _MAX_PACKED_PIXELS:
            groups.append([])
            packed_pixels = 0
        groups[-1].append(region)
        packed_pixels += pixel_count
    return [_create_canvas(image, level, group) for group in groups if group]


def _create_canvas(image: np.ndarray, level: PyramidLevel, regions: list[Region]) -> Canvas:
    """Place `regions`, which are sorted by descending height, in columns as tall as the first."""
    crops = [resize_region(image, level.width, level.height, slice(t, b), slice(l, r)) for l, t, r, b in regions]  # noqa: E741
    height = len(crops[0])
    positions, x, y, width = [], 0, 0, 0
    for crop in crops:
        if y + crop.shape[0] > height:
            x, y = width, 0
        positions.append((x, y, x + crop.shape[1], y + crop.shape[0]))
        y, width = y + crop.shape[0], max(width, x + crop.shape[1])
    pixels = crops[0]
    if len(crops) > 1:
        pixels = np.zeros((height, width, 3), np.uint8)
        for crop, (left, top, right, bottom) in zip(crops, positions, strict=True):
            pixels[top:bottom, left:right] = crop
    return Canvas(pixels, level, np.array(regions, np.float32), np.array(positions, np.float32))
