"""JPEG. A copy stays in the stored orientation, so that its blocks and quantisation tables match the source's."""

import io
import itertools
import numbers
import re
import struct
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from unitbox.media.formats.base import ImageFile, Page, encode_with_pillow, read_exif_tag
from unitbox.media.pixels import apply_exif_orientation, invert_exif_orientation
from unitbox.media.raster import Raster

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_APP0, _APP1, _APP2, _APP14 = 0xE0, 0xE1, 0xE2, 0xEE
_HUFFMAN_TABLES, _START_OF_SCAN = 0xC4, 0xDA
_STANDARD_AC_CODE_COUNTS = bytes([0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125])  # ITU-T T.81, table K.5.
_IMAGE_DATA_MARKERS = frozenset(range(0xC0, 0xE0))  # Frame headers, tables and scans.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # The excluded codes have no length field.
_SUBSAMPLING_444, _SUBSAMPLING_420 = 0, 2
_OPENCV_FLAGS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
# A quarter of 4000 pixels is close enough to 1024, and decodes much faster than a half.
_SCALE_TOLERANCE = 0.95
_MAX_BUFFERED_BYTES_PER_PIXEL = 0.9  # Pillow's buffer for optimised or progressive output can be as small as 1.


class _PillowJpeg(JpegImagePlugin.JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Pillow's version parses EXIF for every file, and refuses the file if its resolution tag is malformed."""


class JpegFile(ImageFile):
    """Further images in the file (MPF) are previews, depth maps and gain maps, so they are neither read nor copied."""

    suffixes = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
    pillow_class = _PillowJpeg
    is_lossy = True

    def read_raster(self, scale: float) -> Raster:
        image, content = self.image, self.read_content()
        divisor = next((value for value in (8, 4, 2) if value * scale * _SCALE_TOLERANCE <= 1), 1)
        if min(image.size) < divisor:
            divisor = 1
        samples = None
        # OpenCV gives the same pixels in half to nine tenths of the time, but it does not report truncation.
        if image.mode != "CMYK" and content.endswith(_END_OF_IMAGE):
            flags = cv2.IMREAD_COLOR_RGB if image.mode == "RGB" else cv2.IMREAD_GRAYSCALE
            flags |= _OPENCV_FLAGS[divisor] | cv2.IMREAD_IGNORE_ORIENTATION
            samples = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if samples is None:
            raster = Raster.from_pillow(_decode_with_pillow(content, image.mode, divisor))
        else:
            raster = Raster(np.atleast_3d(samples), colour_profile=image.info.get("icc_profile"))
        return raster.apply_orientation(self.orientation)

    def strip_metadata(self) -> bytes:
        return self._assemble(self.read_content(), keep_profile=True)

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        (page,) = pages
        source, content = self.image, self.read_content()
        to_stored = invert_exif_orientation(self.orientation)
        raster = page.raster.apply_orientation(to_stored)
        is_compact = not quality and len(content) < _MAX_BUFFERED_BYTES_PER_PIXEL * source.width * source.height
        options: dict[str, Any] = {
            "subsampling": max(JpegImagePlugin.get_sampling(source), _SUBSAMPLING_444),
            "optimize": is_compact and not _has_standard_huffman_tables(content),
            "progressive": is_compact and "progressive" in source.info,
            "keep_rgb": self._is_rgb_encoded(),
        }
        options |= {"quality": quality} if quality else {"qtables": self._get_quantisation_tables()}
        if self._is_rgb_encoded():
            options["subsampling"] = _SUBSAMPLING_444
        if options["subsampling"] == _SUBSAMPLING_420 and page.mask is not None and min(source.size) > 1:
            image = _merge_with_stored_planes(content, raster.colour, apply_exif_orientation(page.mask, to_stored))
        else:
            image = raster.to_pillow()
        encoded = encode_with_pillow([image], format="JPEG", **options)
        return self._assemble(encoded, keep_profile=raster.colour_profile is not None)

    def _is_rgb_encoded(self) -> bool:
        info = self.image.info
        is_untransformed = (
            info["adobe_transform"] == 0 if "adobe_transform" in info else self.image.layer[0][0] == ord("R")
        )
        return self.image.mode == "RGB" and "jfif" not in info and is_untransformed

    def _get_quantisation_tables(self) -> list[list[int]]:
        """Return a table for each component. Pillow uses the last table for all remaining components."""
        indices = [component[3] for component in self.image.layer]
        if self.image.mode == "CMYK" and self.image.info.get("adobe_transform") == 2:
            indices = indices[:1]  # Pillow cannot write YCCK, and chroma tables are too coarse for inks.
        while len(indices) > 1 and indices[-1] == indices[-2]:
            indices.pop()
        return [self.image.quantization[index] for index in indices]

    def _assemble(self, content: bytes, keep_profile: bool) -> bytes:
        """Return the image data of `content`, with this file's density, orientation and colour tags."""
        parts = [_START_OF_IMAGE, self._create_jfif_segment(), self._create_exif_segment()]
        for marker, segment in _iterate_segments(self.read_content()) if keep_profile else []:
            if marker == _APP2 and segment[4:16] == b"ICC_PROFILE\0":
                parts.append(segment)
        for marker, segment in _iterate_segments(content):
            if marker == _APP14 and segment[4:9] == b"Adobe":  # It states the colour transform.
                parts.append(_create_segment(_APP14, segment[4:16]))
            elif marker in _IMAGE_DATA_MARKERS:
                parts.append(segment)
        return b"".join([*parts, _END_OF_IMAGE])

    def _create_jfif_segment(self) -> bytes:
        info = self.image.info
        unit, density = info.get("jfif_unit", 0), info.get("jfif_density", (1, 1))
        resolution = [read_exif_tag(self.image, tag) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution)]
        if unit == 0 and all(isinstance(value, numbers.Real) and 1 <= float(value) <= 65535 for value in resolution):
            is_per_centimetre = read_exif_tag(self.image, ExifTags.Base.ResolutionUnit) == 3
            unit, density = 2 if is_per_centimetre else 1, [round(float(value)) for value in resolution]
        # A JFIF segment implies YCbCr, so it must not be added to a file that stores RGB.
        if ("jfif" not in info and unit == 0) or self._is_rgb_encoded():
            return b""
        return _create_segment(_APP0, struct.pack(">5sHBHHH", b"JFIF", 0x0101, unit, *density, 0))

    def _create_exif_segment(self) -> bytes:
        exif = Image.Exif()
        if self.orientation != 1:
            exif[ExifTags.Base.Orientation] = self.orientation
        # Cameras mark Adobe RGB with this interoperability index, and embed no profile.
        if read_exif_tag(self.image, ExifTags.Interop.InteropIndex, ExifTags.IFD.Interop) == "R03":
            interoperability = {ExifTags.Interop.InteropIndex: "R03"}
            exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: interoperability}
        return _create_segment(_APP1, exif.tobytes()) if exif else b""


