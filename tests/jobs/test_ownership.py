"""An output is replaced only by its own source, and each output directory has one kind."""

import json
import os
import random
import shutil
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
    write_text,
    write_video,
)

from unitbox import UnitBoxError
from unitbox.jobs import Result, detect_files
from unitbox.media.files import compute_fingerprint

SCENES = [pixels for pixels, _ in make_scenes(6).values()]  # The first has no face, and the others have two.
posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX locks and pipes")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_test_image(tmp_path / "day1" / "IMG_1.jpg", SCENES[1])
    save_test_image(tmp_path / "day2" / "IMG_1.jpg", SCENES[0])
    save_test_image(tmp_path / "day2" / "IMG_0.jpg", SCENES[2])


@pytest.mark.parametrize("size", [0, 100, 3_000_000, 40_000_000])
def test_fingerprint_depends_on_content_only(tmp_path, size):
    content = bytearray(size)
    (tmp_path / "a").write_bytes(content)
    (tmp_path / "b").write_bytes(content)
    expected = compute_fingerprint("a")
    assert compute_fingerprint("b") == expected
    content[size // 2 : size // 2 + max(1, size // 200)] = b"\1" * max(1, size // 200)
    (tmp_path / "b").write_bytes(content)
    assert compute_fingerprint("b") != expected


def test_fingerprint_is_stable_across_releases(tmp_path):
    assert compute_fingerprint(write_text(tmp_path / "a", "unitbox")) == "f8f8b282435ef08b65b353e6"


@pytest.mark.parametrize("flag", ["--blur", "--crop", "--labels", "--review"])
@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_job_refuses_another_sources_name_before_writing(tmp_path, flag, options):
    assert run_cli("detect", "day1", flag, "out").exit_code == 0
    expected = read_files(tmp_path / "out"), (tmp_path / "out" / ".unitbox").read_bytes()
    assert_cli_error(run_cli("detect", "day2", flag, "out", *options), "IMG_1.jpg", "another source", "--root")
    assert (read_files(tmp_path / "out"), (tmp_path / "out" / ".unitbox").read_bytes()) == expected


def test_name_is_released_by_overwrite_or_by_deleting_its_outputs(tmp_path):
    assert run_cli("detect", "day1", "--blur", "out").exit_code == 0
    assert run_cli("detect", "day2", "--blur", "out", "--overwrite").exit_code == 0
    assert_cli_error(run_cli("detect", "day1", "--blur", "out"), "another source")
    for path in tmp_path.glob("out/*.jpg"):
        path.unlink()
    assert run_cli("detect", "day1", "--draw", "out").exit_code == 0


def test_root_gives_shards_one_layout(tmp_path):
    for shard in ("day1/IMG_1.jpg", "day2/IMG_1.jpg"):
        assert run_cli("detect", "-", "--blur", "out", "--root", ".", input=shard).exit_code == 0
    assert list_files(tmp_path / "out") == ["day1/IMG_1.jpg", "day2/IMG_1.jpg"]
    assert_cli_error(run_cli("detect", "day1", "--blur", "out", "--root", "day2"), "not inside the root")


def test_new_content_at_the_same_path_requires_resume(tmp_path):
    assert run_cli("detect", "day1", "--crop", "out").exit_code == 0
    shutil.copy("day2/IMG_1.jpg", "day1")
    assert_cli_error(run_cli("detect", "day1", "--crop", "out"), "has changed", "--resume")
    assert len(list_files(tmp_path / "out")) == 2
    assert run_cli("detect", "day1", "--crop", "out", "--resume").exit_code == 0
    assert list_files(tmp_path / "out") == []


def test_resume_survives_moving_sources_and_outputs(tmp_path):
    assert run_cli("detect", "day1", "--crop", "out").exit_code == 0
    shutil.copytree("day1", "moved", copy_function=shutil.copy)
    (tmp_path / "out").rename("crops")
    inode = (tmp_path / "crops" / "IMG_1-face1.jpg").stat().st_ino
    (line,) = run_cli_json("detect", "moved", "--crop", "crops", "--resume")
    assert (tmp_path / line["faces"][0]["crop"]).stat().st_ino == inode


def test_output_name_of_another_source_is_refused(tmp_path):
    save_test_image(tmp_path / "a" / "x.gif", SCENES[1])
    save_test_image(tmp_path / "b" / "x.gif.jpg", SCENES[2])
    assert run_cli("detect", "a", "--crop", "out").exit_code == 0
    expected = read_files(tmp_path / "out")
    assert_cli_error(run_cli("detect", "b", "--crop", "out"), "belongs to x.gif")
    assert read_files(tmp_path / "out") == expected


def test_output_edited_in_the_middle_is_not_replaced(tmp_path):
    command = ["detect", save_test_image(tmp_path / "x.bmp"), "--blur", "out"]
    assert run_cli(*command).exit_code == 0
    with (tmp_path / "out" / "x.bmp").open("rb+") as file:
        file.seek(400_000)
        file.write(b"retouched")
    assert_cli_error(run_cli(*command), "does not match the manifest")


def test_random_runs_never_lose_another_sources_outputs(tmp_path, detector):
    rng, owners = random.Random(0), {}
    sources = [
        save_test_image(tmp_path / directory / name, SCENES[1 + index % 5][: 160 - index])
        for index, (directory, name) in enumerate((d, n) for d in "abc" for n in ("x.png", "X.png", "y.png"))
    ]
    for _ in range(25):
        options = {"resume": rng.random() < 0.5, "root": rng.choice([None, tmp_path])}
        try:
            outcomes = list(detect_files(detector, rng.sample(sources, rng.randint(1, 2)), crop="out", **options))
        except UnitBoxError:
            continue
        for result in (outcome for outcome in outcomes if isinstance(outcome, Result)):
            for path in result.files["crop"]:
                assert owners.setdefault(path, result.source) == result.source
    assert len(owners) > 10
    assert list_files(tmp_path / "out") == sorted(path.removeprefix(f"out{os.sep}") for path in owners)


@pytest.mark.parametrize("change", ["append", "replace"])
def test_source_that_changes_during_its_job_leaves_no_copy(tmp_path, detector, change):
    source = write_video(tmp_path / "a.ts", [SCENES[1]] * 3)
    longer = write_video(tmp_path / "longer.ts", [SCENES[1]] * 5)
    outcomes = iter(detect_files(detector, source, draw="out"))
    next(outcomes)
    source.write_bytes(longer.read_bytes()) if change == "append" else longer.replace(source)
    assert "changed while" in str(list(outcomes)[-1])
    assert list_files(tmp_path / "out") == []
    assert len(list(detect_files(detector, source, draw="out", resume=True))) == 5


@posix
def test_concurrent_jobs_share_a_directory_but_not_a_source(tmp_path, detector):
    source = write_video(tmp_path / "a.mp4", [SCENES[1]] * 3)
    first_job = iter(detect_files(detector, source, draw="out"))
    next(first_job)
    assert run_cli("detect", "day1", "--draw", "out", "--resume").exit_code == 0
    assert_cli_error(run_cli("detect", source, "--draw", "out", "--overwrite"), "another running job")
    assert [type(outcome) for outcome in first_job] == [Result, Result]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".unitbox", "IMG_1.jpg", "a.mp4"]


