"""The pixels that an output paints on."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from unitbox.errors import UnitBoxError
from unitbox.faces import Faces
from unitbox.media.images import ImageSource, read_image


@contextmanager
def open_canvas(image: ImageSource, faces: Faces, in_place: bool) -> Iterator[np.ndarray]:
    """Yield RGB pixels to paint on. If `in_place` is true, they are written back to `image`, whatever its layout."""
    if in_place and not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.flags.writeable):
        raise UnitBoxError("in_place needs a writeable uint8 array; without it, the result is returned")
    pixels = read_matching_pixels(image, faces)
    yield pixels.copy() if not in_place and isinstance(image, np.ndarray) else pixels
    if in_place and isinstance(image, np.ndarray) and pixels is not image:
        channels = np.atleast_3d(image)
        channels[..., :3] = pixels[..., : channels.shape[2]]


def read_matching_pixels(image: ImageSource, faces: Faces) -> np.ndarray:
    """Return the pixels of `image`, which must have the size that `faces` was detected at."""
    pixels = read_image(image)
    height, width = pixels.shape[:2]
    if (width, height) != (faces.width, faces.height):
        raise UnitBoxError(
            f"the faces were detected in a {faces.width}x{faces.height} image, not this {width}x{height} one"
        )
    return pixels
