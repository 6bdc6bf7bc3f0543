"""`--copy-other-files`."""

import base64
import json
import zipfile

from support import PORTRAIT, assert_cli_error, list_files, run_cli, save_test_image, write_text, write_video

PIXELS = PORTRAIT[:64, :64]


def test_labels_and_sidecars_are_copied_under_the_ownership_rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_test_image(tmp_path / "images" / "a.jpg", PIXELS)
    contents = {
        "images/a.xmp": "<x:xmpmeta/>",
        "labels/a.txt": "0 0.5 0.5 0.1 0.1\n",
        "labels/b.txt": "",
        "data.yaml": "a: 1",
    }
    for name, text in contents.items():
        write_text(tmp_path / name, text)
    command = ["detect", "images", "labels", "data.yaml", "--blur", "out", "--crop", "crops", "--copy-other-files"]
    for options in ([], [], ["--resume"]):
        result = run_cli(*command, *options)
        assert (result.exit_code, result.stderr) == (0, "")
    assert list_files(tmp_path / "out") == sorted([*contents, "images/a.jpg"])
    assert {name: (tmp_path / "out" / name).read_text() for name in contents} == contents
    write_text(tmp_path / "out" / "labels" / "a.txt", "corrected")
    assert_cli_error(run_cli(*command), "a.txt", "--overwrite")
    assert_cli_error(run_cli("detect", "images", "--crop", "crops", "--copy-other-files"), "requires blur")


def test_files_that_contain_images_are_not_copied(tmp_path):
    directory = tmp_path / "in"
    jpeg = save_test_image(directory / "a.jpg", PIXELS).read_bytes()
    for name, image_format in {"a.jpg.bak": "JPEG", "no-suffix": "PNG", "a.NEF": "TIFF", "a.tga": "TGA"}.items():
        save_test_image(directory / name, PIXELS, format=image_format)
    write_video(directory / "a.mp4", [PIXELS]).rename(directory / "a.lrv")
    write_text(
        directory / "labelme.json", json.dumps({"pad": " " * 20_000, "imageData": base64.b64encode(jpeg).decode()})
    )
    (directory / "Thumbs.db").write_bytes(bytes(20_000) + jpeg)
    with zipfile.ZipFile(directory / "originals.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jpg", jpeg)
    result = run_cli("detect", directory, "--blur", tmp_path / "out", "--copy-other-files")
    assert list_files(tmp_path / "out") == ["a.jpg"]
    assert result.exit_code == 0 and "1 .nef" in result.stderr
