"""Target assignment: which cells of a detection network's maps belong to which face."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unitbox import boxes
from unitbox.datasets import Annotations
from unitbox.nn.loss_config import LossConfig
from unitbox.pyramid import MAX_FOCUS_FACE_SIZE

# The focus map's smallest positive face, and the size up to which other faces are ignored, in pixels.
_FOCUS_MIN_SIZE, _FOCUS_IGNORE_SIZE = 2.5, 1.25 * MAX_FOCUS_FACE_SIZE
_FOCUS_RADIUS, _FOCUS_IGNORE_RADIUS = 0.9, 1.8  # In cells.


class Targets(NamedTuple):
    """The targets of a batch. `positive_indices`, `distances_tblr` and `weights` have a row for each positive cell."""

    valid_mask: Tensor  # (n, rows, columns): the cells that the confidence loss includes.
    positive_indices: Tensor  # Into the flattened (n, rows, columns).
    distances_tblr: Tensor
    weights: Tensor
    focus: Tensor  # (n, rows, columns) int8: 1 if positive, -1 if ignored, else 0. Empty without a focus head.

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device, non_blocking=True) for tensor in self))


def make_targets(
    annotations: Sequence[Annotations],
    image_shapes: Sequence[Sequence[int]],
    padded_shape: Sequence[int],
    stride: int,
    config: LossConfig,
    *,
    focus: bool = False,
) -> Targets:
    """Return the targets of images of `image_shapes` (height, width), padded right and below to `padded_shape`.

    Positives fill each face's inscribed ellipse, scaled by `center_sampling_ratio`. The cells between that and the
    ellipse scaled by `ignore_ratio` are ignored.
    """
    labels = Annotations.concatenate(annotations)
    xyxy, ignored = labels.xyxy, labels.ignored | (boxes.get_max_sides(labels.xyxy) < config.min_face)
    image_indices = np.repeat(np.arange(len(annotations)), [len(part.xyxy) for part in annotations])
    centres, half_sides = boxes.get_box_centres(xyxy) / stride, boxes.get_box_sizes(xyxy) / (2 * stride)
    rows, columns = padded_shape[0] // stride, padded_shape[1] // stride

    valid_mask = np.zeros((len(annotations), rows, columns), bool)
    for mask, shape in zip(valid_mask, image_shapes, strict=True):
        mask[: -(-shape[0] // stride), : -(-shape[1] // stride)] = True
    ignore_ratios = np.where(ignored, 1.0, max(config.ignore_ratio, config.center_sampling_ratio))[:, None]
    ignore_radii = np.maximum(half_sides * ignore_ratios, config.min_radius)
    valid_mask.flat[_find_ellipse_cells(image_indices, centres, ignore_radii, rows, columns)[0]] = False

    faces = np.flatnonzero(~ignored)
    radii = np.maximum(half_sides[faces] * config.center_sampling_ratio, config.min_radius)
    cells, assigned = _find_ellipse_cells(image_indices[faces], centres[faces], radii, rows, columns)
    # A cell in two faces goes to the smaller one, but every face keeps the cell under its centre.
    centre_columns, centre_rows = np.minimum(centres[faces].astype(int), (columns - 1, rows - 1)).T
    is_centre = cells == ((image_indices[faces] * rows + centre_rows) * columns + centre_columns)[assigned]
    order = np.lexsort((boxes.compute_box_areas(xyxy[faces])[assigned], ~is_centre))
    cells, first_indices = np.unique(cells[order], return_index=True)
    assigned = faces[assigned[order][first_indices]]
    valid_mask.flat[cells] = True

    x, y = (cells % columns + 0.5) * stride, (cells // columns % rows + 0.5) * stride
    left, top, right, bottom = xyxy[assigned].T
    distances = np.stack([y - top, bottom - y, x - left, right - x], axis=1).astype(np.float32)
    weights = (np.bincount(assigned)[assigned] ** -config.face_balance).astype(np.float32)
    focus_map = _make_focus_map(labels, image_indices, centres, valid_mask.shape) if focus else np.zeros(0, np.int8)
    return Targets(*map(torch.from_numpy, (valid_mask, cells, distances, weights, focus_map)))


def _make_focus_map(
    labels: Annotations, image_indices: np.ndarray, centres: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Mark the cells at faces that the next pyramid level can detect, as in AutoFocus (Najibi et al., 2019)."""
    sizes = boxes.get_max_sides(labels.xyxy)
    is_positive = ~labels.ignored & (sizes >= _FOCUS_MIN_SIZE) & (sizes <= MAX_FOCUS_FACE_SIZE)
    focus_map = np.zeros(shape, np.int8)
    for mask, radius, value in (
        (sizes <= _FOCUS_IGNORE_SIZE, _FOCUS_IGNORE_RADIUS, -1),
        (is_positive, _FOCUS_RADIUS, 1),
    ):
        radii = np.full((mask.sum(), 2), radius)
        focus_map.flat[_find_ellipse_cells(image_indices[mask], centres[mask], radii, *shape[1:])[0]] = value
    return focus_map


def _find_ellipse_cells(
    image_indices: np.ndarray, centres: np.ndarray, radii: np.ndarray, rows: int, columns: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat index of each cell inside an axis-aligned ellipse (in cell units), and that ellipse's index."""
    low = np.clip(np.ceil(centres - radii - 0.5), 0, (columns, rows)).astype(int)
    extent = np.clip(np.floor(centres + radii + 0.5), 0, (columns, rows)).astype(int) - low
    counts = extent.prod(axis=1)
    ellipses = np.repeat(np.arange(len(counts)), counts)
    row, column = np.divmod(np.arange(len(ellipses)) - (counts.cumsum() - counts)[ellipses], extent[ellipses, 0])
    position = low[ellipses] + np.stack([column, row], axis=1)
    is_inside = (((position + 0.5 - centres[ellipses]) / radii[ellipses]) ** 2).sum(axis=1) <= 1
    cells = (image_indices[ellipses] * rows + position[:, 1]) * columns + position[:, 0]
    return cells[is_inside], ellipses[is_inside]
