"""Every TIFF layout reads as the same pixels at 8 bits, and its copy keeps the layout."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import FACE, PORTRAIT, assert_cli_error, measure_sharpness, read_frames, run_cli, run_cli_process

from unitbox import UnitBoxError, read_image

RGB = PORTRAIT[:240, :384]
GREY = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)[..., None]
RGB16, GREY16 = RGB * np.uint16(257), GREY * np.uint16(257)
OPAQUE16 = np.full_like(GREY16, 65535)
INSIDE_FACE = np.s_[70:170, 185:265]
# The samples (height, width, channels), and the options of `tifffile.imwrite`.
LAYOUTS = {
    "rgb-8": (RGB, {"photometric": "rgb"}),
    "rgb-16": (RGB16, {"photometric": "rgb"}),
    "grey-16": (GREY16, {"photometric": "minisblack"}),
    "planar-8": (RGB, {"photometric": "rgb", "planarconfig": "separate"}),
    "planar-16": (RGB16, {"photometric": "rgb", "planarconfig": "separate"}),
    "tiled-big-endian": (RGB16, {"photometric": "rgb", "tile": (64, 64), "byteorder": ">"}),
    "white-is-zero-8": (~GREY, {"photometric": "miniswhite"}),
    "white-is-zero-16": (~GREY16, {"photometric": "miniswhite"}),
    "zero-channel": (np.dstack([RGB16, 0 * GREY16]), {"photometric": "rgb", "extrasamples": [0]}),
    "face-channels": (np.dstack([RGB16, GREY16, OPAQUE16]), {"photometric": "rgb", "extrasamples": [0, 2]}),
    "premultiplied": (np.dstack([RGB16, OPAQUE16]), {"photometric": "rgb", "extrasamples": [1]}),
    "grey-alpha-16": (np.dstack([GREY16, OPAQUE16]), {"photometric": "minisblack", "extrasamples": [2]}),
    "cmyk-16": (np.dstack([~RGB16, 0 * GREY16]), {"photometric": "separated"}),
    "float-16": (np.float16(RGB / 255), {"photometric": "rgb"}),
    "float-32": (np.float32(RGB / 255), {"photometric": "rgb"}),
    "float-64": (RGB / 255, {"photometric": "rgb"}),
    "signed-16": (GREY * np.int16(16), {"photometric": "minisblack"}),
}


def write_layout(path, name, is_rotated=False, **options):
    samples, layout_options = LAYOUTS[name]
    if is_rotated:
        samples = np.rot90(samples)
        options["extratags"] = [(274, "H", 1, 6, True)]
    stored = samples.transpose(2, 0, 1) if "planarconfig" in layout_options else samples.squeeze()
    tifffile.imwrite(path, stored, **layout_options, **options)
    return path


def get_expected_pixels(name):
    return RGB if LAYOUTS[name][1]["photometric"] in ("rgb", "separated") else GREY


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_reads_as_its_pixels_and_is_kept_in_the_copy(tmp_path, name):
    source = write_layout(tmp_path / "x.tif", name, compression="zlib", resolution=(300, 150), description="SECRET")
    assert np.abs(read_image(source).astype(int) - get_expected_pixels(name)).max() <= 1
    assert run_cli("detect", source, "--blur", tmp_path / "out").exit_code == 0
    copy = tmp_path / "out" / "x.tif"
    assert b"SECRET" not in copy.read_bytes()
    with tifffile.TiffFile(source) as before, tifffile.TiffFile(copy) as after:
        for attribute in ("shape", "dtype", "photometric", "planarconfig", "resolution"):
            assert getattr(after.pages[0], attribute) == getattr(before.pages[0], attribute)
        assert sorted(after.pages[0].extrasamples) == sorted(before.pages[0].extrasamples)
        samples = np.atleast_3d(after.asarray())
    samples = samples.transpose(1, 2, 0) if name.startswith("planar") else samples
    assert np.array_equal(samples[:, :100], LAYOUTS[name][0][:, :100])
    assert measure_sharpness(read_image(copy), FACE) < 5
    if name == "face-channels":
        assert not np.ptp(samples[INSIDE_FACE][..., 3:], axis=(0, 1)).any()


WITHOUT_IMAGECODECS_SCRIPT = """
import sys
sys.modules["imagecodecs"] = None
import numpy as np
from unitbox import UnitBoxError, read_image
for path in sys.argv[1:]:
    try:
        np.save(path, read_image(path))
    except UnitBoxError as error:
        print(error)
