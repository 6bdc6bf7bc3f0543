"""Run a backend on images of any size: tiling, padding and batching. Padding is black, on the right and below."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from unitbox.detection.backends import Backend
from unitbox.detection.prediction import DensePrediction
from unitbox.media.resizing import compute_padded_shape, pad

_BATCH_PIXELS = 10_000_000
_BUCKET_SIDES, _BUCKET_STEP = (64, 128, 192, 256, 320, 384, 480, 640), 128
_TILE_PIXELS, _TILE_MARGIN, _TILE_MULTIPLE = 2_000_000, 96, 32


def predict(backend: Backend, images: Sequence[np.ndarray]) -> list[DensePrediction]:
    """Return the maps of each RGB image (h, w, 3), cropped to that image."""
    predictions: dict[int, DensePrediction] = {}
    shapes = {}
    for index, image in enumerate(images):
        if image.shape[0] * image.shape[1] > _TILE_PIXELS:
            predictions[index] = _predict_tiled(backend, image)
        else:
            shapes[index] = compute_bucket_shape(image) if backend.batch_size > 1 else compute_padded_shape(image)
    for indices, shape in group_by_shape(shapes, _BATCH_PIXELS if backend.batch_size > 1 else 0):
        outputs = backend.run(stack_batch([pad(images[index], *shape) for index in indices], backend.batch_size > 1))
        for position, index in enumerate(indices):
            scores, distances = outputs["scores"][position, 0], outputs["distances_tblr"][position]
            stride, ratio = backend.metadata.stride, len(scores) // distances.shape[1]
            focus = outputs["focus"][position, 0] if "focus" in outputs else None
            predictions[index] = _crop(DensePrediction(scores, distances, stride, ratio, focus), images[index].shape)
    return [predictions[index] for index in range(len(images))]


def compute_bucket_shape(image: np.ndarray) -> tuple[int, int]:
    """Round the height and width up to one of a few sizes, since cuDNN plans its kernels anew for each shape."""
    height, width = (
        next((bucket for bucket in _BUCKET_SIDES if side <= bucket), side + -side % _BUCKET_STEP)
        for side in image.shape[:2]
    )
    return height, width


def compute_bucket_count(image_count: int) -> int:
    return 1 << (image_count - 1).bit_length()


def group_by_shape(
    shapes: Mapping[int, tuple[int, ...]], max_pixels: int
) -> Iterator[tuple[list[int], tuple[int, ...]]]:
    """Yield the indices that share a shape, in batches of at most `max_pixels` whose full size is a power of two."""
    groups = defaultdict(list)
    for index, shape in shapes.items():
        groups[shape].append(index)
    for shape, indices in groups.items():
        count = 2 ** (max(1, max_pixels // (shape[0] * shape[1])).bit_length() - 1)
        yield from ((indices[start : start + count], shape) for start in range(0, len(indices), count))


def stack_batch(images: Sequence[np.ndarray], bucketed: bool) -> np.ndarray:
    """Stack images of one shape as (n, h, w, 3). If `bucketed`, repeat the last one until n is a power of two."""
    if len(images) == 1:
        return np.ascontiguousarray(images[0])[None]
    repeat_count = compute_bucket_count(len(images)) - len(images) if bucketed else 0
    return np.stack([*images, *[images[-1]] * repeat_count])


def _crop(prediction: DensePrediction, shape: tuple[int, ...]) -> DensePrediction:
    scores, distances, stride, ratio, focus = prediction
    rows, columns = -(-shape[0] // stride), -(-shape[1] // stride)
    distances = distances[:, : -(-rows // ratio), : -(-columns // ratio)]
    focus = None if focus is None else focus[:rows, :columns]
    return DensePrediction(scores[:rows, :columns], distances, stride, ratio, focus)


def _predict_tiled(backend: Backend, image: np.ndarray) -> DensePrediction:
    """Run the two overlapping halves of `image` and join their maps, so that the network's memory stays bounded."""
    axis = int(image.shape[1] > image.shape[0])
    middle = math.ceil(image.shape[axis] / 2 / _TILE_MULTIPLE) * _TILE_MULTIPLE
    halves = np.split(image, [middle + _TILE_MARGIN], axis)[0], np.split(image, [middle - _TILE_MARGIN], axis)[1]
    first, second = predict(backend, halves)

    def join(first_map: np.ndarray, second_map: np.ndarray, stride: int) -> np.ndarray:
        before = np.split(first_map, [middle // stride], axis - 2)[0]
        return np.concatenate([before, np.split(second_map, [_TILE_MARGIN // stride], axis - 2)[1]], axis - 2)

    stride, ratio = first.stride, first.distance_stride_ratio
    focus = None if first.focus is None or second.focus is None else join(first.focus, second.focus, stride)
    distances = join(first.distances_tblr, second.distances_tblr, stride * ratio)
    return DensePrediction(join(first.scores, second.scores, stride), distances, stride, ratio, focus)
