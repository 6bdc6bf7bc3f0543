import numpy as np
import pytest

from unitbox import boxes
from unitbox.detection.prediction import DensePrediction
from unitbox.detection.regions import Canvas, pack_regions, propose_regions
from unitbox.pyramid import PyramidConfig, PyramidLevel

CONFIG = PyramidConfig(max_scale=2)


def propose(focus, scores=None, face_size=8):
    distances = np.full((4, 40, 50), face_size / 2, np.float32)
    prediction = DensePrediction(np.zeros((40, 50), np.float32) if scores is None else scores, distances, 8, 1, focus)
    return np.reshape(propose_regions([Canvas(None, PyramidLevel(397, 315))], [prediction], CONFIG), (-1, 4))


@pytest.mark.parametrize("seed", range(20))
def test_propose_regions_covers_every_focused_face_at_no_more_than_the_levels_cost(seed):
    rng = np.random.default_rng(seed)
    focus, face_size = np.float32(rng.random((40, 50)) < 0.002 * seed), rng.uniform(3, 70)
    regions = propose(focus, face_size=face_size)
    centres = (np.argwhere(focus)[:, ::-1] + 0.5) * 16
    faces = boxes.clip(boxes.cxcywh_to_xyxy(centres, np.full_like(centres, 2 * face_size)), 794, 630)
    covered = boxes.compute_intersections(faces[:, None], regions).max(axis=1, initial=0)
    assert covered == pytest.approx(boxes.compute_box_areas(faces))
    assert boxes.compute_box_areas(regions).sum() <= 794 * 630
    assert np.array_equal(regions, boxes.clip(regions, 794, 630))


def test_propose_regions_without_a_focus_map_takes_weak_peaks_of_small_boxes():
    scores = np.zeros((40, 50), np.float32)
    scores[5, 5:7], scores[30, 30] = (0.9, 0.4), 0.4
    (region,) = propose(None, scores, face_size=24)
    assert boxes.get_box_centres(region[None])[0] == pytest.approx((488, 488))
    assert not len(propose(None, scores, face_size=200))
    assert len(propose(None, scores, face_size=10)) == 2  # So small a box is inexact, however confident.


@pytest.mark.parametrize("seed", range(10))
def test_pack_regions_keeps_every_pixel_and_maps_boxes_back(seed):
    rng = np.random.default_rng(seed)
    image, level = rng.integers(256, size=(800, 800, 3), dtype=np.uint8), PyramidLevel(800, 800)
    corners, sides = rng.integers(1, 30, (8 * seed + 2, 2)) * 16, rng.integers(3, 11, (8 * seed + 2, 2)) * 16
    regions = list(map(tuple, np.hstack([corners, corners + sides]).tolist()))
    canvases = pack_regions(image, level, regions)
    assert sorted(tuple(region) for canvas in canvases for region in canvas.regions.tolist()) == sorted(regions)
    for canvas in canvases:
        for region, position in zip(canvas.regions.astype(int), canvas.positions.astype(int), strict=True):
            (left, top, right, bottom), (x0, y0, x1, y1) = region, position
            assert np.array_equal(canvas.pixels[y0:y1, x0:x1], image[top:bottom, left:right])
            offsets, is_whole = canvas.map_to_level(position + np.array([[12, 12, -12, -12], [0, 12, -12, -12]]))
            assert (offsets == region - position).all() and is_whole.tolist() == [True, False]


def test_pack_regions_puts_small_regions_in_one_canvas():
    regions = [(64 * index, 0, 64 * index + 48, 48) for index in range(6)]
    (canvas,) = pack_regions(np.zeros((200, 200, 3), np.uint8), PyramidLevel(400, 400), regions)
    assert canvas.pixels.size == 6 * 48 * 48 * 3