def _create_segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def _iterate_segments(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the bytes of each segment of the first image. A scan includes its entropy-coded data."""
    match = _MARKER.search(content)
    while match and match[0] != _END_OF_IMAGE:
        start, marker = match.start(), match[0][1]
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        match = _MARKER.search(content, end)
        if marker == _START_OF_SCAN:
            end = match.start() if match else len(content)
        yield marker, content[start:end]


def _has_standard_huffman_tables(content: bytes) -> bool:
    segments = itertools.takewhile(lambda item: item[0] != _START_OF_SCAN, _iterate_segments(content))
    return any(marker == _HUFFMAN_TABLES and _STANDARD_AC_CODE_COUNTS in segment for marker, segment in segments)


def _decode_with_pillow(content: bytes, mode: str, divisor: int = 1) -> Image.Image:
    def decode(data: bytes) -> Image.Image:
        image = _PillowJpeg(io.BytesIO(data))
        image.draft(mode, (image.width // divisor, image.height // divisor))
        image.load()
        return image

    try:
        return decode(content)
    except OSError:
        # If only the end marker is missing, the pixels do not depend on what is inserted before it.
        first, second = (decode(content.removesuffix(b"\xff") + byte * 64 + _END_OF_IMAGE) for byte in (b"\0", b"\xaa"))
        if first.tobytes() != second.tobytes():
            raise
        return first


def _merge_with_stored_planes(content: bytes, pixels: np.ndarray, mask: np.ndarray) -> Image.Image:
    """Return a YCbCr image with `pixels` where `mask` is true, and elsewhere the samples of the 4:2:0 JPEG `content`.

    Encoding these samples reproduces nearly all of the source's coefficients, which upsampled chroma would not.
    """
    luma = _decode_with_pillow(content, "L")
    _, *chroma = _decode_with_pillow(content, "YCbCr", 2).split()  # At half size, chroma is not resampled.
    box = (0, 0, luma.width / 2, luma.height / 2)
    image = Image.merge("YCbCr", [luma, *(plane.resize(luma.size, Image.Resampling.NEAREST, box) for plane in chroma)])
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    region = slice(top, top + height), slice(left, left + width)
    painted = cv2.cvtColor(pixels[region], cv2.COLOR_RGB2YCrCb).take([0, 2, 1], axis=2)
    image.paste(Image.frombytes("YCbCr", (width, height), painted), (left, top), Image.fromarray(mask[region]))
    return image
