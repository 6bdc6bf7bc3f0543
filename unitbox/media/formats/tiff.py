"""TIFF. `tifffile` parses and writes every file, and decodes the layouts that Pillow and OpenCV get wrong."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF

from unitbox.errors import UnitBoxError, require_extra
from unitbox.media.formats import RAW_MESSAGE
from unitbox.media.formats.base import ImageFile, Page, read_pillow_raster, translate_encoder_errors
from unitbox.media.pixels import EXIF_TRANSFORMS, MAX_PIXELS
from unitbox.media.raster import Raster

_CHANNEL_COUNTS = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3, PHOTOMETRIC.SEPARATED: 4}
_PHOTOMETRICS = {1: PHOTOMETRIC.MINISBLACK, 3: PHOTOMETRIC.RGB, 4: PHOTOMETRIC.SEPARATED}
_ALPHA_KINDS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_COLOUR_TAGS = ("WhitePoint", "PrimaryChromaticities", "TransferFunction")
_MAX_SAMPLES = 5 * MAX_PIXELS
_BIGTIFF_THRESHOLD_BYTES = 3 * 2**30

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Otherwise its warnings go to standard error.


class TiffFile(ImageFile):
    """Thumbnails, masks and reduced-resolution pages are neither read nor copied."""

    suffixes = (".tif", ".tiff")
    pillow_class = TiffImagePlugin.TiffImageFile

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        file.seek(0)
        # The flags turn off vendor-specific parsing, which replaces pages with frames that have no tags.
        self._tiff: Any = tifffile.TiffFile(file, is_lsm=False, is_ndpi=False, is_scanimage=False)
        pages: list[Any] = list(self._tiff.pages)
        if not pages or self._has_unreadable_page():
            raise UnitBoxError(f"{name}: the file is truncated or damaged")
        self._page_indices = [index for index, page in enumerate(pages) if not (page.is_reduced or page.is_mask)]
        is_cr2 = self._read_bytes(8, 3) == b"CR\x02"
        if is_cr2 or (pages[0].subifds and not self._page_indices) or any(map(_is_sensor_data, pages)):
            raise UnitBoxError(f"{name}: {RAW_MESSAGE}")
        self._page_indices = self._page_indices or [0]
        self.page_count = len(self._page_indices)
        self.select_page(0)

    def select_page(self, index: int) -> tuple[int, int]:
        self._page_index = self._page_indices[index]
        self._page = self._tiff.pages[self._page_index]
        orientation = self._page.tags.valueof("Orientation")
        self.orientation = int(orientation) if orientation in EXIF_TRANSFORMS else 1
        return self.get_upright_size(self._page.imagewidth, self._page.imagelength)

    def read_raster(self, scale: float) -> Raster:
        page = self._page
        if page.imagedepth > 1:
            raise UnitBoxError(f"{self.name}: a TIFF volume is not supported; save its slices as pages")
        if page.size > _MAX_SAMPLES:
            raise UnitBoxError(f"{self.name}: {page.size:,} samples are over the limit of {_MAX_SAMPLES:,}")
        raster = self._decode_page()
        profile = page.iccprofile if page.photometric != PHOTOMETRIC.CIELAB else None
        return replace(raster, colour_profile=profile, format_options=raster.format_options | self._get_write_options())

    @contextmanager
    def open_writer(self, path: Path, quality: int | None) -> Iterator[Callable[[Page], None]]:
        is_large = self._tiff.is_bigtiff or self._page.nbytes * self.page_count > _BIGTIFF_THRESHOLD_BYTES
        with (
            _FileWithoutDescriptor(io.FileIO(path, "w+")) as file,
            tifffile.TiffWriter(file, bigtiff=is_large) as writer,
        ):
            yield lambda page: _write_page(writer, page.raster)

    def _read_bytes(self, offset: int, count: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(count)

    def _has_unreadable_page(self) -> bool:
        """`tifffile` only logs a chain of pages that breaks off. A complete one ends with a null offset."""
        size = self._tiff.tiff.offsetsize
        return any(self._read_bytes(self._tiff.pages.next_page_offset, size))

    def _decode_page(self) -> Raster:
        page = self._page
        is_supported = page.photometric in _CHANNEL_COUNTS and page.bitspersample >= 8
        if not is_supported or page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
            return self._decode_with_pillow()
        has_codecs = page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS
        if not has_codecs or page.bitspersample % 8:
            # LZW, above all, needs the 80 MB of `imagecodecs`. The common layouts are read without it.
            has_only_alpha = page.extrasamples in ((), (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
            is_plain_grey = page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 1
            if is_plain_grey or (page.bitspersample == 8 and has_only_alpha):
                return self._decode_with_pillow()
            is_interleaved_rgb = page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.CONTIG
            if is_interleaved_rgb and page.dtype == np.uint16 and has_only_alpha:
                options = {"alpha_kind": page.extrasamples[0]} if page.extrasamples else {}
                return self.read_with_opencv(self._page_index, format_options=options)  # It applies the orientation.
            with require_extra("tiff", f"{self.name}: this TIFF layout with {page.compression.name} compression"):
                import imagecodecs  # noqa: F401
        return self._decode_with_tifffile().apply_orientation(self.orientation)

    def _decode_with_pillow(self) -> Raster:
        self.image.seek(self._page_index)
        raster = read_pillow_raster(self.image)
        if self.page_count == 1:
            del self.image  # It holds a second copy of the pixels.
        if self._page.photometric == PHOTOMETRIC.MINISWHITE and raster.colour.dtype == bool:
            return replace(raster, colour=~raster.colour, white_is_zero=True)  # Pillow has inverted it.
        return raster

    def _decode_with_tifffile(self) -> Raster:
        page = self._page
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, samples)
        samples = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
        channel_count = _CHANNEL_COUNTS[page.photometric]
        # Files that omit the ExtraSamples tag mean RGBA by four samples.
        kinds = list(page.extrasamples) or [
            EXTRASAMPLE.UNASSALPHA if samples.shape[2] == 4 and channel_count == 3 else 0
        ]
        colour, others = samples[..., :channel_count], samples[..., channel_count:]
        raster = Raster(colour, white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE)
        if raster.white_is_zero and colour.dtype.kind == "u":
            raster.max_value = 2**page.bitspersample - 1
        alpha_index = next((index for index, kind in enumerate(kinds) if kind in _ALPHA_KINDS), None)
        if alpha_index is not None and alpha_index < others.shape[2]:
            raster.alpha = others[..., alpha_index : alpha_index + 1]
            raster.format_options |= {"alpha_index": alpha_index, "alpha_kind": kinds[alpha_index]}
            others = np.delete(others, alpha_index, axis=2)
        raster.extra_channels = others if others.size else None
        return raster

    def _get_write_options(self) -> dict[str, Any]:
        page = self._page
        tags = [page.tags[name] for name in _COLOUR_TAGS if name in page.tags]
        options = {
            "compression": None if page.compression == COMPRESSION.NONE else COMPRESSION.ADOBE_DEFLATE,
            "planarconfig": page.planarconfig,
            "extratags": [tag.astuple() for tag in tags],
        }
        resolution = [page.tags.valueof(name) for name in ("XResolution", "YResolution")]
        if all(isinstance(ratio, tuple) and len(ratio) == 2 and all(ratio) for ratio in resolution):
            options["resolution"] = resolution[::-1] if self.orientation >= 5 else resolution
            options["resolutionunit"] = page.resolutionunit
        return options


class _FileWithoutDescriptor(io.BufferedRandom):
    """Makes `tifffile` call `write`, which raises on a full disk. `ndarray.tofile` can ignore a short last write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


