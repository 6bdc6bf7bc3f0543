import multiprocessing
import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import LITE, save_test_image
from training_support import create_dataset, read_training_records

from unitbox import boxes, read_image
from unitbox.datasets import Annotations, ImageRecord
from unitbox.pyramid import PyramidConfig
from unitbox.training.data import batches, image_cache
from unitbox.training.data.augmentation import apply_random_blur, apply_random_occlusion, mask_background
from unitbox.training.data.image_cache import ImageCache
from unitbox.training.recipe import Recipe, load_recipe


@pytest.fixture
def records(own_labels):
    return read_training_records(own_labels)


@pytest.fixture
def decode_count(monkeypatch):
    """Return a counter of the images that this process and its forks decode."""
    counter, read_resized = multiprocessing.Value("i"), image_cache.read_resized

    def count_and_read(*arguments):
        with counter.get_lock():
            counter.value += 1
        return read_resized(*arguments)

    monkeypatch.setattr(image_cache, "read_resized", count_and_read)
    return counter


@pytest.mark.parametrize(("max_scale", "expected_scale"), [(None, 1.3), (2, 2)])
def test_random_crops_cover_largest_pyramid_scale(tmp_path, max_scale, expected_scale):
    path = save_test_image(tmp_path / "x.png", np.zeros((200, 200, 3), np.uint8))
    record = ImageRecord(path, 200, 200, Annotations.of([90, 90, 110, 110]))
    metadata = replace(LITE, pyramid=PyramidConfig(max_scale=max_scale))
    dataset = create_dataset([record], Recipe(steps=1, crop_size=128, random_crop_prob=1), metadata)
    sizes = np.concatenate([boxes.get_max_sides(dataset.draw_sample(index).labels.xyxy) for index in range(200)])
    assert sizes.max() / 20 == pytest.approx(expected_scale, rel=0.06)


@pytest.mark.parametrize(
    ("scale", "fields"),
    [
        (1, {}),
        (6, {}),
        (1, {"aspect_jitter": 2}),
        (1, {"rotate90_prob": 1}),
        (1, {"nested_mosaic_prob": 0.5}),
        (1, {"repeated_tile_prob": 0.2}),
    ],
)
def test_crop_boxes_match_transformed_pixels(tmp_path, scale, fields):
    pixels = np.zeros((300 * scale, 400 * scale, 3), np.uint8)
    pixels[100 * scale : 160 * scale, 220 * scale : 270 * scale] = 255
    labels = Annotations.of(np.array([220, 100, 270, 160]) * scale)
    record = ImageRecord(save_test_image(tmp_path / "x.png", pixels), 400 * scale, 300 * scale, labels)
    recipe = load_recipe("finetune", fields)
    checked_count = 0
    for sample in map(create_dataset([record], recipe).draw_sample, range(200)):
        grey = sample.pixels.mean(axis=2)
        for left, top, right, bottom in sample.labels.faces.round().astype(int):
            if min(right - left, bottom - top) >= 12:
                assert (grey[top:bottom, left:right] > (grey.max() + grey.min()) / 2).mean() > 0.55
                checked_count += 1
    assert checked_count > 150


def test_oversize_faces_are_background(records):
    dataset = create_dataset(records, Recipe(steps=1, crop_size=320, random_crop_prob=0, oversize_face_prob=1))
    samples = list(map(dataset.draw_sample, range(20)))
    assert all(sample.pixels.any() for sample in samples)
    assert not any(len(sample.labels.xyxy) for sample in samples)


def test_ranks_partition_single_process_batch(records):
    recipe = load_recipe("finetune", {"batch_size": 5})
    (whole,), (first,), (second,) = (
        create_dataset(records, recipe, rank=rank, world_size=size)[3] for rank, size in [(0, 1), (0, 2), (1, 2)]
    )
    assert torch.equal(whole.pixels[0::2], first.pixels) and torch.equal(whole.pixels[1::2], second.pixels)
    assert not torch.equal(first.pixels[0], second.pixels[0])


def test_image_cache_respects_budget(records, decode_count):
    cache = ImageCache([records[0], *records], 2.5 * 256 * 160 * 3)
    for record in records * 2:
        assert np.array_equal(cache.read_image(record), read_image(record.path))
    assert decode_count.value == 2 * len(records) - 2


