import pytest
import torch
from support import PAPER, assert_boxes_match, make_test_image
from training_support import CPU, create_targets, create_train_step

from unitbox import Detector
from unitbox.detection.backends.pytorch import TorchBackend
from unitbox.networks import Lite, Vgg16
from unitbox.networks.vgg16 import upsample_and_crop
from unitbox.networks.winograd import Conv3x3, transform_kernels, winograd_conv
from unitbox.nn.checkpoints import save_tensors
from unitbox.nn.imagenet import load_imagenet_weights
from unitbox.training.data.samples import MicroBatch
from unitbox.training.recipe import load_recipe


def test_upsampling_with_gradients_matches_interpolation():
    coarse = torch.randn(2, 4, 3, 5, requires_grad=True)
    torch.testing.assert_close(upsample_and_crop(coarse, 16, 37, 70), upsample_and_crop(coarse.detach(), 16, 37, 70))


@pytest.mark.parametrize(("shared", "trunk_weights"), [(True, 14_714_688), (False, 14_714_688 + 7_635_264)])
def test_vgg16_matches_paper_architecture(shared, trunk_weights):
    network = Vgg16(shared)
    assert sum(parameter.numel() for parameter in network.parameters()) == trunk_weights + 5 * (512 * 9 + 1)
    logits, distances, _ = network(torch.rand(1, 3, 37, 51) * 255).values()
    assert (logits.shape, distances.shape) == ((1, 1, 37, 51), (1, 4, 37, 51))
    assert distances.min() > 0
    logits.sum().backward()
    assert network.trunk[4][1].weight.grad is None
    assert (network.trunk[3][1].weight.grad is not None) == shared


def test_vgg16_loads_classifier_features(tmp_path):
    import torchvision

    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    save_tensors(tmp_path / "w", {f"features.{key}": value for key, value in features.state_dict().items()}, {})
    network, images = Vgg16(shared=False), torch.randn(1, 3, 32, 32)
    load_imagenet_weights(network, str(tmp_path / "w"))
    torch.testing.assert_close(torch.nn.Sequential(*network.trunk)(images), features[:30](images))
    torch.testing.assert_close(torch.nn.Sequential(*network.confidence_trunk)(images), features[:23](images))


def test_lite_loads_mobilenet_kernels(tmp_path):
    import timm

    weights = timm.create_model(Lite.imagenet_name).state_dict()
    weights["blocks.2.1.dw_mid.conv.weight"].fill_(1.0)
    save_tensors(tmp_path / "w", weights, {})
    network = Lite()
    load_imagenet_weights(network, str(tmp_path / "w"))
    assert network.stage16[1].dw_mid.conv.weight.std() < 1e-6


def test_vgg16_overfits_one_image(narrow_vgg16):
    pixels, faces = make_test_image(144, 80, [(34, 0, 2), (26, 84, 14)])
    recipe = load_recipe("paper-cpu", {"frozen_stages": 3, "optimizer": "adamw", "ema_decay": 0, "compile": False})
    batch = [MicroBatch(torch.from_numpy(pixels[None]), create_targets(faces, shape=(80, 144), face_balance=0.5))]
    torch.manual_seed(0)
    train_step = create_train_step(Vgg16(), recipe)
    for step in range(70):
        train_step.run(batch, 1e-4 * min(1, (step + 1) / 20, (70 - step) / 30), step)
    assert_boxes_match(Detector(TorchBackend(train_step.ema_model, PAPER, CPU))(pixels).xyxy, faces, 0.75)


@pytest.mark.parametrize("size", [(1, 1), (8, 12), (21, 30)])
def test_winograd_matches_conv2d_values_and_gradients(size, monkeypatch):
    torch.manual_seed(0)
    inputs = torch.randn(2, 7, *size, requires_grad=True), torch.randn(5, 7, 3, 3, requires_grad=True)
    actual, expected = (
        winograd_conv(inputs[0], transform_kernels(inputs[1])),
        torch.nn.functional.conv2d(*inputs, padding=1),
    )
    results = ([values, *torch.autograd.grad(values.sin().sum(), inputs)] for values in (actual, expected))
    torch.testing.assert_close(*results, rtol=1e-3, atol=5e-3)
    monkeypatch.setattr("unitbox.networks.winograd._TILE_VALUES", 1)
    torch.testing.assert_close(
        winograd_conv(inputs[0], transform_kernels(inputs[1].detach())), expected, rtol=1e-4, atol=1e-3
    )


def test_vgg16_stride8_outputs_match_cell_centres():
    torch.manual_seed(0)
    network, images = Vgg16(), torch.rand(1, 3, 64, 48) * 255
    torch.nn.init.normal_(network.distances.weight, std=1e-3)
    centres = torch.nn.functional.avg_pool2d(network(images)["distances_tblr"][..., 3:, 3:], 2, 8)
    torch.testing.assert_close(network.forward_stride8(images)["distances_tblr"], centres, rtol=1e-4, atol=1e-3)


def test_winograd_kernel_cache_follows_weight_updates():
    layer, features = Conv3x3(64, 8), torch.randn(1, 64, 6, 6)
    for _ in range(2):
        torch._foreach_mul_(list(layer.state_dict().values()), 2)
        with torch.inference_mode():
            torch.testing.assert_close(layer(features), torch.nn.Conv2d.forward(layer, features), rtol=1e-3, atol=1e-3)
