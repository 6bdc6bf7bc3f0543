"""The types that carry training data, and the sampler of whole images."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from unitbox.datasets import Annotations, ImageRecord
from unitbox.training.data.image_cache import ImageCache


class Sample(NamedTuple):
    pixels: np.ndarray
    labels: Annotations


class TeacherOutputs(NamedTuple):
    scores: Tensor
    context: Tensor


class MicroBatch(NamedTuple):
    pixels: Tensor  # (n, h, w, 3) uint8.
    targets: Any  # From `Task.make_targets`.
    teacher_outputs: TeacherOutputs | None = None


class Sampler(Protocol):
    cache: ImageCache

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Return sample number `index`. It depends only on the arguments."""


class WholeImageSampler:
    """Returns each of `records` once an epoch, in an order drawn from `seed`."""

    def __init__(self, records: Sequence[ImageRecord], seed: int, cache_bytes: float) -> None:
        self._records = records
        self._seed = seed
        self.cache = ImageCache(records, cache_bytes)

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        epoch, position = divmod(index, len(self._records))
        order = np.random.default_rng([self._seed, 1, epoch]).permutation(len(self._records))
        record = self._records[int(order[position])]
        return Sample(self.cache.read_image(record), record.labels)
