"""A copy keeps the source's samples outside the mask and its display tags, and loses everything else."""

import struct
import subprocess
import sys
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, ImageSequence, JpegImagePlugin, PngImagePlugin
from support import FACE, PORTRAIT, measure_sharpness, read_frames, run_cli

from unitbox import Faces, read_image
from unitbox.media.formats.isobmff import read_boxes
from unitbox.media.frames import EncodingOptions
from unitbox.media.hdr import convert_pq_to_srgb, convert_srgb_to_pq
from unitbox.media.sources import open_media
from unitbox.outputs import draw
from unitbox.outputs.anonymisation import mask_faces

pillow_heif.register_heif_opener()
RGB = PORTRAIT[:241, 90:411].copy()
GREY = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)
BOX = FACE - (90, 0, 90, 0)
FACES = Faces(np.float32([BOX]), np.ones(1), 321, 241)
MASK = mask_faces(RGB, FACES, "blur")[1]
INSIDE_BOX = np.s_[62:178, 88:182]
LOW_BITS = GREY.astype(np.uint16) // 16  # The face again, where an 8-bit view does not show it.
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SECRET = b"SECRET"


def write_copy(source, faces=None, **options):
    with open_media(source) as reader:
        path = source.with_name(f"copy-{source.name}{reader.added_suffix()}")
        with reader.copy(path, path.suffix.lower(), EncodingOptions(**options)) as add:
            for frame in reader.frames():
                add(frame, *(mask_faces(frame.pixels, faces, "blur") if faces else [frame.pixels]))
    return path


def save_image(path, pixels=RGB, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, enc_params={"preset": "ultrafast"}, **options)
    return path


def create_exif(orientation=1):
    exif = Image.Exif()
    exif[0x010E], exif[0x0112] = SECRET.decode(), orientation
    return exif.tobytes()


def read_with_pillow(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image)).astype(int)