def _is_sensor_data(page: Any) -> bool:
    return page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)


@translate_encoder_errors()
def _write_page(writer: tifffile.TiffWriter, raster: Raster) -> None:
    options = dict(raster.format_options)
    alpha_index, alpha_kind = options.pop("alpha_index", 0), options.pop("alpha_kind", EXTRASAMPLE.UNASSALPHA)
    others = [] if raster.extra_channels is None else list(raster.extra_channels.transpose(2, 0, 1))
    extra_samples = [EXTRASAMPLE.UNSPECIFIED] * len(others)
    if raster.alpha is not None:
        others.insert(alpha_index, raster.alpha)
        extra_samples.insert(alpha_index, alpha_kind)
    samples = np.dstack([raster.colour, *others])
    photometric = PHOTOMETRIC.MINISWHITE if raster.white_is_zero else _PHOTOMETRICS[raster.channel_count]
    if raster.palette is not None:
        photometric = PHOTOMETRIC.PALETTE
        options["colormap"] = np.pad(raster.palette[:, :3].T * np.uint16(257), ((0, 0), (0, 256 - len(raster.palette))))
    elif options["compression"] and samples.dtype.kind in "iu" and samples.itemsize <= 4:
        options["predictor"] = True
    if samples.shape[2] == 1:
        samples = samples[..., 0]
        del options["planarconfig"]
    elif options["planarconfig"] == PLANARCONFIG.SEPARATE:
        samples = samples.transpose(2, 0, 1)
    writer.write(
        samples,
        photometric=photometric,
        extrasamples=extra_samples or None,
        iccprofile=raster.colour_profile,
        metadata=None,
        software=False,
        maxworkers=1,
        **options,
    )
