"""Confidence losses. Each takes logits and targets in 0..1 of one shape, and returns a loss per cell."""

import torch.nn.functional as F
from torch import Tensor

from unitbox.losses.geometry import upcast


def cross_entropy_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """UnitBox's sigmoid cross-entropy."""
    return F.binary_cross_entropy_with_logits(upcast(logits), upcast(targets), reduction="none")


def quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy times the squared error, which down-weights easy background cells."""
    return cross_entropy_loss(logits, targets) * (upcast(logits).sigmoid() - targets).square()