def read_with_opencv(path):
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def assert_face_hidden(path):
    for frame in read_frames(path):
        assert measure_sharpness(frame.pixels, BOX) < 5


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *((".png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *((".tif", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "F")),
        *((".bmp", mode) for mode in ("1", "L", "P", "RGB")),
        *((".jp2", mode) for mode in ("L", "LA", "RGB", "RGBA", "CMYK")),
        *((".pnm", mode) for mode in ("1", "L", "RGB")),
        *[(".gif", "P"), (".gif", "L"), (".webp", "RGB"), (".j2k", "RGB")],
    ],
)
def test_lossless_copy_keeps_mode_and_unmasked_samples(tmp_path, suffix, mode):
    source = save_image(tmp_path / f"x{suffix}", mode=mode, lossless=True, dpi=(300, 150))
    expected = read_with_pillow(source)
    assert np.array_equal(read_with_pillow(write_copy(source)), expected)
    copy = write_copy(source, FACES)
    assert np.array_equal(read_with_pillow(copy)[~MASK], expected[~MASK])
    assert np.abs(np.diff(read_image(copy)[INSIDE_BOX].astype(int), axis=1)).mean() < 3
    with Image.open(source) as before, Image.open(copy) as after:
        assert (after.format, after.mode, after.info.get("dpi")) == (before.format, before.mode, before.info.get("dpi"))
        assert after.getpalette() == before.getpalette()


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm", ".jp2"])
@pytest.mark.parametrize("factor", [16, 256])
@pytest.mark.parametrize("pixels", [GREY[..., None], RGB], ids=["grey", "rgb"])
def test_sixteen_bit_copy_keeps_unmasked_samples_and_no_masked_low_bits(tmp_path, suffix, factor, pixels):
    pixels = pixels.copy()
    pixels[MASK] = 100  # So that painting changes no 8-bit value.
    samples = (pixels * np.uint16(factor) + LOW_BITS[..., None] // 2).squeeze()
    cv2.imwrite(
        str(source := tmp_path / f"x{suffix}"),
        samples,
        [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (suffix == ".jp2"),
    )
    assert np.array_equal(read_with_opencv(write_copy(source)), samples)
    painted = read_with_opencv(write_copy(source, FACES))
    assert painted.dtype == np.uint16 and np.array_equal(painted[~MASK], samples[~MASK])
    assert (
        abs(np.corrcoef(np.atleast_3d(painted)[INSIDE_BOX][..., 0].ravel(), LOW_BITS[INSIDE_BOX].ravel() + 0.0)[0, 1])
        < 0.7
    )
    assert abs(painted[INSIDE_BOX].mean() / factor - 100) < 25


def test_png_with_sixteen_bit_grey_and_alpha_keeps_its_colour_type(tmp_path):
    samples = np.dstack([GREY * np.uint16(256) + LOW_BITS, np.full(GREY.shape, 40000, np.uint16)])
    with (source := tmp_path / "x.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 321, 241, 16, 4, 0, 0, 0))
        rows = b"".join(b"\0" + row.tobytes() for row in samples.astype(">u2"))
        PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(rows))
        PngImagePlugin.putchunk(file, b"IEND")
    copy = write_copy(source, FACES)
    assert copy.read_bytes()[24:26] == bytes([16, 4])
    assert np.array_equal(read_with_opencv(copy)[~MASK][:, 2:], samples[~MASK])
    assert_face_hidden(copy)


def test_pgm_keeps_its_maximum_value(tmp_path):
    samples = GREY * np.uint16(4)
    (source := tmp_path / "x.pgm").write_bytes(b"P5\n# SECRET\n321 241\n1023\n" + samples.astype(">u2").tobytes())
    assert write_copy(source).read_bytes() == source.read_bytes().replace(b"# SECRET\n", b"")
    assert np.abs(read_image(source)[..., 0].astype(int) - GREY).max() <= 1


def test_jpeg2000_keeps_a_precision_of_twelve_bits(tmp_path):

    samples = RGB * np.uint16(16)
    (source := tmp_path / "x.jp2").write_bytes(imagecodecs.jpeg2k_encode(samples, bitspersample=12, reversible=True))
    assert np.abs(read_image(source).astype(int) - RGB).max() <= 1
    copy = write_copy(source, FACES)
    assert read_boxes(copy.read_bytes())[b"jp2c"][42] == 11
    assert np.array_equal(imagecodecs.jpeg2k_decode(copy.read_bytes())[~MASK], samples[~MASK])
    assert_face_hidden(copy)


def test_bmp_keeps_its_alpha_channel(tmp_path):
    samples = np.dstack([RGB, np.full(GREY.shape, 200, np.uint8)])
    cv2.imwrite(str(source := tmp_path / "x.bmp"), samples)
    assert np.array_equal(read_with_opencv(write_copy(source, FACES))[~MASK], samples[~MASK])


@pytest.mark.parametrize(
    ("suffix", "orientation"),
    [
        *((suffix, orientation) for suffix in (".jpg", ".png", ".webp", ".tif") for orientation in (1, 6, 7)),
        *[(".avif", 7), (".heic", 6), (".gif", 1), (".jp2", 1)],
    ],
)
def test_copy_drops_metadata_and_keeps_profile_and_upright_view(tmp_path, suffix, orientation):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", SECRET.decode())
    has_profile = suffix not in (".gif", ".jp2")
    stored = {1: RGB, 6: np.rot90(RGB), 7: RGB[::-1, ::-1].swapaxes(0, 1)}[orientation]
    options = {"exif": create_exif(orientation), "xmp": SECRET, "comment": SECRET, "pnginfo": text, "speed": 10}
    source = save_image(tmp_path / f"x{suffix}", stored, icc_profile=PROFILE, **options)
    assert SECRET in source.read_bytes()
    source.write_bytes(source.read_bytes() + struct.pack(">I4s", 8 + len(SECRET), b"free") + SECRET)
    expected = read_image(source)
    assert np.abs(expected.astype(int) - RGB).mean() < 12
    for faces in (None, FACES):
        copy = write_copy(source, faces)
        assert copy.suffix == suffix and SECRET not in copy.read_bytes()
        with Image.open(copy) as image:
            assert image.info.get("icc_profile") == (PROFILE if has_profile else None)
            error = np.abs(np.asarray(ImageOps.exif_transpose(image).convert("RGB")).astype(int) - expected)
        assert error[~MASK].mean() < 4 if faces else not error.any()
    assert np.abs(np.diff(read_image(copy)[INSIDE_BOX].astype(int), axis=1)).mean() < 3


@pytest.mark.parametrize("progressive", [False, True])
def test_unchanged_jpeg_keeps_its_scans_and_loses_embedded_images(tmp_path, progressive):
    clean = save_image(tmp_path / "clean.jpg", progressive=progressive, restart_marker_rows=1).read_bytes()
    thumbnail = save_image(tmp_path / "thumbnail.jpg", RGB[::8, ::8]).read_bytes()
    payloads = {0xE0: b"JFXX\0\x10" + thumbnail, 0xE2: b"MPF\0", 0xED: b"Photoshop 3.0\0" + SECRET, 0xFE: SECRET}
    segments = b"".join(struct.pack(">BBH", 255, marker, len(data) + 2) + data for marker, data in payloads.items())
    (source := tmp_path / "x.jpg").write_bytes(clean[:20] + segments + clean[20:-2] + segments + clean[-2:] + thumbnail)
    assert write_copy(source).read_bytes() == clean


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"quality": 60, "dpi": (300, 300)}),
        ("RGB", {"quality": 92, "subsampling": 0, "optimize": True}),
        ("RGB", {"quality": 85, "subsampling": 1, "progressive": True}),
        ("RGB", {"quality": 85, "keep_rgb": True}),
        ("L", {"quality": 70}),
        ("CMYK", {"quality": 80}),
    ],
)
def test_painted_jpeg_keeps_tables_subsampling_and_size(tmp_path, mode, options):
    source = save_image(tmp_path / "x.jpg", mode=mode, **options)
    copy = write_copy(source, FACES)
    with Image.open(source) as before, Image.open(copy) as after:
        assert (after.mode, after.quantization, after.layer) == (mode, before.quantization, before.layer)
        assert after.info == before.info
    assert copy.stat().st_size <= source.stat().st_size
    error = np.abs(read_with_pillow(copy) - read_with_pillow(source))[:, 240:]
    assert error.mean() < (0.05 if JpegImagePlugin.get_sampling(before) == 2 else 0.3)
    assert_face_hidden(copy)


