"""A detection network's output maps for one image."""

from typing import NamedTuple

import numpy as np

_SIGNS = np.array([-1, -1, 1, 1], np.float32)
_LTRB_FROM_TBLR = [2, 0, 3, 1]


class DensePrediction(NamedTuple):
    """`scores` (h, w) in 0..1, whose cell (row, column) is at ((column + ½), (row + ½)) times `stride` pixels.

    `distances_tblr` (4, h, w) are in pixels, from each cell to its face's top, bottom, left and right. They may have
    fewer rows and columns, by `distance_stride_ratio`. `focus` (h, w) is None if the network has no focus map.
    """

    scores: np.ndarray
    distances_tblr: np.ndarray
    stride: int
    distance_stride_ratio: int = 1
    focus: np.ndarray | None = None

    def decode_boxes(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the xyxy boxes (n, 4) that the cells at `rows` and `columns` predict."""
        if self.distance_stride_ratio == 1:
            distances = self.distances_tblr[:, rows, columns]
        else:
            distances = self._interpolate_distances(rows, columns)
        cells = np.array([columns, rows, columns, rows], np.float32).T
        return (cells + 0.5) * self.stride + distances[_LTRB_FROM_TBLR].T * _SIGNS

    def _interpolate_distances(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Apply the paper's bilinear up-sampling and ReLU, at these cells only."""
        taps = []
        for cells, length in zip((rows, columns), self.distances_tblr.shape[1:], strict=True):
            position = np.clip((cells + 0.5) / self.distance_stride_ratio - 0.5, 0, length - 1)
            index, fraction = position.astype(int), (position % 1).astype(np.float32)
            taps.append([(index, 1 - fraction), (np.minimum(index + 1, length - 1), fraction)])
        terms = [
            self.distances_tblr[:, y, x] * y_weight * x_weight for y, y_weight in taps[0] for x, x_weight in taps[1]
        ]
        return np.maximum(np.sum(terms, axis=0), 0)
