"""A cache of decoded images: decoding a JPEG costs more than training `lite` on a crop of it."""

import contextlib
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unitbox.datasets import ImageRecord
from unitbox.errors import UnitBoxError
from unitbox.media.images import read_resized


class ImageCache:
    """Caches the leading `records` that fit in `budget_bytes`. Sampling is random, so eviction would gain nothing.

    The memory is a shared mapping, filled on first use: forked processes read each other's images. A pickled copy
    starts empty.
    """

    def __init__(self, records: Sequence[ImageRecord], budget_bytes: float) -> None:
        records = list({_get_key(record): record for record in records}.values())  # A dataset may repeat an image.
        ends = np.cumsum([record.width * record.height * 3 for record in records])
        count = int(ends.searchsorted(budget_bytes, side="right"))
        self._records, self._budget_bytes = records[:count], budget_bytes
        self._offsets = [0, *ends[:count].tolist()]
        self._indices = {_get_key(record): index for index, record in enumerate(self._records)}
        memory = np.frombuffer(mmap.mmap(-1, self._offsets[-1] + count + 1), np.uint8)  # A mapping cannot be empty.
        self._pixels, self._is_cached = np.split(memory, [self._offsets[-1]])

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self._records, self._budget_bytes)

    def read_image(self, record: ImageRecord) -> np.ndarray:
        """Return the image at the size that `record` states. The caller must not modify it."""
        index = self._indices.get(_get_key(record))
        if index is None:
            return read_resized(record.path, record.width, record.height)
        pixels = self._pixels[self._offsets[index] : self._offsets[index + 1]].reshape(record.height, record.width, 3)
        if not self._is_cached[index]:
            # No lock is needed: two processes that race write the same bytes.
            pixels[:] = read_resized(record.path, record.width, record.height)
            self._is_cached[index] = True
        return pixels

    def prefetch(self, shard_index: int, shard_count: int) -> None:
        """Decode every `shard_count`th image. An unreadable one raises its error when it is sampled."""
        for record in self._records[shard_index::shard_count]:
            with contextlib.suppress(UnitBoxError):
                self.read_image(record)


def _get_key(record: ImageRecord) -> tuple[Path, int, int]:
    return record.path, record.width, record.height
