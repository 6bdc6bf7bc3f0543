import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from support import (
    FACE,
    PORTRAIT,
    assert_boxes_match,
    assert_cli_error,
    list_files,
    read_frames,
    run_cli,
    run_cli_json,
    write_text,
    write_video,
)

PAN = [PORTRAIT[:240, 4 * step : 4 * step + 320] for step in range(8)]


def read_audio(path):
    with av.open(str(path)) as container:
        return container.duration / 1e6, [bytes(packet) for packet in container.demux(audio=0)]


@pytest.mark.parametrize(
    ("name", "rate", "rotation", "codec"),
    [
        ("a.mp4", Fraction(12), 0, "libx264"),
        ("사진 é.mp4", Fraction(30000, 1001), 90, "libx264"),
        ("a.MOV", Fraction(30000, 1001), -90, "libx264"),
        ("a.mp4", Fraction(25), 180, "libx264"),
        ("a.mkv", Fraction(25), 0, "libx264"),
        ("a.avi", Fraction(25), 0, "mpeg4"),
        ("a.webm", Fraction(25), 0, "libvpx"),
    ],
)
def test_detect_keeps_timing_rotation_and_audio(tmp_path, name, rate, rotation, codec):
    source = write_video(tmp_path / name, PAN, rate, rotation, audio=True, codec=codec)
    lines = run_cli_json("detect", source, "--blur", tmp_path / "blur", "--draw", tmp_path / "draw")
    assert [line["frame"] for line in lines] == list(range(8))
    assert np.diff([line["time"] for line in lines])[1:] == pytest.approx(float(1 / rate), abs=2e-3)
    for step, line in enumerate(lines):
        assert_boxes_match(np.array([face["box"] for face in line["faces"]]), FACE - [4 * step, 0, 4 * step, 0])
    for copy in (tmp_path / "blur" / name, tmp_path / "draw" / name):
        frames = read_frames(copy)
        assert [frame.timestamp for frame in frames] == pytest.approx([line["time"] for line in lines], abs=2e-3)
        assert np.abs(frames[0].pixels[:, :100].astype(int) - PAN[0][:, :100]).mean() < 7
        assert read_audio(copy) == (pytest.approx(read_audio(source)[0], abs=0.025), read_audio(source)[1])
        assert b"48.8577" not in copy.read_bytes() and b"loci" not in copy.read_bytes()
    assert not any(line["faces"] for line in run_cli_json("detect", tmp_path / "blur"))


def test_detect_writes_crops_and_heatmaps_for_odd_sizes(tmp_path):
    source = write_video(tmp_path / "a.mp4", [PORTRAIT[:241, :333]] * 3)
    assert run_cli("detect", source, "--crop", tmp_path / "crops", "--heatmap", tmp_path / "heat").exit_code == 0
    assert list_files(tmp_path / "crops") == [f"a.mp4-face1/frame00000{n}.jpg" for n in range(3)]
    assert [frame.pixels.shape for frame in read_frames(tmp_path / "heat" / "a.mp4")] == [(241, 333, 3)] * 3


@pytest.mark.parametrize("content", ["", "hello", "ffconcat version 1.0\nfile real.mp4\n"])
def test_detect_names_file_that_is_not_a_video(tmp_path, content):
    write_video(tmp_path / "real.mp4", PAN[:2])
    assert_cli_error(run_cli("detect", write_text(tmp_path / "a.mp4", content), "--blur", tmp_path / "out"), "a.mp4")
    assert not list_files(tmp_path / "out")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_detect_writes_no_copy_of_truncated_video(tmp_path, name):
    source = write_video(tmp_path / name, PAN * 2)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    assert_cli_error(run_cli("detect", source, "--blur", tmp_path / "out"), name)
    assert not list_files(tmp_path / "out")


def test_detect_accepts_tags_that_are_not_utf8(tmp_path):
    source = write_video(tmp_path / "a.mp4", PAN[:2], audio=True)
    content = source.read_bytes()
    assert b"VideoHandler" in content and b"SoundHandler" in content
    source.write_bytes(content.replace(b"Handler", b"H\xe4ndl\xffr"))
    assert [len(line["faces"]) for line in run_cli_json("detect", source, "--blur", tmp_path / "out")] == [1, 1]


def test_detect_names_missing_video_extra(tmp_path, monkeypatch):
    source = write_video(tmp_path / "a.mp4", PAN[:2])
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "unitbox.media.video_reading", raising=False)
    assert_cli_error(run_cli("detect", source), "a.mp4", ".[video]")
