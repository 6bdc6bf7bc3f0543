"""Mask styles, `--keep`, and rendering from a detection file."""

import json

import cv2
import numpy as np
import pytest
from support import (
    FACE,
    PORTRAIT,
    assert_cli_error,
    list_files,
    make_test_image,
    measure_sharpness,
    read_frames,
    run_cli,
    run_cli_json,
    save_test_image,
    write_text,
    write_video,
)

from unitbox import Faces, boxes, read_image
from unitbox.outputs import blur

PAIR_IMAGE, PAIR_BOXES = make_test_image(480, 240, [(80, 20, 20), (60, 300, 40)])


def create_faces(xyxy, **arrays):
    return Faces(np.float32(xyxy).reshape(-1, 4), np.ones(len(np.reshape(xyxy, (-1, 4)))), 512, 512, **arrays)


@pytest.mark.parametrize(("style", "colour_count"), [("blur", 4), ("pixels", 25), ("solid", 1)])
def test_blur_keeps_only_a_few_colours_of_a_face(detector, style, colour_count):
    """The hidden face is a linear function of the original, so its rank bounds what any sharpening can recover."""
    rng, (left, top, right, bottom) = np.random.default_rng(0), FACE.astype(int)
    noises = (rng.integers(256, size=(32, 32, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1) for _ in range(60))
    hidden = np.array(
        [blur(noise, create_faces(FACE), style=style)[top:bottom, left:right, 0].ravel() for noise in noises]
    )
    assert (
        np.linalg.svd(hidden.astype(float), compute_uv=False) > 0.5 * np.sqrt(hidden.shape[1]) + 30
    ).sum() <= colour_count
    assert len(detector(blur(PORTRAIT, create_faces(FACE), style=style))) == 0
    # Even at a low threshold, no box matches the face.
    low_threshold_detector = detector.with_threshold(0.05)
    assert boxes.compute_iou(low_threshold_detector(cv2.GaussianBlur(PORTRAIT, (0, 0), 4)).xyxy, FACE).max() > 0.5
    assert (
        boxes.compute_iou(low_threshold_detector(blur(PORTRAIT, create_faces(FACE), style=style)).xyxy, FACE).max(
            initial=0
        )
        < 0.5
    )


def test_blur_mask_is_soft_under_three_times_the_box_and_reaches_the_frame_edge():
    white = np.full((512, 512, 3), 255, np.uint8)
    painted = blur(white, create_faces(FACE), style="solid")[..., 0]
    assert 1.5 < (painted < 255).sum() / boxes.compute_box_areas(FACE) < 3
    assert len(np.unique(painted[120])) > 8
    clipped = blur(white, create_faces([0, 3, 60, 80]), style="solid")
    assert (clipped[:80, :60] == 40).all() and (clipped[:90, 0] == 40).all() and (clipped[0, :70] == 40).all()


def test_keep_leaves_one_track_visible_and_reports_it(tmp_path):
    source = write_video(tmp_path / "a.mp4", [PAIR_IMAGE] * 4)
    ids = {round(face["box"][0] / 300): face["id"] for face in run_cli_json("detect", source)[0]["faces"]}
    lines = run_cli_json("detect", source, "--blur", tmp_path / "out", "--keep", ids[1])
    assert all(
        {face["id"]: face["hidden"] for face in line["faces"]} == {ids[0]: True, ids[1]: False} for line in lines
    )
    for frame in read_frames(tmp_path / "out" / "a.mp4"):
        assert (
            measure_sharpness(frame.pixels, PAIR_BOXES[0]) < 5 and measure_sharpness(frame.pixels, PAIR_BOXES[1]) > 10
        )
    assert_cli_error(
        run_cli("detect", source, save_test_image(tmp_path / "x.jpg"), "--blur", tmp_path / "out", "--keep", 1),
        "one video",
    )
    assert_cli_error(run_cli("detect", source, "--keep", 1), "blur")
    assert_cli_error(run_cli("detect", source, "--blur", tmp_path / "out", "--keep", "Ann"), "Ann")
    assert_cli_error(run_cli("detect", source, "--blur", tmp_path / "out", "--keep", 0), "from 1")


def test_keep_hides_a_person_who_replaces_the_kept_one(tmp_path):
    first, (box,) = make_test_image(240, 200, [(70, 50, 20)])
    second = first.copy()
    second[:, 50:189] = first[:, 188:49:-1]
    source = write_video(tmp_path / "a.mp4", [first] * 3 + [second] * 3)
    assert run_cli("detect", source, "--blur", tmp_path / "out", "--keep", 1).exit_code == 0
    sharpness = [measure_sharpness(frame.pixels, box) for frame in read_frames(tmp_path / "out" / "a.mp4")]
    assert min(sharpness[:3]) > 10 and max(sharpness[3:]) < 5


def test_keep_never_shows_an_undetected_box_of_its_track(tmp_path):
    source = write_video(tmp_path / "a.mp4", [PAIR_IMAGE] * 2)
    lines = [
        {"source": str(source), "frame": index, "faces": [{"box": [20, 20, 90, 90], "id": 1, "score": score}]}
        for index, score in enumerate([0.8, 0])
    ]
    detection_path = write_text(tmp_path / "f.jsonl", "\n".join(map(json.dumps, lines)))
    results = run_cli_json("detect", "--faces", detection_path, "--blur", tmp_path / "out", "--keep", 1)
    assert [line["faces"][0]["hidden"] for line in results] == [False, True]


@pytest.mark.parametrize("option", [("--min-face", 120), ("--max-size", 32)])
def test_size_limits_do_not_reduce_what_blur_hides_and_exclude_keep(tmp_path, option):
    sources = write_video(tmp_path / "a.mp4", [PAIR_IMAGE] * 2), save_test_image(tmp_path / "b.png", PAIR_IMAGE)
    assert all(len(line["faces"]) < 2 for line in run_cli_json("detect", *sources, *option))
    assert run_cli("detect", *sources, "--blur", tmp_path / "out", *option).exit_code == 0
    for source in sources:
        for frame in read_frames(tmp_path / "out" / source.name):
            assert all(measure_sharpness(frame.pixels, box) < 5 for box in PAIR_BOXES)
    assert_cli_error(run_cli("detect", sources[0], "--blur", tmp_path / "kept", "--keep", 1, *option), option[1])


def test_detection_file_gives_the_same_outputs_without_detecting(tmp_path, monkeypatch):
    sources = (
        write_video(tmp_path / "a.mp4", [np.roll(PAIR_IMAGE, 4 * index, 1) for index in range(5)]),
        save_test_image(tmp_path / "b.png", PAIR_IMAGE),
    )
    detection_path = write_text(
        tmp_path / "f.jsonl", run_cli("detect", *sources, "--blur", tmp_path / "first", "--json").stdout
    )
    monkeypatch.setattr("unitbox.Detector.detect_boxes", None)
    second_run = run_cli(
        "detect", "--faces", detection_path, "--blur", tmp_path / "second", "--crop", tmp_path / "crops", "--json"
    )
    assert second_run.exit_code == 0 and len(list_files(tmp_path / "crops")) == 12
    for name in ("a.mp4", "b.png"):
        for first, second in zip(
            read_frames(tmp_path / "first" / name), read_frames(tmp_path / "second" / name), strict=True
        ):
            assert np.abs(first.pixels.astype(int) - second.pixels).mean() < 0.5


def test_detection_file_needs_only_boxes_and_may_leave_one_visible(tmp_path):
    faces = [{"box": PAIR_BOXES[0].tolist()}, {"box": PAIR_BOXES[1].tolist(), "hidden": False, "id": 3.0}]
    detection_path = write_text(
        tmp_path / "f.jsonl",
        "\ufeff"
        + json.dumps({"source": str(save_test_image(tmp_path / "b.png", PAIR_IMAGE)), "faces": faces})
        + "\r\n\r\n",
    )
    assert run_cli("detect", tmp_path / "b.png", "--faces", detection_path, "--blur", tmp_path / "out").exit_code == 0
    hidden = read_image(tmp_path / "out" / "b.png")
    assert measure_sharpness(hidden, PAIR_BOXES[0]) < 5 and np.array_equal(hidden[:, 240:], PAIR_IMAGE[:, 240:])


@pytest.mark.parametrize(
    ("modify_lines", "expected_message"),
    [
        (lambda lines: lines[:-1], "frame 2"),
        (lambda lines: [*lines, lines[0] | {"frame": 3}], "lists 4"),
        (lambda lines: [line | {"source": "other.mp4"} for line in lines], "no faces line"),
        (lambda lines: [{"source": lines[0]["source"], "error": "damaged"}], "no faces line"),
        (lambda lines: [line | {"width": 960} for line in lines], "960"),
        (lambda lines: [*lines, lines[0] | {"faces": []}], "line 4"),
        (lambda lines: [line | {"faces": [{"box": [500, 9, 560, 70]}]} for line in lines], "outside"),
        (lambda lines: [line | {"faces": [{"box": [100, 90, 40, 50]}]} for line in lines], "left, top, right"),
        (lambda lines: [line | {"faces": [{"box": [0.1, 0.1, 0.4, 0.5]}]} for line in lines], "pixels"),
        (lambda lines: [line | {"faces": [{"box": [1, 1, 9, 9], "hidden": "no"}]} for line in lines], "hidden"),
    ],
)
def test_detection_file_that_does_not_match_its_source_gives_no_copy(tmp_path, modify_lines, expected_message):
    source = write_video(tmp_path / "a.mp4", [PAIR_IMAGE] * 3)
    lines = [{"source": str(source), "frame": frame, "faces": [{"box": PAIR_BOXES[0].tolist()}]} for frame in range(3)]
    detection_path = write_text(tmp_path / "f.jsonl", "\n".join(map(json.dumps, modify_lines(lines))))
    assert_cli_error(run_cli("detect", source, "--faces", detection_path, "--blur", tmp_path / "out"), expected_message)
    assert not list_files(tmp_path / "out")
