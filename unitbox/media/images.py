"""Reading an image from a path, bytes, a file object, a PIL image, an array or a tensor."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import cv2
import numpy as np
from PIL import Image

from unitbox.errors import UnitBoxError
from unitbox.media.files import PathLike
from unitbox.media.formats import RAW_MESSAGE, RAW_SUFFIXES, open_image_file
from unitbox.media.formats.base import ImageFile, read_pillow_raster, translate_decoder_errors
from unitbox.media.frames import Frame
from unitbox.media.pixels import check_size
from unitbox.media.raster import Raster
from unitbox.media.resizing import resize

if TYPE_CHECKING:
    import torch

type ImageSource = PathLike | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray | torch.Tensor
# Maps an image's width and height to the fraction of that size at which its pixels are needed.
ScaleFunction = Callable[[int, int], float]

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".heic", ".heif", ".hif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"}
)
_TENSOR_RANGE_TOLERANCE = 0.25  # Bicubic and Lanczos resizing overshoot [0, 1]; normalised tensors lie far outside it.


def read_frame(
    source: ImageSource, *, bgr: bool = False, scale: ScaleFunction | None = None, single_page: bool = False
) -> Frame:
    """Return the first page of `source`. `bgr` gives the channel order of an array or a tensor.

    If `single_page` is true, a file with several pages or animation frames is an error.
    """
    if isinstance(source, np.ndarray):
        return _read_array("the array", source, bgr)
    if is_tensor(source):
        return _read_array("the tensor", _convert_tensor(source), bgr)
    if isinstance(source, Image.Image):
        name = "the PIL image"
        with translate_decoder_errors(name):
            check_size(name, *source.size)
            if single_page and source.format != "MPO":
                _check_single_page(name, getattr(source, "n_frames", 1))
            return _create_frame(name, read_pillow_raster(source))
    with open_image(source) as image_file:
        if single_page:
            with translate_decoder_errors(image_file.name):
                _check_single_page(image_file.name, image_file.page_count)
        return decode_page(image_file, 0, scale)


def read_image(source: ImageSource, *, bgr: bool = False) -> np.ndarray:
    """Return the upright RGB uint8 pixels of `source`, with shape (height, width, 3)."""
    return read_frame(source, bgr=bgr).pixels


def read_resized(source: ImageSource, width: int, height: int) -> np.ndarray:
    return resize(read_frame(source, scale=lambda full_width, _: width / full_width).pixels, width, height)


def read_image_size(path: PathLike) -> tuple[int, int]:
    """Return the upright width and height, without decoding the pixels."""
    with open_image(path) as image_file, translate_decoder_errors(image_file.name):
        return image_file.select_page(0)


def read_orientation(path: PathLike) -> int:
    """Return the EXIF orientation, from 1 (upright) to 8. From 5 on, the stored image is transposed."""
    with open_image(path) as image_file, translate_decoder_errors(image_file.name):
        return image_file.orientation


def is_tensor(source: object) -> bool:
    """A tensor can exist only if torch has been imported, so this never imports it."""
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


@contextmanager
def open_image(source: Any) -> Iterator[ImageFile]:
    """Open a path, a file's bytes, or a binary file object, which is read from its current position and left open."""
    file: BinaryIO
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        if os.path.splitext(name)[1].lower() in RAW_SUFFIXES:  # noqa: PTH122
            raise UnitBoxError(f"{name}: {RAW_MESSAGE}")
        with translate_decoder_errors(name):
            file = Path(name).open("rb")  # noqa: SIM115
    elif isinstance(source, bytes | bytearray | memoryview):
        name = "the image bytes"
        file = io.BytesIO(source)
    elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        name = str(getattr(source, "name", "the file object"))
        with translate_decoder_errors(name):
            content = source.read()
            if not content and source.seekable():  # It has just been written, or read before.
                source.seek(0)
                content = source.read()
        file = io.BytesIO(content)
    else:
        raise TypeError(
            "an image must be a path, bytes, a binary file object, a PIL image, an array or a tensor, "
            f"not {type(source).__name__}"
        )
    with file:
        with translate_decoder_errors(name):
            image_file = open_image_file(name, file if file.seekable() else io.BytesIO(file.read()))
        yield image_file


def decode_page(image_file: ImageFile, index: int, scale: ScaleFunction | None) -> Frame:
    with translate_decoder_errors(image_file.name):
        width, height = image_file.select_page(index)
        frame = _create_frame(image_file.name, image_file.read_raster(scale(width, height) if scale else 1))
    if scale:
        frame.width, frame.height = width, height
    return frame


def _create_frame(name: str, raster: Raster) -> Frame:
    pixels = raster.to_rgb()
    return Frame(name, pixels.shape[1], pixels.shape[0], pixels, colour_profile=raster.rgb_profile, native=raster)


def _check_single_page(name: str, page_count: int) -> None:
    if page_count > 1:
        raise UnitBoxError(f"{name}: it has {page_count} pages or frames; use detect_files to process all of them")


def _read_array(name: str, array: np.ndarray, bgr: bool) -> Frame:
    channel_count = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channel_count not in (1, 3, 4):
        raise UnitBoxError(
            f"an image array has shape (height, width) or (height, width, 1, 3 or 4 channels), not {array.shape}; "
            "if its channels come first, pass array.transpose(1, 2, 0)"
        )
    height, width = array.shape[:2]
    check_size(name, width, height)
    if array.dtype == np.uint8 and channel_count == 3:
        pixels = np.ascontiguousarray(array)
        return Frame(name, width, height, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if bgr else pixels)
    if array.dtype not in (np.uint8, np.uint16):
        raise UnitBoxError(
            f"an image array is uint8 or uint16, not {array.dtype}; scale it to 0..255 and pass array.astype('uint8')"
        )
    if array.dtype == np.uint8 and channel_count == 4:
        alpha = cv2.extractChannel(array, 3)
        if alpha.min() == 255 or not alpha.any():  # Screen captures pad each pixel with 255 or 0.
            return Frame(name, width, height, cv2.cvtColor(array, cv2.COLOR_BGRA2RGB if bgr else cv2.COLOR_RGBA2RGB))
    elif channel_count == 4 and not array[..., 3].any():
        array = array[..., :3]
    return Frame(name, width, height, Raster.from_samples(array, bgr=bgr).to_rgb())


def _convert_tensor(tensor: Any) -> np.ndarray:
    """Return `tensor` (channels, height, width) as a uint8 array (height, width, channels)."""
    if tensor.ndim != 3 or tensor.shape[0] not in (1, 3, 4):
        raise UnitBoxError(f"an image tensor has shape (1, 3 or 4 channels, height, width), not {tuple(tensor.shape)}")
    check_size("the tensor", tensor.shape[2], tensor.shape[1])
    tensor = tensor.detach()
    if tensor.is_floating_point():
        low, high = (float(value) for value in tensor.aminmax())
        if not -_TENSOR_RANGE_TOLERANCE <= low <= high <= 1 + _TENSOR_RANGE_TOLERANCE:
            raise UnitBoxError(f"a float image tensor must be in [0, 1], got values from {low:.3g} to {high:.3g}")
        tensor = (tensor.float() * 255).round_().clamp_(0, 255).byte()
    elif tensor.dtype != sys.modules["torch"].uint8:
        raise UnitBoxError(f"an image tensor is uint8 or float, not {tensor.dtype}")
    return np.atleast_3d(cv2.merge(list(tensor.cpu().numpy())))
