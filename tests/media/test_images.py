import io
import struct
import subprocess
import sys
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from support import (
    FACE,
    PORTRAIT,
    assert_boxes_match,
    assert_cli_error,
    list_files,
    run_cli,
    run_cli_boxes,
    save_test_image,
)

from unitbox import Detector, UnitBoxError, read_image
from unitbox.media.images import read_frame, read_image_size
from unitbox.media.resizing import resize
from unitbox.media.sources import open_media

WIDE = PORTRAIT[:300, :480]
FAST_ENCODING = {"quality": 95, "speed": 10, "method": 0, "enc_params": {"preset": "ultrafast"}}
INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def save_with_orientation(path, orientation, pixels=WIDE):
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = orientation
    (image.transpose(INVERSE_TRANSPOSES[orientation]) if orientation in INVERSE_TRANSPOSES else image).save(
        path, exif=exif.tobytes(), **FAST_ENCODING
    )
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(tmp_path, orientation, suffix):
    path = tmp_path / f"x{suffix}"
    if suffix == ".tiff":
        stored = Image.fromarray(WIDE)
        (stored.transpose(INVERSE_TRANSPOSES[orientation]) if orientation > 1 else stored).save(
            path, tiffinfo={0x0112: orientation}
        )
    else:
        save_with_orientation(path, orientation)
    assert read_image_size(path) == (480, 300)
    with Image.open(path) as opened:
        for source in (path, str(path), path.read_bytes(), opened, opened):
            assert np.abs(read_image(source).astype(int) - WIDE).mean() < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_detect_returns_upright_boxes_and_drawings(tmp_path, detector, orientation):
    path = save_with_orientation(tmp_path / "x.jpg", orientation)
    assert_boxes_match(detector(path).xyxy, detector(WIDE).xyxy, 0.9)
    assert_boxes_match(run_cli_boxes(path, "--draw", tmp_path / "out"), detector(WIDE).xyxy, 0.9)
    assert np.abs(read_image(tmp_path / "out" / "x.jpg").astype(int) - WIDE).mean() < 6


def test_reduced_jpeg_decoding_keeps_upright_coordinates(tmp_path):
    path = save_with_orientation(tmp_path / "x.jpg", 6, cv2.resize(WIDE, (2403, 1501)))
    assert_boxes_match(run_cli_boxes(path, "--max-size", 400), FACE * 5, 0.7)


@pytest.mark.parametrize(("requested_width", "expected_width"), [(512, 500), (540, 1000), (250, 250), (1100, 2000)])
def test_reduced_jpeg_decoding_is_at_most_slightly_below_requested_size(tmp_path, requested_width, expected_width):
    frame = read_frame(
        save_test_image(tmp_path / "x.jpg", cv2.resize(WIDE, (2000, 1200))), scale=lambda *_: requested_width / 2000
    )
    assert (frame.width, frame.pixels.shape[1]) == (2000, expected_width)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("grey.jpg", "L", {}),
        ("grey-alpha.png", "LA", {}),
        ("palette.png", "P", {"transparency": bytes(range(200, 256))}),
        ("palette.gif", "P", {}),
        ("alpha.png", "RGBA", {}),
        ("cmyk.jpg", "CMYK", {}),
        ("cmyk.tif", "CMYK", {}),
        ("x.webp", "RGB", {}),
        ("x.bmp", "RGB", {}),
        ("progressive.jpg", "RGB", {"progressive": True}),
        ("really-png.jpg", "RGB", {"format": "PNG"}),
        ("LOUD.JPEG", "RGB", {}),
        ("사진 é ü.png", "RGB", {}),
    ],
)
def test_detect_gives_same_boxes_for_every_format_and_mode(tmp_path, detector, name, mode, options):
    Image.fromarray(PORTRAIT).convert(mode).save(tmp_path / name, **options)
    plain = np.dstack([cv2.cvtColor(PORTRAIT, cv2.COLOR_RGB2GRAY)] * 3) if mode.startswith("L") else PORTRAIT
    expected = detector(plain).xyxy
    assert_boxes_match(detector(tmp_path / name).xyxy, expected, 0.85)
    assert_boxes_match(run_cli_boxes(tmp_path, "--draw", tmp_path / "출력 é"), expected, 0.85)
    assert len(list_files(tmp_path / "출력 é")) == 1


