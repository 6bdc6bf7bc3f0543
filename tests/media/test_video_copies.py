"""The fidelity of a video's copy: samples, tags, codecs, audio, subtitles and the encoding options."""

import io
import sys
from contextlib import ExitStack

import av
import cv2
import numpy as np
import pytest
from support import read_frames
from video_support import (
    MILLISECOND,
    PAN,
    PICTURE,
    copy_video,
    decode_audio,
    decode_video,
    encode_video,
    get_codec,
    get_planes,
    measure_audio_duration,
)

from unitbox import UnitBoxError
from unitbox.media.sources import open_media
from unitbox.media.video_codecs import CONTAINER_FORMATS
from unitbox.media.video_writing import open_preview

FRAMES = [pixels[:128, :256] for pixels in PAN[:3]]
SECOND = [pixels[:64, 100:164] for pixels in PAN[:25]]
COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
HLG = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": 18}


def get_colour_tags(path):
    frame = decode_video(path)[0]
    return {name: getattr(frame, name) for name in COLOUR_TAGS}


def measure_psnr(path, reference):
    pairs = zip(decode_video(path), decode_video(reference), strict=True)
    errors = [a.to_ndarray(format="rgb48le") / 65535 - b.to_ndarray(format="rgb48le") / 65535 for a, b in pairs]
    return -10 * np.log10(np.mean(np.square(errors)) + 1e-12)


def fill_mask(mask, colour):
    return lambda frame: (np.where(mask[..., None], np.uint8(colour), frame.pixels), mask)


