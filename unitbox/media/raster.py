"""An image in its own sample format, and the conversions between that format and RGB uint8."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from PIL import Image

from unitbox.media.hdr import convert_pq_to_srgb, convert_srgb_to_pq
from unitbox.media.pixels import apply_exif_orientation, estimate_white_level

_STRIP_PIXELS = 2**17
_MAX_UNIFORM_DEVIATION = 3


@dataclass(eq=False)
class Raster:
    """`colour` has shape (height, width, channels), with 1 channel for grey or palette indices, 3 for RGB, 4 for CMYK.

    `alpha` has shape (height, width, 1), and `extra_channels` (height, width, n). With a `palette`, an RGBA uint8 array
    (n, 4), transparency is in the palette. `max_value` is the sample value of white, if the file states one.
    `pq_primaries` is the H.273 code of the colour primaries if the transfer function is PQ.
    """

    colour: np.ndarray
    alpha: np.ndarray | None = None
    extra_channels: np.ndarray | None = None
    palette: np.ndarray | None = None
    max_value: int | None = None
    white_is_zero: bool = False
    pq_primaries: int | None = None
    colour_profile: bytes | None = None
    duration_ms: float = 0
    format_options: dict[str, Any] = field(default_factory=dict)  # What the format's encoder needs to know of the page.

    @classmethod
    def from_samples(cls, samples: np.ndarray, *, bgr: bool = False, **fields: Any) -> "Raster":
        """Split grey, grey and alpha, RGB or RGBA `samples`."""
        samples = np.atleast_3d(samples)
        colour_count = 1 if samples.shape[2] < 3 else 3
        colour = samples[..., :colour_count]
        alpha = samples[..., colour_count:] if samples.shape[2] > colour_count else None
        return cls(colour[..., ::-1] if bgr else colour, alpha, **fields)

    @classmethod
    def from_pillow(cls, image: Image.Image) -> "Raster":
        image.load()
        profile = None if image.mode == "LAB" else image.info.get("icc_profile")
        if image.mode == "P" and (entries := image.getpalette("RGBA")):
            palette = np.array(entries, np.uint8).reshape(-1, 4)
            indices = np.asarray(image)
            palette = np.vstack([palette, np.uint8([(0, 0, 0, 255)] * 256)])[
                : max(len(palette), int(indices.max()) + 1)
            ]
            transparency = image.info.get("transparency", b"")
            if isinstance(transparency, int):
                transparency = b"\xff" * transparency + b"\0"
            palette[: len(transparency), 3] = list(transparency[: len(palette)])
            return cls(indices[..., None], palette=palette, colour_profile=profile)
        if image.mode == "CMYK":
            return cls(np.asarray(image), colour_profile=profile)
        if image.has_transparency_data and not image.mode.startswith("I"):
            image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        elif image.mode not in ("1", "L", "RGB", "F") and not image.mode.startswith("I"):
            image = image.convert("RGB")
        samples = _export_rgb(image) if image.mode == "RGB" else np.asarray(image)
        if image.mode == "1":
            samples = samples.view(np.uint8) > 0  # Pillow stores true as 255, which is not a valid NumPy bool.
        return cls.from_samples(samples.astype(samples.dtype.newbyteorder("="), copy=False), colour_profile=profile)

    @property
    def channel_count(self) -> int:
        return self.colour.shape[2]

    @property
    def rgb_profile(self) -> bytes | None:
        """`colour_profile`, if it also describes the result of `to_rgb`."""
        is_rgb = self.channel_count == 3 or self.palette is not None
        return self.colour_profile if is_rgb and not self.pq_primaries else None

    def stack_channels(self) -> np.ndarray:
        """Return the colour and alpha channels as one contiguous array (height, width, n)."""
        return np.ascontiguousarray(self.colour if self.alpha is None else np.dstack([self.colour, self.alpha]))

    def to_pillow(self) -> Image.Image:
        samples = self.stack_channels()
        if self.channel_count == 4:
            return Image.frombuffer("CMYK", samples.shape[1::-1], samples, "raw", "CMYK", 0, 1)
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        if self.palette is not None:
            image.putpalette(self.palette[:, :3].tobytes())
            alphas = self.palette[:, 3].tobytes().rstrip(b"\xff")
            if alphas:
                is_single_index = alphas.lstrip(b"\xff") == b"\0"
                image.info["transparency"] = len(alphas) - 1 if is_single_index else alphas
        return image

    def to_rgb(self) -> np.ndarray:
        """Return RGB uint8 pixels. Fully transparent pixels are black, unless the colour is uniform."""
        pixels = self._convert_colour_to_rgb()
        if self.opacity is None:
            return pixels
        mean, deviation = cv2.meanStdDev(pixels, mask=self.opacity)
        # If the colour is uniform, the content is in the alpha channel, and shows only on a contrasting background.
        if deviation.max() <= _MAX_UNIFORM_DEVIATION and self.opacity.any():
            background = np.full_like(pixels, 255 if mean.mean() < 128 else 0)
            weights = self.opacity / np.float32(255)
            return cv2.blendLinear(pixels, background, weights, 1 - weights)
        return cv2.copyTo(pixels, self.opacity)

    @cached_property
    def opacity(self) -> np.ndarray | None:
        """The alpha channel as uint8 (height, width), rounded up, or None if every pixel is opaque."""
        if self.palette is not None and self.palette[:, 3].min() < 255:
            opacity = self.palette[:, 3][self.colour[..., 0]]
        elif self.alpha is None:
            return None
        elif self.alpha.dtype == np.uint8:
            opacity = np.ascontiguousarray(self.alpha[..., 0])
        else:
            opaque = self.max_value or estimate_white_level(self.alpha)
            opacity = np.ceil(np.nan_to_num(self.alpha[..., 0] / opaque).clip(0, 1) * 255).astype(np.uint8)
        return None if opacity.min() == 255 else opacity

    def apply_orientation(self, orientation: int) -> "Raster":
        if orientation == 1:
            return self
        arrays: dict[str, Any] = {name: getattr(self, name) for name in ("colour", "alpha", "extra_channels")}
        arrays = {name: apply_exif_orientation(x, orientation) for name, x in arrays.items() if x is not None}
        return replace(self, **arrays)

    def clear_invisible(self) -> "Raster":
        """Erase any image under full transparency, which detection has not seen. Return `self` if there is none."""
        if self.opacity is None:
            return self
        is_invisible = self.opacity == 0
        values = self.colour[is_invisible]
        if (values == values[:1]).all():
            return self
        colour = self.colour.copy()
        colour[is_invisible] = 0 if self.palette is None else values[0]
        return replace(self, colour=colour)

    def paint(self, pixels: np.ndarray, mask: np.ndarray) -> "Raster":
        """Return a copy that has the RGB uint8 `pixels` where the boolean `mask` is true.

        Alpha and extra channels become constant there, because they can hold the face too.
        """
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        region = slice(top, top + height), slice(left, left + width)
        mask = mask[region]
        colour = self.colour.copy()
        if colour.dtype == np.uint8 and self.channel_count == 3 and self._white_level == 255 and not self.pq_primaries:
            cv2.copyTo(pixels[region], mask.view(np.uint8), colour[region])  # Ten times faster than boolean indexing.
        else:
            colour[region][mask] = self._convert_rgb_to_colour(pixels[region][mask][None])[0]
        flattened: dict[str, Any] = {}
        for name in ("alpha", "extra_channels"):
            if (channels := getattr(self, name)) is not None:
                channels = flattened[name] = channels.copy()
                channels[region][mask] = np.fmax.reduce(channels[region][mask])
        return replace(self, colour=colour, **flattened)

    def expand_to_rgb(self) -> "Raster":
        """Return a grey or palette raster with three colour channels, and any other unchanged."""
        if self.channel_count != 1:
            return self
        if self.palette is None and self.colour.dtype != bool and not self.white_is_zero:
            return replace(self, colour=self.colour.repeat(3, axis=2), colour_profile=None)
        alpha = None if self.opacity is None else self.opacity[..., None]
        return Raster(
            self.to_rgb(),
            alpha,
            colour_profile=self.rgb_profile,
            duration_ms=self.duration_ms,
            format_options=self.format_options,
        )

    @cached_property
    def _white_level(self) -> float:
        if self.max_value:
            return self.max_value
        if self.colour.dtype in (bool, np.uint8):
            return 1 if self.colour.dtype == bool else 255
        if self.colour.dtype.kind == "u" and (self.channel_count == 4 or self.pq_primaries):
            return np.iinfo(self.colour.dtype).max
        return estimate_white_level(self.colour)

    def _convert_colour_to_rgb(self) -> np.ndarray:
        if self.palette is not None:
            return self.palette[:, :3].take(self.colour[..., 0], axis=0)
        values = np.ascontiguousarray(self.colour)
        if self.pq_primaries and self.channel_count == 3:
            strips = np.array_split(values, min(len(values), 1 + values.size // _STRIP_PIXELS))  # To bound memory.
            signals = (strip / np.float32(self._white_level) for strip in strips)
            values = np.vstack(
                [cv2.convertScaleAbs(convert_pq_to_srgb(signal, self.pq_primaries), alpha=255) for signal in signals]
            )
        elif values.dtype != np.uint8 or self._white_level != 255:
            if values.dtype != np.uint16:
                values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0).clip(0, self._white_level)
            values = cv2.convertScaleAbs(values, alpha=255 / self._white_level)
        if self.channel_count == 4:
            return _export_rgb(Raster(values).to_pillow().convert("RGB"))
        if self.channel_count == 1:
            return cv2.cvtColor(~values if self.white_is_zero else values, cv2.COLOR_GRAY2RGB)
        return values

    def _convert_rgb_to_colour(self, pixels: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            indices = np.flatnonzero(self.palette[:, 3] == self.palette[:, 3].max())
            palette_image = Image.new("P", (1, 1))
            palette_image.putpalette(self.palette[indices, :3].tobytes())
            nearest = Image.fromarray(pixels).quantize(palette=palette_image, dither=Image.Dither.NONE)
            return indices[np.asarray(nearest)][..., None]
        values = pixels / np.float32(255)
        if self.channel_count == 1:
            values = cv2.cvtColor(1 - values if self.white_is_zero else values, cv2.COLOR_RGB2GRAY)[..., None]
        elif self.channel_count == 4:
            brightness = values.max(axis=2, keepdims=True)
            values = 1 - np.concatenate([values / np.maximum(brightness, 1e-6), brightness], axis=2)
        elif self.pq_primaries:
            values = convert_srgb_to_pq(values, self.pq_primaries)
        values = values.astype(np.float64) * self._white_level
        if self.colour.dtype.kind in "iu":
            values = values.clip(0, np.iinfo(self.colour.dtype).max)
        return values if self.colour.dtype.kind == "f" else values.round()


def _export_rgb(image: Image.Image) -> np.ndarray:
    """Export in strips, because `np.asarray(image)` would hold two more copies of the image."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    row_count = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        rgbx = np.frombuffer(strip.tobytes("raw", "RGBX"), np.uint8).reshape(strip.height, strip.width, 4)
        cv2.cvtColor(rgbx, cv2.COLOR_RGBA2RGB, dst=pixels[top : top + row_count])
    return pixels
