import json
import os
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms
from support import (
    FACE,
    PORTRAIT,
    UNITBOX,
    assert_boxes_match,
    assert_cli_error,
    list_files,
    make_test_image,
    run_cli,
    run_cli_boxes,
    run_cli_json,
    run_cli_process,
    save_test_image,
    write_text,
    write_video,
)

from unitbox import UnitBoxError, boxes, read_image
from unitbox.jobs import detect_files
from unitbox.outputs import anonymise, blur, crop, draw, draw_heatmap

KINDS = ["--draw", "--blur", "--crop", "--heatmap"]


def test_detect_defaults_to_the_sample():
    (line,) = run_cli_json("detect")
    assert list(line) == ["source", "fingerprint", "width", "height", "faces"]
    assert_boxes_match(np.array([face["box"] for face in line["faces"]]), FACE, 0.75)
    assert "astronaut.png: 1 face\n" in run_cli("detect").stdout


@pytest.mark.parametrize(
    "command",
    [[], ["detect"], ["train"], ["export"], ["eval"], *(["eval", name] for name in ("fddb", "wider", "boxes"))],
)
def test_help_has_an_example(command):
    assert f"unitbox {' '.join(command)}" in run_cli(*command, "--help").stdout.split("Example")[1]


def test_version_is_printed():
    assert run_cli("--version").stdout.startswith("unitbox 0.")


def test_job_reports_bad_files_and_continues(tmp_path, detector):
    photos = tmp_path / "photos"
    content_bytes = save_test_image(photos / "deep" / "good.jpg").read_bytes()
    for name, content in {
        "empty.jpg": b"",
        "cut.jpg": content_bytes[:9000],
        "text.png": b"hello",
        "a.txt": b"",
        ".hidden.jpg": b"",
    }.items():
        (photos / name).write_bytes(content)
    save_test_image(photos / ".cache" / "thumbnail.jpg")
    (photos / "deep" / "cycle").symlink_to(photos)
    result = run_cli("detect", photos, tmp_path / "gone.jpg", "--json", "--blur", tmp_path / "out")
    assert result.exit_code == 1
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["source"] for line in lines if "faces" in line] == [str(photos / "deep" / "good.jpg")]
    causes = [
        ("gone.jpg", "no such file"),
        ("cut.jpg", "truncated"),
        ("empty.jpg", "is empty"),
        ("text.png", "not an image"),
    ]
    *messages, summary = (line for line in result.stderr.splitlines() if "unitbox: " in line)
    failures = [line for line in lines if "error" in line]
    for message, line, (name, cause) in zip(messages, failures, causes, strict=True):
        assert name in message and cause in message and line["source"].endswith(name) and cause in line["error"]
    assert summary.endswith("skipped 1 .txt")
    assert list_files(tmp_path / "out") == ["deep/good.jpg"]
    assert [isinstance(item, UnitBoxError) for item in detect_files(detector, photos)] == [True, False, True, True]


def test_search_expands_patterns_unless_the_file_exists(tmp_path):
    for name in ("a/x.jpg", "a/b/y.jpg", "a/z.png", "a/[1].png"):
        save_test_image(tmp_path / name, PORTRAIT[:64, :64])
    assert (
        len(run_cli_json("detect", tmp_path / "**" / "*.jpg", tmp_path / "a" / "x.jpg", tmp_path / "a" / "[1].png"))
        == 3
    )
    assert_cli_error(run_cli("detect", tmp_path / "*.gif"), "no photos")


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_mirror_their_sources(tmp_path, kind):
    sources = [save_test_image(tmp_path / name) for name in ("a/x.jpg", "b/x.jpg", "a/x.png", "a/x.gif", "a/x.gif.jpg")]
    for _ in range(2):
        assert run_cli("detect", *sources, kind, tmp_path / "out").exit_code == 0
    names = list_files(tmp_path / "out")
    tag = "-face1" * (kind == "--crop")
    assert len(names) == 5
    assert {f"a/x{tag}.jpg", f"a/x{tag}.png", f"b/x{tag}.jpg"} < set(names)