@pytest.mark.parametrize(
    "pixel_format",
    ["yuv420p", "yuv411p", "yuv410p", "yuv440p", "yuv420p10le", "yuv422p10le", "yuv444p16le", "gbrp12le", "gray16le"],
)
def test_copy_changes_every_sample_under_the_mask_and_none_away_from_it(tmp_path, pixel_format):
    generator = np.random.default_rng(list(pixel_format.encode()))
    width, height = generator.integers(90, 130, 2).tolist()
    left, top = generator.integers(0, 60, 2).tolist()
    mask = np.zeros((height, width), bool)
    mask[top : top + 21, left : left + 27] = mask[-9:, -7:] = True
    original = av.VideoFrame.from_ndarray(PICTURE[:height, :width].copy()).reformat(format=pixel_format)
    # The second source differs in every sample that any chroma siting could derive from a masked pixel.
    altered = av.VideoFrame.from_ndarray(PICTURE[:height, :width].copy()).reformat(format=pixel_format)
    covered = []
    for plane, samples in zip(altered.planes, get_planes(altered), strict=True):
        step_y, step_x = round(height / plane.height), round(width / plane.width)
        reach = np.ones((1 + 2 * (step_y > 1), 1 + 2 * (step_x > 1)), np.uint8)
        rows, columns = np.nonzero(cv2.dilate(mask.view(np.uint8), reach))
        covered.append((rows // step_y, columns // step_x))
        dtype = np.uint8 if altered.format.components[0].bits == 8 else np.uint16
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[covered[-1]] = samples[covered[-1]] ^ 1
    copies = []
    for index, frame in enumerate([original, altered]):
        source = encode_video(tmp_path / f"{index}.mkv", [frame], "ffv1", pixel_format, options={"level": "1"})
        pixels = np.where(mask[..., None], np.uint8(90), PICTURE[:height, :width])
        copy = copy_video(source, lambda _, pixels=pixels: (pixels, mask))
        assert get_codec(copy) == get_codec(source)
        assert np.abs(read_frames(copy)[0].pixels[top + 8 : top + 13, left + 8 : left + 19] - 90.0).max() < 4
        copies.append(get_planes(decode_video(copy)[0]))
    distant = cv2.dilate(mask.view(np.uint8), np.ones((17, 17), np.uint8)) == 0
    for expected, first, second in zip(get_planes(original), *copies, strict=True):
        assert np.array_equal(first, second)
        untouched = ~mask if first.shape == mask.shape else cv2.resize(distant * 1.0, first.shape[::-1]) == 1
        assert np.array_equal(first[untouched], expected[untouched])


def test_copies_of_one_video_do_not_affect_each_other(tmp_path):
    source = encode_video(tmp_path / "a.avi", SECOND, "ffv1", audio="adpcm_ima_wav")
    paint_black = fill_mask(np.ones((64, 64), bool), 0)
    with open_media(source) as reader, ExitStack() as stack:
        add_painted, add_unchanged = (stack.enter_context(reader.copy(tmp_path / f"{n}.avi", ".avi")) for n in "12")
        for frame in reader.frames():
            add_painted(frame, *paint_black(frame))
            add_unchanged(frame, frame.pixels)
    assert measure_psnr(tmp_path / "2.avi", source) > 100
    first, second = (np.hstack([frame.to_ndarray() for frame in decode_audio(tmp_path / f"{n}.avi")]) for n in "12")
    assert np.array_equal(first, second) and first.std() > 0.3


@pytest.mark.parametrize(
    ("size", "tags", "matrix"),
    [
        ((1280, 720), {}, "ITU709"),
        ((320, 240), {}, "ITU601"),
        ((320, 240), {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 2}, "ITU709"),
        ((1280, 720), {"colorspace": 6, "color_primaries": 6, "color_trc": 6, "color_range": 1}, "ITU601"),
    ],
)
def test_copy_keeps_colour_tags_and_samples(tmp_path, size, tags, matrix):
    green = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), (30, 190, 60), np.uint8))
    green = green.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=tags.get("color_range", 0))
    green.colorspace = 2
    source = encode_video(tmp_path / "a.mp4", [green], tags=tags)
    assert read_frames(source)[0].pixels[0, 0] == pytest.approx((30, 190, 60), abs=3)
    mask = np.zeros(size[::-1], bool)
    mask[:100] = True
    copy = copy_video(source, fill_mask(mask, (30, 190, 60)))
    assert get_colour_tags(copy) == get_colour_tags(source)
    for samples, expected in zip(get_planes(decode_video(copy)[0]), get_planes(green), strict=True):
        assert np.abs(samples - expected).max() <= 2


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "options"),
    [
        ("a.mov", "libx265", "yuv420p10le", {}),
        ("a.mp4", "libx264", "yuv422p10le", {}),
        ("a.mp4", "libx264", "yuv444p", {}),
        ("a.mp4", "libx264rgb", "rgb24", {}),
        ("a.webm", "libsvtav1", "yuv420p10le", {"preset": "11"}),
        ("a.mov", "prores_ks", "yuv422p10le", {"profile": "1"}),
        ("a.mov", "prores_ks", "yuv422p10le", {"profile": "3"}),
        ("a.mov", "prores_ks", "yuv444p10le", {"profile": "4"}),
        ("a.mov", "dnxhd", "yuv422p", {"profile": "dnxhr_sq"}),
        ("a.mxf", "dnxhd", "yuv422p10le", {"profile": "dnxhr_hqx"}),
        ("a.avi", "mjpeg", "yuvj422p", {"qmin": "4", "qmax": "4"}),
        ("a.avi", "mjpeg", "yuvj420p", {"qmin": "12", "qmax": "12"}),
        ("a.avi", "huffyuv", "yuv422p", {}),
        ("a.avi", "utvideo", "gbrp", {}),
        ("a.mov", "qtrle", "rgb24", {}),
        ("a.mov", "png", "rgb48be", {}),
    ],
)
def test_copy_keeps_codec_pixel_format_and_quality(tmp_path, name, codec, pixel_format, options):
    tags = HLG if "10" in pixel_format else {}
    source = encode_video(tmp_path / name, FRAMES, codec, pixel_format, options=options, tags=tags)
    copy = copy_video(source)
    assert copy.suffix == source.suffix.replace(".mxf", ".mov")
    assert get_codec(copy)[::2] == get_codec(source)[::2]
    assert get_colour_tags(copy) == get_colour_tags(source)
    assert measure_psnr(copy, source) > (36 if av.Codec(codec, "w").lossy else 100)
    if av.Codec(codec, "w").intra_only:
        assert get_codec(copy) == get_codec(source)
        assert copy.stat().st_size < 1.25 * source.stat().st_size


