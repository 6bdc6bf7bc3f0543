"""Training the landmark network."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unitbox.datasets import ImageRecord, Split, read_training_splits
from unitbox.detection.backends import Backend
from unitbox.evaluation.landmarks import predict_landmarks, score_landmarks
from unitbox.faces import Faces
from unitbox.networks.base import Outputs
from unitbox.nn.criterion import Losses
from unitbox.training.data.face_crops import FaceCropSampler
from unitbox.training.data.samples import MicroBatch, Sample, Sampler
from unitbox.training.recipe import Recipe
from unitbox.training.tasks.base import Task

_SMOOTHING_PIXELS = 0.1


class LandmarkTask(Task):
    """The targets are each crop's points (n, 5, 2), and the loss is log(1 + their mean distance)."""

    bundled_model = "landmarks"
    can_truncate_validation = False  # The metric needs a frontal face, which the first records may lack.

    @staticmethod
    def read_splits(dataset_root: Path, recipe: Recipe) -> tuple[Split, Split, str]:
        return read_training_splits(dataset_root, recipe.classes, recipe.seed, landmarks=True)

    def create_sampler(
        self, records: Sequence[ImageRecord], negatives: Sequence[ImageRecord] = (), cache_bytes: float = 0
    ) -> Sampler:
        return FaceCropSampler(records, self.recipe, cache_bytes)

    def make_targets(self, samples: Sequence[Sample], padded_shape: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.array([sample.labels.landmarks for sample in samples], np.float32)[:, 0])

    def get_loss_weights(self) -> dict[str, float]:
        return {"landmarks": 1.0}

    def compute_normalisers(self, batch: MicroBatch) -> Losses:
        return {"landmarks": batch.targets.new_full((), len(batch.targets))}

    def compute_loss_sums(self, outputs: Outputs, batch: MicroBatch) -> Losses:
        distances = ((outputs["landmarks"] - batch.targets).square().sum(dim=2) + _SMOOTHING_PIXELS**2).sqrt()
        # As with -ln IoU, small errors get the largest gradients, so that noisy labels matter least.
        return {"landmarks": distances.mean(dim=1).log1p().sum()}

    def predict(self, backend: Backend, records: Sequence[ImageRecord]) -> Iterator[Faces]:
        return predict_landmarks(backend, records)

    def compute_metrics(self, records: Sequence[ImageRecord], predictions: Sequence[Faces]) -> dict[str, float]:
        return score_landmarks(records, predictions)
