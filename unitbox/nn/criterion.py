"""The detection losses, as dictionaries by name. Nothing here synchronises with the device.

A loss is `weight * sum / normaliser`. Sums and normalisers both add up over micro-batches and ranks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from unitbox.losses import BoxPair, box_loss, cross_entropy_loss, distances_to_xyxy, quality_focal_loss
from unitbox.networks.base import Outputs
from unitbox.nn.loss_config import LossConfig
from unitbox.nn.targets import Targets

Losses = dict[str, Tensor]

_TEACHER_LABEL_WEIGHT = 0.5
# A face's focus label falls from 1 to 0 as its confidence rises between these scores.
_FOCUS_LOW_SCORE, _FOCUS_HIGH_SCORE = 0.4, 0.8


def get_loss_weights(config: LossConfig, focus: bool) -> dict[str, float]:
    weights = {"confidence": config.confidence_weight, "box": config.box_weight}
    if focus:
        weights["focus"] = config.focus_weight
    return weights


def compute_normalisers(targets: Targets, config: LossConfig) -> Losses:
    positive_weight = targets.weights.sum()
    normalisers = {"confidence": positive_weight, "box": positive_weight}
    if config.confidence_loss == "cross_entropy":
        normalisers["confidence"] = targets.valid_mask.sum().float()
    if targets.focus.numel():
        normalisers["focus"] = (targets.focus > 0).sum().float()
    return normalisers


def compute_loss_sums(
    outputs: Outputs, targets: Targets, config: LossConfig, teacher_scores: Tensor | None = None
) -> Losses:
    """Return each loss summed over cells. `teacher_scores` (n, 1, rows, columns) soften the confidence labels."""
    distances_tblr = outputs["distances_tblr"].movedim(1, -1).reshape(-1, 4)
    predicted_xyxy = distances_to_xyxy(distances_tblr.index_select(0, targets.positive_indices))
    target_xyxy = distances_to_xyxy(targets.distances_tblr)
    logits, cell_weights = outputs["logits"].flatten().float(), targets.valid_mask.flatten().float()
    labels = torch.zeros_like(logits)
    if config.confidence_loss == "cross_entropy":
        confidence_loss = cross_entropy_loss
        labels.index_fill_(0, targets.positive_indices, 1.0)
    else:
        confidence_loss = quality_focal_loss
        # A positive's label is its box's IoU, so that scores rank boxes by localisation quality.
        labels.index_copy_(0, targets.positive_indices, BoxPair(predicted_xyxy.detach(), target_xyxy).iou.float())
        cell_weights.index_copy_(0, targets.positive_indices, targets.weights)
    if teacher_scores is not None:
        labels.lerp_(teacher_scores.flatten(), _TEACHER_LABEL_WEIGHT)
    sums = {
        "confidence": (confidence_loss(logits, labels) * cell_weights).sum(),
        "box": (box_loss(predicted_xyxy, target_xyxy, config.box_loss, config.focaler) * targets.weights).sum(),
    }
    if targets.focus.numel():
        peak_scores = F.max_pool2d(outputs["logits"].detach().float().sigmoid(), 3, 1, 1)[:, 0]
        focus_labels = ((_FOCUS_HIGH_SCORE - peak_scores) / (_FOCUS_HIGH_SCORE - _FOCUS_LOW_SCORE)).clamp(0, 1)
        focus_losses = cross_entropy_loss(outputs["focus_logits"][:, 0], focus_labels * (targets.focus > 0))
        sums["focus"] = (focus_losses * (targets.focus >= 0)).sum()
    return sums