def test_copy_follows_the_quality_of_an_h264_source(tmp_path):
    frames = [cv2.resize(PICTURE[index : -1 - index, 3 * index :], (160, 120)) for index in range(25)]
    psnrs = []
    for crf in ("23", "4", "0"):
        source = encode_video(tmp_path / "a.mp4", frames, options={"crf": crf})
        copy = copy_video(source)
        assert copy.stat().st_size < 1.6 * source.stat().st_size
        psnrs.append(measure_psnr(copy, source))
    assert psnrs[0] > 35 and psnrs[1] > psnrs[0] + 3 and psnrs[2] > 100


@pytest.mark.parametrize("container_format", CONTAINER_FORMATS.values(), ids=CONTAINER_FORMATS)
def test_muxer_accepts_every_codec_of_its_container_format(container_format):
    codecs = (*container_format.video_codecs, *container_format.copied_codecs)
    container = av.open(io.BytesIO(), "w", container_format.muxer)
    assert len([container.add_mux_stream(codec) for codec in codecs]) == len(container.streams)


def test_copy_keeps_hdr10_metadata(tmp_path):
    display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    options = {"x265-params": f"log-level=none:master-display={display}:max-cll=1000,400"}
    source = encode_video(tmp_path / "a.mp4", FRAMES, "libx265", "yuv420p10le", options=options, tags=HLG)
    for codec in ("hevc", "h264"):
        copy = copy_video(source, codec=codec)
        for name in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
            assert bytes(decode_video(copy)[0].side_data[name]) == bytes(decode_video(source)[0].side_data[name])


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_copy_keeps_timecode_and_language_but_no_other_metadata(tmp_path, name):
    metadata = {"timecode": "10:20:30:04", "title": "Alice", "handler_name": "Alice"}
    source = encode_video(tmp_path / name, FRAMES, audio="aac", metadata=metadata)
    copy = copy_video(source)
    assert b"Alice" in source.read_bytes() and b"Alice" not in copy.read_bytes()
    with av.open(copy) as container:
        assert "10:20:30:04" in container.streams.video[0].metadata.values()
        assert container.streams.audio[0].language == "fra"
    if name != "a.mkv":
        assert copy.read_bytes().index(b"moov") < copy.read_bytes().index(b"mdat")


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "decoder"),
    [
        ("a.webm", "libvpx-vp9", "yuva420p", "libvpx-vp9"),
        ("a.mkv", "libvpx-vp9", "yuva420p", "libvpx-vp9"),
        ("a.mov", "prores_ks", "yuva444p10le", None),
        ("a.mov", "qtrle", "argb", None),
    ],
)
def test_copy_keeps_alpha_and_erases_invisible_pixels(tmp_path, name, codec, pixel_format, decoder):
    alpha = np.repeat(np.uint8([255, 128, 0, 0]), 64) * np.ones((128, 1), np.uint8)
    source = encode_video(tmp_path / name, [np.dstack([pixels, alpha]) for pixels in FRAMES], codec, pixel_format)
    assert not read_frames(source)[0].pixels[:, 144:].any()
    mask = np.zeros(alpha.shape, bool)
    mask[:32, :128] = True
    copied = decode_video(copy_video(source, fill_mask(mask, 90)), decoder)[0].to_ndarray(format="rgba").astype(int)
    assert np.abs(copied[..., 3] - np.where(mask, 255, alpha)).mean() < 1
    assert copied[:, 144:, :3].max() < 4 and np.abs(copied[40:, :120, :3] - FRAMES[0][40:, :120]).mean() < 6
    if name != "a.webm":
        opaque = decode_video(copy_video(source, codec="h264"))[0].to_ndarray(format="rgb24")
        assert np.abs(opaque - FRAMES[0] * (alpha[..., None] / 255)).mean() < 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_copy_keeps_sample_aspect_ratio(tmp_path, name):
    source = encode_video(tmp_path / name, FRAMES, tags={"sample_aspect_ratio": 2})
    for codec in ("h264", "mjpeg", "ffv1"):
        with av.open(copy_video(source, codec=codec)) as container:
            assert container.streams.video[0].sample_aspect_ratio == 2