@posix
def test_shard_processes_write_one_valid_manifest(tmp_path):
    paths = [save_test_image(tmp_path / "in" / f"{index}.jpg", SCENES[index % 6]) for index in range(45)]
    command = [*UNITBOX, "detect", "--crop", "out", "--resume", "--threads", "1"]
    processes = [subprocess.Popen([*command, *paths[shard::3]], stdout=subprocess.DEVNULL) for shard in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    manifest = (tmp_path / "out" / ".unitbox").read_text()
    assert [json.loads(line)[1] for line in manifest.splitlines()].count("done") == 45
    assert len(run_cli_json("detect", "in", "--crop", "out", "--resume")) == 45
    assert (tmp_path / "out" / ".unitbox").read_text() == manifest


def test_resume_keeps_other_programs_temporary_files(tmp_path):
    paths = [write_text(tmp_path / "out" / name, "x") for name in (".thesis.docx.partial", f".{'0' * 16}.partial")]
    for _ in range(2):
        assert run_cli("detect", "day1", "--blur", "out", "--resume").exit_code == 0
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize("is_blur_first", [True, False])
@pytest.mark.parametrize(
    "unblurred", [["--review", "pub/review"], ["--crop", "pub/x/y"], ["--draw", "pub"], ["--labels", "pub"]]
)
def test_unblurred_outputs_are_refused_inside_a_blur_directory(tmp_path, unblurred, is_blur_first):
    first, second = (["--blur", "pub"], unblurred) if is_blur_first else (unblurred, ["--blur", "pub"])
    assert run_cli("detect", "day1", *first).exit_code == 0
    expected = sorted(tmp_path.rglob("*"))
    assert_cli_error(run_cli("detect", "day2/IMG_0.jpg", *second, "--overwrite"), "shows faces")
    assert sorted(tmp_path.rglob("*")) == expected


@posix
def test_mirrored_path_or_link_cannot_enter_a_blur_directory(tmp_path):
    assert run_cli("detect", "day2", "--blur", "out/day1").exit_code == 0
    assert_cli_error(run_cli("detect", "day1", "--root", ".", "--crop", "out"), "shows faces")
    (tmp_path / "link").symlink_to("out/day1")
    assert_cli_error(run_cli("detect", "day1", "--crop", "link/x"), "shows faces")
    assert list_files(tmp_path / "out") == ["day1/IMG_0.jpg", "day1/IMG_1.jpg"]


def test_directory_keeps_its_kind(tmp_path):
    assert run_cli("detect", "day1", "--draw", "out").exit_code == 0
    assert_cli_error(run_cli("detect", "day1", "--crop", "out"), "holds draw outputs")
    assert list_files(tmp_path / "out") == ["IMG_1.jpg"]


def test_saved_faces_are_refused_for_replaced_content(tmp_path):
    source = save_test_image(tmp_path / "x.bmp")
    write_text(tmp_path / "f.jsonl", run_cli("detect", source, "--json").stdout)
    save_test_image(source, PORTRAIT[::-1])
    assert_cli_error(run_cli("detect", "--faces", "f.jsonl", "--blur", "out"), "fingerprint")
    assert list_files(tmp_path / "out") == []


def test_saved_faces_follow_a_moved_source(tmp_path):
    write_text(tmp_path / "f.jsonl", run_cli("detect", "day1", "--json").stdout)
    (tmp_path / "day1").rename("moved")
    (line,) = run_cli_json("detect", "moved", "--faces", "f.jsonl", "--blur", "out")
    assert len(line["faces"]) == 2


@posix
def test_pipe_is_a_source_without_a_fingerprint(tmp_path):
    content = (tmp_path / "day1" / "IMG_1.jpg").read_bytes()
    line = json.loads(subprocess.check_output([*UNITBOX, "detect", "/dev/stdin", "--json"], input=content))
    assert len(line["faces"]) == 2 and "fingerprint" not in line
