"""The interface that image readers and video readers share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from unitbox.errors import UnitBoxError


@dataclass(eq=False)
class Frame:
    """An upright image of `width` by `height`. `pixels` is RGB uint8, and is smaller if the reader was given a `scale`.

    A still image has no `frame_index`, and a page has no `timestamp`. Nothing may modify `pixels` in place.
    """

    name: str
    width: int
    height: int
    pixels: np.ndarray
    frame_index: int | None = None
    timestamp: float | None = None
    duration: float = 0.0
    alpha: np.ndarray | None = None
    colour_profile: bytes | None = None
    native: Any = None  # The frame in the source's own sample format. Only the reader that set it interprets it.


@dataclass(frozen=True)
class EncodingOptions:
    """Overrides for a copy. The defaults keep the source's codec, quality and audio.

    `codec` and `mute` apply to video. `quality`, from 1 to 100, applies to video and to lossy image formats.
    """

    codec: str | None = None
    quality: int | None = None
    mute: bool = False

    def __post_init__(self) -> None:
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise UnitBoxError(f"quality must be in [1, 100], got {self.quality!r}")


DEFAULT_ENCODING = EncodingOptions()


class AddFrame(Protocol):
    def __call__(self, frame: Frame, pixels: np.ndarray, mask: np.ndarray | None = None) -> None:
        """Append `frame` to a copy, with its content replaced by the RGB uint8 `pixels`.

        `pixels` is `frame.pixels` itself if nothing changed, and otherwise a separate array.

        `mask` is a boolean array (height, width) that is true for every pixel that was painted, including those whose
        8-bit value did not change. Where it is true, nothing of the source may remain: neither low bits, nor alpha,
        nor extra channels. Where it is false, the source's own samples are kept. If `mask` is None, it is
        `compute_changed_mask(frame, pixels)`, which is enough for drawing but not for anonymisation.
        """


def compute_changed_mask(frame: Frame, pixels: np.ndarray) -> np.ndarray:
    """Return a boolean array (height, width) that is true where `pixels` differs from `frame.pixels`."""
    differs = pixels != frame.pixels
    return differs[..., 0] | differs[..., 1] | differs[..., 2]  # Several times faster than `any(axis=2)`.


class MediaReader(Protocol):
    """An open image file or video file."""

    path: Path

    def frames(self) -> Iterator[Frame]: ...

    def added_suffix(self) -> str:
        """Return the suffix to append to a copy's name if the source's format cannot be written, else ""."""
        ...

    def copy(
        self, path: Path, suffix: str, options: EncodingOptions = DEFAULT_ENCODING
    ) -> AbstractContextManager[AddFrame]:
        """Write the added frames to `path` in the format of `suffix`, without identifying metadata.

        `add(frame, frame.pixels)` for every frame gives a metadata-free copy with the source's pixel values.
        """
        ...
