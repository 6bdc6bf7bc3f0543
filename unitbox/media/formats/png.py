"""PNG and APNG."""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from unitbox.media.formats.base import ImageFile, Page, convert_to_common_mode, encode_with_opencv, encode_with_pillow
from unitbox.media.hdr import PQ_TRANSFER
from unitbox.media.raster import Raster

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_IMAGE_CHUNKS = frozenset({b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT", b"IEND"})
_DISPLAY_CHUNKS = frozenset({b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"mDCV", b"cLLI", b"sBIT", b"pHYs"})
_GREY_ALPHA = 4  # A colour type.
_MAX_PROFILE_BYTES = 2**24
_COMPRESSION_LEVEL = 4


class PngFile(ImageFile):
    suffixes = (".png", ".apng")
    pillow_class = PngImagePlugin.PngImageFile
    can_animate = True

    def __init__(self, name: str, file: BinaryIO) -> None:
        """Withhold metadata from the decoders: Pillow refuses a file with over 1 MB of it."""
        file.seek(0)
        self._display_chunks: dict[bytes, bytes] = {}
        parts: list[bytes | memoryview] = [_SIGNATURE]
        for kind, chunk in _iterate_chunks(file.read()):
            if kind in _DISPLAY_CHUNKS:
                self._display_chunks[kind] = bytes(chunk[8:-4])
            elif kind in _IMAGE_CHUNKS or kind == b"eXIf":
                parts.append(chunk)
        super().__init__(name, io.BytesIO(b"".join(parts)))

    def read_raster(self, scale: float) -> Raster:
        bit_depth, colour_type = self.read_content()[24:26]
        if bit_depth == 16 and colour_type and self.page_count == 1:
            raster = self.read_with_opencv().apply_orientation(self.orientation)
            if colour_type == _GREY_ALPHA:
                raster.colour = raster.colour[..., :1]
        else:
            raster = super().read_raster(scale)
        code_points = self._display_chunks.get(b"cICP", b"")
        is_pq = code_points[1:2] == bytes([PQ_TRANSFER])
        return replace(raster, colour_profile=self._read_profile(), pq_primaries=code_points[0] if is_pq else None)

    def strip_metadata(self) -> bytes | None:
        return _assemble(self.read_content(), self._display_chunks) if self.orientation == 1 else None

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        raster, source = pages[0].raster, pages[0].source
        if (
            raster.colour.dtype == np.uint16
            and len(pages) == 1
            and (raster.channel_count == 3 or raster.alpha is not None)
        ):
            content = _encode_16_bits(raster)
        else:
            images = convert_to_common_mode([page.raster for page in pages])
            options = {"duration": [page.raster.duration_ms for page in pages], "loop": self.image.info.get("loop", 0)}
            content = encode_with_pillow(images, format="PNG", compress_level=_COMPRESSION_LEVEL, **options)
        chunks = dict(self._display_chunks)
        if content[24:26] != self.read_content()[24:26]:
            chunks.pop(b"sBIT", None)  # Its layout depends on the colour type.
        if source.colour_profile and not raster.colour_profile:
            del chunks[b"iCCP"]
        if self.orientation >= 5 and (density := chunks.get(b"pHYs")):
            chunks[b"pHYs"] = density[4:8] + density[:4] + density[8:]
        return _assemble(content, chunks)

    def _read_profile(self) -> bytes | None:
        compressed = self._display_chunks.get(b"iCCP", b"").partition(b"\0")[2][1:]
        try:
            return zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES) or None
        except zlib.error:
            return None


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the bytes of each chunk, up to IEND. A truncated chunk is left for the decoder to report."""
    start, kind = len(_SIGNATURE), b""
    while start + 8 <= len(content) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", content, start)
        yield kind, memoryview(content)[start : start + length + 12]
        start += length + 12


def _create_chunk(kind: bytes, payload: bytes) -> bytes:
    return struct.pack(">I4s", len(payload), kind) + payload + zlib.crc32(kind + payload).to_bytes(4)


def _assemble(content: bytes, display_chunks: dict[bytes, bytes]) -> bytes:
    """Return the image chunks of `content`, with `display_chunks` inserted after the header."""
    header, *others = (chunk for kind, chunk in _iterate_chunks(content) if kind in _IMAGE_CHUNKS - {b"IEND"})
    inserted = [_create_chunk(kind, payload) for kind, payload in display_chunks.items()]
    return b"".join([_SIGNATURE, header, *inserted, *others, _create_chunk(b"IEND", b"")])


def _encode_16_bits(raster: Raster) -> bytes:
    if raster.channel_count == 3:
        return encode_with_opencv(raster, ".png", cv2.IMWRITE_PNG_COMPRESSION, _COMPRESSION_LEVEL)
    # No library here writes 16-bit grey with alpha. Its image data is that of 8-bit RGBA, so only the header differs.
    image = Image.fromarray(raster.stack_channels().astype(">u2").view(np.uint8))
    content = encode_with_pillow([image], format="PNG", compress_level=_COMPRESSION_LEVEL)
    header = content[16:24] + bytes([16, _GREY_ALPHA]) + content[26:29]
    return _SIGNATURE + _create_chunk(b"IHDR", header) + content[33:]
