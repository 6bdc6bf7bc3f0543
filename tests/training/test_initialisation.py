from dataclasses import replace

import numpy as np
import pytest
import torch

from unitbox import UnitBoxError
from unitbox.metadata import BUNDLED_CHECKPOINT
from unitbox.networks import Lite
from unitbox.nn.checkpoints import load_checkpoint, save_checkpoint
from unitbox.training.initialisation import create_initial_model
from unitbox.training.recipe import Recipe

BUNDLED, METADATA = load_checkpoint(BUNDLED_CHECKPOINT)
WIDTHS = {name: sizes for name, sizes in METADATA.options.items() if name != "focus"}


def initialise(init="bundled", **fields):
    return create_initial_model(Recipe(init=str(init), steps=1, **fields))


def save_lite(path, **options):
    network = Lite(**options)
    save_checkpoint(path, network, replace(METADATA, options=network.options))
    return network


@pytest.mark.parametrize("seed", range(4))
def test_widened_network_keeps_outputs_and_trains_new_channels(seed):
    rng = np.random.default_rng(seed)
    options = {name: [size + int(rng.choice([0, 3, 16])) for size in sizes] for name, sizes in WIDTHS.items()}
    options["hidden32"].append(24)
    widened, metadata = initialise(network_options=options, seed=seed)
    assert metadata.options == METADATA.options | options
    images = torch.rand(2, 3, 70, 90) * 255
    outputs, expected = widened.eval()(images), BUNDLED(images)
    del outputs["context"], expected["context"]
    torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-3)

    optimizer = torch.optim.Adam(widened.train().parameters())
    for _ in range(3):
        optimizer.zero_grad()
        sum(values.square().mean() for values in widened(images).values()).backward()
        optimizer.step()
    assert widened.stage32[-1].pw_exp.conv.weight.grad[:, -1].any()


@pytest.mark.parametrize("options", [{"neck": [16, 512]}, {"hidden16": [512]}])
def test_initial_model_rejects_narrower_options(options):
    with pytest.raises(UnitBoxError, match="not the recipe's network"):
        initialise(network_options=options)


def test_initial_model_keeps_checkpoint_options(tmp_path):
    stored = save_lite(tmp_path / "m", hidden16=[16])
    assert initialise(tmp_path / "m", network="lite")[0].options == stored.options
    for fields in ({"network": "vgg16"}, {"backbone": "resnet18"}):
        with pytest.raises(UnitBoxError, match="not the recipe's network"):
            initialise(tmp_path / "m", **fields)


@pytest.mark.parametrize("stored_focus", [False, True])
def test_initial_model_adds_or_removes_focus_head(tmp_path, stored_focus):
    stored = save_lite(tmp_path / "m", focus=stored_focus)
    network, _ = initialise(tmp_path / "m", network_options={"focus": not stored_focus})
    assert network.has_focus != stored_focus
    assert torch.equal(network.predict.weight, stored.predict.weight)
