"""AVIF, still or animated."""

import re
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from PIL import AvifImagePlugin

from unitbox.media.formats.base import ImageFile, Page, convert_to_common_mode, encode_with_opencv, encode_with_pillow
from unitbox.media.formats.isobmff import extract_images, read_boxes
from unitbox.media.hdr import PQ_TRANSFER
from unitbox.media.raster import Raster

_CODE_POINTS = re.compile(rb"(?<=colrnclx)....", re.DOTALL)  # The primaries and the transfer function.
_CONFIGURATION = re.compile(rb"av1C..(.)", re.DOTALL)
_HIGH_BIT_DEPTH, _TWELVE_BITS, _SUBSAMPLING_X, _SUBSAMPLING_Y = 0x40, 0x20, 0x08, 0x04
_ANIMATION_QUALITY = 80
_SPEED = 8


class AvifFile(ImageFile):
    suffixes = (".avif",)
    pillow_class = AvifImagePlugin.AvifImageFile
    can_animate = True
    is_lossy = True
    min_quality = 70  # Below it, encoding a second time visibly blurs texture.

    def read_raster(self, scale: float) -> Raster:
        if self._bit_depth > 8 and self.page_count == 1:
            raster = self.read_with_opencv(max_value=2**self._bit_depth - 1).apply_orientation(self.orientation)
            raster.colour_profile = self.image.info.get("icc_profile")
        else:
            raster = super().read_raster(scale)
        if self._code_points and int.from_bytes(self._code_points[2:]) == PQ_TRANSFER:
            raster.pq_primaries = int.from_bytes(self._code_points[:2])
        return raster

    def strip_metadata(self) -> bytes | None:
        return extract_images(self.read_content(), primary_only=True)

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        rasters = [page.raster for page in pages]
        if not quality and len(rasters) == 1:
            quality = self.estimate_quality(pages[0].source, lambda sample, value: self._encode([sample], value))
        content = self._encode(rasters, quality or _ANIMATION_QUALITY)
        # Neither encoder takes code points. Those in the container override those in the bitstream.
        code_points = self._code_points
        return _CODE_POINTS.sub(lambda _: code_points, content, count=1) if code_points else content

    def _encode(self, rasters: list[Raster], quality: int) -> bytes:
        raster = rasters[0]
        if raster.colour.dtype == np.uint16:
            parameters = (cv2.IMWRITE_AVIF_DEPTH, self._bit_depth, cv2.IMWRITE_AVIF_QUALITY, quality)
            return encode_with_opencv(raster, ".avif", *parameters, cv2.IMWRITE_AVIF_SPEED, _SPEED)
        options: dict[str, Any] = {
            "duration": [round(raster.duration_ms) for raster in rasters],
            "icc_profile": raster.colour_profile,
        }
        if raster.channel_count == 3 and not self._flags & _SUBSAMPLING_Y:
            options["subsampling"] = "4:2:2" if self._flags & _SUBSAMPLING_X else "4:4:4"
        return encode_with_pillow(
            convert_to_common_mode(rasters), format="AVIF", quality=quality, speed=_SPEED, **options
        )

    @cached_property
    def _meta_box(self) -> bytes:
        """With only the primary image's properties, where they can be extracted."""
        return read_boxes(self.strip_metadata() or self.read_content()).get(b"meta", b"")

    @property
    def _code_points(self) -> bytes:
        match = _CODE_POINTS.search(self._meta_box)
        return match[0] if match else b""

    @property
    def _flags(self) -> int:
        match = _CONFIGURATION.search(self._meta_box)
        return match[1][0] if match else _SUBSAMPLING_X | _SUBSAMPLING_Y

    @property
    def _bit_depth(self) -> int:
        return 12 if self._flags & _TWELVE_BITS else 10 if self._flags & _HIGH_BIT_DEPTH else 8