def test_jpeg_keeps_exif_density_and_adobe_rgb_tag(tmp_path):
    exif = Image.Exif()
    exif.update({0x010E: "SECRET", 282: 240, 283: 240, 296: 2, 0x8769: {0xA001: 0xFFFF, 0xA005: {1: "R03"}}})
    with Image.open(copy := write_copy(save_image(tmp_path / "x.jpg", exif=exif))) as image:
        assert image.info["dpi"] == (240, 240) and image.getexif().get_ifd(0xA005) == {1: "R03"}
    assert SECRET not in copy.read_bytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_jpeg_with_corrupted_exif_is_copied(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 3, 282: 240, 283: 240, 296: 2, 0x8769: {0xA001: 0xFFFF, 0xA005: {1: "R03"}}})
    generator = np.random.default_rng(0)
    for _ in range(100):
        corrupted = np.frombuffer(exif.tobytes(), np.uint8).copy()
        corrupted[generator.integers(6, len(corrupted), 2)] = generator.choice([0, 1, 2, 5, 7, 11, 12, 255], 2)
        source = save_image(tmp_path / "x.jpg", RGB[:16, :24], exif=corrupted.tobytes())
        assert np.array_equal(read_image(write_copy(source)), read_image(source))


def test_incompressible_jpeg_is_copied(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, RGB.shape, np.uint8)
    assert_face_hidden(write_copy(save_image(tmp_path / "x.jpg", noise, quality=100, subsampling=0), FACES))


@pytest.mark.parametrize(("suffix", "quality"), [(".webp", 50), (".webp", 90), (".avif", 85), (".heic", 50)])
def test_lossy_copy_has_about_the_size_of_its_source(tmp_path, suffix, quality):
    source = save_image(tmp_path / f"x{suffix}", quality=quality, speed=8)
    tiny_face = Faces(np.float32([[290, 20, 298, 28]]), np.ones(1), 321, 241)
    assert 0.85 < write_copy(source, tiny_face).stat().st_size / source.stat().st_size < 1.2


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".png"])
def test_quality_option_applies_to_lossy_formats_only(tmp_path, suffix):
    source = save_image(tmp_path / f"x{suffix}", quality=95)
    ratio = write_copy(source, quality=20).stat().st_size / source.stat().st_size
    assert ratio == 1 if suffix == ".png" else ratio < 0.5


def test_unchanged_heif_keeps_its_tiles_and_loses_its_thumbnail(tmp_path):
    source = save_image(tmp_path / "x.heic", RGB[:240, :320], tile_size=128, thumbnails=[64], exif=create_exif())
    assert pillow_heif.open_heif(source).info["thumbnails"]
    copy = pillow_heif.open_heif(write_copy(source))
    assert not copy.info["thumbnails"] and not copy.info["exif"] and copy.info["tiling"]
    assert np.array_equal(copy, pillow_heif.open_heif(source))