def test_copy_pads_odd_sides_only_where_the_codec_requires(tmp_path):
    source = encode_video(tmp_path / "a.mkv", [PICTURE[:121, :133]], "libvpx-vp9", options={"lossless": "1"})
    assert read_frames(copy_video(source, codec="vp9"))[0].pixels.shape == (121, 133, 3)
    copied = get_planes(decode_video(copy_video(source))[0])[0]
    expected = np.pad(get_planes(decode_video(source)[0])[0], (0, 1), "edge")
    assert np.abs(copied - expected)[-2:].mean() < 3 and np.abs(copied - expected)[:, -2:].mean() < 3


@pytest.mark.parametrize(
    ("name", "muxer", "audio", "muxer_options", "expected_codec"),
    [
        ("a.mp4", "mov", "pcm_alaw", {}, "aac"),
        ("a.mp4", "mov", "pcm_s16be", {}, "flac"),
        ("a.wmv", None, "wmav2", {}, "aac"),
        ("a.avi", None, "pcm_mulaw", {}, "aac"),
        ("a.ts", None, "aac", {"mpegts_flags": "latm"}, "aac"),
    ],
)
def test_copy_transcodes_audio_that_its_container_cannot_hold(
    tmp_path, name, muxer, audio, muxer_options, expected_codec
):
    source = encode_video(
        tmp_path / name, SECOND, audio=audio, audio_rate=44100, muxer=muxer, muxer_options=muxer_options
    )
    copy = copy_video(source)
    assert measure_audio_duration(copy) == pytest.approx(1, abs=0.1)
    with av.open(copy) as container:
        decoder = container.streams.audio[0].codec_context
        assert (decoder.name, decoder.sample_rate) == (expected_codec, 44100)


def test_copy_handles_audio_whose_sample_rate_changes(tmp_path):
    for name, options in (("latm.ts", {"mpegts_flags": "latm"}), ("adts.ts", {})):
        parts = [
            encode_video(tmp_path / name, SECOND, audio="aac", audio_rate=rate, muxer_options=options).read_bytes()
            for rate in (48000, 32000)
        ]
        (tmp_path / name).write_bytes(b"".join(parts))
    assert measure_audio_duration(copy_video(tmp_path / "latm.ts")) == pytest.approx(2, abs=0.15)
    with pytest.raises(UnitBoxError, match="audio stream 1 changes its sample rate"):
        copy_video(tmp_path / "adts.ts")


def add_subtitles(video, path, codec, cues):
    with av.open(path, "w") as target, av.open(video) as container:
        streams = [target.add_stream_from_template(stream) for stream in container.streams]
        subtitles = target.add_mux_stream(codec, time_base=MILLISECOND)
        packets = [packet for packet in container.demux() if packet.size]
        for packet in packets:
            packet.stream = streams[packet.stream_index]
        for index, cue in enumerate(cues):
            packet = av.Packet(cue)
            packet.stream, packet.time_base, packet.duration = subtitles, MILLISECOND, 200
            packet.pts = packet.dts = 300 * index
            packets.append(packet)
        target.mux(packets)
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "subrip"), ("a.mp4", "mov_text")])
def test_copy_keeps_subtitles_except_gps_cues(tmp_path, name, codec):
    cues = [b"Hello", b"[latitude: 48.8577]\n[longitude: 2.2950]", b"Pi is 3.14159", b"GPS (2.29, 48.8577, 19)"]
    if codec == "mov_text":
        cues = [len(cue).to_bytes(2) + cue for cue in cues]
    source = add_subtitles(encode_video(tmp_path / "video.mp4", SECOND, audio="aac"), tmp_path / name, codec, cues)
    copy = copy_video(source)
    assert b"48.8577" not in copy.read_bytes()
    with av.open(copy) as container:
        packets = [packet for packet in container.demux(subtitles=0) if packet.size > 2]
        assert [bytes(packet) for packet in packets] == cues[::2]
        times = [(packet.pts * packet.time_base, packet.duration * packet.time_base) for packet in packets]
        assert np.array(times, float) == pytest.approx(np.array([(0, 0.2), (0.6, 0.2)]), abs=0.03)
    with av.open(copy_video(source, mute=True)) as container:
        assert [stream.type for stream in container.streams] == ["video"]


