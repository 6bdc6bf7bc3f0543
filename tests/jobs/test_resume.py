"""`--resume`, and the manifest that it reads."""

import subprocess
import sys

import pytest
from support import (
    PORTRAIT,
    UNITBOX,
    assert_cli_error,
    list_files,
    make_scenes,
    read_files,
    run_cli,
    run_cli_json,
    save_test_image,
    write_video,
)

from unitbox import read_image

SCENES = [pixels for pixels, _ in make_scenes(12).values()]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_resume_after_repeated_kills_gives_the_same_files_and_lines(tmp_path):
    for index in range(26):
        save_test_image(tmp_path / "in" / f"{index:02}.jpg", SCENES[index % 12])
    write_video(tmp_path / "in" / "20.mp4", SCENES[1:2] * 15)
    for name in ("uninterrupted", "killed"):
        (tmp_path / name).mkdir()
    command = [
        *UNITBOX,
        "detect",
        "../in",
        "--blur",
        "blur",
        "--crop",
        "crop",
        "--labels",
        "labels",
        "--json",
        "--resume",
    ]
    expected = subprocess.check_output(command, cwd=tmp_path / "uninterrupted")
    for lines in (3, 12, 25, 37):
        with subprocess.Popen(command, cwd=tmp_path / "killed", stdout=subprocess.PIPE) as process:
            for _ in range(lines):
                process.stdout.readline()
            process.kill()
    first = (tmp_path / "killed" / "blur" / "01.jpg").stat().st_mtime_ns
    (tmp_path / "killed" / "blur" / "02.jpg").unlink()
    assert subprocess.check_output(command, cwd=tmp_path / "killed") == expected
    actual_files, expected_files = (
        {n: c for n, c in read_files(tmp_path / name).items() if n != "blur/20.mp4"}
        for name in ("killed", "uninterrupted")
    )
    assert actual_files == expected_files and list_files(tmp_path / "killed") == list_files(tmp_path / "uninterrupted")
    assert (tmp_path / "killed" / "blur" / "01.jpg").stat().st_mtime_ns == first
    assert not list(tmp_path.rglob("*.partial")) and not list(tmp_path.rglob(".unitbox-job-*"))


def test_resume_redoes_a_changed_source_or_setting(tmp_path):
    command, copy = (
        ["detect", save_test_image(tmp_path / "x.png"), "--blur", tmp_path / "out", "--resume"],
        tmp_path / "out" / "x.png",
    )
    assert run_cli_json(*command) == run_cli_json(*command)
    first = copy.read_bytes()
    assert run_cli(*command, "--style", "solid").exit_code == 0 and copy.read_bytes() != first
    save_test_image(tmp_path / "x.png", PORTRAIT[:300])
    assert run_cli(*command, "--style", "solid").exit_code == 0 and len(read_image(copy)) == 300
    assert_cli_error(run_cli("detect", tmp_path / "x.png", "--resume"), "output directory")


def test_manifest_is_compacted(tmp_path):
    for _ in range(12):
        assert (
            run_cli("detect", save_test_image(tmp_path / "x.png", SCENES[1]), "--crop", tmp_path / "out").exit_code == 0
        )
    assert (tmp_path / "out" / ".unitbox").read_text().count("begin") <= 3
    assert_cli_error(run_cli("detect", tmp_path / "x.png", "--draw", tmp_path / "out"), "holds crop outputs")


def test_resume_redoes_a_video_when_its_encoding_options_change(tmp_path):
    source = write_video(tmp_path / "a.mp4", SCENES[1:2] * 3, audio=True)
    versions = []
    for options in ([], [], ["--mute"], ["--mute", "--quality", 10]):
        assert run_cli("detect", source, "--draw", tmp_path / "out", "--resume", *options).exit_code == 0
        versions.append((tmp_path / "out" / "a.mp4").stat().st_mtime_ns)
    assert versions[0] == versions[1] < versions[2] < versions[3]
    assert_cli_error(run_cli("detect", source, "--draw", tmp_path / "out", "--quality", 101), "quality", "101")