"""


def test_lzw_without_imagecodecs_is_read_correctly_or_names_the_extra(tmp_path):
    paths = {name: write_layout(tmp_path / f"{name}.tif", name, True, compression="lzw") for name in LAYOUTS}
    messages = subprocess.check_output([sys.executable, "-c", WITHOUT_IMAGECODECS_SCRIPT, *paths.values()], text=True)
    for name, path in paths.items():
        if str(path) in messages:
            assert name not in ("rgb-8", "rgb-16", "grey-16", "planar-8", "white-is-zero-8", "premultiplied")
        else:
            assert np.abs(np.load(f"{path}.npy").astype(int) - get_expected_pixels(name)).max() <= 1, name
    assert messages and all("LZW" in line and "[tiff]" in line for line in messages.splitlines())


@pytest.mark.parametrize(("mode", "compression"), [("1", "group4"), ("RGB", "jpeg"), ("YCbCr", "jpeg"), ("LAB", None)])
def test_copy_of_fax_jpeg_and_lab_pages_shows_the_same_pixels(tmp_path, mode, compression):
    Image.fromarray(PORTRAIT[300:]).convert(mode).save(source := tmp_path / "x.tif", compression=compression)
    assert run_cli("detect", source, "--blur", tmp_path / "out", "--threshold", 1).exit_code == 0
    expected = np.asarray(Image.open(source).convert("RGB"))
    assert np.array_equal(np.asarray(Image.open(tmp_path / "out" / "x.tif").convert("RGB")), expected)


def test_pages_are_copied_quietly_and_thumbnails_are_dropped(tmp_path):
    with tifffile.TiffWriter(source := tmp_path / "x.tif") as writer:
        writer.write(RGB, subifds=1)
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(GREY16[..., 0])
    result = run_cli_process("detect", source, "--blur", tmp_path / "out", "--json")
    assert (result.returncode, [json.loads(line)["frame"] for line in result.stdout.splitlines()]) == (0, [0, 1])
    assert "Traceback" not in result.stderr and "Exception" not in result.stderr
    with tifffile.TiffFile(copy := tmp_path / "out" / "x.tif") as tiff:
        assert [(page.dtype, page.subifds) for page in tiff.pages] == [(np.uint8, None), (np.uint16, None)]
    assert all(measure_sharpness(frame.pixels, FACE) < 5 for frame in read_frames(copy))


def test_file_that_lacks_its_later_pages_is_an_error(tmp_path):
    with tifffile.TiffWriter(source := tmp_path / "x.tif") as writer:
        writer.write(RGB)
        writer.write(RGB)
    with tifffile.TiffFile(source) as tiff:
        offset = tiff.pages[1].offset
    source.write_bytes(source.read_bytes()[:offset])
    assert_cli_error(run_cli("detect", source), "truncated")


def test_camera_raw_is_refused_by_name_and_by_content(tmp_path, detector):
    with tifffile.TiffWriter(path := tmp_path / "x.tif") as writer:
        writer.write(RGB, subfiletype=1, subifds=1)
        writer.write(GREY16[..., 0], photometric="cfa")
    for source in (path, path.read_bytes(), write_layout(tmp_path / "x.DNG", "rgb-8")):
        with pytest.raises(UnitBoxError, match="camera raw"):
            detector(source)
