"""Layers shared by the networks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PIXEL_MEAN, PIXEL_STD = 114.0, 58.0
_INITIAL_CONFIDENCE, _INITIAL_SIZE = 0.01, 20.0
_MAX_LOG_SIZE = 8.0
_INITIAL_FOCUS_LOGIT = -3.0


class ConvNorm(nn.Module):
    """A convolution, batch normalisation and, unless `linear` is true, a ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        linear: bool = False,
    ) -> None:
        super().__init__()
        padding = (kernel - stride + 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(out_channels)
        self.linear = linear

    def forward(self, features: Tensor) -> Tensor:
        features = self.bn(self.conv(features))
        return features if self.linear else F.relu_(features)


class Stem(ConvNorm):
    """A stride-4 convolution. Layers at stride 2 would cost as much as the rest of the network."""

    def __init__(self, out_channels: int) -> None:
        super().__init__(3, out_channels, kernel=4, stride=4)
        self.folded = False

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images if self.folded else (images - PIXEL_MEAN).div_(PIXEL_STD))

    @torch.no_grad()
    def fold(self) -> None:
        """Fold the input normalisation into the weights, which saves two passes over the image."""
        self.conv.weight /= PIXEL_STD
        self.bn.running_mean += self.conv.weight.sum(dim=(1, 2, 3)) * PIXEL_MEAN  # type: ignore[operator]
        self.folded = True


class Prediction(nn.Conv2d):
    """Predicts confidence logits and distances from features at `stride`.

    The distances come from a centre and a size, so one is negative where a tiny face lies beside its cell's centre.
    """

    def __init__(self, in_channels: int, stride: int) -> None:
        super().__init__(in_channels, 5, 1)
        self._stride = stride
        nn.init.normal_(self.weight, std=0.01)
        initial_bias = [
            math.log(_INITIAL_CONFIDENCE),
            0.0,
            0.0,
            math.log(_INITIAL_SIZE / 2),
            math.log(_INITIAL_SIZE / 2),
        ]
        self.bias = nn.Parameter(torch.tensor(initial_bias))

    def predict_maps(self, features: Tensor) -> dict[str, Tensor]:
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
            logits, shift, log_half = self(features.float()).split([1, 2, 2], dim=1)
        half = log_half.clamp(max=_MAX_LOG_SIZE).exp()
        shift = shift * (half + self._stride) * 0.5
        (top, left), (bottom, right) = (half - shift).split([1, 1], dim=1), (half + shift).split([1, 1], dim=1)
        return {"logits": logits, "distances_tblr": torch.cat([top, bottom, left, right], dim=1)}


def build_focus_head(in_channels: int) -> nn.Conv2d:
    head = nn.Conv2d(in_channels, 1, 1)
    head.bias = nn.Parameter(torch.tensor([_INITIAL_FOCUS_LOGIT]))
    return head


def freeze_batch_norm_statistics(module: nn.Module) -> None:
    """Put the batch normalisation layers of `module` in evaluation mode."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


def upsample_and_add(coarse: Tensor, fine: Tensor) -> Tensor:
    return fine + F.interpolate(coarse, size=fine.shape[-2:], mode="nearest")
