"""Training crops for the landmark network: one face each, framed like a detector's box."""

from collections.abc import Sequence

import cv2
import numpy as np

from unitbox import boxes
from unitbox.datasets import ImageRecord
from unitbox.detection.landmarks import CROP_SIDES, CROP_SIZE, compute_square_transforms
from unitbox.errors import UnitBoxError
from unitbox.media.images import read_image
from unitbox.media.resizing import resize, warp
from unitbox.training.data.image_cache import ImageCache
from unitbox.training.data.samples import Sample
from unitbox.training.recipe import Recipe

_PATCH_RADIUS_RATIO = 1.15  # Of the face size: covers any rotated and shifted crop.
_MAX_PATCH_FACE_SIZE = 96
_MAX_WEIGHTED_SIZE = 160  # Up to this size, larger faces are sampled more often: their labels are more accurate.
_SHIFT_STD, _LOG_SCALE_STD, _ROLL_STD = 0.04, 0.08, np.radians(9)
_TRUNCATION_PROB = 0.06


class FaceCropSampler:
    """Caches a patch around each face, since decoding an image takes 100 times as long as training on a crop."""

    def __init__(self, records: Sequence[ImageRecord], recipe: Recipe, cache_bytes: float) -> None:
        self._records = records
        self._recipe = recipe
        self._faces = [(index, row) for index, record in enumerate(records) for row in range(len(record.labels.xyxy))]
        sizes = np.concatenate([boxes.get_max_sides(record.labels.xyxy) for record in records])
        weights = np.minimum(sizes, _MAX_WEIGHTED_SIZE) ** 1.5 * (sizes >= recipe.min_face)
        self._cumulative_weights = np.cumsum(weights, dtype=float)
        if not self._cumulative_weights[-1]:
            raise UnitBoxError(f"no face with landmarks is as large as min_face={recipe.min_face:g} pixels")
        self._patches: dict[int, list[Sample]] = {}
        self._remaining_bytes = cache_bytes
        self.cache = ImageCache([], 0)  # No whole image is cached.

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        position = rng.random() * self._cumulative_weights[-1]
        record_index, row = self._faces[self._cumulative_weights.searchsorted(position, side="right")]
        patch, labels = self._read_patches(record_index)[row]
        size = boxes.get_max_sides(labels.xyxy)
        roll = rng.uniform(0, 2 * np.pi) if rng.random() < self._recipe.rotate90_prob else rng.normal(0, _ROLL_STD)
        (crop_to_patch,) = compute_square_transforms(
            boxes.get_box_centres(labels.xyxy) + rng.normal(0, _SHIFT_STD, 2) * size,
            size * CROP_SIDES * np.exp(rng.normal(0, _LOG_SCALE_STD)),
            np.array([roll]),
        )
        pixels = warp(patch, crop_to_patch, CROP_SIZE)
        if rng.random() < _TRUNCATION_PROB:  # Simulates the edge of the frame.
            np.rot90(pixels, int(rng.integers(4)))[: rng.integers(CROP_SIZE // 3)] = 0
        return Sample(pixels, labels.transform(cv2.invertAffineTransform(crop_to_patch)))

    def _read_patches(self, record_index: int) -> list[Sample]:
        if record_index in self._patches:
            return self._patches[record_index]
        record = self._records[record_index]
        pixels = read_image(record.path)
        sizes, centres = boxes.get_max_sides(record.labels.xyxy), boxes.get_box_centres(record.labels.xyxy)
        regions = boxes.cxcywh_to_xyxy(centres, 2 * _PATCH_RADIUS_RATIO * sizes[:, None]).clip(0)
        patches = []
        for row, (left, top, right, bottom) in enumerate(regions.astype(int).tolist()):
            region = pixels[top : bottom + 1, left : right + 1]
            scale = min(1.0, _MAX_PATCH_FACE_SIZE / sizes[row])
            patch = resize(region, *(max(1, round(side * scale)) for side in region.shape[1::-1])).copy()
            scale_x, scale_y = patch.shape[1] / region.shape[1], patch.shape[0] / region.shape[0]
            matrix = [[scale_x, 0, -left * scale_x], [0, scale_y, -top * scale_y]]
            patches.append(Sample(patch, record.labels[row : row + 1].transform(matrix)))
        self._remaining_bytes -= sum(patch.pixels.nbytes for patch in patches)
        if self._remaining_bytes >= 0:
            self._patches[record_index] = patches
        return patches
