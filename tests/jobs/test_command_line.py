"""The standard streams and the output formats of `unitbox detect`."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import (
    UNITBOX,
    assert_cli_error,
    list_files,
    make_scenes,
    run_cli,
    run_cli_json,
    run_cli_process,
    save_test_image,
    write_text,
    write_video,
)

EMPTY_SCENE, TWO_FACES = (pixels for pixels, _ in make_scenes(2).values())


def read_csv_rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_stdin_gives_names_and_results_give_each_crops_path(tmp_path):
    paths = [save_test_image(tmp_path / name, TWO_FACES) for name in ("a b.jpg", "é.jpg")]
    result = run_cli("detect", "-", "--crop", tmp_path / "out", "--csv", input=f"{paths[0]}\r\n\n{paths[1]}")
    crops = [Path(row["crop"]) for row in read_csv_rows(result)]
    assert sorted(path.name for path in crops) == list_files(tmp_path / "out") and len(crops) == 4
    (line,) = run_cli_json("detect", paths[0], "--crop", tmp_path / "out")
    assert [face["crop"] for face in line["faces"]] == list(map(str, crops[:2]))


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.ppm"])
def test_stdin_with_image_bytes_is_one_error(tmp_path, name):
    assert_cli_error(run_cli("detect", "-", input=save_test_image(tmp_path / name, EMPTY_SCENE).read_bytes()), "binary")


def test_empty_stdin_is_one_error():
    assert_cli_error(run_cli("detect", "-", input="\n"), "standard input is empty")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and /dev/full")
@pytest.mark.parametrize(
    ("redirection", "expected"), [(">&-", "output is closed"), ("<&-", "input is empty"), (">/dev/full", "No space")]
)
def test_unusable_standard_stream_is_one_error(tmp_path, redirection, expected):
    source = save_test_image(tmp_path / "x.png", EMPTY_SCENE)
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *UNITBOX, "detect", "-"]
    result = subprocess.run(command, input=str(source), capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and expected in line


def test_library_warnings_are_shown_only_with_verbose(tmp_path):
    bad_exif = save_test_image(tmp_path / "x.jpg", EMPTY_SCENE, exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x01")
    damaged = bytearray(save_test_image(tmp_path / "x.tif", compression="tiff_lzw").read_bytes())
    damaged[3000:9000] = b"\xff" * 6000
    (tmp_path / "x.tif").write_bytes(damaged)
    (line,) = run_cli_process("detect", bad_exif, tmp_path / "x.tif").stderr.splitlines()
    assert line.startswith("unitbox: ")
    assert "Corrupt EXIF" in run_cli_process("detect", bad_exif, "--verbose").stderr


def test_csv_has_a_row_per_face_and_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.jpg", "+x.jpg", "@x.jpg", 'a,"b\n.jpg']
    for name in names:
        save_test_image(Path(name), TWO_FACES)
    write_text(Path("-bad.jpg"), "no")
    rows = read_csv_rows(run_cli("detect", "--csv", "--landmarks", "--draw", "=out", "--", *names, "-bad.jpg"))
    assert [row["source"] for row in rows[::2]] == ["./=1+1.jpg", "./+x.jpg", "./@x.jpg", names[3], "./-bad.jpg"]
    assert rows[0]["draw"] == "./=out/=1+1.jpg"
    face = run_cli_json("detect", names[0], "--landmarks")[0]["faces"][0]
    expected = [*face["box"][::3], face["score"], face["landmarks"][2][1]]
    assert [float(rows[0][key]) for key in ("left", "bottom", "score", "nose_y")] == expected
    assert "not an image" in rows[-1]["error"]


def test_csv_lists_every_file_with_its_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_test_image(Path("in/a.jpg"), EMPTY_SCENE)
    write_video(Path("in/b.mp4"), [EMPTY_SCENE] * 3)
    write_video(Path("in/c.mp4"), [TWO_FACES, EMPTY_SCENE])
    expected = [("a.jpg", False), ("b.mp4", False), ("c.mp4", True), ("c.mp4", True)]
    for _ in range(2):
        rows = read_csv_rows(run_cli("detect", "in", "--draw", "out", "--csv", "--resume"))
        assert [(row["source"], row["draw"], bool(row["score"])) for row in rows] == [
            (str(Path("in", name)), str(Path("out", name)), has_face) for name, has_face in expected
        ]


def test_text_output_has_one_line_per_video(tmp_path):
    source = write_video(tmp_path / "a.mp4", [TWO_FACES] * 4)
    assert run_cli("detect", source).stdout == f"{source}: 4 frames, 2 tracks (ids 1, 2)\n"
    saved = write_text(tmp_path / "f.jsonl", run_cli("detect", source, "--json").stdout)
    result = run_cli("detect", "--faces", saved, "--blur", tmp_path / "out", "--keep", 1)
    assert result.stdout == f"{source}: 4 frames, 2 tracks (ids 1, 2), 1 hidden\n"


def test_keep_of_a_missing_track_is_an_error_and_leaves_no_copy(tmp_path):
    for source in (write_video(tmp_path / "a.mp4", [TWO_FACES] * 3), save_test_image(tmp_path / "a.png", TWO_FACES)):
        assert_cli_error(run_cli("detect", source, "--blur", tmp_path / "out", "--keep", "1,99"), "no track", "99")
    assert list_files(tmp_path / "out") == []


def test_progress_bar_accepts_pages_without_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["unitbox.cli.detect"], "_PROGRESS_DELAY_SECONDS", 0)
    pages = [Image.fromarray(TWO_FACES)] * 2
    source = save_test_image(tmp_path / "x.tif", TWO_FACES, save_all=True, append_images=pages)
    assert run_cli("detect", source).stdout == f"{source}: 3 frames, 6 faces\n"