def test_copy_names_a_stream_that_its_container_cannot_hold(tmp_path):
    source = add_subtitles(encode_video(tmp_path / "video.mp4", SECOND), tmp_path / "a.mkv", "subrip", [b"Hello"])
    with pytest.raises(UnitBoxError, match=r"subtitle stream 1 \(codec subrip\).*--mute"):
        copy_video(source.rename(tmp_path / "a.mp4"))


@pytest.mark.parametrize(
    ("name", "codec", "expected_codec"),
    [
        ("a.mp4", "H265", "hevc"),
        ("a.mp4", "av1", "av1"),
        ("a.mkv", "vp9", "vp9"),
        ("a.mov", "prores", "prores"),
        ("a.mov", "dnxhr", "dnxhd"),
        ("a.avi", "mjpeg", "mjpeg"),
        ("a.mp4", None, "h264"),
    ],
)
def test_codec_and_quality_options_select_the_encoding(tmp_path, name, codec, expected_codec):
    source = encode_video(tmp_path / name, FRAMES, options={"crf": "8"})
    psnrs = []
    for quality in (5, 100):
        copy = copy_video(source, codec=codec, quality=quality)
        assert get_codec(copy)[0] == expected_codec
        psnrs.append(measure_psnr(copy, source))
    assert psnrs[1] > max(36, psnrs[0] + 1)


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "prores", "mjpeg"])
@pytest.mark.parametrize("pixel_format", ["gray", "bgra"])
def test_codec_option_converts_grey_and_rgba_of_odd_size(tmp_path, codec, pixel_format):
    source = encode_video(tmp_path / "a.mkv", [PICTURE[:71, :93]], "ffv1", pixel_format)
    copied = read_frames(copy_video(source, codec=codec))[0].pixels[:71, :93]
    assert np.abs(copied - read_frames(source)[0].pixels.astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        ("divx", "codec must be one of h264, .*got 'divx'"),
        ("vp9", "'vp9' cannot be stored in a .mov file, which supports h264, hevc, prores"),
        ("dnxhr", "cannot encode 64x64 yuv422p with dnxhd"),
    ],
)
def test_codec_option_rejects_unusable_codec(tmp_path, codec, message):
    with pytest.raises(UnitBoxError, match=message):
        copy_video(encode_video(tmp_path / "a.mov", SECOND[:1]), codec=codec)


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.webm"])
def test_copy_fails_if_its_last_bytes_cannot_be_written(tmp_path, name):
    import resource

    source = encode_video(tmp_path / name, FRAMES, "libvpx-vp9" if name == "a.webm" else "libx264")
    size = copy_video(source).stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_size in (100, size // 2, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))
        try:
            with pytest.raises(UnitBoxError, match="cannot be written: File too large"):
                copy_video(source)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_preview_is_8_bit_h264_with_square_pixels_and_aac(tmp_path):
    tags = {"sample_aspect_ratio": 2}
    source = encode_video(tmp_path / "a.mov", FRAMES, "prores", "yuv422p10le", tags=tags, audio="pcm_s16le")
    with open_preview(preview := tmp_path / "preview.mp4", max_side=256) as add_frame, open_media(source) as reader:
        for frame in reader.frames():
            add_frame(frame)
    assert get_codec(preview)[::2] == ("h264", "yuv420p")
    frames = read_frames(preview)
    assert [frame.timestamp for frame in frames] == [0, 0.04, 0.08]
    assert np.abs(frames[0].pixels - cv2.resize(FRAMES[0], (256, 64)).astype(int)).mean() < 6
    assert measure_audio_duration(preview) == pytest.approx(0.12, abs=0.03)
