"""Box losses. Equation numbers are those of the Focaler-IoU paper unless they name UnitBox."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from unitbox.errors import UnitBoxError
from unitbox.losses.geometry import EPSILON, BoxPair, compute_area, divide_safely, upcast

_MIN_IOU = 1e-7
_SIOU_THETA = 4


def _compute_giou_penalty(pair: BoxPair) -> Tensor:
    """Equation 2, with the union where the paper prints the intersection."""
    enclosing = compute_area(pair.enclosing_size)
    return divide_safely(enclosing - pair.union, enclosing)


def _compute_diou_penalty(pair: BoxPair) -> Tensor:
    """Equation 3."""
    return divide_safely(pair.centre_offset.square().sum(-1), pair.enclosing_size.square().sum(-1))


def _compute_ciou_penalty(pair: BoxPair) -> Tensor:
    """Equations 4 to 6."""
    v = 4 / math.pi**2 * (_compute_aspect_angle(pair.target_size) - _compute_aspect_angle(pair.size)).square()
    alpha = divide_safely(v, 1 - pair.iou + v).detach()
    return _compute_diou_penalty(pair) + alpha * v


def _compute_aspect_angle(size: Tensor) -> Tensor:
    """Return arctan(w / h), or 0 for an empty box."""
    is_point = size.sum(-1) < math.sqrt(EPSILON)
    return torch.atan2(torch.where(is_point, 0.0, size[..., 0]), torch.where(is_point, 1.0, size[..., 1]))


def _compute_eiou_penalty(pair: BoxPair) -> Tensor:
    """Equation 7."""
    return _compute_diou_penalty(pair) + divide_safely(pair.size - pair.target_size, pair.enclosing_size).square().sum(
        -1
    )


def _compute_siou_penalty(pair: BoxPair) -> Tensor:
    """Equations 8 to 13. Equation 9 is written as 2|dx||dy| / (dx² + dy²), which it equals."""
    angle = divide_safely(2 * compute_area(pair.centre_offset.abs()), pair.centre_offset.square().sum(-1))
    rho = divide_safely(pair.centre_offset, pair.enclosing_size).square()
    distance = (1 - torch.exp(-(2 - angle.unsqueeze(-1)) * rho)).sum(-1)
    omega = divide_safely((pair.size - pair.target_size).abs(), torch.maximum(pair.size, pair.target_size))
    shape = (1 - torch.exp(-omega)).pow(_SIOU_THETA).sum(-1)
    return (distance + shape) / 2


_PENALTIES: dict[str, Callable[[BoxPair], Tensor | float]] = {
    "iou": lambda pair: 0.0,
    "giou": _compute_giou_penalty,
    "diou": _compute_diou_penalty,
    "ciou": _compute_ciou_penalty,
    "eiou": _compute_eiou_penalty,
    "siou": _compute_siou_penalty,
}
BOX_LOSSES = ("log_iou", "l2", *_PENALTIES)


def focaler_iou(iou: Tensor, d: float, u: float) -> Tensor:
    """Equation 14."""
    return ((iou - d) / (u - d)).clamp(0, 1)


def check_box_loss(kind: str, focaler: tuple[float, float] | None) -> None:
    if kind not in BOX_LOSSES:
        raise UnitBoxError(f"box loss must be one of {', '.join(BOX_LOSSES)}, got {kind!r}")
    if focaler is not None and kind not in _PENALTIES:
        raise UnitBoxError(f"focaler requires a loss of the form 1 - IoU ({', '.join(_PENALTIES)}), got {kind}")
    if focaler is not None and not (len(focaler) == 2 and 0 <= focaler[0] < focaler[1] <= 1):
        raise UnitBoxError(f"focaler must be (d, u) with 0 <= d < u <= 1, got {focaler}")


def box_loss(
    predicted: Tensor, target: Tensor, kind: str = "log_iou", focaler: tuple[float, float] | None = None
) -> Tensor:
    """Return one loss per box, (...), for xyxy boxes (..., 4) that broadcast against each other.

    `kind` is `log_iou` or `l2` (UnitBox), or `iou`, `giou`, `diou`, `ciou`, `eiou` or `siou`. Those six take
    `focaler=(d, u)`. The result is float32, or float64 for float64 boxes.
    """
    check_box_loss(kind, focaler)
    if predicted.shape[-1:] != (4,) or target.shape[-1:] != (4,):
        raise UnitBoxError(f"boxes must have shape (..., 4), got {tuple(predicted.shape)} and {tuple(target.shape)}")
    if kind == "l2":
        return (upcast(predicted) - upcast(target)).square().sum(-1)  # UnitBox, equation 2
    pair = BoxPair(predicted, target)
    if kind == "log_iou":
        return -pair.iou.clamp(min=_MIN_IOU).log()  # UnitBox, algorithm 1
    # Equations 15 to 20: adding IoU - IoU_focaler to a loss replaces its IoU term.
    overlap = pair.iou if focaler is None else focaler_iou(pair.iou, *focaler)
    return 1 - overlap + _PENALTIES[kind](pair)