def test_originals_are_never_overwritten(tmp_path):
    originals = {
        path: path.read_bytes()
        for path in (save_test_image(tmp_path / "p" / "x.jpg"), save_test_image(tmp_path / "p" / "sub" / "x.jpg"))
    }
    (tmp_path / "link").symlink_to(tmp_path / "p")
    assert_cli_error(run_cli("detect", tmp_path / "p", "--blur", tmp_path / "link"), "overwrite")
    assert_cli_error(run_cli("detect", tmp_path / "p" / "x.jpg", "--draw", tmp_path / "p"), "overwrite")
    assert_cli_error(
        run_cli("detect", tmp_path / "p", "--draw", tmp_path / "o", "--heatmap", tmp_path / "o"), "separate directories"
    )
    assert run_cli("detect", tmp_path / "p", "--draw", tmp_path / "p" / "sub").exit_code == 0
    assert list_files(tmp_path / "p") == ["sub/sub/x.jpg", "sub/x (2).jpg", "sub/x.jpg", "x.jpg"]
    assert originals == {path: path.read_bytes() for path in originals}


def test_outputs_equal_the_python_functions(tmp_path, detector):
    path, faces = save_test_image(tmp_path / "x.png"), detector(PORTRAIT)
    assert run_cli("detect", path, *(word for kind in KINDS for word in (kind, tmp_path / kind[2:]))).exit_code == 0
    expected = {
        "draw/x.png": draw(PORTRAIT, faces),
        "blur/x.png": anonymise(path, detector),
        "crop/x-face1.png": crop(path, faces)[0],
        "heatmap/x.png": draw_heatmap(path, detector.heatmap(path)),
    }
    for name, pixels in expected.items():
        assert np.array_equal(read_image(tmp_path / name), pixels)
        assert not np.array_equal(pixels, PORTRAIT)
    assert expected["crop/x-face1.png"].shape[:2] == pytest.approx(
        (faces.xyxy[0, 2:] - faces.xyxy[0, :2])[::-1] * 1.5, abs=2
    )
    with pytest.raises(UnitBoxError, match="512x512"):
        blur(PORTRAIT[:300], faces)


