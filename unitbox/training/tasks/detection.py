"""Training a detector."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unitbox.datasets import ImageRecord, Split, read_training_splits
from unitbox.detection.backends import Backend
from unitbox.detection.detector import Detector
from unitbox.evaluation import EVALUATION_THRESHOLD, compare_detectors
from unitbox.evaluation.boxes import score_boxes
from unitbox.faces import Faces
from unitbox.media.images import read_frame, read_resized
from unitbox.networks.base import Outputs
from unitbox.nn.criterion import Losses, compute_loss_sums, compute_normalisers, get_loss_weights
from unitbox.nn.targets import Targets, make_targets
from unitbox.outputs.drawing import draw, draw_heatmap
from unitbox.training.data.crops import CropSampler
from unitbox.training.data.samples import MicroBatch, Sample, Sampler, WholeImageSampler
from unitbox.training.distillation import DISTILLATION_STRIDE, compute_feature_loss
from unitbox.training.recipe import Recipe
from unitbox.training.tasks.base import Task

_FEATURE_LOSS_WEIGHT = 2.0
_PREVIEW_SIZE = 320


class DetectionTask(Task):
    """The losses are `confidence` and `box`, with `focus` for a focus head and `context` for a teacher."""

    bundled_model = "lite"
    can_truncate_validation = True

    @property
    def _has_focus(self) -> bool:
        return bool(self.metadata.options.get("focus"))

    @staticmethod
    def read_splits(dataset_root: Path, recipe: Recipe) -> tuple[Split, Split, str]:
        return read_training_splits(dataset_root, recipe.classes, recipe.seed)

    def create_sampler(
        self, records: Sequence[ImageRecord], negatives: Sequence[ImageRecord] = (), cache_bytes: float = 0
    ) -> Sampler:
        if self.recipe.crop_size is None:
            return WholeImageSampler([*records, *negatives], self.recipe.seed, cache_bytes)
        return CropSampler(records, negatives, self.recipe, self.metadata.pyramid.max_scale or 1, cache_bytes)

    def make_targets(self, samples: Sequence[Sample], padded_shape: Sequence[int]) -> Targets:
        annotations, shapes = [sample.labels for sample in samples], [sample.pixels.shape for sample in samples]
        stride = DISTILLATION_STRIDE if self.recipe.teacher else self.metadata.stride
        return make_targets(annotations, shapes, padded_shape, stride, self.recipe, focus=self._has_focus)

    def get_loss_weights(self) -> dict[str, float]:
        weights = get_loss_weights(self.recipe, self._has_focus)
        if self.recipe.teacher:
            weights["context"] = _FEATURE_LOSS_WEIGHT
        return weights

    def compute_normalisers(self, batch: MicroBatch) -> Losses:
        normalisers = compute_normalisers(batch.targets, self.recipe)
        if batch.teacher_outputs is not None:
            normalisers["context"] = torch.full((), float(len(batch.pixels)), device=batch.pixels.device)
        return normalisers

    def compute_loss_sums(self, outputs: Outputs, batch: MicroBatch) -> Losses:
        if batch.teacher_outputs is None:
            return compute_loss_sums(outputs, batch.targets, self.recipe)
        sums = compute_loss_sums(outputs, batch.targets, self.recipe, batch.teacher_outputs.scores)
        sums["context"] = compute_feature_loss(outputs["context"], batch.teacher_outputs.context) * len(batch.pixels)
        return sums

    def predict(self, backend: Backend, records: Sequence[ImageRecord]) -> Iterator[Faces]:
        return self._create_detector(backend).stream(record.path for record in records)

    def compute_metrics(self, records: Sequence[ImageRecord], predictions: Sequence[Faces]) -> dict[str, float]:
        return score_boxes(records, predictions)

    def draw_previews(self, backend: Backend, records: Sequence[ImageRecord]) -> Iterator[np.ndarray]:
        for record in records[: min(4, 1 + len(records) // 8)]:
            scale = min(1.0, _PREVIEW_SIZE / max(record.width, record.height))
            pixels = read_resized(record.path, *(max(1, round(side * scale)) for side in (record.width, record.height)))
            (detection,) = Detector(backend).detect_batch([read_frame(pixels)])
            yield draw(draw_heatmap(pixels, detection.compute_heatmap()), detection.faces)

    def compare(self, backend: Backend, baseline: Backend, records: Sequence[ImageRecord]) -> dict[str, Any]:
        return compare_detectors(self._create_detector(backend), self._create_detector(baseline), records)

    def _create_detector(self, backend: Backend) -> Detector:
        return Detector(backend, threshold=EVALUATION_THRESHOLD, max_size=self.recipe.val_max_size)
