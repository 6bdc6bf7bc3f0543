import math

import pytest
import torch
import torchvision.ops

from unitbox.losses import BOX_LOSSES, box_loss, cross_entropy_loss, distances_to_xyxy, quality_focal_loss

IOU_LOSSES = ["iou", "giou", "diou", "ciou", "eiou", "siou"]
ALL_LOSSES = [(kind, None) for kind in BOX_LOSSES] + [(kind, (0.1, 0.9)) for kind in IOU_LOSSES]


def make_random_boxes(seed, count=200, dtype=torch.float64):
    values = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed), dtype=dtype) * 50 + 1
    return torch.cat([values[0], values.sum(0)], dim=-1)


def compute_with_gradient(function, predicted, *arguments):
    predicted = predicted.clone().requires_grad_()
    losses = function(predicted, *arguments)
    return losses.detach(), torch.autograd.grad(losses.sum(), predicted)[0]


def test_log_iou_follows_algorithm_1_and_equations_3_to_7():
    x, target = make_random_boxes(0), make_random_boxes(1)  # Read as top, bottom, left, right.
    height, width = x[:, 0] + x[:, 1], x[:, 2] + x[:, 3]
    i_h, i_w = torch.minimum(x, target)[:, :2].sum(1), torch.minimum(x, target)[:, 2:].sum(1)
    i = i_h * i_w
    u = height * width + target[:, :2].sum(1) * target[:, 2:].sum(1) - i
    grad_x = torch.stack([width, width, height, height], dim=1)
    grad_i = torch.stack([i_w, i_w, i_h, i_h], dim=1) * (x < target)
    losses, gradient = compute_with_gradient(lambda d: box_loss(distances_to_xyxy(d), distances_to_xyxy(target)), x)
    torch.testing.assert_close(losses, -(i / u).log())
    torch.testing.assert_close(gradient, grad_x / u[:, None] - ((u + i) / (u * i))[:, None] * grad_i)


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        ("giou", torchvision.ops.generalized_box_iou_loss),
        ("diou", torchvision.ops.distance_box_iou_loss),
        ("ciou", torchvision.ops.complete_box_iou_loss),
    ],
)
def test_values_and_gradients_match_torchvision(kind, reference):
    predicted, target = make_random_boxes(2), make_random_boxes(3)
    torch.testing.assert_close(
        compute_with_gradient(box_loss, predicted, target, kind),
        compute_with_gradient(reference, predicted, target),
        atol=1e-6,
        rtol=1e-6,
    )


# For (0, 0, 4, 2) against (1, 1, 7, 5): IoU 3/29, enclosing box 7 by 5, centres 2 and 2 apart, sides 2 and 2 apart.
IOU = 3 / 29
SIOU_SHAPE = (1 - math.exp(-2 / 6)) ** 4 + (1 - math.exp(-2 / 4)) ** 4
SIOU = 1 - IOU + (2 - math.exp(-4 / 49) - math.exp(-4 / 25) + SIOU_SHAPE) / 2


@pytest.mark.parametrize(
    ("kind", "focaler", "expected"),
    [
        ("l2", None, 1 + 1 + 9 + 9),
        ("log_iou", None, -math.log(IOU)),
        ("iou", None, 1 - IOU),
        ("eiou", None, 1 - IOU + 8 / 74 + 4 / 49 + 4 / 25),
        ("siou", None, SIOU),
        ("iou", (0.0, 0.95), 1 - IOU / 0.95),
        ("iou", (0.2, 0.9), 1),
        ("iou", (0.0, 0.1), 0),
        ("siou", (0.05, 0.55), SIOU + IOU - (IOU - 0.05) / 0.5),
    ],
)
def test_box_loss_matches_worked_examples(kind, focaler, expected):
    assert box_loss(torch.tensor([0, 0, 4, 2]), torch.tensor([1, 1, 7, 5]), kind, focaler) == pytest.approx(
        expected, abs=1e-6
    )


