import numpy as np
import pytest
import timm
import torch
from support import assert_boxes_match, make_test_image, run_cli, write_yolo

from unitbox import Detector, UnitBoxError
from unitbox.networks import TimmDetector, build_network
from unitbox.nn.checkpoints import save_tensors
from unitbox.nn.imagenet import load_imagenet_weights

MOBILENET = "mobilenetv3_small_050"


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["test_resnet", MOBILENET])
def test_backbone_trains_exports_and_detects(tmp_path, backbone):
    pixels, xyxy = make_test_image(96, 64, [(26, 20, 2)])
    for split in ("train", "val"):
        write_yolo(tmp_path / "labels", {split: (pixels, xyxy)}, split)
    fields = "init=random crop_size=null augment=false batch_size=2 steps=50 learning_rate=0.002 ema_decay=0"
    fields += " validations=1 workers=0 threads=1 threshold=0.3 device=cpu"
    arguments = ["--backbone", backbone, "--data", tmp_path / "labels", "--out", tmp_path / "run", "--epochs", "null"]
    result = run_cli("train", "finetune", *arguments, *fields.split())
    assert result.exit_code == 0, result.stderr
    exported, checkpoint = (Detector(tmp_path / "run" / name) for name in ("best.onnx", "best.safetensors"))
    assert exported.metadata.options["backbone"] == backbone
    assert_boxes_match(exported(pixels).xyxy, xyxy)
    larger = np.pad(pixels, [(0, 45), (0, 70), (0, 0)], mode="edge")
    np.testing.assert_allclose(exported.heatmap(larger), checkpoint.heatmap(larger), atol=1e-3)


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_mambaout", "swin_tiny_patch4_window7_224"])
def test_backbone_accepts_any_size_and_uses_all_features(backbone):
    network = TimmDetector(backbone, focus=True)
    outputs = network(torch.rand(2, 3, 70, 101) * 255)
    assert [outputs[name].shape[1:] for name in ("logits", "distances_tblr", "focus_logits")] == [
        (1, 9, 13),
        (4, 9, 13),
        (1, 9, 13),
    ]
    sum(values.sum() for values in outputs.values()).backward()
    # DistributedDataParallel requires a gradient for every parameter.
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", MOBILENET])
def test_backbone_loads_classifier_weights(tmp_path, backbone):
    classifier, network = timm.create_model(backbone).eval(), TimmDetector(backbone).eval()
    save_tensors(tmp_path / "weights", classifier.state_dict(), {})
    load_imagenet_weights(network, str(tmp_path / "weights"))
    images = torch.rand(1, 3, 64, 64)
    expected = classifier.forward_intermediates(images, intermediates_only=True)[-1]
    torch.testing.assert_close(network.backbone(images)[-1], expected)
    save_tensors(tmp_path / "weights", {"other": torch.zeros(3)}, {})
    with pytest.raises(UnitBoxError, match=f"expected the weights of {backbone}"):
        load_imagenet_weights(network, str(tmp_path / "weights"))


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", MOBILENET])
def test_early_stages_end_at_feature_maps(backbone):
    network = TimmDetector(backbone)
    for stage in network.get_early_stages(3):
        stage.requires_grad_(False)
    strides, features = network.backbone.feature_info.reduction(), network.backbone(torch.rand(2, 3, 64, 64))
    assert [stage.requires_grad for stage in features] == [stride > 8 for stride in strides]


def test_fixed_size_backbone_is_rejected():
    with pytest.raises(UnitBoxError, match="fixed input size"):
        build_network("timm", {"backbone": "levit_128s"})
