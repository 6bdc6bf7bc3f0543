"""Scoring the model during training."""

import math
import time
from collections.abc import Sequence

import numpy as np

from unitbox.datasets import ImageRecord
from unitbox.detection.backends import Backend
from unitbox.training.tasks import Task

# To select a checkpoint takes this many images, or all that the split has, but never fewer than the minimum.
_SELECTION_IMAGE_COUNT, _MIN_SELECTION_IMAGE_COUNT = 20, 3


class Validator:
    """Scores on a fixed random subset of at most `max_image_count` of `records`."""

    def __init__(self, task: Task, records: Sequence[ImageRecord], max_image_count: int) -> None:
        self._task = task
        shuffled = [records[index] for index in np.random.default_rng(0).permutation(len(records)).tolist()]
        # AP is undefined without a face, so an image that has one goes first.
        first_index = next(index for index, record in enumerate(shuffled) if len(record.labels.faces))
        shuffled.insert(0, shuffled.pop(first_index))
        self.records = shuffled[:max_image_count]
        self._required_count = max(_MIN_SELECTION_IMAGE_COUNT, min(_SELECTION_IMAGE_COUNT, len(records)))

    @property
    def has_enough_images(self) -> bool:
        """Whether the metric is reliable enough to select a checkpoint by."""
        return len(self.records) >= self._required_count

    def compute_metrics(self, backend: Backend, timeout: float = math.inf) -> dict[str, float]:
        """The records not reached within `timeout` seconds are dropped, so that later metrics stay comparable."""
        deadline = time.monotonic() + timeout
        predictions = []
        for faces in self._task.predict(backend, self.records):
            predictions.append(faces)
            if time.monotonic() > deadline and self._task.can_truncate_validation:
                break
        self.records = self.records[: len(predictions)]
        return self._task.compute_metrics(self.records, predictions)
