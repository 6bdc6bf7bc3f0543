"""JPEG 2000, as a JP2 file or a bare codestream. A painted copy is lossless, whatever its source."""

from dataclasses import replace

import cv2
import numpy as np
from PIL import Jpeg2KImagePlugin

from unitbox.media.formats.base import ImageFile, Page, encode_with_opencv, encode_with_pillow
from unitbox.media.formats.isobmff import create_box, iterate_boxes, read_boxes
from unitbox.media.raster import Raster

_START_OF_CODESTREAM, _END_OF_CODESTREAM = b"\xff\x4f", b"\xff\xd9"
_COMMENT, _START_OF_TILE = b"\xff\x64", b"\xff\x90"
_PRECISION_OFFSET = 42  # Of the first component, in the codestream. Each component takes three bytes.
_ICC_METHODS = (b"\x02", b"\x03")


class Jpeg2000File(ImageFile):
    suffixes = (".jp2", ".j2k")
    pillow_class = Jpeg2KImagePlugin.Jpeg2KImageFile

    def read_raster(self, scale: float) -> Raster:
        content = self.read_content()
        bit_depth = _get_codestream(content)[_PRECISION_OFFSET] + 1  # Above 128 if the samples are signed.
        if 8 < bit_depth <= 16 and self.image.mode in ("I;16", "RGB", "RGBA"):
            raster = self.read_with_opencv(max_value=2**bit_depth - 1 if bit_depth < 16 else None)
        else:
            raster = super().read_raster(scale)
        colour_box = _read_header_boxes(content).get(b"colr", b"")
        return replace(raster, colour_profile=colour_box[3:] if colour_box.startswith(_ICC_METHODS) else None)

    def strip_metadata(self) -> bytes:
        content = self.read_content()
        return self._assemble(content, read_boxes(content).get(b"jp2h", b""), _get_codestream(content))

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        raster = pages[0].raster
        if raster.colour.dtype == np.uint16:
            # OpenCV writes only 16 bits. The codec subtracts half of the range, so this offset makes the coded values
            # those of a lower precision, which is then written to the headers.
            bit_depth = (raster.max_value or 65535).bit_length()
            samples = raster.stack_channels() + np.uint16(2**15 - 2 ** (bit_depth - 1))
            content = encode_with_opencv(
                Raster.from_samples(samples), ".jp2", cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000
            )
        else:
            bit_depth = 8
            image = (raster if raster.palette is None else raster.expand_to_rgb()).to_pillow()
            content = encode_with_pillow([image], format="JPEG2000", mct=int(raster.channel_count == 3))
        codestream, header = bytearray(_get_codestream(content)), _read_header_boxes(content)
        for index in range(codestream[_PRECISION_OFFSET - 1]):
            codestream[_PRECISION_OFFSET + 3 * index] = bit_depth - 1
        header[b"ihdr"] = header[b"ihdr"][:10] + bytes([bit_depth - 1]) + header[b"ihdr"][11:]
        if raster.colour_profile:
            header[b"colr"] = b"\x02\0\0" + raster.colour_profile
        if resolution := _read_header_boxes(self.read_content()).get(b"res "):
            header[b"res "] = resolution
        return self._assemble(content, b"".join(create_box(*box) for box in header.items()), bytes(codestream))

    def _assemble(self, content: bytes, header: bytes, codestream: bytes) -> bytes:
        """Return a file with `header`, `codestream` without its comments, and the leading boxes of `content`."""
        parts, position = [_START_OF_CODESTREAM], 2
        while position < len(codestream) and not codestream.startswith(_START_OF_TILE, position):
            end = position + 2 + int.from_bytes(codestream[position + 2 : position + 4])
            if not codestream.startswith(_COMMENT, position):
                parts.append(codestream[position:end])
            position = end
        tiles_start = position
        while codestream.startswith(_START_OF_TILE, position):  # A last tile-part may state a length of 0.
            position += int.from_bytes(codestream[position + 6 : position + 10]) or len(codestream)
        parts += [codestream[tiles_start:position].removesuffix(_END_OF_CODESTREAM), _END_OF_CODESTREAM]
        if self.image.codec == "j2k":
            return b"".join(parts)
        leading_boxes = [create_box(kind, read_boxes(content)[kind]) for kind in (b"jP  ", b"ftyp")]
        return b"".join([*leading_boxes, create_box(b"jp2h", header), create_box(b"jp2c", *parts)])


def _get_codestream(content: bytes) -> bytes:
    return content if content.startswith(_START_OF_CODESTREAM) else read_boxes(content)[b"jp2c"]


def _read_header_boxes(content: bytes) -> dict[bytes, bytes]:
    return {} if content.startswith(_START_OF_CODESTREAM) else dict(iterate_boxes(read_boxes(content)[b"jp2h"]))
