"""BMP, and the Netpbm formats PBM, PGM, PPM and PFM."""

import cv2
import numpy as np
from PIL import BmpImagePlugin, PpmImagePlugin

from unitbox.media.formats.base import ImageFile, Page, encode_with_opencv, encode_with_pillow
from unitbox.media.raster import Raster


class BmpFile(ImageFile):
    suffixes = (".bmp",)
    pillow_class = BmpImagePlugin.BmpImageFile

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        raster, dpi = pages[0].raster, self.image.info.get("dpi", (0, 0))
        if raster.alpha is None:
            return encode_with_pillow([raster.to_pillow()], format="BMP", dpi=dpi)
        # Pillow writes no alpha mask, and OpenCV no density, which is at bytes 38 to 45 of the header.
        content = encode_with_opencv(raster, ".bmp", cv2.IMWRITE_BMP_COMPRESSION, cv2.IMWRITE_BMP_COMPRESSION_BITFIELDS)
        return content[:38] + self.read_content()[38:46] + content[46:]


class NetpbmFile(ImageFile):
    suffixes = (".pnm", ".ppm", ".pgm", ".pbm")
    pillow_class = PpmImagePlugin.PpmImageFile

    def read_raster(self, scale: float) -> Raster:
        (tile,) = self.image.tile
        if self.image.mode == "I" or tile.codec_name == "ppm":  # Pillow would rescale these samples.
            max_value = 65535 if isinstance(tile.args, str) else tile.args[1]
            return self.read_with_opencv(max_value=None if max_value == 65535 else max_value)
        return super().read_raster(scale)

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        raster = pages[0].raster
        if raster.colour.dtype.kind != "u":
            return encode_with_pillow([raster.to_pillow()], format="PPM")
        height, width, channel_count = raster.colour.shape
        max_value = raster.max_value or np.iinfo(raster.colour.dtype).max
        header = f"{'P5' if channel_count == 1 else 'P6'}\n{width} {height}\n{max_value}\n"
        return header.encode() + raster.colour.astype(raster.colour.dtype.newbyteorder(">")).tobytes()
