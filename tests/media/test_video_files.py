"""Reading videos as cameras, phones and editors write them: geometry, timing, streams and damage."""

import shutil
import struct
import subprocess

import av
import cv2
import numpy as np
import pytest
from support import PORTRAIT, read_frames, write_video
from video_support import (
    PAN,
    PICTURE,
    copy_video,
    decode_audio,
    decode_video,
    encode_video,
    get_codec,
    get_duration,
    measure_audio_duration,
    remux,
)

from unitbox import UnitBoxError
from unitbox.media import video_demuxing

THUMBNAILS = [pixels[:96, 100:196] for pixels in PAN[:25]]
LOSSLESS = {"qp": "0", "preset": "ultrafast"}


def measure_error(pixels, expected):
    return np.abs(pixels.astype(int) - expected).mean()


def concatenate_files(parts, path):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


@pytest.mark.parametrize("flip_x", [1, -1])
@pytest.mark.parametrize("flip_y", [1, -1])
@pytest.mark.parametrize("transposed", [False, True])
def test_reader_applies_each_display_matrix(tmp_path, transposed, flip_x, flip_y):
    # A player shows the stored (p, q) at (a·p + c·q, b·p + d·q).
    stored = PICTURE[::flip_y, ::flip_x]
    a, b, c, d = (0, flip_y, flip_x, 0) if transposed else (flip_x, 0, 0, flip_y)
    source = write_video(tmp_path / "a.mp4", [stored.transpose(1, 0, 2) if transposed else stored] * 2)
    before, box, after = source.read_bytes().partition(b"tkhd")
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    source.write_bytes(before + box + after[:40] + matrix + after[76:])
    assert measure_error(read_frames(source)[0].pixels, PICTURE) < 6
    mask = np.zeros(PICTURE.shape[:2], bool)
    mask[:60, :100] = True
    copied = decode_video(copy_video(source, lambda frame: (frame.pixels * ~mask[..., None], mask)))[0]
    assert copied.rotation == 0
    assert measure_error(copied.to_ndarray(format="rgb24"), PICTURE * ~mask[..., None]) < 6


def test_reader_applies_container_crop(tmp_path):
    source = encode_video(tmp_path / "a.mov", [PICTURE] * 2, tags={"sample_aspect_ratio": 1})
    # Insert a clean aperture of 200x160, 20 pixels right of the centre, into the sample description.
    content = bytearray(source.read_bytes())
    aperture = struct.pack(">I4s8i", 40, b"clap", 200, 1, 160, 1, 20, 1, 0, 1)
    position = content.rindex(b"avcC") - 4
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = content.rindex(box, 0, position) - 4
        struct.pack_into(">I", content, offset, struct.unpack_from(">I", content, offset)[0] + len(aperture))
    source.write_bytes(content[:position] + aperture + content[position:])
    assert measure_error(read_frames(source)[0].pixels, PICTURE[40:200, 80:280]) < 6
    assert measure_error(decode_video(copy_video(source))[0].to_ndarray(format="rgb24"), PICTURE[40:200, 80:280]) < 6


@pytest.mark.parametrize("is_flagged", [False, True])
@pytest.mark.parametrize("first_row", [0, 1])
def test_reader_and_copy_keep_only_the_first_field_of_interlaced_motion(tmp_path, is_flagged, first_row):
    frames = [pixels.copy() for pixels in PAN[:40:8]]
    for frame, second_field in zip(frames, PAN[4::8], strict=False):
        frame[1 - first_row :: 2] = second_field[1 - first_row :: 2]
    options = {"crf": "10"} | ({"x264-params": "bff=1" if first_row else "tff=1"} if is_flagged else {})
    source = encode_video(tmp_path / "a.mp4", frames, options=options)
    for path in (source, copy_video(source)):
        errors = {
            field: [measure_error(frame.pixels, PAN[8 * frame.frame_index + 4 * field]) for frame in read_frames(path)]
            for field in (0, 1)
        }
        # Under a wrong field order flag either field may remain, but never a mixture.
        assert np.minimum(errors[0], errors[1]).max() < 5 and len(errors[0]) == 5
        assert is_flagged or max(errors[0]) < 5


def test_reader_deinterlaces_from_the_first_combed_frame(tmp_path):
    combed = PAN[10].copy()
    combed[1::2] = PAN[14][1::2]
    source = encode_video(tmp_path / "a.mp4", [*PAN[:6], combed, PAN[18]], options=LOSSLESS)
    assert measure_error(read_frames(source)[6].pixels, PAN[10]) < 5


@pytest.mark.parametrize("seed", range(8))
def test_reader_does_not_deinterlace_progressive_motion(tmp_path, seed):
    positions = np.random.default_rng(seed).integers(-6, 7, (8, 2)).cumsum(axis=0) + 60
    frames = [PORTRAIT[top : top + 144, left : left + 256] for left, top in positions]
    source = encode_video(tmp_path / "a.mp4", frames, options=LOSSLESS)
    for frame, expected in zip(read_frames(source), decode_video(source), strict=True):
        assert np.array_equal(frame.native.decoded.to_ndarray(), expected.to_ndarray())