def test_detect_gives_similar_boxes_for_greyscale(detector):
    assert_boxes_match(detector(cv2.cvtColor(PORTRAIT, cv2.COLOR_RGB2GRAY)).xyxy, detector(PORTRAIT).xyxy, 0.75)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(("pixels", "factor"), [(PORTRAIT, 257), (PORTRAIT[..., 1], 257), (PORTRAIT[..., 1], 16)])
def test_read_image_scales_sixteen_bit_samples(tmp_path, suffix, pixels, factor):
    cv2.imwrite(str(tmp_path / f"x{suffix}"), np.atleast_3d(pixels)[..., ::-1].astype(np.uint16) * factor)
    assert np.abs(read_image(tmp_path / f"x{suffix}").astype(int) - np.atleast_3d(pixels)).max() <= 1
    assert_boxes_match(run_cli_boxes(tmp_path), FACE)


def test_heic_is_read_or_names_the_missing_extra(tmp_path, monkeypatch):
    import pillow_heif

    pillow_heif.register_heif_opener()
    path = save_with_orientation(tmp_path / "phone.heic", 6)
    assert_boxes_match(run_cli_boxes(path), FACE)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert_cli_error(run_cli("detect", path), "phone.heic", "HEIC", ".[heic]")


def create_png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)


def test_pixel_limit_is_checked_before_decoding(tmp_path, detector):
    (tmp_path / "phone.png").write_bytes(create_png_header(16320, 12240))
    (tmp_path / "vast.png").write_bytes(create_png_header(30000, 20000))
    pillow_limit = Image.MAX_IMAGE_PIXELS
    assert read_image_size(tmp_path / "phone.png") == (16320, 12240)
    tracemalloc.start()
    with pytest.raises(UnitBoxError, match="30000x20000 is over the limit of 300 megapixels"):
        detector(tmp_path / "vast.png")
    assert tracemalloc.get_traced_memory()[1] < 10**7
    tracemalloc.stop()
    assert_cli_error(run_cli("detect", tmp_path / "vast.png"), "vast.png", "limit")
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "JPEG2000", "PPM"])
def test_read_image_rejects_truncated_file(format_name):
    file = io.BytesIO()
    Image.fromarray(WIDE).save(file, format_name)
    for fraction in np.random.default_rng(0).uniform(0, 0.95, 6):
        with pytest.raises(UnitBoxError):
            read_image(file.getvalue()[: int(fraction * file.tell())])


@pytest.mark.parametrize(
    ("array", "bgr"),
    [
        (PORTRAIT[..., 1], False),
        (PORTRAIT[..., 1:2], False),
        (np.dstack([PORTRAIT, PORTRAIT[..., 0]]), False),
        (np.dstack([PORTRAIT[..., ::-1], PORTRAIT[..., 0]]), True),
        (PORTRAIT[..., ::-1], True),
        (PORTRAIT[::-1].copy()[::-1], False),
        (np.asfortranarray(PORTRAIT), False),
        (PORTRAIT.astype(np.uint16) * 257, False),
    ],
)
def test_detect_accepts_every_array_layout(detector, array, bgr):
    before = array.copy()
    assert_boxes_match(detector(array, bgr=bgr).xyxy, detector(PORTRAIT).xyxy, 0.85)
    assert np.array_equal(array, before)


def test_bgr_gives_exactly_the_result_of_rgb(detector):
    assert detector(PORTRAIT[..., ::-1], bgr=True) == detector(PORTRAIT)


