"""Face alignment for recognition models."""

import numpy as np

from unitbox.errors import UnitBoxError
from unitbox.faces import Faces
from unitbox.media.images import ImageSource
from unitbox.media.resizing import warp
from unitbox.outputs.canvas import read_matching_pixels

# ArcFace's five points (Deng and others, 2019) in a square of 112, as x + iy from the first pixel's centre.
TEMPLATE = np.array(
    [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
)
_TEMPLATE_SIZE = 112
_MAX_SIZE = 4096


def align(image: ImageSource, faces: Faces, size: int = _TEMPLATE_SIZE) -> list[np.ndarray]:
    """Return each face as `size` by `size` pixels, under the similarity transform that best fits `TEMPLATE`."""
    if faces.landmarks is None and len(faces):
        raise UnitBoxError("aligning needs landmarks: detect the faces with Detector(landmarks=True)")
    if not 1 <= size <= _MAX_SIZE:
        raise UnitBoxError(f"size must be from 1 to {_MAX_SIZE}, not {size}")
    pixels = read_matching_pixels(image, faces)
    if faces.landmarks is None:
        return []
    target_points = (TEMPLATE + 0.5 + 0.5j) * size / _TEMPLATE_SIZE
    crops = []
    for points in faces.landmarks @ [1, 1j]:
        # Multiplication by a complex number rotates and scales, so the least-squares fit is one division.
        centred = points - points.mean()
        factor = (np.vdot(centred, centred) + 1e-9) / (np.vdot(centred, target_points) + 1e-9)
        offset = points.mean() - factor * target_points.mean()
        to_source = np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]])
        crops.append(warp(pixels, to_source, size))
    return crops
