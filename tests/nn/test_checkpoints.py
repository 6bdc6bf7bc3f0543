"""Checkpoints of timm backbones, and the migration of release 0.2.0's `convnext` and `landmarks` files."""

from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from support import LITE

from unitbox import UnitBoxError
from unitbox.networks import Landmarks
from unitbox.networks.layers import ConvNorm, Prediction, upsample_and_add
from unitbox.nn.checkpoints import load_checkpoint, migrate_checkpoint, save_checkpoint, save_tensors
from unitbox.training.optimizers import Optimizer
from unitbox.training.recipe import Recipe


class StoredConvNext(torch.nn.Module):
    """The network `convnext` as release 0.2.0 defined it."""

    def __init__(self):
        super().__init__()
        classifier = timm.create_model("convnext_tiny", ls_init_value=0.5)
        self.stem, self.stages = classifier.stem, classifier.stages
        self.side4 = ConvNorm(96, 128, 2, stride=2)
        self.side8, self.side16, self.side32 = (ConvNorm(width, 128) for width in (192, 384, 768))
        self.top16 = ConvNorm(128, 128, 3)
        self.head = torch.nn.Sequential(*(ConvNorm(128, 128, 3) for _ in range(3)))
        self.predict = Prediction(128, 8)

    def forward(self, images):
        height, width = images.shape[-2:]
        stages = [self.stem(F.pad((images - 114) / 58, (0, -width % 32, 0, -height % 32)))]
        for stage in self.stages:
            stages.append(stage(stages[-1]))
        context = self.top16(upsample_and_add(self.side32(stages[4]), self.side16(stages[3])))
        features = self.head(upsample_and_add(context, self.side8(stages[2]) + self.side4(stages[1])))
        return self.predict.predict_maps(features[..., : (height + 7) // 8, : (width + 7) // 8]) | {"context": context}


def test_convnext_checkpoint_keeps_outputs_and_parameter_order(tmp_path):
    stored, images = StoredConvNext().eval(), torch.rand(1, 3, 37, 70) * 255
    save_checkpoint(tmp_path / "m", stored, replace(LITE, network="convnext"))
    network, metadata = load_checkpoint(tmp_path / "m")
    assert (metadata.network, metadata.options) == ("timm", network.options)
    torch.testing.assert_close(network(images), stored(images), rtol=0, atol=0)
    # A stored optimiser state is keyed by parameter index.
    assert all(torch.equal(*pair) for pair in zip(network.parameters(), stored.parameters(), strict=True))


@pytest.mark.parametrize("fields", [{}, {"optimizer": "muon"}, {"optimizer": "adamw", "head_lr_multiplier": 0.1}])
def test_landmark_state_loses_opinion_head_and_its_optimiser_state(fields):
    def create_state(has_opinion):
        torch.manual_seed(0)
        network = Landmarks()
        if has_opinion:
            network.opinion, network.heads = torch.nn.Conv2d(96, 1, 1), ("predict", "opinion")
        optimizer = Optimizer(network, Recipe(steps=1, **fields))
        for parameter in network.parameters():
            parameter.grad = parameter.detach() + 1
        optimizer.step(1e-3)
        components = {"network": network, "optimizer": optimizer}
        return {f"{name}/{key}": value for name, part in components.items() for key, value in part.state_dict().items()}

    migrated, _ = migrate_checkpoint(create_state(True), replace(LITE, network="landmarks", stride=0))
    torch.testing.assert_close(migrated, create_state(False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "hf-hub:timm/resnet18.a1_in1k"}, "backbone must be"),
        ({"backbone": "local-dir:resnet18"}, "backbone must be"),
        ({"backbone": ["resnet18"]}, "backbone must be"),
        ({"backbone": "resnet18", "pretrained": True}, "pretrained"),
        ({"backbone": "resnet18", "mean": [1, 2]}, "mean must have 3"),
        ({"backbone": "convnext_xxlarge"}, "do not fit"),
    ],
)
def test_stored_backbone_is_checked_before_download_or_allocation(tmp_path, monkeypatch, options, message):
    create_model = timm.create_model

    def create_on_meta_device(name, **arguments):
        assert torch.empty(0).is_meta and ":" not in name and not arguments.get("pretrained")
        return create_model(name, **arguments)

    monkeypatch.setattr(timm, "create_model", create_on_meta_device)
    save_tensors(tmp_path / "m", {"x": torch.zeros(1)}, replace(LITE, network="timm", options=options).to_metadata())
    with pytest.raises(UnitBoxError, match=message):
        load_checkpoint(tmp_path / "m")
