"""`timm`: a feature pyramid and a UnitBox head on any timm feature backbone."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unitbox.networks.base import Network, Outputs
from unitbox.networks.layers import ConvNorm, Prediction, build_focus_head, upsample_and_add

_NECK_WIDTH = 128
# timm's options that lift a transformer's fixed input size: that of ViTs, then that of Swin.
_DYNAMIC_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


class TimmDetector(Network):
    """`backbone` is a name in timm's registry. `mean` and `std`, in 0..255, default to those of its pretraining.

    The neck reads the features nearest to strides 8 and 16, the last ones, and those at stride 4 if there are any.
    """

    stride = 8
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: str,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        focus: bool = False,
    ) -> None:
        super().__init__()
        self.imagenet_name = backbone
        self.backbone = _create_backbone(backbone)
        config = self.backbone.pretrained_cfg
        self.options = {"backbone": backbone}
        for name, given in (("mean", mean), ("std", std)):
            self.options[name] = [round(255 * value, 3) for value in config[name]] if given is None else list(given)
            if len(self.options[name]) != 3:
                raise ValueError(f"{name} must have 3 values, got {len(self.options[name])}")
            values = torch.tensor(self.options[name], dtype=torch.float32)
            self.register_buffer(name, values.view(1, 3, 1, 1), persistent=False)

        strides, widths = self.backbone.feature_info.reduction(), self.backbone.feature_info.channels()
        self._indices = {
            stride: min(reversed(range(len(strides))), key=lambda index: abs(math.log(strides[index] / stride)))
            for stride in (4, 8, 16)
        }
        has_stride4 = strides[self._indices[4]] == 4
        self.side4 = ConvNorm(widths[self._indices[4]], _NECK_WIDTH, 2, stride=2) if has_stride4 else None
        self.side8 = ConvNorm(widths[self._indices[8]], _NECK_WIDTH)
        self.side16 = ConvNorm(widths[self._indices[16]], _NECK_WIDTH)
        self.side32 = ConvNorm(widths[-1], _NECK_WIDTH)
        self.top16 = ConvNorm(_NECK_WIDTH, _NECK_WIDTH, 3)
        self.head = nn.Sequential(*(ConvNorm(_NECK_WIDTH, _NECK_WIDTH, 3) for _ in range(3)))
        self.predict = Prediction(_NECK_WIDTH, self.stride)
        self.focus = build_focus_head(_NECK_WIDTH) if focus else None
        if focus:
            self.options["focus"] = True
            self.heads = ("predict", "focus")

    def forward(self, images: Tensor) -> Outputs:
        height, width = images.shape[-2:]
        # Strided layers may drop the remainder at an edge.
        images = F.pad((images - self.mean) / self.std, (0, -width % 32, 0, -height % 32))
        stages = self.backbone(images)
        if getattr(self.backbone, "output_fmt", None) == "NHWC":
            stages = [stage.permute(0, 3, 1, 2) for stage in stages]

        def select_features(stride: int) -> Tensor:
            # A ViT has one stride, and a backbone without padding has smaller maps.
            features, size = stages[self._indices[stride]], (images.shape[2] // stride, images.shape[3] // stride)
            return features if features.shape[2:] == size else F.interpolate(features, size, mode="bilinear")

        context = self.top16(upsample_and_add(self.side32(stages[-1]), self.side16(select_features(16))))
        lateral = self.side8(select_features(8))
        if self.side4 is not None:
            lateral = lateral + self.side4(select_features(4))
        features = self.head(upsample_and_add(context, lateral))[..., : (height + 7) // 8, : (width + 7) // 8]
        outputs = self.predict.predict_maps(features) | {"context": context}
        if self.focus is not None:
            outputs["focus_logits"] = self.focus(features).float()
        return outputs

    def load_imagenet(self, weights: Mapping[str, Tensor]) -> None:
        overlay = {"state_dict": dict(weights)}
        pretrained = _create_backbone(self.imagenet_name, pretrained=True, pretrained_cfg_overlay=overlay)
        # For some feature backbones, timm skips missing keys without an error.
        kernel = next(parameter for parameter in pretrained.parameters() if parameter.ndim == 4).flatten()
        if not any(torch.equal(kernel, tensor.flatten().to(kernel.dtype)) for tensor in weights.values()):
            raise KeyError(f"the first kernel of {self.imagenet_name}")
        self.backbone.load_state_dict(pretrained.state_dict())

    def get_early_stages(self, count: int) -> list[nn.Module]:
        """Stage 1 is the stem, and each later one ends at a feature map of stride 4 or more."""
        if not count:
            return []
        info = self.backbone.feature_info
        ends = [name for name, stride in zip(info.module_name(), info.reduction(), strict=True) if stride >= 4]
        # timm may flatten `stages.0` to `stages_0`, or wrap the whole backbone in `model`.
        end = f"{ends[min(max(count - 2, 0), len(ends) - 1)]}_".replace(".", "_")
        modules = {
            f"{name.removeprefix('model.')}_".replace(".", "_"): module
            for name, module in self.backbone.named_modules()
            if name not in ("", "model")
        }
        names = list(modules)
        preceding = [modules[name] for name in names[: names.index(end)] if not end.startswith(name)]
        return preceding if count == 1 else [*preceding, modules[end]]


def _create_backbone(name: str, **options: Any) -> Any:
    import timm

    # `name` may come from a stored file, and timm would download for a prefix such as `hf-hub:`.
    if not isinstance(name, str) or ":" in name or not timm.is_model(name):
        raise ValueError(f"backbone must be one of timm.list_models(), got {name!r}")
    try:
        config = timm.get_pretrained_cfg(name)
        if not (config and config.fixed_input_size):
            return timm.create_model(name, features_only=True, **options)
        for size_options in _DYNAMIC_SIZE_OPTIONS:
            with contextlib.suppress(TypeError):
                return timm.create_model(name, features_only=True, **size_options, **options)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"backbone {name}: {error}") from error
    raise ValueError(f"backbone {name} requires a fixed input size, and a detector needs any size")
