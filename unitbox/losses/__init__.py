"""Losses as pure functions of tensors, computed in at least float32."""

from unitbox.losses.box import BOX_LOSSES, box_loss, check_box_loss
from unitbox.losses.confidence import cross_entropy_loss, quality_focal_loss
from unitbox.losses.geometry import BoxPair, distances_to_xyxy

__all__ = [
    "BOX_LOSSES",
    "BoxPair",
    "box_loss",
    "check_box_loss",
    "cross_entropy_loss",
    "distances_to_xyxy",
    "quality_focal_loss",
]
