"""HEIF (HEIC), through the optional `pillow_heif`."""

import io
from typing import Any, BinaryIO

import numpy as np

from unitbox.errors import require_extra
from unitbox.media.formats.base import ImageFile, Page
from unitbox.media.formats.isobmff import extract_images
from unitbox.media.hdr import PQ_TRANSFER
from unitbox.media.raster import Raster

_KEPT_INFO = (
    "bit_depth",
    "chroma",
    "nclx_profile",
    "pixel_aspect_ratio",
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
    "nominal_diffuse_white_luminance",
)


class HeifFile(ImageFile):
    suffixes = (".heic", ".heif", ".hif")
    is_lossy = True

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        with require_extra("heic", f"{name}: HEIC"):
            self._images = _open_images(self.read_content())
        self.page_count = len(self._images)
        self.orientation = 1  # libheif applies the rotation, and `size` includes it.

    def select_page(self, index: int) -> tuple[int, int]:
        self._image = self._images[index]
        return self.get_upright_size(*self._image.size)

    def read_raster(self, scale: float) -> Raster:
        samples, info = np.array(self._image), self._image.info  # A view would outlive the decoder's buffer.
        code_points = info.get("nclx_profile") or {}
        is_pq = code_points.get("transfer_characteristics") == PQ_TRANSFER
        return Raster.from_samples(
            samples,
            max_value=int(np.iinfo(samples.dtype).max),  # 10 and 12 bits are shifted to 16.
            pq_primaries=code_points["color_primaries"] if is_pq else None,
            colour_profile=info.get("icc_profile") or None,
            format_options={key: info[key] for key in _KEPT_INFO if key in info},
        )

    def strip_metadata(self) -> bytes | None:
        content = extract_images(self.read_content(), primary_only=False)
        # An image that libheif does not list has not been searched for faces.
        is_same = content and [image.size for image in _open_images(content)] == [image.size for image in self._images]
        return content if is_same and self._images[0].info["primary"] else None

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        rasters = [page.raster for page in pages]
        quality = quality or self.estimate_quality(pages[0].source, lambda sample, value: _encode([sample], value))
        return _encode(rasters, quality)


def _open_images(content: bytes) -> list[Any]:
    """Return the top-level images, undecoded, with the primary one first."""
    import pillow_heif

    heif = pillow_heif.open_heif(content, convert_hdr_to_8bit=False)
    return sorted(heif, key=lambda image: not image.info["primary"])


def _encode(rasters: list[Raster], quality: int) -> bytes:
    import pillow_heif

    heif = pillow_heif.HeifFile()
    for raster in rasters:
        samples = raster.stack_channels()
        mode = ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1] + (";16" if samples.dtype == np.uint16 else "")
        image = heif.add_frombytes(mode, samples.shape[1::-1], samples.tobytes())
        image.info.update(raster.format_options, icc_profile=raster.colour_profile)
    file = io.BytesIO()
    heif.save(file, quality=quality, chroma=rasters[0].format_options.get("chroma"), enc_params={"preset": "ultrafast"})
    return file.getvalue()
