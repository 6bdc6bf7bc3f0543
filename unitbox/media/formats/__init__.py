"""One module for each image format. Each is imported on first use, which keeps its libraries out of start-up."""

import functools
import importlib
import re
from typing import BinaryIO

from unitbox.errors import UnitBoxError
from unitbox.media.formats.base import ImageFile

# Most of these are TIFF files whose first page is only a thumbnail.
RAW_SUFFIXES = frozenset(
    {".dng", ".nef", ".nrw", ".cr2", ".cr3", ".arw", ".sr2", ".pef", ".srw", ".3fr", ".iiq", ".erf", ".raf", ".orf"}
    | {".rw2"}
)
RAW_MESSAGE = "camera raw files are not read; export it as a JPEG or TIFF"
_SIGNATURES = {
    "jpeg.JpegFile": rb"\xff\xd8\xff",
    "png.PngFile": rb"\x89PNG\r\n\x1a\n",
    "webp.WebpFile": rb"RIFF....WEBP",
    "tiff.TiffFile": rb"II[*+]\0|MM\0[*+]",
    "gif.GifFile": rb"GIF8[79]a",
    "avif.AvifFile": rb"....ftyp(avi[fs]|m[is]f1(....)*avi[fs])",
    "heif.HeifFile": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "jpeg2000.Jpeg2000File": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "uncompressed.BmpFile": rb"BM",
    "uncompressed.NetpbmFile": rb"P[1-6f]\s",
}
_PATTERNS = {name: re.compile(signature, re.DOTALL) for name, signature in _SIGNATURES.items()}


def open_image_file(name: str, file: BinaryIO) -> ImageFile:
    """Identify the format of the seekable `file` by its content."""
    header = file.read(48)
    if not header:
        raise UnitBoxError(f"{name}: the file is empty")
    for class_name, pattern in _PATTERNS.items():
        if pattern.match(header):
            return _import_class(class_name)(name, file)
    raise UnitBoxError(f"{name}: not an image in a known format, or its header is damaged")


@functools.cache
def _import_class(qualified_name: str) -> type[ImageFile]:
    module_name, class_name = qualified_name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module_name}"), class_name)
