"""Resizing without aliasing, and padding."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

PADDING_MULTIPLE = 16
_MAX_INTERPOLATION_STEP = 1.5  # In source pixels. A longer step would skip pixels.


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Halve, then interpolate: nearly as clean as averaging areas, and several times faster."""
    pixels = halve_towards(pixels, width, height)
    return pixels if pixels.shape[:2] == (height, width) else cv2.resize(pixels, (width, height))


def halve_towards(pixels: np.ndarray, width: float, height: float) -> np.ndarray:
    """The smallest of the image's halvings that is at least this large."""
    while pixels.shape[1] >= 2 * width and pixels.shape[0] >= 2 * height:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return pixels


def resize_region(pixels: np.ndarray, width: int, height: int, rows: slice, columns: slice) -> np.ndarray:
    """`resize(pixels, width, height)[rows, columns]`, for the cost of that part."""
    pixels = halve_towards(pixels, width, height)
    if pixels.shape[:2] == (height, width):
        return pixels[rows, columns]
    scale_x, scale_y = pixels.shape[1] / width, pixels.shape[0] / height
    x, y = (columns.start + 0.5) * scale_x - 0.5, (rows.start + 0.5) * scale_y - 0.5
    # Cut first, because OpenCV warps no image with a side over 32,767.
    left, top = max(0, int(x)), max(0, int(y))
    source = pixels[top : int(rows.stop * scale_y) + 2, left : int(columns.stop * scale_x) + 2]
    matrix = np.array([[scale_x, 0, x - left], [0, scale_y, y - top]])
    size, flags = (columns.stop - columns.start, rows.stop - rows.start), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def warp(pixels: np.ndarray, to_source: np.ndarray, size: int) -> np.ndarray:
    """A square of `size` pixels, whose point p shows `to_source` (2, 3) @ (p, 1). Beyond the image it is black.

    Both sides are in continuous coordinates, where the first pixel's centre is (½, ½).
    """
    (a, b, x), (c, d, y) = to_source.tolist()
    scale = max(math.hypot(a, c), 1e-6)
    extent_x, extent_y = (abs(a) + abs(b)) * size / 2 + 2 * scale + 1, (abs(c) + abs(d)) * size / 2 + 2 * scale + 1
    centre_x, centre_y = x + (a + b) * size / 2, y + (c + d) * size / 2
    left, top = max(0, int(centre_x - extent_x)), max(0, int(centre_y - extent_y))
    part = pixels[top : max(0, int(centre_y + extent_y) + 1), left : max(0, int(centre_x + extent_x) + 1)]
    unit = 2 ** max(0, int(math.log2(scale)))  # Halving is exact only on even sides.
    part = part[: part.shape[0] // unit * unit, : part.shape[1] // unit * unit]
    if not part.size:
        return np.zeros((size, size, 3), np.uint8)
    height, width = part.shape[:2]
    if scale > _MAX_INTERPOLATION_STEP:
        part = resize(part, max(1, round(width / scale)), max(1, round(height / scale)))
    ratio_x, ratio_y = part.shape[1] / width, part.shape[0] / height
    matrix = [
        [a * ratio_x, b * ratio_x, (x - left + (a + b) / 2) * ratio_x - 0.5],
        [c * ratio_y, d * ratio_y, (y - top + (c + d) / 2) * ratio_y - 0.5],
    ]
    return cv2.warpAffine(part, np.array(matrix), (size, size), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def compute_padded_shape(image: np.ndarray) -> tuple[int, int]:
    """Return the height and width, rounded up to whole cells of every network's maps."""
    height, width = image.shape[:2]
    return height + -height % PADDING_MULTIPLE, width + -width % PADDING_MULTIPLE


def pad(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Pad `image` with black, on the right and below."""
    if image.shape[:2] == (height, width):
        return image
    return cv2.copyMakeBorder(image, 0, height - image.shape[0], 0, width - image.shape[1], cv2.BORDER_CONSTANT)


def stack_padded(images: Sequence[np.ndarray]) -> np.ndarray:
    """Return one padded batch (n, h, w, 3) of `images`."""
    height, width = np.max([compute_padded_shape(image) for image in images], axis=0).tolist()
    return np.stack([pad(image, height, width) for image in images])


def to_nchw_float(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 (n, h, w, 3) to float32 (n, 3, h, w)."""
    planes = np.empty((len(pixels), 3, *pixels.shape[1:3]), np.uint8)
    for image, channels in zip(pixels, planes, strict=True):
        cv2.split(image, list(channels))
    return planes.astype(np.float32)