@pytest.mark.parametrize("size", [20, 45, 116, 400])
def test_blur_hides_the_whole_head(tmp_path, detector, size):
    pixels, (face,) = make_test_image(1000, 1000, [(size, 40, 40)])
    assert run_cli("detect", save_test_image(tmp_path / "x.png", pixels), "--blur", tmp_path / "out").exit_code == 0
    hidden = read_image(tmp_path / "out" / "x.png")
    assert len(detector(hidden)) == 0
    left, top, right, bottom = face.astype(int)
    head = cv2.rectangle(np.zeros((1000, 1000), np.uint8), (left, top), (right - 1, bottom - 1), 1, -1)
    with_hair_and_ears = face + np.array([-0.12, -0.25, 0.12, 0.1]) * size
    cv2.ellipse(
        head,
        (boxes.get_box_centres(with_hair_and_ears[None])[0], boxes.get_box_sizes(with_hair_and_ears[None])[0], 0),
        1,
        -1,
    )
    assert np.abs(cv2.Laplacian(hidden, cv2.CV_16S)[head > 0]).max() < 12
    assert np.array_equal(hidden[:, right + size // 2 :], pixels[:, right + size // 2 :])


def test_blur_leaves_no_detectable_face_in_the_sample_photos(data, tmp_path):
    assert run_cli("detect", data / "photos", "--blur", tmp_path).exit_code == 0
    originals, copies = sorted((data / "photos").iterdir()), sorted(tmp_path.glob("[!.]*"))
    for original, copy, count in zip(originals, copies, [3, 29], strict=True):
        assert (len(run_cli_boxes(original)), len(run_cli_boxes(copy))) == (count, 0)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_copy_tolerates_a_damaged_colour_profile(tmp_path, suffix):
    path = save_test_image(tmp_path / f"x{suffix}", icc_profile=b"damaged " * 40)
    assert run_cli("detect", path, "--draw", tmp_path / "out").exit_code == 0
    assert read_image(tmp_path / "out" / path.name).shape == PORTRAIT.shape


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_copies_keep_their_colours_and_lose_their_metadata(tmp_path, suffix):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x010E] = "SECRET PLACE"
    exif.get_ifd(0x8825)[2] = (48.0, 51.0, 30.0)
    profile += bytes(70_000)  # More than one JPEG segment holds.
    path = save_test_image(tmp_path / f"x{suffix}", exif=exif, icc_profile=profile)
    assert run_cli("detect", path, "--blur", tmp_path / "out").exit_code == 0
    copy = tmp_path / "out" / path.name
    assert b"SECRET" in path.read_bytes() and b"SECRET" not in copy.read_bytes()
    with Image.open(copy) as image:
        assert not image.getexif().keys() & {0x010E, 0x8825} and (suffix == ".tif" or not image.getexif())
        assert image.info["icc_profile"] == profile


def test_unwritable_output_is_reported(tmp_path):
    assert_cli_error(
        run_cli("detect", save_test_image(tmp_path / "x.png"), "--draw", write_text(tmp_path / "file", "")),
        "cannot be written",
    )


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX names")
def test_text_output_escapes_control_characters(tmp_path):
    save_test_image(tmp_path / "a\n\x1b[2Jb\udcff.jpg")
    assert "a\\n\\x1b[2Jb\\udcff.jpg: 1 face" in run_cli("detect", tmp_path).stdout


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("stop", ["interrupt", "closed pipe"])
def test_interrupted_job_leaves_only_complete_files(tmp_path, stop):
    first = save_test_image(tmp_path / "in" / "0.jpg")
    for number in range(1, 2000):
        first.with_stem(str(number)).hardlink_to(first)
    command = [*UNITBOX, "detect", tmp_path / "in", "--json", "--draw", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        json.loads(process.stdout.readline())
        process.send_signal(signal.SIGINT) if stop == "interrupt" else process.stdout.close()
        messages = process.stderr.read()
    assert process.returncode == (130 if stop == "interrupt" else 1)
    assert "Traceback" not in messages and "Error" not in messages
    assert 0 < len(list_files(tmp_path / "out")) < 2000
    assert all(
        read_image(path).shape == (512, 512, 3) for path in (tmp_path / "out").iterdir() if path.name != ".unitbox"
    )


def test_detect_uses_no_pytorch_network_or_other_directory(tmp_path):
    script = """
import sys
sys.modules["torch"] = sys.modules["scipy"] = None
sys.addaudithook(lambda event, _: event.startswith(("socket.", "subprocess.")) and print("FORBIDDEN", file=sys.stderr))
from unitbox.cli import main
main()
"""
    save_test_image(tmp_path / "in" / "x.jpg")
    write_video(tmp_path / "in" / "x.mp4", [PORTRAIT] * 3)
    (home := tmp_path / "home").mkdir()
    options = {
        "env": {"HOME": str(home), "TMPDIR": str(home), "PYTHONPATH": os.environ.get("PYTHONPATH", "")},
        "cwd": home,
        "capture_output": True,
        "text": True,
    }
    result = subprocess.run(
        [sys.executable, "-c", script, "detect", tmp_path / "in", "--blur", tmp_path / "out"], **options
    )
    assert (result.returncode, "FORBIDDEN" in result.stderr, list(home.iterdir())) == (0, False, [])
    result = subprocess.run([sys.executable, "-c", script, "train", "lite", "--data", ".", "--out", "."], **options)
    assert (
        result.stderr
        == 'unitbox: training needs torch: install unitbox with its train extra, as in pip install ".[train]"\n'
    )


def test_detect_succeeds_without_faces(tmp_path):
    result = run_cli_process("detect", save_test_image(tmp_path / "x.png", PORTRAIT * 0))
    assert (result.returncode, result.stderr, result.stdout) == (0, "", f"{tmp_path / 'x.png'}: no faces\n")


def test_files_done_counts_failures(tmp_path, detector):
    save_test_image(tmp_path / "a.jpg")
    for name in ("b.jpg", "c.mp4"):
        (tmp_path / name).write_bytes(b"damaged")
    job = detect_files(detector, [tmp_path, tmp_path / "missing.jpg"])
    assert len(list(job)) == 4
    assert job.files_done == len(job.sources.files) == 3
