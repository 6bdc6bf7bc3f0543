"""`landmarks`: five points from a 64-pixel crop of a face."""

import torch
from torch import Tensor, nn

from unitbox.networks.base import Network, Outputs
from unitbox.networks.layers import ConvNorm, Stem

_CROP_CENTRE, _OFFSET_SCALE = 32.0, 8.0


class Landmarks(Network):
    """Predicts `landmarks` (n, 5, 2), in crop pixels."""

    stride = 0

    def __init__(self) -> None:
        super().__init__()
        self.options = {}
        self.stem = Stem(32)
        self.body = nn.Sequential(
            ConvNorm(32, 32, 3),
            ConvNorm(32, 64, 3, stride=2),
            ConvNorm(64, 64, 3),
            ConvNorm(64, 80, 3, stride=2),
            ConvNorm(80, 80, 3),
            ConvNorm(80, 96, 4, stride=4),  # One cell, whose receptive field is the whole crop.
        )
        self.predict = nn.Conv2d(96, 10, 1)
        nn.init.normal_(self.predict.weight, std=0.01)

    def forward(self, images: Tensor) -> Outputs:
        features = self.body(self.stem(images)).float()
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
            return {"landmarks": self.predict(features).reshape(-1, 5, 2) * _OFFSET_SCALE + _CROP_CENTRE}
