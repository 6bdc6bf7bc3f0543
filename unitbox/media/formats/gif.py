"""GIF, still or animated."""

from typing import Any

import numpy as np
from PIL import GifImagePlugin

from unitbox.media.formats.base import ImageFile, Page, encode_with_pillow
from unitbox.media.raster import Raster

# Image descriptors, graphic control extensions and the loop count.
_KEPT_BLOCK_PREFIXES = (b",", b"!\xf9", b"!\xff\x0bNETSCAPE2.0")
_MAX_COLOURS = 256


class GifFile(ImageFile):
    suffixes = (".gif",)
    pillow_class = GifImagePlugin.GifImageFile
    can_animate = True

    def strip_metadata(self) -> bytes | None:
        content = self.read_content()
        position = 13 + _get_colour_table_size(content[10])
        parts = [content[:position]]
        while content[position : position + 1] in (b",", b"!"):
            start = position
            position += 2 if content[start : start + 1] == b"!" else 11 + _get_colour_table_size(content[start + 9])
            while position < len(content) and content[position]:
                position += content[position] + 1
            position += 1
            if content.startswith(_KEPT_BLOCK_PREFIXES, start):
                parts.append(content[start:position])
        return b"".join([*parts, b";"]) if content[position : position + 1] == b";" else None

    def encode(self, pages: list[Page], quality: int | None) -> bytes:
        rasters = [_convert_to_palette(page) for page in pages]
        options: dict[str, Any] = {"duration": [page.raster.duration_ms for page in pages]}
        if "loop" in self.image.info:
            options["loop"] = self.image.info["loop"]
        if len(pages) == 1:
            options = {"optimize": False}  # Optimising renumbers the palette.
        elif any(raster.opacity is not None for raster in rasters):
            options["disposal"] = 2  # Otherwise each frame shows through the next.
        return encode_with_pillow([raster.to_pillow() for raster in rasters], format="GIF", **options)


def _get_colour_table_size(flags: int) -> int:
    return 3 << ((flags & 7) + 1) if flags & 0x80 else 0


def _convert_to_palette(page: Page) -> Raster:
    """Pillow decodes an animation's later frames as RGB, and would quantise them again, changing every pixel."""
    raster = page.raster
    if raster.channel_count == 1 or page.is_drawing:
        return raster
    opacity = np.full(raster.colour.shape[:2], 255, np.uint8) if raster.opacity is None else raster.opacity
    packed = np.dstack([raster.colour, opacity]).view(np.uint32)[..., 0]
    mask = np.zeros(packed.shape, bool) if page.mask is None else page.mask
    colours = np.unique(packed[~mask])
    painted_colours = np.unique(packed[mask])
    if len(colours) > _MAX_COLOURS:
        return raster
    step = max(1, -(-len(painted_colours) // max(1, _MAX_COLOURS - len(colours))))
    colours = np.union1d(colours, painted_colours[::step][: _MAX_COLOURS - len(colours)])
    indices = np.searchsorted(colours, packed).astype(np.uint8)[..., None]
    indexed = Raster(indices, palette=colours[:, None].view(np.uint8))
    return indexed if page.mask is None else indexed.paint(raster.colour, mask)
