"""What the image formats share: decoding with Pillow, and choosing between stripping a file and encoding it again."""

import bisect
import io
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import cv2
import numpy as np
from PIL import ExifTags, Image

from unitbox.errors import UnitBoxError, format_exception_reason
from unitbox.media.pixels import EXIF_TRANSFORMS, MAX_PIXELS, check_size, invert_exif_orientation
from unitbox.media.raster import Raster

_QUALITY_CANDIDATES = (40, 45, 50, 55, 60, 70, 75, 80, 85, 90, 95, 100)
_QUALITY_SAMPLE_PIXELS = 300_000
_QUALITY_BAND_ROWS = 64
_MIN_SIZE_RATIO = 0.92  # A decoded image compresses slightly better than its original.


@dataclass
class Page:
    """One page of a copy. `raster` is `source` itself if nothing changed. `mask` is true for the painted pixels."""

    raster: Raster
    source: Raster
    mask: np.ndarray | None
    is_drawing: bool  # Then the painted colours matter more than exact values elsewhere.


class ImageFile:
    """An open image file. Every `Raster` that it returns or receives is upright."""

    suffixes: ClassVar[tuple[str, ...]]
    pillow_class: ClassVar[type]
    can_animate: ClassVar[bool] = False
    min_quality: ClassVar[int] = 0  # For `estimate_quality`.

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self.file = file

    @cached_property
    def image(self) -> Any:
        """The Pillow image. Using the plugin's class saves `Image.open` from importing and trying the other plugins."""
        self.file.seek(0)
        return self.pillow_class(self.file)

    @cached_property
    def page_count(self) -> int:
        return self.image.n_frames if self.can_animate else 1

    @cached_property
    def orientation(self) -> int:
        return get_orientation(self.image)

    @property
    def is_lossy(self) -> bool:
        """Whether `EncodingOptions.quality` applies to this file."""
        return False

    def read_content(self) -> bytes:
        position = self.file.tell()
        self.file.seek(0)
        content = self.file.read()
        self.file.seek(position)
        return content

    def select_page(self, index: int) -> tuple[int, int]:
        """Make page `index` the one that `read_raster` decodes, and return its upright width and height."""
        if index != self.image.tell():
            self.image.seek(index)
        return self.get_upright_size(*self.image.size)

    def get_upright_size(self, width: int, height: int) -> tuple[int, int]:
        check_size(self.name, width, height)
        return (height, width) if self.orientation >= 5 else (width, height)

    def read_raster(self, scale: float) -> Raster:
        """Decode the selected page. A format may return it at reduced size, down to about `scale`."""
        raster = Raster.from_pillow(self.image)
        raster.duration_ms = self.image.info.get("duration", 0)
        if self.page_count == 1:
            del self.image  # It holds a second copy of the pixels.
        return raster.apply_orientation(self.orientation)

    def read_with_opencv(self, page_index: int = 0, **fields: Any) -> Raster:
        """Decode more than 8 bits per sample, of which Pillow keeps only the upper 8 in a colour image."""
        content = np.frombuffer(self.read_content(), np.uint8)
        is_decoded, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, range=(page_index, page_index + 1))
        if not is_decoded:
            raise UnitBoxError(f"{self.name}: the image data is damaged, or its sample format is not supported")
        return Raster.from_samples(pages[0], bgr=True, **fields)

    def strip_metadata(self) -> bytes | None:
        """Return the file without identifying metadata and with its image data untouched, or None if impossible."""
        return None

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        raise NotImplementedError

    @contextmanager
    def open_writer(self, path: Path, quality: int | None) -> Iterator[Callable[[Page], None]]:
        """Yield a function that appends a page to a copy at `path`, in this file's format."""
        pages: list[Page] = []

        def append_page(page: Page) -> None:
            height, width = page.raster.colour.shape[:2]
            if width * height * self.page_count > MAX_PIXELS:  # The encoders take all frames at once.
                raise UnitBoxError(
                    f"its frames are over the limit of {MAX_PIXELS // 10**6} megapixels in all for a copy"
                )
            pages.append(page)

        yield append_page
        is_unchanged = len(pages) == self.page_count and all(page.raster is page.source for page in pages)
        with translate_encoder_errors():
            content = self.strip_metadata() if is_unchanged and not (quality and self.is_lossy) else None
            content = content or self.encode(pages, quality)
        path.write_bytes(content)

    def estimate_quality(self, raster: Raster, encode: Callable[[Raster, int], bytes]) -> int:
        """Return the lowest quality at which `encode` spends about as many bytes per pixel as this file does."""
        height, width = raster.colour.shape[:2]
        step = max(1, height * width // _QUALITY_SAMPLE_PIXELS)
        rows = np.arange(height) // _QUALITY_BAND_ROWS % step == min(step, height // _QUALITY_BAND_ROWS) // 2
        sample = replace(raster, colour=raster.colour[rows], alpha=None if raster.alpha is None else raster.alpha[rows])
        target_size = (
            len(self.strip_metadata() or self.read_content()) * rows.mean() * _MIN_SIZE_RATIO / self.page_count
        )
        index = bisect.bisect_left(_QUALITY_CANDIDATES[:-1], target_size, key=lambda value: len(encode(sample, value)))
        return max(_QUALITY_CANDIDATES[index], self.min_quality)


def encode_with_pillow(images: Sequence[Image.Image], **options: Any) -> bytes:
    """Encode in memory, because Pillow ignores a short last write to a file descriptor."""
    file = io.BytesIO()
    if len(images) > 1:
        options |= {"save_all": True, "append_images": images[1:]}
    images[0].save(file, **options)
    return file.getvalue()


def encode_with_opencv(raster: Raster, suffix: str, *parameters: int) -> bytes:
    samples = raster.stack_channels()
    order = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[samples.shape[2]]
    is_encoded, content = cv2.imencode(suffix, samples.take(order, axis=2), parameters)
    if not is_encoded:
        raise UnitBoxError(f"{samples.shape[1]}x{samples.shape[0]} {samples.dtype} cannot be encoded as {suffix}")
    return content.tobytes()


def convert_to_common_mode(rasters: Sequence[Raster]) -> list[Image.Image]:
    """Return Pillow images for the frames of one animation."""
    images = [raster.to_pillow() for raster in rasters]
    modes = {image.mode for image in images}
    if len(images) == 1 or (len(modes) == 1 and modes != {"P"}):
        return images
    mode = "RGBA" if any(image.has_transparency_data for image in images) else "RGB"
    return [image.convert(mode) for image in images]


def read_exif_tag(image: Image.Image, tag: int, ifd: int | None = None) -> Any:
    """Return the value of `tag`, or None. Unlike `image.getexif`, this ignores XMP, as browsers and OpenCV do."""
    if not image.info.get("exif"):
        return None
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        return (exif if ifd is None else exif.get_ifd(ifd)).get(tag)
    except Exception:  # Damaged EXIF raises many exception types, and is no reason to refuse valid pixels.
        return None


def get_orientation(image: Image.Image) -> int:
    orientation = read_exif_tag(image, ExifTags.Base.Orientation)
    return int(orientation) if orientation in EXIF_TRANSFORMS else 1


def read_pillow_raster(image: Any) -> Raster:
    """Return the current page of the Pillow `image`, upright."""
    if image.format != "TIFF":
        orientation = get_orientation(image)  # Before loading, which also reads EXIF that follows a PNG's pixels.
        return Raster.from_pillow(image).apply_orientation(orientation)
    # Pillow makes a TIFF upright while loading it, even if the orientation is only in XMP. That case is undone.
    is_tagged = ExifTags.Base.Orientation in image.tag_v2
    xmp_orientation = 1 if is_tagged else image.getexif().get(ExifTags.Base.Orientation, 1)
    return Raster.from_pillow(image).apply_orientation(invert_exif_orientation(xmp_orientation))


class _PillowLimitOverride:
    """Pillow's pixel limit is global and refuses a 200-megapixel photo, so it is disabled only while we decode."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._reader_count == 0:
                self._limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if self._reader_count == 0:
                Image.MAX_IMAGE_PIXELS = self._limit


_pillow_limit_override = _PillowLimitOverride()


@contextmanager
def translate_decoder_errors(name: str) -> Iterator[None]:
    """Convert any exception into a one-line `UnitBoxError` that starts with `name`."""
    try:
        with _pillow_limit_override:
            yield
    except UnitBoxError:
        raise
    except (SyntaxError, IndexError, struct.error) as error:  # Pillow's plugins raise these for a malformed header.
        raise UnitBoxError(f"{name}: the file is truncated or damaged ({format_exception_reason(error)})") from error
    except Exception as error:  # Decoders report damage with many exception types.
        raise UnitBoxError(f"{name}: {format_exception_reason(error)}") from error


@contextmanager
def translate_encoder_errors() -> Iterator[None]:
    try:
        with _pillow_limit_override:
            yield
    except UnitBoxError:
        raise
    except Exception as error:  # Encoders, too, raise many exception types.
        raise UnitBoxError(f"the image cannot be encoded: {format_exception_reason(error)}") from error