def test_image_cache_pickles_without_pixels(records):
    cache = ImageCache(records, 1e8)
    cache.prefetch(0, 1)
    assert len(pickle.dumps(cache)) < 256 * 160
    assert np.array_equal(pickle.loads(pickle.dumps(cache)).read_image(records[3]), cache.read_image(records[3]))


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers share the cache")
def test_workers_share_image_cache(records, decode_count):
    dataset = create_dataset(records, Recipe(steps=1, batch_size=len(records)))
    with dataset.open_loader(0, 2, False) as loader:
        (batch,) = next(loader)
    count_in_workers = decode_count.value
    assert torch.equal(dataset[0][0].pixels, batch.pixels)
    assert decode_count.value == count_in_workers >= len(records)


def test_spawned_worker_returns_same_batch(records, monkeypatch):
    monkeypatch.setattr(batches, "WORKER_START_METHOD", "spawn")
    dataset = create_dataset(records, Recipe(steps=1, batch_size=2, crop_size=64))
    with dataset.open_loader(5, 1, False) as loader:
        (batch,) = next(loader)
    torch.testing.assert_close(batch[:2], dataset[5][0][:2])


def test_occlusion_covers_part_of_face_but_no_centre():
    rng, occluded_fractions = np.random.default_rng(0), []
    for _ in range(200):
        xyxy = boxes.cxcywh_to_xyxy(rng.uniform(40, 160, (3, 2)), rng.uniform(20, 60, (3, 2)))
        pixels = rng.integers(256, size=(200, 200, 3), dtype=np.uint8)
        occluded = pixels.copy()
        apply_random_occlusion(occluded, xyxy, 1.0, rng)
        changed = (occluded != pixels).any(axis=2)
        assert not changed[tuple(boxes.get_box_centres(xyxy).astype(int).T[::-1])].any()
        occluded_fractions += [changed[top:bottom, left:right].mean() for left, top, right, bottom in xyxy.astype(int)]
    assert 0.05 < np.mean(occluded_fractions) < 0.3


def test_mask_background_keeps_six_faces():
    rng = np.random.default_rng(0)
    xyxy = boxes.cxcywh_to_xyxy(np.mgrid[20:300:70, 20:300:70].reshape(2, -1).T, np.full((16, 2), 10))
    pixels = rng.integers(256, size=(300, 300, 3), dtype=np.uint8)
    original = pixels.copy()
    visible_fractions = mask_background(pixels, xyxy, rng)
    is_kept = [(pixels == original)[top:bottom, left:right].all() for left, top, right, bottom in xyxy.astype(int)]
    assert visible_fractions.tolist() == is_kept and sum(is_kept) == 6


@pytest.mark.filterwarnings("error")
def test_mask_background_accepts_zero_width_box():
    xyxy = np.float32([[40, 10, 40, 30]])
    assert mask_background(np.zeros((64, 64, 3), np.uint8), xyxy, np.random.default_rng(0)).tolist() == [0]


def test_blur_applies_to_background_and_flags_small_faces():
    rng = np.random.default_rng(0)
    for xyxy in ([], [[0, 0, 100, 100], [0, 0, 10, 10]]):
        pixels = rng.integers(256, size=(100, 100, 3), dtype=np.uint8)
        assert apply_random_blur(pixels, Annotations.of(xyxy).xyxy, rng).tolist() == [False, True][: len(xyxy)]
        assert pixels.std() < 50


def test_annotations_swap_landmarks_when_mirrored():
    landmarks = np.array([[[15, 30], [25, 30], [20, 40], [16, 50], [24, 51]]], float)
    labels = Annotations.of([10, 20, 30, 60], None, landmarks)
    mirrored = labels.transform([[-1, 0, 100], [0, 1, 0]])
    assert mirrored.xyxy.tolist() == [[70, 20, 90, 60]]
    assert mirrored.landmarks.tolist() == [[[75, 30], [85, 30], [80, 40], [76, 51], [84, 50]]]
    assert labels.transform([[0, 2, 0], [-2, 0, 100]]).xyxy.tolist() == [[40, 40, 120, 80]]
