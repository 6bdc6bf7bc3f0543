"""Output directories with a version 1 manifest. `test_compatibility.py` repeats the stored job itself."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import assert_cli_error, read_files, read_frames, run_cli, save_test_image, write_text, write_video

from unitbox import read_image
from unitbox.jobs.manifest_format import compute_checksum

VERSION1_SETTINGS = (
    '[{"threshold": 0.4, "min_face": null, "max_size": null, "decoder": "nms", "faces": 347296540, '
    '"opinions": 3290554593}, ["crop", "heatmap"], "blur", [], null]'
)


@pytest.fixture(autouse=True)
def stored_job(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / "version2" / "job", tmp_path / "job"))


@pytest.mark.parametrize("options", [[], ["--resume"]])
@pytest.mark.parametrize("output", [["--blur", "anonymised"], ["--crop", "crops"]])
@pytest.mark.parametrize("change", ["mirrored", "face removed"])
def test_another_photo_does_not_replace_version1_outputs(output, options, change):
    pixels = read_image("sources/photo.jpg").copy()
    if change == "mirrored":
        pixels = np.fliplr(pixels)
    else:
        line = next(json.loads(text) for text in Path("faces.jsonl").read_text().splitlines() if "photo" in text)
        left, top, right, bottom = map(int, line["faces"][0]["box"])
        pixels[top:bottom, left:right] = 128
    expected = read_files(Path())
    source = save_test_image(Path("../day2/photo.jpg"), pixels, quality=95)
    assert_cli_error(run_cli("detect", source, *output, *options), "earlier release", "--overwrite")
    assert read_files(Path()) == expected


def test_longer_video_does_not_replace_a_version1_copy():
    frames = [frame.pixels for frame in read_frames(Path("sources/clip.mp4"))]
    write_video(Path("sources/clip.mp4"), frames * 2)
    assert_cli_error(run_cli("detect", "sources", "--blur", "anonymised"), "clip.mp4", "earlier release")


@pytest.mark.parametrize(
    "output", [["--draw", "anonymised"], ["--crop", "anonymised/x"], ["--blur", "crops"], ["--blur", "."]]
)
def test_version1_directory_has_an_inferred_kind(output):
    assert_cli_error(run_cli("detect", save_test_image(Path("../new.png")), *output), "shows faces")


def test_matching_cache_key_confirms_the_source_and_the_kind():
    status = Path("sources/photo.jpg").stat()
    cache_key = zlib.crc32(f"[{VERSION1_SETTINGS}, [{status.st_size}, {status.st_mtime_ns}]]".encode())
    checksum = compute_checksum(save_test_image(Path("heat/photo.jpg")))
    entries = [["begin", None], ["file", ["photo.jpg", checksum]], ["done", f"{cache_key:x}"]]
    write_text(Path("heat/.unitbox"), "".join(json.dumps(["photo.jpg", *entry]) + "\n" for entry in entries))
    temporary_files = [write_text(Path("heat", name), "") for name in (".0123456789abcdef.partial", ".a.docx.partial")]
    command = ["detect", "sources/photo.jpg", "--crop", "crops", "--heatmap", "heat", "--resume"]
    os.utime("sources/photo.jpg", ns=(0, 0))
    assert run_cli(*command).exit_code == 1
    os.utime("sources/photo.jpg", ns=(0, status.st_mtime_ns))
    assert run_cli(*command).exit_code == 0
    assert compute_checksum(Path("heat/photo.jpg")) != checksum
    assert [path.exists() for path in temporary_files] == [False, True]