def test_reader_does_not_deinterlace_moving_graphics(tmp_path):
    frames = np.full((6, 120, 160, 3), 100, np.uint8)
    for index, pixels in enumerate(frames):
        pixels[20 + 2 * index : 60 + 2 * index, 20 + 4 * index : 60 + 4 * index] = 220
    source = encode_video(tmp_path / "a.mkv", list(frames), "ffv1", "bgr0")
    assert np.array_equal([frame.pixels for frame in read_frames(source)], frames)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".avi", ".flv"])
@pytest.mark.parametrize("damage", ["truncated", "zeroed"])
def test_reader_rejects_damaged_file(tmp_path, suffix, damage):
    codec = "libvpx" if suffix == ".webm" else "libx264"
    source = write_video(tmp_path / f"a{suffix}", THUMBNAILS * 2, codec=codec, options={"g": "6"})
    assert len(read_frames(source)) == 50
    content = bytearray(source.read_bytes())
    start, stop = len(content) * 4 // 10, len(content) * 6 // 10
    content[start:] = b"" if damage == "truncated" else bytes(stop - start) + content[stop:]
    source.write_bytes(content)
    with pytest.raises(UnitBoxError, match=source.name):
        read_frames(source)


def test_reader_rejects_transport_stream_with_missing_packets(tmp_path):
    source = encode_video(tmp_path / "a.ts", PAN[:10])
    content = source.read_bytes()
    source.write_bytes(content[: 20 * 188] + content[25 * 188 :])
    with pytest.raises(UnitBoxError, match="damaged"):
        read_frames(source)


def test_reader_rejects_oversized_frames_from_header(tmp_path, monkeypatch):
    source = write_video(tmp_path / "a.mp4", [cv2.resize(PICTURE, (1600, 1200))])
    monkeypatch.setattr(video_demuxing, "MAX_FRAME_PIXELS", 10**6)
    with pytest.raises(UnitBoxError, match=r"1600x1200.*limit"):
        read_frames(source)


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (10, "BT.2020c"), (14, "ICtCp")])
def test_reader_names_unsupported_colour_matrix(tmp_path, matrix, name):
    source = encode_video(tmp_path / "a.mp4", THUMBNAILS[:2], tags={"colorspace": matrix})
    with pytest.raises(UnitBoxError, match=f"a.mp4.*{name}"):
        read_frames(source)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_reader_rejects_second_video_stream(tmp_path, suffix):
    part = encode_video(tmp_path / f"part{suffix}", THUMBNAILS[:3])
    with pytest.raises(UnitBoxError, match="stream 1 is a second video stream"):
        read_frames(remux([part, part], tmp_path / f"a{suffix}", parallel=True))


def test_reader_ignores_cover_art_and_copy_omits_it(tmp_path):
    video = encode_video(tmp_path / "video.mp4", THUMBNAILS[:3])
    with av.open(tmp_path / "a.mp4", "w") as target, av.open(video) as container:
        stream = target.add_stream_from_template(container.streams.video[0])
        cover = target.add_mux_stream("mjpeg", width=320, height=240)
        cover.disposition = av.stream.Disposition.attached_pic
        picture = av.Packet(cv2.imencode(".jpg", PICTURE)[1].tobytes())
        picture.stream, picture.pts, picture.dts = cover, 0, 0
        target.mux(picture)
        for packet in list(container.demux())[:-1]:
            packet.stream = stream
            target.mux(packet)
    with av.open(tmp_path / "a.mp4") as source, av.open(copy_video(tmp_path / "a.mp4")) as copy:
        assert (len(source.streams), [stream.frames for stream in copy.streams]) == (2, [3])


def test_copy_follows_stream_whose_pid_changes(tmp_path):
    parts = [
        encode_video(tmp_path / f"{pid}.ts", THUMBNAILS, audio="aac", muxer_options={"mpegts_start_pid": pid})
        for pid in ("256", "400")
    ]
    copy = copy_video(concatenate_files(parts, tmp_path / "a.ts"))
    assert len(decode_video(copy)) == 50
    assert measure_audio_duration(copy) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("leading_seconds", [1, 30])
def test_reader_rejects_program_that_starts_in_mid_file(tmp_path, leading_seconds):
    options = {"mpegts_start_pid": "400", "mpegts_pmt_start_pid": "300", "mpegts_service_id": "7"}
    first = encode_video(tmp_path / "1.ts", THUMBNAILS, muxer_options={"muxrate": "400000"})
    second = encode_video(tmp_path / "2.ts", THUMBNAILS[:3], muxer_options=options)
    with pytest.raises(UnitBoxError, match="stream 1"):
        read_frames(concatenate_files([*[first] * leading_seconds, second, *[first] * 8], tmp_path / "a.ts"))


