"""Seeded scenes of people who replace and cross each other. No id may ever cover two of them."""

import functools
from collections import defaultdict
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from support import FACE, PORTRAIT

from unitbox import Faces, boxes
from unitbox.jobs.detection_source import select_hidden_faces
from unitbox.media.frames import Frame
from unitbox.tracking import Tracker, interpolate_tracks

WIDTH, HEIGHT, FPS = 256, 96, 25
HEAD_WIDTH, HEAD_HEIGHT = 44, 56
HEAD = cv2.resize(PORTRAIT[20:216, 148:302], (HEAD_WIDTH, HEAD_HEIGHT), interpolation=cv2.INTER_AREA)
HEAD_BOX = (FACE - [148, 20, 148, 20]) / 3.5
HEAD_MASK = cv2.ellipse(np.zeros(HEAD.shape[:2], np.uint8), ((22, 28), (43, 55), 0), 1, -1)
NOISE = np.random.default_rng(0).normal(0, 2, (HEIGHT + 32, WIDTH, 3)).astype(np.int16)


class Placement(NamedTuple):
    person: int
    left: float
    is_detectable: bool = True


@functools.cache
def create_head(person):
    """Every person is a look-alike: the same head with its features displaced and shaded, in the same mean colour."""
    rng = np.random.default_rng(person)
    fields = cv2.resize(rng.normal(size=(7, 6, 3)), (HEAD_WIDTH, HEAD_HEIGHT), interpolation=cv2.INTER_CUBIC)
    grid = np.dstack(np.meshgrid(np.arange(HEAD_WIDTH), np.arange(HEAD_HEIGHT))) + fields[..., :2]
    head = cv2.remap(HEAD, grid.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return (head * (1 + 0.08 * fields[..., 2:])).clip(0, 255).astype(np.uint8)


def render_frame(background, placements, rng):
    """Paint `placements` from back to front, with subpixel positions, head roll and sensor noise."""
    pixels = background.copy()
    for person, left, _ in placements:
        transform = cv2.getRotationMatrix2D((22, 28), rng.normal(0, 1.5), 1) + [[0, 0, left], [0, 0, 20]]
        mask = cv2.warpAffine(HEAD_MASK, transform, (WIDTH, HEIGHT))
        cv2.copyTo(cv2.warpAffine(create_head(person), transform, (WIDTH, HEIGHT)), mask, pixels)
    return cv2.add(pixels, NOISE[rng.integers(32) :][:HEIGHT], dtype=cv2.CV_8U)


def get_true_box(placement):
    return HEAD_BOX + [placement.left, 20, placement.left, 20]


def simulate_detections(placements, merge_mode, rng):
    """Return jittered detections and the person of each. Overlapping faces give one box, as `merge_mode` says."""
    placements = [placement for placement in placements if placement.is_detectable]
    xyxy = np.reshape([get_true_box(placement) for placement in placements], (-1, 4))
    people = [placement.person for placement in placements]
    if len(xyxy) == 2 and (iou := boxes.compute_iou(*xyxy)) > 0.25:
        front_weight = min((iou - 0.25) * 2, 1)
        merged = {
            "front": xyxy[1],
            "union": np.r_[xyxy[:, :2].min(axis=0), xyxy[:, 2:].max(axis=0)],
            "sliding": xyxy[1] * front_weight + xyxy[0] * (1 - front_weight),
        }[merge_mode]
        xyxy = merged[None]
        people = people[:1] if merge_mode == "sliding" and front_weight < 0.5 else people[1:]
    xyxy = (xyxy + rng.normal(0, 0.6, xyxy.shape)).astype(np.float32)
    return Faces(xyxy, rng.uniform(0.7, 0.9, len(xyxy)).astype(np.float32), WIDTH, HEIGHT), people


def track_scene(scene, rng, merge_mode="front"):
    """Return the people that each id was given to, and each frame's faces for anonymisation."""
    background = cv2.resize(rng.integers(60, 200, (6, 16, 3), np.uint8), (WIDTH, HEIGHT))
    tracker = Tracker(0.3)
    people_by_id = defaultdict(set)
    tracked_frames = []
    for index, placements in enumerate(scene):
        faces, people = simulate_detections(placements, merge_mode, rng)
        frame = Frame("", WIDTH, HEIGHT, render_frame(background, placements, rng), index, index / FPS)
        tracked_frames.append(tracker.update(frame, faces))
        for track_id, person in zip(tracked_frames[-1].faces.ids.tolist(), people, strict=True):
            people_by_id[track_id].add(person)
    return people_by_id, [tracked.faces for tracked in interpolate_tracks(tracked_frames)]


def assert_no_leak(scene, rng, merge_mode="front"):
    """No id has two people, and with the first person's first id kept, no visible box is on anybody else."""
    people_by_id, faces_by_frame = track_scene(scene, rng, merge_mode)
    assert all(len(people) == 1 for people in people_by_id.values()), dict(people_by_id)
    (kept_person,) = people_by_id[1]
    for placements, faces in zip(scene, faces_by_frame, strict=True):
        for box in faces.xyxy[~select_hidden_faces(faces, [1])]:
            nearest = max(reversed(placements), key=lambda p: boxes.compute_iou(get_true_box(p), box), default=None)
            assert nearest and nearest.person == kept_person


@pytest.mark.parametrize("gap_frames", [0, 1, 3, 10, 30])
def test_tracker_gives_a_replacement_a_new_id(gap_frames):
    for seed in range(60 if gap_frames == 0 else 12):
        rng = np.random.default_rng([gap_frames, seed])
        first, second = rng.choice(50, 2, replace=False).tolist()
        before, gap = rng.integers(1, 9), rng.integers(gap_frames // 2, gap_frames + 1) if gap_frames else 0
        lefts = 100 + rng.uniform(-2, 2) * np.arange(before + gap + 3)
        scene = [[Placement(first if index < before else second, left)] for index, left in enumerate(lefts)]
        for index in range(before, before + gap):  # The second person is absent, or present and not yet detected.
            scene[index] = [scene[index][0]._replace(is_detectable=False)] if seed % 2 else []
        assert_no_leak(scene, rng)


@pytest.mark.parametrize("merge_mode", ["front", "union", "sliding"])
def test_tracker_passes_no_id_between_people_who_cross(merge_mode):
    for seed in range(40):
        rng = np.random.default_rng([len(merge_mode), seed])
        first, second = rng.choice(50, 2, replace=False).tolist()
        # The second person approaches, then changes speed or direction suddenly, at or near the first.
        approach_speed = np.exp(rng.uniform(np.log(1.5), np.log(45)))
        exit_speed = rng.choice([approach_speed, 0, rng.uniform(-30, 30)])
        approach = np.arange(-40 - approach_speed, rng.uniform(-25, 10), approach_speed)
        offsets = np.r_[approach, approach[-1] + exit_speed * np.arange(1, 9)]
        lefts = 106 + rng.uniform(-1, 1) * np.arange(len(offsets))
        scene = [[Placement(first, left), Placement(second, left + x)] for left, x in zip(lefts, offsets, strict=True)]
        if seed % 3 == 0:  # The first person is in front.
            scene = [placements[::-1] for placements in scene]
        assert_no_leak([[Placement(first, 106)], *scene], rng, merge_mode)


def test_tracker_keeps_one_id_for_an_undisturbed_person():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        lefts = 50 + 45 * np.sin(np.arange(30) * rng.uniform(0, 0.2))
        scene = [[Placement(seed, left), Placement(seed + 1, left + 110)] for left in lefts]
        people_by_id, faces_by_frame = track_scene(scene, rng)
        assert people_by_id == {1: {seed}, 2: {seed + 1}}
        assert not any(select_hidden_faces(faces, [1, 2]).any() for faces in faces_by_frame)
