"""Size limits, orientation and value ranges of pixel arrays."""

import cv2
import numpy as np

from unitbox.errors import UnitBoxError

MAX_PIXELS = 300_000_000
# The arguments of `apply_orientation` that make an image upright, by EXIF orientation.
EXIF_TRANSFORMS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_WHITE_LEVEL_TOLERANCE = 1.05


def check_size(name: str, width: int, height: int, limit: int = MAX_PIXELS) -> None:
    if width * height == 0:
        raise UnitBoxError(f"{name}: it has no pixels")
    if width * height > limit:
        raise UnitBoxError(f"{name}: {width}x{height} is over the limit of {limit // 10**6} megapixels")


def estimate_white_level(samples: np.ndarray) -> float:
    """Return the value of `samples` (height, width, 1 or 3) to display as white.

    Cameras store 10, 12 or 14 bits in a 16-bit file, so the brightest patch indicates the range in use.
    """
    if samples.dtype != np.uint16:
        samples = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0)
    brightest = float(cv2.medianBlur(np.ascontiguousarray(samples), 5).max())  # The median ignores hot pixels.
    white = next((level for level in _WHITE_LEVELS if brightest <= level * _WHITE_LEVEL_TOLERANCE), brightest)
    return brightest if 1 < brightest < white / 4 else white  # Floats above 1, or very dim integers.


def apply_orientation(pixels: np.ndarray, transposed: int, mirrored: int, upside_down: int) -> np.ndarray:
    """Return `pixels` transposed, then flipped horizontally, then flipped vertically, as far as the flags are set."""
    pixels = cv2.transpose(pixels) if transposed else pixels
    if mirrored and upside_down:
        return cv2.flip(pixels, -1)
    return cv2.flip(pixels, int(mirrored)) if mirrored or upside_down else pixels


def apply_exif_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return the upright form of `array` (height, width, ...), of any dtype, which is stored with `orientation`."""
    if orientation not in EXIF_TRANSFORMS:
        return array
    transposed, mirrored, upside_down = EXIF_TRANSFORMS[orientation]
    if array.dtype == np.uint8 and array.shape[2:] == (3,):  # OpenCV is several times faster than NumPy here.
        return apply_orientation(array, transposed, mirrored, upside_down)
    array = array.swapaxes(0, 1) if transposed else array
    return np.ascontiguousarray(array[:: -1 if upside_down else 1, :: -1 if mirrored else 1])


def invert_exif_orientation(orientation: int) -> int:
    return {6: 8, 8: 6}.get(orientation, orientation)