def test_siou_angle_term_follows_equation_9():
    angle = math.sin(2 * math.asin(1 / math.hypot(3, 1)))
    distance = sum(1 - math.exp(-(2 - angle) * rho) for rho in ((3 / 7) ** 2, (1 / 5) ** 2))
    loss = box_loss(torch.tensor([0.0, 0, 4, 4]), torch.tensor([3.0, 1, 7, 5]), "siou")
    assert loss == pytest.approx(1 - 3 / 29 + distance / 2)


@pytest.mark.parametrize("kind", IOU_LOSSES)
def test_focaler_follows_equations_16_to_20(kind):
    pair = make_random_boxes(4), make_random_boxes(5)
    iou = torchvision.ops.box_iou(*pair).diagonal()
    expected = box_loss(*pair, kind) + iou - ((iou - 0.1) / 0.4).clamp(0, 1)
    torch.testing.assert_close(box_loss(*pair, kind, (0.1, 0.5)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kind", "focaler"), ALL_LOSSES)
def test_degenerate_boxes_give_finite_values_and_gradients(kind, focaler, dtype):
    regular = make_random_boxes(6, 6)
    flat = regular[:, [0, 1, 0, 3]]
    degenerate = torch.cat(
        [
            regular,
            regular + 500,
            regular * 0,
            regular[:, [0, 1, 0, 1]],
            flat,
            regular * 150,
            regular / 100,
            regular.flip(1),
        ]
    )
    predicted, target = torch.broadcast_tensors(degenerate.to(dtype)[:, None], degenerate.to(dtype))
    losses, gradient = compute_with_gradient(box_loss, predicted, target, kind, focaler)
    assert losses.dtype == torch.float32
    assert losses.isfinite().all() and gradient.isfinite().all()
    assert losses.diagonal()[:6].abs().max() < 1e-6


@pytest.mark.parametrize(("kind", "focaler"), [loss for loss in ALL_LOSSES if loss[0] != "l2"])
@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1e4, 1e18])
def test_iou_losses_are_scale_invariant(kind, focaler, scale):
    predicted, target = make_random_boxes(7, dtype=torch.float32), make_random_boxes(8, dtype=torch.float32)
    scaled = box_loss(predicted * scale, target * scale, kind, focaler)
    torch.testing.assert_close(scaled, box_loss(predicted, target, kind, focaler), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", BOX_LOSSES)
def test_box_loss_accepts_empty_input(kind):
    losses, gradient = compute_with_gradient(box_loss, torch.zeros(2, 0, 4), torch.zeros(2, 0, 4), kind)
    assert (losses.shape, gradient.shape) == ((2, 0), (2, 0, 4))


def test_box_loss_is_unchanged_by_autocast_and_compile():
    def compute_all_losses(predicted, target):
        return torch.stack([box_loss(predicted, target, *loss) for loss in ALL_LOSSES])

    pair = make_random_boxes(9, dtype=torch.float32), make_random_boxes(10, dtype=torch.float32)
    expected = compute_with_gradient(compute_all_losses, *pair)
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_with_gradient(torch.compile(compute_all_losses, fullgraph=True, backend="aot_eager"), *pair)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("kind", "focaler"),
    [("wiou", None), ("l2", (0, 1)), ("log_iou", (0, 1)), ("iou", (0.5, 0.5)), ("iou", (-0.1, 1)), ("iou", (0, 1.1))],
)
def test_box_loss_rejects_undefined_options(kind, focaler):
    with pytest.raises(ValueError, match=r"box loss|[Ff]ocaler"):
        box_loss(torch.zeros(4), torch.zeros(4), kind, focaler)


def test_confidence_losses_match_worked_examples():
    logits, targets = torch.tensor([0.0, 0.0, 6e4], dtype=torch.float16), torch.tensor([1.0, 0.5, 0.0])
    assert cross_entropy_loss(logits, targets).tolist() == pytest.approx([math.log(2), math.log(2), 6e4])
    assert quality_focal_loss(logits, targets).tolist() == pytest.approx([math.log(2) / 4, 0, 6e4])
