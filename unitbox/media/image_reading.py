"""An image file as a `MediaReader`: one frame, or one for each page or animation frame."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from unitbox.errors import UnitBoxError
from unitbox.media.formats.base import ImageFile, Page, translate_decoder_errors, translate_encoder_errors
from unitbox.media.frames import DEFAULT_ENCODING, AddFrame, EncodingOptions, Frame, compute_changed_mask
from unitbox.media.images import IMAGE_SUFFIXES, ScaleFunction, decode_page, open_image
from unitbox.media.raster import Raster
from unitbox.media.saving import encode_pixels

_DEFAULT_DURATION_MS = 100


class ImageReader:
    def __init__(self, path: Path, image_file: ImageFile, scale: ScaleFunction | None) -> None:
        self.path = path
        self._file = image_file
        self._scale = scale
        with translate_decoder_errors(image_file.name):
            self._page_count = image_file.page_count

    def frames(self) -> Iterator[Frame]:
        timestamp = 0.0
        for index in range(self._page_count):
            frame = decode_page(self._file, index, self._scale)
            if self._page_count > 1:
                frame.frame_index = index
                if self._file.can_animate:
                    frame.timestamp = timestamp
                    frame.duration = (frame.native.duration_ms or _DEFAULT_DURATION_MS) / 1000
                    timestamp += frame.duration
            yield frame

    def added_suffix(self) -> str:
        return "" if self.path.suffix.lower() in IMAGE_SUFFIXES else self._file.suffixes[0]

    @contextmanager
    def copy(self, path: Path, suffix: str, options: EncodingOptions = DEFAULT_ENCODING) -> Iterator[AddFrame]:
        """A file whose name does not match its content, such as a PNG named x.jpg, keeps its content's format."""
        if suffix in self._file.suffixes or suffix == self.path.suffix.lower():
            with self._file.open_writer(path, options.quality) as write_page:
                yield _create_adder(write_page)
        elif self._page_count > 1:
            raise UnitBoxError(f"{self.path}: its {self._page_count} pages or frames cannot be copied as {suffix}")
        else:

            def convert_page(page: Page) -> None:
                with translate_encoder_errors():
                    pixels, alpha = page.raster.to_rgb(), page.raster.opacity
                    samples = pixels if alpha is None or suffix in (".jpg", ".jpeg") else np.dstack([pixels, alpha])
                path.write_bytes(encode_pixels(samples, suffix, page.raster.rgb_profile, options.quality))

            yield _create_adder(convert_page)


@contextmanager
def open_image_reader(path: Path, scale: ScaleFunction | None = None) -> Iterator[ImageReader]:
    with open_image(path) as image_file:
        yield ImageReader(path, image_file, scale)


def _create_adder(write_page: Callable[[Page], None]) -> AddFrame:
    def add(frame: Frame, pixels: np.ndarray, mask: np.ndarray | None = None) -> None:
        raster: Raster = frame.native
        is_drawing = mask is None
        if is_drawing and pixels is not frame.pixels:
            mask = compute_changed_mask(frame, pixels)
        if mask is None or not mask.any():
            mask = None
        else:
            if is_drawing and raster.channel_count == 1 and (pixels[mask] != pixels[mask][:, :1]).any():
                raster = raster.expand_to_rgb()  # Boxes and heatmaps need their colours.
            raster = raster.paint(pixels, mask)
        raster = raster.clear_invisible()
        write_page(Page(raster, frame.native, mask, is_drawing and mask is not None))

    return add
