"""Calibration inputs, which set the INT8 activation ranges and check the quantised model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from unitbox.detection.detector import Detector
from unitbox.detection.landmarks import CROP_SIZE, compute_crop_transforms
from unitbox.errors import UnitBoxError
from unitbox.media.files import PathLike
from unitbox.media.images import read_image
from unitbox.media.resizing import resize, stack_padded, warp
from unitbox.media.sources import SAMPLE, find_sources, is_video

_MAX_IMAGES = 32
_MOSAIC_COUNT = 12
_IMAGE_SIZE = 1024
_CROP_BATCH_SIZE = 64
_ROTATION_PROB = _CHANNEL_SHUFFLE_PROB = _GREYSCALE_PROB = 0.2


def find_calibration_images(directory: Path | None) -> list[Path]:
    """Return the image files in `directory`, which must have some; none if it is None."""
    if directory is None:
        return []
    sources = find_sources([directory])
    if sources.errors:
        raise sources.errors[0]
    if not (paths := [path for path in sources.files if not is_video(path)]):
        raise UnitBoxError(f"{directory}: the calibration directory contains no images")
    return paths


def create_calibration_batches(paths: Sequence[PathLike], network: str) -> list[np.ndarray]:
    """Return batches (n, h, w, 3) from the images at `paths` or, if it is empty, from mosaics of the sample."""
    images = _read_images(paths) if paths else _create_mosaics()
    if network != "landmarks":
        return [stack_padded([pixels]) for pixels in images]
    detector = Detector()
    rng = np.random.default_rng(0)
    crops = []
    for pixels in images:
        xyxy = detector(pixels).xyxy[:_CROP_BATCH_SIZE]
        rolls = rng.uniform(0, 2 * np.pi, len(xyxy)) * (rng.random(len(xyxy)) < _ROTATION_PROB)
        crops += [warp(pixels, matrix, CROP_SIZE) for matrix in compute_crop_transforms(xyxy, rolls)]
    if not crops:
        raise UnitBoxError("no face was detected in the calibration images")
    return np.array_split(rng.permutation(crops), -(-len(crops) // _CROP_BATCH_SIZE))


def _read_images(paths: Sequence[PathLike]) -> Iterator[np.ndarray]:
    for path in paths[:: max(1, len(paths) // _MAX_IMAGES)]:
        pixels = read_image(path)
        yield resize(pixels, *(max(1, side * _IMAGE_SIZE // max(pixels.shape)) for side in pixels.shape[1::-1]))


def _create_mosaics() -> Iterator[np.ndarray]:
    """Yield 3×3 mosaics of the sample, augmented over the face sizes, brightness and colours of training."""
    sample = read_image(SAMPLE)
    rng = np.random.default_rng(0)
    tile_size = _IMAGE_SIZE // 4
    for _ in range(_MOSAIC_COUNT):
        tiles = []
        for scale in np.geomspace(0.08, 1.6, 9) * rng.uniform(0.8, 1.2, 9):
            resized = resize(sample, *[round(len(sample) * scale)] * 2)
            centre = np.array([225, 120]) * scale + rng.normal(0, 0.1 * tile_size, 2)
            matrix = np.asarray(cv2.getRotationMatrix2D(centre.tolist(), rng.normal(0, 20), 1), float)
            matrix[:, 2] += tile_size / 2 - centre
            tile = cv2.warpAffine(resized, matrix, (tile_size, tile_size), borderMode=cv2.BORDER_REFLECT)
            if rng.random() < _CHANNEL_SHUFFLE_PROB:
                tile = tile[..., rng.permutation(3)]
            elif rng.random() < _GREYSCALE_PROB:
                tile = tile[..., [1] * 3]
            tiles.append(np.clip(tile * rng.uniform(0.4, 1.3) * rng.normal(1, 0.08, 3), 0, 255).astype(np.uint8))
        yield np.vstack([np.hstack(row) for row in rng.permutation(tiles).reshape(3, 3, tile_size, tile_size, 3)])