@pytest.mark.parametrize("starts", [(0, 0, 0), (0, 3_600_000, 5_000), (500_000, 0, 500_000)])
@pytest.mark.parametrize(
    ("suffix", "codec", "audio"),
    [(".ts", "libx264", "aac"), (".mpg", "mpeg2video", "mp2"), (".m2ts", "libx264", "pcm_bluray")],
)
def test_copy_continues_timestamps_that_restart_or_jump(tmp_path, suffix, codec, audio, starts):
    part = encode_video(tmp_path / f"part{suffix}", THUMBNAILS, codec, audio=audio)
    parts = [remux([part], tmp_path / f"{index}{suffix}", start / 1000) for index, start in enumerate(starts)]
    source = concatenate_files(parts, tmp_path / f"a{suffix}")
    assert [frame.timestamp for frame in read_frames(source)] == pytest.approx(np.arange(75) / 25, abs=0.06)
    copy = copy_video(source)
    assert len(decode_video(copy)) == 75
    assert measure_audio_duration(copy) == pytest.approx(3 * measure_audio_duration(part), abs=0.03)
    assert (get_duration(copy), decode_audio(copy)[-1].time) == pytest.approx((3.05, 3), abs=0.08)


def test_copy_keeps_audio_that_overlaps_at_a_discontinuity(tmp_path):
    parts = [encode_video(tmp_path / f"{n}.ts", THUMBNAILS[:n], audio="aac", audio_rate=44100) for n in range(3, 16)]
    source = concatenate_files(parts, tmp_path / "a.ts").rename(tmp_path / "a.mp4")
    assert len(decode_audio(copy_video(source))) == len(decode_audio(source))


def test_copy_omits_what_an_edit_list_trims(tmp_path):
    untrimmed = write_video(tmp_path / "untrimmed.mp4", PAN, audio=True)
    copy = copy_video(remux([untrimmed], tmp_path / "a.mp4", shift=-1.5))
    frames = read_frames(copy)
    assert len(frames) == 30 and measure_error(frames[0].pixels, PAN[18]) < 7
    assert (get_duration(copy), measure_audio_duration(copy)) == pytest.approx((2.5, 2.5), abs=0.05)
    with av.open(copy) as container:
        assert sum(float(p.duration * p.time_base) for p in container.demux(audio=0) if p.size) < 2.58


def test_copy_fits_frames_of_another_size_into_the_first(tmp_path):
    tall = PORTRAIT[:480, 100:420]
    parts = [write_video(tmp_path / f"{index}.ts", [pixels] * 6) for index, pixels in enumerate([PICTURE, tall])]
    source = remux(parts, tmp_path / "a.ts")
    assert [frame.height for frame in read_frames(source)] == [240] * 6 + [480] * 6
    frames = read_frames(copy_video(source))
    assert [frame.pixels.shape for frame in frames] == [(240, 320, 3)] * 12
    expected = np.pad(cv2.resize(tall, (160, 240), interpolation=cv2.INTER_AREA), ((0, 0), (80, 80), (0, 0)))
    assert measure_error(frames[-1].pixels, expected) < 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_copy_keeps_variable_frame_durations(tmp_path, name):
    source = encode_video(tmp_path / name, THUMBNAILS[:5], times=[0, 40, 5000, 5040, 29000], last_duration=3000)
    copy = copy_video(source)
    for path in (source, copy):
        assert [frame.timestamp for frame in read_frames(path)] == [0, 0.04, 5, 5.04, 29]
        assert get_duration(path) == 32


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg command, because PyAV has no Theora encoder")
def test_copy_keeps_repeated_theora_frames(tmp_path):
    source = tmp_path / "a.ogv"
    arguments = "-v error -f lavfi -i color=red:s=64x64:r=2:d=30 -c:v libtheora -g 32"
    subprocess.run(["ffmpeg", *arguments.split(), source], check=True)
    # All but the keyframes are empty packets, which repeat the previous frame.
    assert [frame.timestamp for frame in read_frames(source)] == [0, 16]
    assert get_duration(copy_video(source)) == pytest.approx(get_duration(source), abs=0.01)


def test_copy_starts_at_zero(tmp_path):
    times = list(range(7000, 8000, 40))
    source = encode_video(tmp_path / "a.mts", THUMBNAILS, times=times, audio="ac3", options={"flags": "+ildct+ilme"})
    assert [frame.timestamp for frame in read_frames(source)] == pytest.approx(np.arange(25) / 25)
    copy = copy_video(source)
    assert get_codec(copy)[2] == "yuv420p"
    assert (get_duration(copy), measure_audio_duration(copy)) == pytest.approx((1, 1), abs=0.06)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_copy_keeps_audio_before_the_first_frame(tmp_path, name):
    times = list(range(800, 1000, 40))
    source = encode_video(tmp_path / name, THUMBNAILS[:5], times=times, audio="aac", audio_lead=800)
    copy = copy_video(source)
    assert get_duration(copy) == pytest.approx(get_duration(source), abs=0.03)
    assert measure_audio_duration(copy) == pytest.approx(measure_audio_duration(source), abs=0.03)
    assert decode_video(copy)[0].time == pytest.approx(0.8, abs=0.03)
