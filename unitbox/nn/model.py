"""A detector as an `nn.Module` with torchvision's detection contract."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import ValidationError
from torch import Tensor, nn

from unitbox.datasets import Annotations
from unitbox.errors import UnitBoxError
from unitbox.media.files import PathLike
from unitbox.metadata import ModelMetadata, resolve_model_path
from unitbox.networks import Network, build_network
from unitbox.networks.layers import freeze_batch_norm_statistics
from unitbox.nn.checkpoints import load_checkpoint, save_checkpoint
from unitbox.nn.criterion import Losses, compute_loss_sums, compute_normalisers, get_loss_weights
from unitbox.nn.imagenet import load_imagenet_weights
from unitbox.nn.loss_config import LossConfig, format_validation_error
from unitbox.nn.pyramid import detect_dense
from unitbox.nn.targets import make_targets
from unitbox.pyramid import PyramidConfig

_PADDING_MULTIPLE = 32  # The stride of the deepest features.
# By the network's stride: the loss options of the recipes `finetune` and `paper-gpu`.
_DEFAULT_LOSS_OPTIONS: dict[int, dict[str, Any]] = {
    8: {
        "center_sampling_ratio": 0.4,
        "ignore_ratio": 0.85,
        "min_radius": 0.9,
        "min_face": 5,
        "face_balance": 0.5,
        "confidence_loss": "quality_focal",
        "confidence_weight": 5,
    },
    1: {"ignore_ratio": 0.85, "min_face": 10, "face_balance": 0.7, "confidence_weight": 20},
}


class DetectionModel(nn.Module):
    """A detection `network` with its `metadata`. `create_model` and `load_model` build one.

    `threshold` replaces the stored score threshold. If `freeze_batch_norm` is true, batch normalisation uses its
    running statistics in training too. `loss_options` are fields of `LossConfig`.
    """

    def __init__(
        self,
        network: Network,
        metadata: ModelMetadata,
        *,
        threshold: float | None = None,
        freeze_batch_norm: bool = False,
        **loss_options: Any,
    ) -> None:
        super().__init__()
        if network.stride not in _DEFAULT_LOSS_OPTIONS:
            raise UnitBoxError(f"expected a detection network, got {metadata.network!r}")
        try:
            self.loss_config = LossConfig(**_DEFAULT_LOSS_OPTIONS[network.stride] | loss_options)
        except ValidationError as error:
            raise UnitBoxError(format_validation_error(error, LossConfig.model_fields)) from error
        self.network = network
        self.metadata = metadata if threshold is None else replace(metadata, threshold=threshold)
        self.freeze_batch_norm = freeze_batch_norm
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_batch_norm:
            freeze_batch_norm_statistics(self)
        return self

    def forward(
        self, images: Sequence[Tensor] | Tensor, targets: Sequence[Mapping[str, Tensor]] | None = None
    ) -> Losses | list[dict[str, Tensor]]:
        """Take RGB `images`, each (3, h, w) floats in 0..1, and in training mode one `{"boxes": xyxy}` for each.

        In training mode, return the weighted losses by name; boxes marked in a target's `iscrowd` are ignored. In
        evaluation mode, return `boxes`, `scores` and `labels` (all 1) for each image.
        """
        for index, image in enumerate(images):
            if not (isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3 and image.is_floating_point()):
                received = f"{image.dtype} {tuple(image.shape)}" if isinstance(image, Tensor) else type(image).__name__
                raise UnitBoxError(f"images[{index}] must be a float tensor (3, h, w) in 0..1, got {received}")
        if not self.training:
            return self._detect(list(images))
        if not targets or len(targets) != len(images):
            raise UnitBoxError(
                f"training mode requires one target for each image, got {len(targets or ())} for {len(images)}; "
                "call eval() to detect"
            )
        return self._compute_losses(list(images), targets)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint that `load_model`, `Detector` and the commands read."""
        save_checkpoint(path, self.network, self.metadata)

    def _compute_losses(self, images: list[Tensor], targets: Sequence[Mapping[str, Tensor]]) -> Losses:
        shapes = [image.shape[1:] for image in images]
        height, width = (max(sides) + -max(sides) % _PADDING_MULTIPLE for sides in zip(*shapes, strict=True))
        padded = [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images]
        annotations = [_to_annotations(target, index) for index, target in enumerate(targets)]
        config, focus = self.loss_config, self.network.has_focus
        dense_targets = make_targets(annotations, shapes, (height, width), self.network.stride, config, focus=focus)
        dense_targets = dense_targets.to(images[0].device)
        outputs = self.network(_to_network_input(padded))
        sums, normalisers = (
            compute_loss_sums(outputs, dense_targets, config),
            compute_normalisers(dense_targets, config),
        )
        return {
            name: weight * sums[name] / normalisers[name].clamp(min=1)
            for name, weight in get_loss_weights(config, focus).items()
        }

    @torch.no_grad()
    def _detect(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[image.shape].append(index)
        results = {}
        for indices in indices_by_shape.values():
            batch = _to_network_input([images[index] for index in indices])
            detections = detect_dense(self.network, self.metadata, batch, self.metadata.threshold)
            for index, (xyxy, scores) in zip(indices, detections, strict=True):
                results[index] = {"boxes": xyxy, "scores": scores, "labels": torch.ones_like(scores, dtype=torch.int64)}
        return [results[index] for index in range(len(images))]


def create_model(backbone: str = "resnet18", *, pretrained: bool = False, **options: Any) -> DetectionModel:
    """Return a new detector on a timm `backbone`, in training mode. `options` are those of `DetectionModel`.

    If `pretrained` is true, the backbone's ImageNet weights are downloaded once.
    """
    network = build_network("timm", {"backbone": backbone})
    model = DetectionModel(network, create_metadata("timm", network), **options)
    if pretrained:
        load_imagenet_weights(network)
    return model


def load_model(model: PathLike = "lite", *, freeze_batch_norm: bool = True, **options: Any) -> DetectionModel:
    """Return "lite", "paper" or a checkpoint, in training mode. The options are those of `DetectionModel`."""
    network, metadata = load_checkpoint(resolve_model_path(model, checkpoint=True))
    return DetectionModel(network, metadata, freeze_batch_norm=freeze_batch_norm, **options)


def create_metadata(name: str, network: Network) -> ModelMetadata:
    """Return the default metadata of an untrained network: the paper's decoder and single level, except for `timm`."""
    if name == "timm":
        return ModelMetadata(name, network.stride, "nms", 0.4, PyramidConfig(max_face_size=160), network.options)
    return ModelMetadata(name, network.stride, "ellipse", 0.5, PyramidConfig(), network.options)


def _to_network_input(images: list[Tensor]) -> Tensor:
    return (torch.stack(images) * 255).contiguous(memory_format=torch.channels_last)


def _to_annotations(target: Mapping[str, Tensor], index: int) -> Annotations:
    xyxy = torch.as_tensor(target["boxes"]).detach().cpu().float().numpy()
    box_format = getattr(getattr(target["boxes"], "format", None), "name", "XYXY")  # Of torchvision's `BoundingBoxes`.
    if box_format != "XYXY" or (xyxy.size and xyxy.shape[1:] != (4,)):
        raise UnitBoxError(f"targets[{index}]['boxes'] must be XYXY of shape (n, 4), got {box_format} {xyxy.shape}")
    xyxy = xyxy.reshape(-1, 4)
    is_valid = np.isfinite(xyxy).all(axis=1) & (xyxy[:, 2:] > xyxy[:, :2]).all(axis=1)
    if not is_valid.all():
        raise UnitBoxError(
            f"targets[{index}]['boxes'] must be finite with x2 > x1 and y2 > y1, got {xyxy[~is_valid][0].tolist()}"
        )
    return Annotations.of(xyxy, torch.as_tensor(target["iscrowd"]).tolist() if "iscrowd" in target else None)
