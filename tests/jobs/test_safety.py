"""No face is exposed, and no file is lost or silently skipped."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import PureWindowsPath

import numpy as np
import pytest
from PIL import Image
from support import (
    FACE,
    PORTRAIT,
    UNITBOX,
    assert_boxes_match,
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

from unitbox import Faces, UnitBoxError, read_image
from unitbox.jobs.naming import compute_relative_paths
from unitbox.outputs import anonymise, blur, draw

posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX files and signals")
GROUP, HEADS = make_test_image(700, 420, [(116, 10, 10), (60, 300, 30), (30, 520, 60), (16, 620, 330), (45, 350, 280)])
ONE_FACE = Faces(np.float32([FACE]), np.ones(1), 512, 512)


@pytest.mark.parametrize("quarter_turns", range(4))
def test_blur_hides_faces_in_a_rotated_image(tmp_path, detector, quarter_turns):
    path = save_test_image(tmp_path / "x.png", np.rot90(GROUP, quarter_turns))
    assert run_cli("detect", path, "--blur", tmp_path / "out").exit_code == 0
    hidden = read_image(tmp_path / "out" / "x.png")
    assert np.array_equal(hidden, anonymise(path, detector))
    assert max(measure_sharpness(np.rot90(hidden, -quarter_turns).copy(), head) for head in HEADS) < 5


def test_blur_hides_faces_in_a_rotated_video(tmp_path):
    write_video(tmp_path / "a.mp4", [np.rot90(GROUP)] * 3)
    assert run_cli("detect", tmp_path / "a.mp4", "--blur", tmp_path / "out").exit_code == 0
    for frame in read_frames(tmp_path / "out" / "a.mp4"):
        assert max(measure_sharpness(np.rot90(frame.pixels, -1).copy(), head) for head in HEADS) < 5


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:512, :512, 2::-1], lambda a: a[:512, :512], lambda a: a[8:, 8:, :3], lambda a: a[:512, :512, 1]],
    ids=["bgr", "rgba", "region", "grey"],
)
@pytest.mark.parametrize("paint", [blur, draw])
def test_in_place_painting_accepts_any_array_view(view, paint):
    frame = np.full((520, 520, 4), 255, np.uint8)
    planes = np.atleast_3d(view(frame))[..., :3]
    planes[:] = PORTRAIT[..., : planes.shape[2]]
    expected = paint(view(frame), ONE_FACE)
    paint(view(frame), ONE_FACE, in_place=True)
    assert np.array_equal(planes, expected[..., : planes.shape[2]]) and (frame[..., 3] == 255).all()


@pytest.mark.parametrize("image", [PORTRAIT, PORTRAIT.astype(np.uint16), Image.fromarray(PORTRAIT)], ids=range(3))
def test_in_place_painting_refuses_unwritable_images(image):
    with pytest.raises(UnitBoxError, match="in_place"):
        blur(image, ONE_FACE, in_place=True)


@pytest.mark.parametrize(("name", "copy"), [("x.png",) * 2, ("x.webp",) * 2, ("x.tif",) * 2, ("x.jp2",) * 2])
def test_blur_keeps_alpha_and_clears_transparent_pixels(tmp_path, detector, name, copy):
    alpha = np.full((512, 1024), 255, np.uint8)
    alpha[:, 512:], alpha[400:, :100], alpha[:, 270:300] = 0, 128, 0
    path = save_test_image(tmp_path / name, np.dstack([np.hstack([PORTRAIT] * 2), alpha]), exact=True, lossless=True)
    assert run_cli("detect", path, "--blur", tmp_path / "out").exit_code == 0
    hidden = np.asarray(Image.open(tmp_path / "out" / copy))
    assert np.array_equal(hidden[260:, :, 3], alpha[260:]) and (hidden[62:178, 178:272, 3] == 255).all()
    assert not hidden[:, 512:].any() and not hidden[260:, 270:300].any()
    assert measure_sharpness(hidden[..., :3].copy(), FACE - (0, 0, 10, 0)) < 5
    assert not anonymise(path, detector)[:, 512:].any()


def test_job_replaces_only_files_in_the_manifest(tmp_path):
    source, foreign_file = (
        save_test_image(tmp_path / "a" / "IMG_1.jpg"),
        save_test_image(tmp_path / "b" / "IMG_1.jpg", PORTRAIT[:99]),
    )
    command, before = ["detect", source.parent, "--blur", tmp_path / "b"], foreign_file.read_bytes()
    assert_cli_error(run_cli(*command), foreign_file, "--overwrite")
    assert foreign_file.read_bytes() == before
    assert run_cli(*command, "--overwrite").exit_code == run_cli(*command).exit_code == 0
    shutil.copytree(tmp_path / "b", tmp_path / "moved", copy_function=shutil.copy)
    assert run_cli(*command[:-1], tmp_path / "moved").exit_code == 0
    foreign_file.write_bytes(before)
    assert_cli_error(run_cli(*command), foreign_file)
    assert str(tmp_path) not in (tmp_path / "b" / ".unitbox").read_text()


def test_job_deletes_stale_outputs_and_keeps_modified_ones(tmp_path):
    path, out = save_test_image(tmp_path / "x.png", GROUP), tmp_path / "out"
    assert run_cli("detect", path, save_test_image(tmp_path / "y.png"), "--crop", out).exit_code == 0
    assert len(list_files(out)) == 6
    save_test_image(out / "x-face4.png", PORTRAIT[:9])
    assert run_cli("detect", save_test_image(path), "--crop", out, "--resume").exit_code == 0
    assert list_files(out) == ["x-face1.png", "x-face4.png", "y-face1.png"]


def test_manifest_entry_outside_its_directory_is_ignored(tmp_path):
    assert run_cli("detect", save_test_image(tmp_path / "x.png"), "--crop", tmp_path / "out").exit_code == 0
    (tmp_path / "out" / "x-face1.png").rename(tmp_path / "mine.png")
    manifest = tmp_path / "out" / ".unitbox"
    manifest.write_text(manifest.read_text().replace('"x-face1.png"', '"../mine.png"') + '["cut\n\xff[]\n')
    assert run_cli("detect", tmp_path / "x.png", "--crop", tmp_path / "out").exit_code == 0
    assert (tmp_path / "mine.png").exists()


def test_search_omits_outputs_but_not_originals_in_the_output_directory(tmp_path):
    save_test_image(tmp_path / "p" / "a.jpg"), save_test_image(tmp_path / "p" / "2024" / "b.jpg")
    for _ in range(2):
        assert len(run_cli_json("detect", tmp_path / "p", "--blur", tmp_path / "p" / "2024")) == 2
    assert list_files(tmp_path / "p") == ["2024/2024/b.jpg", "2024/a.jpg", "2024/b.jpg", "a.jpg"]


@pytest.mark.parametrize("kind", ["--review", "--crop", "--draw", "--labels"])
def test_job_refuses_unblurred_outputs_in_its_blur_directory(tmp_path, kind):
    for inner in (tmp_path / "out", tmp_path / "out" / "inner"):
        assert_cli_error(
            run_cli("detect", save_test_image(tmp_path / "x.png"), kind, inner, "--blur", tmp_path / "out"),
            "shows faces",
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["x.gif", "x.webp", "x.png", "x.tif"])
def test_blur_copies_every_page(tmp_path, name):
    pages = [Image.fromarray(PORTRAIT[:256, 30 * step : 30 * step + 320]) for step in range(3)]
    pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:], duration=[100, 300, 200], loop=0)
    lines = run_cli_json("detect", tmp_path / name, "--blur", tmp_path / "out")
    times = [None] * 3 if name == "x.tif" else [0, 0.1, 0.4]
    assert [(line["frame"], line.get("time")) for line in lines] == list(enumerate(times))
    frames = read_frames(tmp_path / "out" / name)
    assert [frame.timestamp and round(frame.timestamp, 3) for frame in frames] == times
    for step, frame in enumerate(frames):
        face = FACE - [30 * step, 0, 30 * step, 0]
        assert_boxes_match(np.array([row["box"] for row in lines[step]["faces"] if row["score"] > 0.5]), face)
        assert frame.pixels[70:170, int(face[0]) : int(face[2])].std(axis=(0, 1)).max() < 15


def test_blur_drops_jpeg_previews(tmp_path):
    Image.fromarray(PORTRAIT).save(tmp_path / "x.jpg", "MPO", save_all=True, append_images=[Image.fromarray(PORTRAIT)])
    assert "frame" not in run_cli_json("detect", tmp_path / "x.jpg", "--blur", tmp_path / "out")[0]
    assert Image.open(tmp_path / "out" / "x.jpg").format == "JPEG"


def test_blur_reports_every_hidden_face(tmp_path, detector):
    path, threshold = save_test_image(tmp_path / "x.png"), min(1, float(detector(PORTRAIT).scores[0]) + 0.05)
    command = ["detect", path, "--threshold", threshold]
    assert run_cli_json(*command)[0]["faces"] == []
    assert [face["hidden"] for face in run_cli_json(*command, "--blur", tmp_path / "out")[0]["faces"]] == [True]
    assert "1 face, 1 hidden" in run_cli(*command, "--blur", tmp_path / "out").stdout


def test_search_reads_rare_suffixes_and_counts_skipped_files(tmp_path):
    import pillow_heif

    pillow_heif.register_heif_opener()
    save_test_image(tmp_path / "a.hif")
    for name in ("b.ts", "c.3g2"):
        write_video(tmp_path / name, [PORTRAIT] * 2)
    write_text(tmp_path / "code.ts", "export const x = 1;\n")
    for name in ("d.NEF", "e.nef", "f.cr3"):
        save_test_image(tmp_path / name, format="TIFF")
    result = run_cli("detect", tmp_path)
    assert (result.exit_code, result.stdout.count(": 1 face"), result.stdout.count("1 track")) == (0, 1, 2)
    assert "skipped 2 .nef, 1 .ts, 1 .cr3" in result.stderr
    assert_cli_error(run_cli("detect", tmp_path / "d.NEF"), "raw")


@posix
def test_search_reports_dangling_links_and_pipes(tmp_path):
    save_test_image(tmp_path / "good.jpg")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "lost.jpg").symlink_to("nowhere/x.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    for source in (tmp_path, tmp_path / "*"):
        result = run_cli("detect", source)
        assert (result.exit_code, result.stdout.count("1 face")) == (1, 1)
        assert all(f"{name}: " in result.stderr for name in ("loop", "lost.jpg", "pipe.jpg"))


def test_empty_name_is_not_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(save_test_image(tmp_path / "x.jpg").parent)
    assert_cli_error(result := run_cli("detect", ""), "empty name")
    assert not result.stdout


def test_relative_paths_have_a_directory_per_drive():
    files = [PureWindowsPath(name) for name in (r"C:\a\x.jpg", r"D:\a\x.jpg", r"\\host\share\x.jpg")]
    assert compute_relative_paths(files, [file.parent for file in files]) == [
        "C/a/x.jpg",
        "D/a/x.jpg",
        "host/share/x.jpg",
    ]
    assert compute_relative_paths([files[0], PureWindowsPath(r"C:\b\y.jpg")], []) == ["a/x.jpg", "b/y.jpg"]


@pytest.mark.parametrize("options", [[], ["--csv"]])
def test_output_escapes_unencodable_names(tmp_path, options):
    command = [*UNITBOX, "detect", save_test_image(tmp_path / "写真.jpg"), *options]
    assert b"\\u5199" in subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "cp1252"})


@posix
def test_sigterm_deletes_temporary_files(tmp_path):
    source = write_video(tmp_path / "a.mp4", [PORTRAIT[:240, :320]] * 900, options={"preset": "ultrafast"})
    with subprocess.Popen(
        [*UNITBOX, "detect", source, "--blur", tmp_path / "out", "--json"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        while not list(tmp_path.glob("out/*.partial")):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        process.stdout.read()
    assert (process.returncode, [path.name for path in (tmp_path / "out").iterdir()]) == (143, [".unitbox"])
