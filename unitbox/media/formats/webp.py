"""WebP, still or animated."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from PIL import ExifTags, Image, WebPImagePlugin

from unitbox.media.formats.base import ImageFile, Page, convert_to_common_mode, encode_with_pillow
from unitbox.media.pixels import check_size
from unitbox.media.raster import Raster

_KEPT_CHUNKS = frozenset({b"VP8X", b"ICCP", b"ANIM", b"ANMF", b"ALPH", b"VP8 ", b"VP8L"})
_EXIF_FLAG, _XMP_FLAG = 0x08, 0x04
_FRAME_HEADER_BYTES = 16
_ANIMATION_QUALITY = 90


class WebpFile(ImageFile):
    suffixes = (".webp",)
    pillow_class = WebPImagePlugin.WebPImageFile
    can_animate = True

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        file.seek(0)
        header = file.read(30)
        if header[12:16] == b"VP8X":  # The decoder allocates the canvas as soon as it opens the file.
            check_size(name, int.from_bytes(header[24:27], "little") + 1, int.from_bytes(header[27:30], "little") + 1)

    @property
    def is_lossy(self) -> bool:
        chunks = list(self._iterate_top_level_chunks())
        frames = [payload[_FRAME_HEADER_BYTES:] for kind, payload in chunks if kind == b"ANMF"]
        chunks += [chunk for frame in frames for chunk in _iterate_chunks(frame)]
        return any(kind == b"VP8 " for kind, _ in chunks)

    def strip_metadata(self) -> bytes:
        chunks = [(kind, payload) for kind, payload in self._iterate_top_level_chunks() if kind in _KEPT_CHUNKS]
        kind, header = chunks[0]
        if kind == b"VP8X":
            flags = header[0] & ~(_EXIF_FLAG | _XMP_FLAG)
            if self.orientation != 1:
                exif = Image.Exif()
                exif[ExifTags.Base.Orientation] = self.orientation
                chunks.append((b"EXIF", exif.tobytes().removeprefix(b"Exif\0\0")))
                flags |= _EXIF_FLAG
            chunks[0] = kind, bytes([flags]) + header[1:]
        return _create_chunk(b"RIFF", b"WEBP" + b"".join(_create_chunk(*chunk) for chunk in chunks))

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        def encode_rasters(rasters: list[Raster], **options: Any) -> bytes:
            images = convert_to_common_mode(rasters)
            return encode_with_pillow(
                images, format="WEBP", icc_profile=rasters[0].colour_profile, exact=True, **options
            )

        rasters = [page.raster for page in pages]
        options = {"duration": [raster.duration_ms for raster in rasters], "loop": self.image.info["loop"]}
        # With nothing painted, only invisible colours were cleared, and the visible ones must stay exact.
        if not self.is_lossy or (not quality and all(page.mask is None for page in pages)):
            return encode_rasters(rasters, lossless=True, quality=50, method=2, **options)  # These two set the effort.
        if not quality and len(rasters) == 1:
            quality = self.estimate_quality(
                pages[0].source, lambda sample, value: encode_rasters([sample], quality=value)
            )
        return encode_rasters(rasters, quality=quality or _ANIMATION_QUALITY, **options)

    def _iterate_top_level_chunks(self) -> Iterator[tuple[bytes, bytes]]:
        _, payload = next(_iterate_chunks(self.read_content()))
        return _iterate_chunks(payload.removeprefix(b"WEBP"))


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the payload of each RIFF chunk."""
    start = 0
    while start + 8 <= len(content):
        kind, length = struct.unpack_from("<4sI", content, start)
        yield kind, content[start + 8 : start + 8 + length]
        start += 8 + length + length % 2


def _create_chunk(kind: bytes, payload: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(payload)) + payload + bytes(len(payload) % 2)
