"""The geometry of a predicted box and its target, shared by every box loss."""

import torch
from torch import Tensor

# Guards divisions in units of the pair's own size, so it never changes a result that float32 could represent well.
EPSILON = 1e-12


def upcast(values: Tensor) -> Tensor:
    """Return `values` in at least float32: the area of a 256-pixel box overflows float16."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def divide_safely(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the quotient, or zero with no gradient where `denominator` is at most `EPSILON`."""
    is_nonzero = denominator > EPSILON
    return torch.where(is_nonzero, numerator / torch.where(is_nonzero, denominator, 1.0), 0.0)


def distances_to_xyxy(distances_tblr: Tensor) -> Tensor:
    """Convert the distances (..., 4) of UnitBox's equation 1 to xyxy boxes around the origin."""
    top, bottom, left, right = distances_tblr.unbind(-1)
    return torch.stack([-left, -top, right, bottom], dim=-1)


class BoxPair:
    """Measures of xyxy boxes (..., 4), in units of the longer side of the box that encloses both.

    Sizes and offsets are (..., 2), x first; areas are (...). A box with its corners swapped counts as empty.
    """

    def __init__(self, predicted: Tensor, target: Tensor) -> None:
        low, high = upcast(predicted).split([2, 2], dim=-1)
        target_low, target_high = upcast(target).split([2, 2], dim=-1)
        enclosing = torch.maximum(high, target_high) - torch.minimum(low, target_low)
        enclosing = enclosing.maximum(torch.maximum(low, target_low) - torch.minimum(high, target_high))
        # The losses do not depend on scale, so the unit is a constant for the gradient.
        unit = enclosing.detach().amax(dim=-1, keepdim=True)
        unit = torch.where(unit > EPSILON, unit, 1.0)

        self.enclosing_size = enclosing / unit
        self.size = (high - low).clamp(min=0) / unit
        self.target_size = (target_high - target_low).clamp(min=0) / unit
        self.centre_offset = ((low - target_low) + (high - target_high)) / 2 / unit
        intersection_size = (torch.minimum(high, target_high) - torch.maximum(low, target_low)).clamp(min=0) / unit
        self.intersection = compute_area(intersection_size)
        self.union = compute_area(self.size) + compute_area(self.target_size) - self.intersection
        self.iou = divide_safely(self.intersection, self.union)


def compute_area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]
