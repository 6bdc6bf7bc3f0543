import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import PORTRAIT, assert_boxes_match, make_test_image
from torchvision import tv_tensors
from training_support import create_train_step

from unitbox import Detector, UnitBoxError
from unitbox.datasets import Annotations
from unitbox.nn import create_model, load_model
from unitbox.nn.loss_config import LossConfig
from unitbox.training.data.samples import MicroBatch, Sample
from unitbox.training.recipe import load_recipe
from unitbox.training.tasks import DetectionTask

PIXELS, XYXY = make_test_image(192, 96, [(36, 4, 2), (30, 110, 14)])


def to_tensor(pixels):
    return torch.tensor(pixels).permute(2, 0, 1) / 255


IMAGES, TARGETS = [to_tensor(PIXELS)], [{"boxes": torch.tensor(XYXY)}]


def test_model_losses_equal_trainer_losses():
    model, recipe = load_model("lite"), load_recipe("finetune", {"mixed_precision": False})
    losses = model(IMAGES, TARGETS)
    task = DetectionTask(recipe, model.metadata)
    targets = task.make_targets([Sample(PIXELS, Annotations.of(XYXY))], PIXELS.shape[:2])
    expected = create_train_step(model.network, recipe).accumulate_gradients(
        [MicroBatch(torch.tensor(PIXELS[None]), targets)]
    )
    weighted = {name: expected[name] * weight for name, weight in task.get_loss_weights().items()}
    torch.testing.assert_close(losses, weighted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "recipe_name"), [("lite", "finetune"), ("paper", "paper-gpu")])
def test_model_loss_defaults_match_recipe(name, recipe_name):
    assert load_model(name).loss_config.model_dump() == load_recipe(recipe_name).model_dump(
        include={*LossConfig.model_fields}
    )


def test_model_detects_images_of_mixed_sizes_in_order(detector):
    arrays = [PORTRAIT, PIXELS, np.zeros_like(PORTRAIT)]
    results = load_model("lite").eval()([to_tensor(pixels) for pixels in arrays])
    for pixels, result in zip(arrays, results, strict=True):
        assert_boxes_match(result["boxes"].numpy(), detector(pixels).xyxy, 0.8)
        assert result["labels"].tolist() == [1] * len(result["scores"])
    assert [len(result["boxes"]) for result in results] == [1, 2, 0]


def test_model_learns_in_plain_loop_and_round_trips(tmp_path):
    model, shifted = load_model("lite"), XYXY + [-4, -10, 4, 0]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(30):
        optimizer.zero_grad()
        sum(model(IMAGES, [{"boxes": torch.tensor(shifted)}]).values()).backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.save(tmp_path / "m.safetensors")
    torch.testing.assert_close(load_model(tmp_path / "m.safetensors").state_dict(), model.state_dict())
    assert_boxes_match(Detector(model)(PIXELS).xyxy, shifted, 0.75)
    assert model.training


def test_model_accepts_empty_crowd_and_mixed_size_targets():
    images = [*IMAGES, torch.rand(3, 50, 70)]
    crowd = {"boxes": tv_tensors.BoundingBoxes(XYXY, format="XYXY", canvas_size=(96, 192)), "iscrowd": torch.ones(2)}
    losses = load_model("lite")(images, [crowd, {"boxes": torch.zeros(0, 4)}])
    assert losses["box"] == 0 and losses["confidence"].isfinite()


@pytest.mark.parametrize("freeze_batch_norm", [False, True])
def test_freeze_batch_norm_keeps_statistics(freeze_batch_norm):
    model = load_model("lite", freeze_batch_norm=freeze_batch_norm).eval().train()
    initial_mean = model.network.stem.bn.running_mean.clone()
    model(IMAGES, TARGETS)
    assert torch.equal(model.network.stem.bn.running_mean, initial_mean) == freeze_batch_norm


def test_model_trains_under_lightning():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses, self.results = load_model("lite"), [], []

        def training_step(self, batch):
            self.losses.append(sum(self.model(*batch).values()))
            return self.losses[-1]

        def validation_step(self, batch):
            self.results += self.model(batch[0])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5)

    module, loader = Module(), torch.utils.data.DataLoader([(IMAGES, TARGETS)], batch_size=None)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    lightning.Trainer(accelerator="cpu", max_epochs=3, enable_model_summary=False, **options).fit(
        module, loader, loader
    )
    assert module.losses[2] < module.losses[0]
    assert [len(result["boxes"]) for result in module.results] == [2, 2, 2]


@pytest.mark.parametrize(
    ("images", "targets", "message"),
    [
        (IMAGES, None, "one target for each image"),
        ([torch.tensor(PIXELS)], TARGETS, r"images\[0\] must be a float tensor"),
        (IMAGES[0], TARGETS, r"images\[0\] must be a float tensor"),
        (IMAGES, [{"boxes": torch.tensor([[9.0, 9, 5, 20]])}], "x2 > x1"),
        (IMAGES, [{"boxes": torch.tensor([[0, 0, torch.nan, 20]])}], "finite"),
        (IMAGES, [{"boxes": torch.ones(2, 5)}], r"shape \(n, 4\)"),
        (IMAGES, [{"boxes": tv_tensors.BoundingBoxes(XYXY, format="XYWH", canvas_size=(96, 192))}], "got XYWH"),
    ],
)
def test_model_rejects_invalid_input(images, targets, message):
    with pytest.raises(UnitBoxError, match=message):
        load_model("lite")(images, targets)


def test_model_rejects_invalid_options():
    with pytest.raises(UnitBoxError, match="did you mean 'box_loss'"):
        load_model("lite", box_los="siou")
    with pytest.raises(UnitBoxError, match="detection network"):
        load_model("landmarks")
    with pytest.raises(UnitBoxError, match="resnet19"):
        create_model("resnet19")


def test_timm_example_trains_and_saves(own_labels, tmp_path, monkeypatch):
    path = Path(__file__).parents[2] / "examples" / "train_with_timm.py"
    assert len(path.read_text().splitlines()) < 50
    arguments = [own_labels, tmp_path / "m.safetensors", "--backbone", "test_resnet", "--epochs", 1, "--no-pretrained"]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    runpy.run_path(str(path), run_name="__main__")
    model = load_model(tmp_path / "m.safetensors")
    assert model.metadata.options["backbone"] == "test_resnet" and model.network.side8.bn.num_batches_tracked == 2