def test_every_image_of_a_heif_is_copied(tmp_path):
    source = save_image(tmp_path / "x.heic", save_all=True, append_images=[Image.fromarray(~RGB)], exif=create_exif())
    copies = read_frames(write_copy(source))
    assert np.array_equal([frame.pixels for frame in copies], [frame.pixels for frame in read_frames(source)])
    copy = write_copy(source, FACES)
    assert len(read_frames(copy)) == 2
    assert_face_hidden(copy)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_unchanged_heif_and_avif_keep_their_alpha_plane(tmp_path, suffix):
    source = save_image(tmp_path / f"x{suffix}", np.dstack([RGB, GREY // 2 + 100]), exif=create_exif())
    assert np.array_equal(read_with_pillow(write_copy(source)), read_with_pillow(source))


def test_tone_mapping_shows_reference_white_as_nearly_white_and_is_invertible():
    assert convert_pq_to_srgb(np.full((1, 1, 3), 0.58, np.float32), 9) == pytest.approx(0.94, abs=0.01)
    srgb = RGB.clip(0, 250) / np.float32(255)
    assert np.abs(convert_pq_to_srgb(convert_srgb_to_pq(srgb, 9), 9) - srgb).max() < 1 / 255


def test_hdr_heif_is_read_tone_mapped_and_copied_as_hdr(tmp_path):
    samples = (convert_srgb_to_pq(RGB / np.float32(255), 9) * 65535).astype(np.uint16)
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9, "full_range_flag": 1}
    pillow_heif.encode("RGB;16", (321, 241), samples.tobytes(), source := tmp_path / "x.hif", quality=80, **tags)
    assert np.abs(read_image(source).astype(int) - RGB).mean() < 5
    copy = pillow_heif.open_heif(path := write_copy(source, FACES), convert_hdr_to_8bit=False)
    assert copy.info["bit_depth"] == 10 and copy.info["nclx_profile"].items() >= tags.items()
    assert np.abs(read_image(path).astype(int) - mask_faces(RGB, FACES, "blur")[0]).mean() < 5


def test_ten_bit_avif_keeps_depth_and_transfer_function(tmp_path):
    samples = (convert_srgb_to_pq(RGB / np.float32(255), 9) * 1023).astype(np.uint16)[..., ::-1]
    content = cv2.imencode(".avif", samples, [cv2.IMWRITE_AVIF_DEPTH, 10])[1].tobytes()
    start = content.index(b"colrnclx") + 8
    (source := tmp_path / "x.avif").write_bytes(content[:start] + b"\0\x09\0\x10" + content[start + 4 :])
    copy = write_copy(source, FACES)
    assert b"colrnclx\0\x09\0\x10" in copy.read_bytes() and read_with_opencv(copy).dtype == np.uint16
    assert np.abs(read_image(copy).astype(int) - mask_faces(RGB, FACES, "blur")[0]).mean() < 5


def test_png_keeps_its_colour_chunks(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 55555))
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    content = write_copy(save_image(tmp_path / "x.png", pnginfo=chunks), FACES).read_bytes()
    assert b"gAMA" + struct.pack(">I", 55555) in content and b"cICP\x0c\x0d" in content


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".jp2"])
@pytest.mark.parametrize("colour", [RGB, np.zeros_like(RGB)], ids=["also in the colours", "only in alpha"])
def test_face_in_the_alpha_channel_is_erased(tmp_path, suffix, colour):
    alpha = (~GREY).clip(1)
    source = save_image(tmp_path / f"x{suffix}", np.dstack([colour, alpha]), lossless=True)
    assert run_cli("detect", source, "--blur", tmp_path / "out").exit_code == 0
    copy = read_with_pillow(tmp_path / "out" / source.name)
    assert np.ptp(copy[INSIDE_BOX][..., 3]) == 0 and np.array_equal(copy[:, 280:, 3], alpha[:, 280:])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".jp2"])
def test_image_under_full_transparency_is_erased(tmp_path, suffix):
    source = save_image(tmp_path / f"x{suffix}", np.dstack([RGB, ~MASK * np.uint8(255)]), exact=True)
    copy = read_with_pillow(write_copy(source))
    assert not copy[MASK].any() and np.array_equal(copy[~MASK], read_with_pillow(source)[~MASK])


