"""The interface between the trainer and what it trains."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from unitbox.datasets import ImageRecord, Split
from unitbox.detection.backends import Backend
from unitbox.faces import Faces
from unitbox.metadata import ModelMetadata
from unitbox.networks.base import Outputs
from unitbox.nn.criterion import Losses
from unitbox.training.data.samples import MicroBatch, Sample, Sampler
from unitbox.training.recipe import Recipe


class Task(ABC):
    """The data, losses and metrics of one kind of network. It is picklable, for data loader workers."""

    bundled_model: ClassVar[str]  # The model that `init: bundled` names.
    can_truncate_validation: ClassVar[bool]  # Whether any leading part of the validation records can be scored.

    def __init__(self, recipe: Recipe, metadata: ModelMetadata) -> None:
        self.recipe = recipe
        self.metadata = metadata

    @staticmethod
    @abstractmethod
    def read_splits(dataset_root: Path, recipe: Recipe) -> tuple[Split, Split, str]:
        """Return the training split, the validation split and the hashes of any images held out for it."""

    @abstractmethod
    def create_sampler(
        self, records: Sequence[ImageRecord], negatives: Sequence[ImageRecord] = (), cache_bytes: float = 0
    ) -> Sampler: ...

    @abstractmethod
    def make_targets(self, samples: Sequence[Sample], padded_shape: Sequence[int]) -> Any:
        """Return the targets of `samples`, as an object with a `to(device)` method."""

    @abstractmethod
    def get_loss_weights(self) -> dict[str, float]: ...

    @abstractmethod
    def compute_normalisers(self, batch: MicroBatch) -> Losses:
        """Return the divisor of each loss sum. Both add up over micro-batches and ranks."""

    @abstractmethod
    def compute_loss_sums(self, outputs: Outputs, batch: MicroBatch) -> Losses: ...

    @abstractmethod
    def predict(self, backend: Backend, records: Sequence[ImageRecord]) -> Iterator[Faces]:
        """Yield the predictions for `records`, through the code that users run."""

    @abstractmethod
    def compute_metrics(self, records: Sequence[ImageRecord], predictions: Sequence[Faces]) -> dict[str, float]: ...

    def draw_previews(self, backend: Backend, records: Sequence[ImageRecord]) -> Iterator[np.ndarray]:
        """Yield RGB images of the predictions, for TensorBoard."""
        yield from ()

    def compare(self, backend: Backend, baseline: Backend, records: Sequence[ImageRecord]) -> dict[str, Any] | None:
        """Return a paired comparison with `baseline`, or None if the task has none."""
        return None