@pytest.mark.parametrize(
    ("array", "expected_text"),
    [
        (PORTRAIT / 255, "float64"),
        (PORTRAIT.transpose(2, 0, 1), "channels"),
        (PORTRAIT[None], "shape"),
        (PORTRAIT[:0], "no pixels"),
    ],
)
def test_detect_rejects_ambiguous_arrays(detector, array, expected_text):
    with pytest.raises(UnitBoxError, match=expected_text):
        detector(array)


def test_detect_does_not_modify_pil_image(tmp_path):
    with Image.open(save_test_image(tmp_path / "x.jpg", cv2.resize(PORTRAIT, (1200, 1200)))) as image:
        Detector(max_size=200)(image)
        assert image.size == (1200, 1200)


def test_resizing_does_not_alias():
    stripes = np.zeros((1200, 1200, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(resize(stripes, 130, 130).astype(int) - 128).max() <= 2


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_read_image_ignores_damaged_exif(tmp_path, suffix):
    assert (
        read_image(save_test_image(tmp_path / f"x{suffix}", WIDE, exif=b"Exif\0\0rubbish, not TIFF")).shape
        == WIDE.shape
    )


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("factor", [4, 16])
def test_read_image_scales_ten_or_twelve_bits_in_a_sixteen_bit_file(tmp_path, suffix, factor):
    cv2.imwrite(str(tmp_path / f"x{suffix}"), PORTRAIT[..., ::-1].astype(np.uint16) * factor)
    assert np.abs(read_image(tmp_path / f"x{suffix}").astype(int) - PORTRAIT).max() <= 1


def test_sixteen_bit_tiff_orientation_is_applied_once(tmp_path):
    stored = np.rot90(WIDE).astype("<u2") * 4
    tags = {256: 300, 257: 480, 258: 16, 259: 1, 262: 2, 273: 8, 274: 6, 277: 3, 278: 480, 279: stored.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 8 + stored.nbytes)
    (tmp_path / "x.tif").write_bytes(header + stored.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert np.abs(read_image(tmp_path / "x.tif").astype(int) - WIDE).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "factor", "outlier"),
    [(np.uint16, 4, 65535), (np.float32, 1 / 255, 1.02), (np.float32, 1 / 255, np.nan), (np.float32, 3 / 255, 1e9)],
)
def test_white_level_ignores_one_outlier(tmp_path, dtype, factor, outlier):
    values = PORTRAIT[..., 1].astype(dtype) * factor
    values[400, 7] = outlier
    assert (
        np.abs(read_image(save_test_image(tmp_path / "x.tif", values))[..., 0].astype(int) - PORTRAIT[..., 1]).mean()
        < 1
    )


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("size", [(480, 300), (2400, 1500)])
def test_jpeg_may_lack_only_its_end_marker(tmp_path, progressive, size):
    content = save_test_image(tmp_path / "x.jpg", cv2.resize(WIDE, size), progressive=progressive).read_bytes()
    for scale in (None, lambda *_: 0.25):
        for missing_count in (1, 2):
            assert np.array_equal(
                read_frame(content[:-missing_count], scale=scale).pixels, read_frame(content, scale=scale).pixels
            )
        with pytest.raises(UnitBoxError, match="truncated"):
            read_frame(content[: len(content) // 9], scale=scale)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_read_image_ignores_xmp_orientation(tmp_path, suffix):
    xmp, text = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>', PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp.decode())
    path = save_test_image(
        tmp_path / f"x{suffix}", WIDE, xmp=xmp, pnginfo=text, tiffinfo={700: xmp}, compression="jpeg"
    )
    assert b"tiff:Orientation" in path.read_bytes()
    assert read_image_size(path) == (480, 300) and np.abs(read_image(path).astype(int) - WIDE).mean() < 5


@pytest.mark.parametrize("is_compressed", [False, True])
def test_png_with_megabytes_of_metadata_is_read(tmp_path, is_compressed):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=is_compressed)
    profile = bytes(2_000_000)
    frame = read_frame(save_test_image(tmp_path / "x.png", WIDE, pnginfo=text, icc_profile=profile))
    assert np.array_equal(frame.pixels, WIDE) and frame.colour_profile == profile


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("scale", [1, 0.5, 0.25, 0.125])
def test_jpeg_with_trailing_data_gives_the_same_pixels(mode, scale):
    Image.fromarray(PORTRAIT[:301, :483]).convert(mode).save(file := io.BytesIO(), "JPEG")
    frames = [read_frame(file.getvalue() + trailer, scale=lambda *_: scale) for trailer in (b"", b"trailer")]
    assert np.array_equal(frames[0].pixels, frames[1].pixels)


def test_read_image_accepts_binary_file_objects(tmp_path):
    path = save_test_image(tmp_path / "x.png", WIDE)
    archive = io.BytesIO(b"header" + path.read_bytes())
    archive.seek(6)
    with path.open("rb") as file:
        for source in (file, archive):
            assert np.array_equal(read_image(source), WIDE) and not source.closed


def test_read_image_accepts_a_buffer_that_was_just_written():
    Image.fromarray(WIDE).save(file := io.BytesIO(), "PNG")
    assert np.array_equal(read_image(file), WIDE) and np.array_equal(read_image(file), WIDE)


def test_read_image_accepts_tensors():
    import torch

    tensor = torch.from_numpy(WIDE.copy()).permute(2, 0, 1)
    for source in (tensor, tensor.contiguous(), (tensor / 255).requires_grad_(), (tensor / 255).half()):
        assert np.array_equal(read_image(source), WIDE)
    assert np.array_equal(read_image(tensor.flip(0), bgr=True), WIDE)
    assert np.array_equal(read_image(tensor[:1]), WIDE[..., [0, 0, 0]])
    invalid = {"shape": tensor[None], "0, 1": tensor.float(), "from -": tensor / 64 - 2, "int64": tensor.long()}
    for expected_text, source in invalid.items():
        with pytest.raises(UnitBoxError, match=expected_text):
            read_image(source)


@pytest.mark.parametrize("source", [None, 3, [[0]], {}, io.StringIO("x")])
def test_read_image_rejects_unknown_types(source):
    with pytest.raises(TypeError, match=type(source).__name__):
        read_image(source)


def test_reading_a_jpeg_imports_no_other_decoder(tmp_path):
    script = "import sys, unitbox; unitbox.read_image(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, save_test_image(tmp_path / "x.jpg")], text=True)
    assert not {"torch", "tifffile", "pillow_heif", "PIL.PngImagePlugin", "PIL.TiffImagePlugin"} & set(modules.split())


@pytest.mark.parametrize("format_name", ["JPEG", "WEBP", "TIFF", "BMP", "GIF", "JPEG2000", "AVIF", "PPM"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupted_header_gives_pixels_or_a_unitbox_error(tmp_path, format_name):
    Image.fromarray(WIDE[:40, :40]).save(file := io.BytesIO(), format_name)
    generator, error_count = np.random.default_rng(0), 0
    for _ in range(25):
        content = np.frombuffer(file.getvalue(), np.uint8).copy()
        content[generator.integers(0, 150)] ^= np.uint8(1 << generator.integers(8))
        (tmp_path / "x.jpg").write_bytes(content.tobytes())
        try:
            with open_media(tmp_path / "x.jpg") as reader, reader.copy(tmp_path / "copy", ".jpg") as add:
                for frame in reader.frames():
                    add(frame, frame.pixels)
        except UnitBoxError:
            error_count += 1
        else:
            assert np.array_equal(read_image(tmp_path / "copy"), read_image(tmp_path / "x.jpg"))
    assert error_count < 25