def test_image_in_transparent_palette_entries_is_erased(tmp_path):
    image = Image.fromarray(np.where(MASK, GREY // 2, GREY // 2 + 128).astype(np.uint8))
    image.putpalette(np.arange(256, dtype=np.uint8).repeat(3).tobytes())
    image.save(source := tmp_path / "x.png", transparency=bytes(128))
    assert np.ptp(read_with_pillow(write_copy(source))[MASK]) == 0


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_animation_keeps_timing_and_unmasked_pixels(tmp_path, suffix, has_alpha):
    def read_animation(path):
        with Image.open(path) as image:
            frames = [
                (np.asarray(frame.convert("RGBA")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)
            ]
            pixels = np.array([pixels * (pixels[..., 3:] > 0) for pixels, _ in frames])
            return pixels, [duration for _, duration in frames], image.info["loop"]

    images = [
        Image.fromarray(np.roll(RGB, shift, axis=1)).convert("RGBA" if has_alpha else "RGB") for shift in range(3)
    ]
    for index, image in enumerate(images if has_alpha else []):
        image.paste((0, 0, 0, 0), (280, 20 * index, 320, 20 * index + 20))
    options = {
        "duration": [100, 300, 200],
        "loop": 3,
        "lossless": True,
        "disposal": 2 * (suffix == ".gif"),
        "comment": SECRET,
    }
    images[0].save(source := tmp_path / f"x{suffix}", save_all=True, append_images=images[1:], **options)
    expected, *expected_timing = read_animation(source)
    for faces, is_compared in ((None, np.ones_like(MASK)), (FACES, ~MASK)):
        pixels, *timing = read_animation(copy := write_copy(source, faces))
        assert timing == expected_timing and np.array_equal(pixels[:, is_compared], expected[:, is_compared])
        assert SECRET not in copy.read_bytes()
    assert np.abs(np.diff(pixels[:, *INSIDE_BOX].astype(int), axis=2)).mean() < 2


@pytest.mark.parametrize("name", ["L.jpg", "L.png", "P.png", "P.gif", "P.tif", "1.tif", "LA.png", "L.pgm", "L.jp2"])
def test_drawing_on_grey_or_palette_image_keeps_the_colour_of_boxes(tmp_path, name):
    source = save_image(tmp_path / name, GREY, name.split(".")[0], quality=95)
    with open_media(source) as reader, reader.copy(copy := tmp_path / f"copy-{name}", source.suffix) as add:
        (frame,) = reader.frames()
        add(frame, expected := draw(frame.pixels, FACES))
    assert np.abs(read_image(copy).astype(int) - expected)[178, 100:170].mean() < 15


def test_copy_keeps_the_format_of_a_misnamed_file(tmp_path):
    for name, expected_suffix in (("x.jpg", ".jpg"), ("x", ".png")):
        copy = write_copy(save_image(tmp_path / name, format="PNG"))
        assert copy.suffix == expected_suffix and np.array_equal(read_image(copy), RGB)


def test_copy_converts_to_the_format_of_another_suffix(tmp_path):
    tifffile.imwrite(source := tmp_path / "x.tif", RGB * np.uint16(257), description=SECRET)
    with open_media(source) as reader, reader.copy(tmp_path / "copy", ".png") as add:
        (frame,) = reader.frames()
        add(frame, frame.pixels)
    assert Image.open(tmp_path / "copy").format == "PNG" and np.array_equal(read_image(tmp_path / "copy"), RGB)


SHORT_WRITE_SCRIPT = """
import resource, signal, sys
from pathlib import Path
from unitbox import UnitBoxError, read_image
from unitbox.media.files import write_atomically
from unitbox.media.sources import open_media
from unitbox.outputs import save_image

def write_copy(path, source):
    with open_media(source) as reader, write_atomically(path) as temporary, reader.copy(temporary, path.suffix) as add:
        for frame in reader.frames():
            add(frame, ~frame.pixels)

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
directory = Path(sys.argv[1])
for source in list(directory.iterdir()):
    writers = [write_copy]
    if source.suffix != ".gif":
        writers.append(lambda path, source: save_image(path, read_image(source)))
    for write in writers:
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        write(path := directory / "out" / source.name, source)
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size - 10, -1))
        path.unlink()
        try:
            write(path, source)
        except UnitBoxError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX resource limits")
def test_short_last_write_is_an_error_and_leaves_no_file(tmp_path):
    for suffix in (".jpg", ".bmp", ".gif", ".png", ".tif", ".webp"):
        save_image(tmp_path / f"x{suffix}")
    result = subprocess.run([sys.executable, "-c", SHORT_WRITE_SCRIPT, tmp_path], capture_output=True, text=True)
    assert (result.stderr, result.stdout.count("File too large")) == ("", 11)
    assert not list((tmp_path / "out").iterdir())
