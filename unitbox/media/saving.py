"""Encoding RGB pixels as a new image file. The only metadata written is the colour profile."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unitbox.errors import UnitBoxError
from unitbox.media.files import PathLike, write_file
from unitbox.media.formats.base import encode_with_pillow, translate_encoder_errors

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".jpg": {"format": "JPEG", "quality": 95},
    ".jpeg": {"format": "JPEG", "quality": 95},
    ".png": {"format": "PNG", "compress_level": 1},
    ".webp": {"format": "WEBP", "quality": 92, "exact": True},
    ".tif": {"format": "TIFF", "compression": "tiff_lzw"},
    ".tiff": {"format": "TIFF", "compression": "tiff_lzw"},
    ".bmp": {"format": "BMP"},
}
STILL_SUFFIXES = tuple(_SAVE_OPTIONS)
_MAX_SIDES = {"JPEG": 65500, "WEBP": 16383}


def save_image(path: PathLike, pixels: np.ndarray, colour_profile: bytes | None = None) -> None:
    """Write the RGB `pixels` in the format that the suffix of `path` names."""
    suffix = Path(path).suffix.lower()
    if suffix not in STILL_SUFFIXES:
        raise UnitBoxError(f"{path}: the name must end in one of {', '.join(STILL_SUFFIXES)}")
    write_file(path, encode_pixels(pixels, suffix, colour_profile))


def encode_pixels(
    pixels: np.ndarray, suffix: str, colour_profile: bytes | None = None, quality: int | None = None
) -> bytes:
    """Return the RGB or RGBA `pixels` as a file in the format of `suffix`, one of `STILL_SUFFIXES`."""
    options = _SAVE_OPTIONS[suffix]
    if quality and "quality" in options:
        options = options | {"quality": quality}
    image = Image.fromarray(pixels)
    if max(image.size) > _MAX_SIDES.get(options["format"], np.inf):
        raise UnitBoxError(f"{suffix} cannot hold {image.width}x{image.height} pixels")
    with translate_encoder_errors():
        return encode_with_pillow([image], icc_profile=colour_profile, **options)
