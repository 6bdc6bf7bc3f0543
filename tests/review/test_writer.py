"""The review directory and the command's arguments, without a browser."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from review.review_page import LEFT_BOX, create_photo, write_lines
from support import run_cli

from unitbox import read_image
from unitbox.output_writer import JobSummary
from unitbox.review.command import format_source_arguments, quote_argument

PATHS_BY_NAME = {"a/1.jpg": "/my photos/a/1.jpg", "b/c/2.jpg": "/my photos/b/c/2.jpg"}


@pytest.mark.parametrize(
    ("source_arguments", "root", "review_directory", "expected"),
    [
        (["/my photos/a", "/my photos/b/**/*.jpg"], None, "/review", ["/my photos/a", "/my photos/b/**/*.jpg"]),
        (["/my photos/a"], Path("/my photos"), "/review", ["/my photos/a", "--root", "/my photos"]),
        (["/my photos"], None, "/my photos/review", ["--root", "/my photos"]),
        (["/my photos/x*/**"], None, "/my photos/x1/review", ["--root", "/my photos"]),
        ([f"/my photos/a/{index}.jpg" for index in range(5000)], None, "/review", ["--root", "/my photos"]),
        (["/my photos/line\nbreak", "/my photos/\udcff"], None, "/review", ["--root", "/my photos"]),
    ],
)
def test_source_arguments_select_the_reviewed_files(source_arguments, root, review_directory, expected):
    summary = JobSummary(source_arguments, root, list(PATHS_BY_NAME), [])
    assert shlex.split(format_source_arguments(summary, PATHS_BY_NAME, Path(review_directory))) == expected


def test_quote_argument_doubles_powershell_quotes():
    assert quote_argument("C:\\it's \u2019$x", for_powershell=True) == "'C:\\it''s \u2019\u2019$x'"


def test_resume_writes_the_same_page_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faces_path = write_lines("faces.jsonl", create_photo("a.png", LEFT_BOX) + create_photo("b.png"))
    arguments = ["detect", "--faces", faces_path, "--review", "review"]
    assert run_cli(*arguments).exit_code == 0
    expected = Path("review/data.js").read_text("ascii")
    Path("review/data.js").unlink()
    assert run_cli(*arguments, "--resume").exit_code == 0
    assert Path("review/data.js").read_text("ascii") == expected and "b.png" in expected


@pytest.mark.parametrize(("face_side", "expected_width"), [(200, 1600), (50, 2400), (12, 3000)])
def test_photo_preview_is_larger_for_small_faces(tmp_path, monkeypatch, face_side, expected_width):
    monkeypatch.chdir(tmp_path)
    lines = create_photo("a.png", [0, 0, face_side, face_side], pixels=np.zeros((240, 3000, 3), np.uint8))
    assert run_cli("detect", "--faces", write_lines("faces.jsonl", lines), "--review", "review").exit_code == 0
    (preview_path,) = Path("review").rglob("0.jpg")
    assert read_image(preview_path).shape[1] == expected_width
