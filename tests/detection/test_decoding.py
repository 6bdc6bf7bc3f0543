import cv2
import numpy as np
import pytest
import torch
from support import (
    assert_boxes_match,
)

from unitbox import Faces, boxes
from unitbox.datasets import Annotations
from unitbox.detection.decoding import DECODERS
from unitbox.detection.prediction import DensePrediction
from unitbox.networks.vgg16 import upsample_and_crop
from unitbox.nn.loss_config import LossConfig
from unitbox.nn.targets import make_targets


def decode(decoder, scores, distances, stride, threshold):
    rows = DECODERS[decoder](DensePrediction(scores, distances, stride), threshold)
    rows = rows[boxes.nms(rows[:, :4], rows[:, 4])]
    return Faces(rows[:, :4], rows[:, 4], 0, 0, ellipses=rows[:, 5:])


def make_ideal_maps(xyxy, width, height, stride):
    rows, columns = -(-height // stride), -(-width // stride)
    targets = make_targets(
        [Annotations.of(xyxy)], [(height, width)], (rows * stride, columns * stride), stride, LossConfig()
    )
    scores, distances = np.zeros(rows * columns, np.float32), np.zeros((rows * columns, 4), np.float32)
    scores[targets.positive_indices], distances[targets.positive_indices] = 0.9, targets.distances_tblr
    return scores.reshape(rows, columns), distances.T.reshape(4, rows, columns)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("stride", [1, 8])
@pytest.mark.parametrize("seed", range(5))
def test_ideal_maps_decode_to_their_own_boxes(decoder, stride, seed):
    rng = np.random.default_rng(seed)
    centres = np.array([[45, 45], [131, 50], [60, 129]]) + rng.uniform(-5, 5, (3, 2))
    xyxy = boxes.cxcywh_to_xyxy(centres, np.exp(rng.uniform(0, 4.2, (3, 2)))).astype(np.float32)
    faces = decode(decoder, *make_ideal_maps(xyxy, 181, 173, stride), stride, 0.5)
    assert_boxes_match(faces.xyxy, xyxy, 0.999)
    assert faces.scores == pytest.approx(0.9)


@pytest.mark.parametrize("decoder", DECODERS)
def test_empty_maps_give_empty_arrays(decoder):
    faces = decode(decoder, np.zeros((5, 3), np.float32), np.ones((4, 5, 3), np.float32), 8, 0.1)
    assert (faces.xyxy.shape, faces.scores.shape) == ((0, 4), (0,))


def test_faces_in_neighbouring_cells_are_both_kept():
    scores = np.float32([[0.9, 0.8]])
    faces = decode("nms", scores, np.full((4, 1, 2), 4, np.float32), 8, 0.5).xyxy
    assert_boxes_match(faces, [[0, 0, 8, 8], [8, 0, 16, 8]], 0.999)


@pytest.mark.parametrize("stride", [8, 16])
def test_upsampling_keeps_cells_in_place_at_odd_sizes(stride):
    centres = (torch.arange(-(-101 // stride)) + 0.5) * stride
    pixels = upsample_and_crop(centres.expand(1, 1, 3, -1), stride, 19, 101)
    assert pixels.shape == (1, 1, 19, 101)
    assert torch.allclose(pixels[0, 0, 5, stride:-stride], torch.arange(101)[stride:-stride] + 0.5)


def test_an_ellipse_scores_lower_if_its_region_fills_little_of_its_box():
    scores = cv2.circle(np.zeros((100, 100), np.float32), (50, 50), 10, 0.9, -1)
    matching, oversized = (
        decode("ellipse", scores, np.full((4, 100, 100), distance, np.float32), 1, 0.1).scores for distance in (15, 50)
    )
    assert matching == pytest.approx([0.9]) and oversized == pytest.approx([0.6], abs=0.02)


def test_a_low_threshold_adds_faint_regions_without_joining_strong_ones():
    scores = np.float32([[0.9, 0.6, 0.8, 0, 0.3, 0, 0.1]])
    for threshold, expected in ((0.5, [0.9, 0.8]), (0.25, [0.9, 0.8, 0.3]), (0, [0.9, 0.8, 0.3, 0.1])):
        assert decode("ellipse", scores, np.ones((4, 1, 7), np.float32), 8, threshold).scores == pytest.approx(expected)


@pytest.mark.parametrize("degrees", [0, 30, 90, 135])
def test_the_fitted_ellipse_has_its_regions_centre_angle_and_shape(degrees):
    scores = cv2.ellipse(np.zeros((100, 120), np.float32), ((60, 40), (50, 20), degrees), 0.9, -1)
    ((a, b, angle, x, y),) = decode("ellipse", scores, np.full((4, 100, 120), 30, np.float32), 1, 0.5).ellipses
    assert (x, y, a * b) == pytest.approx((60.5, 40.5, 900), abs=0.3)
    assert a / b == pytest.approx(2.5, abs=0.15)
    assert np.sin(angle - np.radians(degrees)) == pytest.approx(0, abs=0.03)
