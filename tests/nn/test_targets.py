import itertools

import numpy as np
import pytest
import torch
from training_support import create_targets

from unitbox import boxes
from unitbox.losses import BOX_LOSSES
from unitbox.nn.criterion import compute_loss_sums, compute_normalisers
from unitbox.nn.loss_config import LossConfig


def test_targets_have_positive_centre_and_ignored_border():
    targets = create_targets([10, 10, 50, 50])
    assert len(targets.positive_indices) == pytest.approx(np.pi * 12**2, rel=0.03)
    assert (~targets.valid_mask).sum() == pytest.approx(np.pi * (20**2 - 12**2), rel=0.03)
    assert targets.distances_tblr[targets.positive_indices == 28 * 64 + 33].tolist() == [[18.5, 21.5, 23.5, 16.5]]


def test_targets_exclude_ignored_boxes():
    targets = create_targets([10, 10, 50, 50], [True])
    assert len(targets.positive_indices) == 0
    assert not targets.valid_mask[0, 30, 30] and targets.valid_mask[0, 2, 2]


def test_targets_assign_overlap_to_smaller_face():
    targets = create_targets([[20, 20, 30, 30], [0, 0, 60, 60]])
    assert targets.distances_tblr[targets.positive_indices == 24 * 64 + 24].sum() == 20


@pytest.mark.parametrize("stride", [1, 8])
def test_targets_give_every_face_equal_weight(stride):
    rng = np.random.default_rng(stride)
    for _ in range(20):
        centres = np.array(list(itertools.product([12, 32, 52], repeat=2))) + rng.uniform(-4, 4, (9, 2))
        targets = create_targets(boxes.cxcywh_to_xyxy(centres, np.exp(rng.uniform(-1, 4, (9, 2)))), stride=stride)
        # The weights of one face's cells sum to 1.
        assert float(targets.weights.sum()) == pytest.approx(9, abs=1e-3)


@pytest.mark.parametrize(
    ("size", "ignored", "expected"), [(3, False, 1), (80, False, 1), (10, True, -1), (90, False, -1), (110, False, 0)]
)
def test_focus_targets_mark_only_small_faces(size, ignored, expected):
    xyxy = boxes.cxcywh_to_xyxy(np.array([[28.0, 36.0]]), np.full((1, 2), size))
    (focus,) = create_targets(xyxy, [ignored], stride=8, focus=True, min_face=7).focus
    assert focus[4, 3] == expected
    assert focus.count_nonzero() == (9 if expected else 0)


@pytest.mark.parametrize(("score", "expected_label"), [(0.1, 1), (0.6, 0.5), (0.9, 0)])
def test_focus_label_falls_as_confidence_rises(score, expected_label):
    targets = create_targets([24, 32, 32, 40], stride=8, focus=True)
    logits, focus_logits = torch.full((1, 1, 8, 8), -9.0), torch.zeros(1, 1, 8, 8, requires_grad=True)
    logits[0, 0, 4, 4] = torch.tensor(score).logit()  # Next to the face's cell.
    outputs = {"logits": logits, "distances_tblr": torch.ones(1, 4, 8, 8), "focus_logits": focus_logits}
    compute_loss_sums(outputs, targets, LossConfig())["focus"].backward()
    labels = 0.5 - focus_logits.grad[0, 0]  # The gradient is sigmoid(0) - label, and 0 at an ignored cell.
    assert labels[4, 3] == pytest.approx(expected_label, abs=1e-5)
    assert labels[0, 0] == 0 and focus_logits.grad[0, 0, 4, 4] == 0
    assert compute_normalisers(targets, LossConfig())["focus"] == 1


@pytest.mark.parametrize("confidence_loss", ["cross_entropy", "quality_focal"])
@pytest.mark.parametrize("box_loss", BOX_LOSSES)
@pytest.mark.parametrize("xyxy", [[], [[8, 8, 8, 8], [8, 8, 30, 30], [8, 8, 30, 30], [0, 0, 6e4, 6e4]]])
def test_losses_are_finite_for_degenerate_boxes_in_float16(confidence_loss, box_loss, xyxy):
    outputs = {
        name: torch.zeros(1, channels, 8, 8, dtype=torch.float16, requires_grad=True)
        for name, channels in {"logits": 1, "distances_tblr": 4, "focus_logits": 1}.items()
    }
    config = LossConfig(box_loss=box_loss, confidence_loss=confidence_loss)
    total = sum(compute_loss_sums(outputs, create_targets(xyxy, stride=8, focus=True), config).values())
    (total * 1e-3).backward()
    assert total.isfinite() and all(values.grad.isfinite().all() for values in outputs.values())
