"""Choosing the container, the encoder, its pixel format and its options for a copy."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.codec.codec import PixFmtLoss, find_best_pix_fmt_of_list

from unitbox.errors import UnitBoxError
from unitbox.media.frames import EncodingOptions
from unitbox.media.video_pixels import get_bit_depth, get_subsampling, has_alpha


@dataclass(frozen=True)
class StreamParameters:
    """What a copy takes from its source's video stream. Times are in seconds, on the source's timeline."""

    codec: str
    profile: str
    bit_rate: int  # 0 if it is unknown.
    frame_rate: float
    time_base: Any
    sample_aspect_ratio: Fraction
    timecode: str | None
    start_time: float  # Of the earliest stream.
    first_frame_time: float
    auxiliary_streams: tuple[Any, ...]  # Audio and subtitles.


class ContainerFormat(NamedTuple):
    muxer: str
    video_codecs: tuple[str, ...]
    copied_codecs: tuple[str, ...]  # Audio and subtitle codecs that players accept in this container.
    lossy_audio_encoder: str
    lossless_audio_encoder: str


class EncoderSettings(NamedTuple):
    name: str
    pixel_format: str
    options: dict[str, str]


_LOSSLESS_CODECS = ("ffv1", "huffyuv", "ffvhuff", "utvideo", "magicyuv", "png", "qtrle", "v210")
MOV_EDITING_CODECS = ("prores", "dnxhd", "cfhd", "dvvideo")
_EDITING_CODECS = (*MOV_EDITING_CODECS, "mjpeg", *_LOSSLESS_CODECS)
_SELECTABLE_CODECS = ("h264", "hevc", "vp9", "av1", "prores", "dnxhd", "ffv1", "mjpeg")
_CODEC_ALIASES = {"avc": "h264", "h265": "hevc", "dnxhr": "dnxhd"}
_ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9", "av1": "libsvtav1"}

_COMMON_AUDIO = ("aac", "mp3", "ac3", "eac3")
_PCM = ("pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_u8")
_QUICKTIME_AUDIO = (*_COMMON_AUDIO, *_PCM, "pcm_s16be", "pcm_s24be", "pcm_s32be", "alac")
_SUBTITLES = ("subrip", "ass", "webvtt", "dvd_subtitle", "dvb_subtitle", "hdmv_pgs_subtitle")
_MP4 = ContainerFormat(
    "mp4",
    ("h264", "hevc", "vp9", "av1", "ffv1", "mjpeg", "png"),
    (*_COMMON_AUDIO, "alac", "flac", "opus", "mov_text", "dvd_subtitle"),
    "aac",
    "flac",
)
CONTAINER_FORMATS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": ContainerFormat(
        "mov",
        ("h264", "hevc", *MOV_EDITING_CODECS, "mjpeg", "png", "qtrle", "v210", "magicyuv"),
        (*_QUICKTIME_AUDIO, "mov_text", "eia_608"),
        "aac",
        "pcm_s24le",
    ),
    ".mkv": ContainerFormat(
        "matroska",
        ("h264", "hevc", "vp9", "av1", "prores", "ffv1", "mjpeg"),
        (*_QUICKTIME_AUDIO, "mp2", "flac", "opus", "vorbis", "dts", "truehd", *_SUBTITLES),
        "aac",
        "flac",
    ),
    ".avi": ContainerFormat(
        "avi",
        ("h264", "ffv1", "mjpeg", "cfhd", "dvvideo", "huffyuv", "ffvhuff", "utvideo", "magicyuv", "v210"),
        (*_COMMON_AUDIO, *_PCM, "mp2"),
        "aac",
        "pcm_s24le",
    ),
    ".webm": ContainerFormat("webm", ("vp9", "av1"), ("opus", "vorbis", "webvtt"), "libopus", "libopus"),
}

# At quality 1, by default and at quality 100.
_CRF_VALUES = {"h264": (46, 20, 10), "hevc": (46, 20, 10), "vp9": (63, 22, 4), "av1": (63, 22, 4)}
_HIGH_QUALITY_BITS_PER_PIXEL = (0.25, 1.0)  # Over this range of source rates, the default CRF falls to the lowest.
_FORMAT_LOSSES = PixFmtLoss.RESOLUTION | PixFmtLoss.DEPTH | PixFmtLoss.ALPHA | PixFmtLoss.CHROMA
_PRORES_PROFILES = ("Proxy", "LT", "Standard", "HQ", "4444", "XQ")
_DNXHR_BITS_PER_PIXEL = {"dnxhr_lb": 0.7, "dnxhr_sq": 2.3, "dnxhr_hq": 3.5}
# The two parameter names, then the factors for chromaticity and for luminance.
_HDR_SYNTAX = {
    "h264": ("mastering-display", "cll", 50_000, 10_000),
    "hevc": ("master-display", "max-cll", 50_000, 10_000),
    "av1": ("mastering-display", "content-light", 1, 1),
}
_MAX_BIT_RATE_RATIO = 1.5
_MAX_BIT_RATE = 400_000_000  # The buffer size must fit 32 bits.
_RATE_BUFFER_SECONDS = 4


def resolve_codec(name: str, suffix: str) -> str:
    """Return FFmpeg's name for the codec that the user selected, if a file with `suffix` can hold it."""
    codec = _CODEC_ALIASES.get(name.lower(), name.lower())
    if codec not in _SELECTABLE_CODECS:
        raise UnitBoxError(f"codec must be one of {', '.join(_SELECTABLE_CODECS)}, got {name!r}")
    supported = [codec for codec in _SELECTABLE_CODECS if codec in CONTAINER_FORMATS[suffix].video_codecs]
    if codec not in supported:
        raise UnitBoxError(f"codec {name!r} cannot be stored in a {suffix} file, which supports {', '.join(supported)}")
    return codec


def select_encoder(
    frame: av.VideoFrame, source: StreamParameters, container: ContainerFormat, options: EncodingOptions
) -> EncoderSettings:
    """Choose the settings for a video whose first frame is `frame`. `options.codec` must be a resolved name."""
    codec = options.codec or _select_codec(frame.format, source.codec, container)
    encoder, pixel_format, _ = _match_pixel_format(codec, frame.format)
    encoder_options = {}
    if codec == "mjpeg":
        # A quantiser of 2 reproduces coarser sources almost exactly, and adds little to their size.
        quantiser = "2" if options.quality is None else str(_interpolate_quality(options.quality, 31, 1))
        encoder_options = {"qmin": quantiser, "qmax": quantiser}
    elif codec in _CRF_VALUES:
        encoder_options = _get_crf_options(codec, frame, source, options.quality)
    elif codec == "prores":
        if frame.width % 2:
            encoder = "prores_ks"  # The faster default encoder requires an even width.
        encoder_options = {"profile": str(_select_prores_profile(pixel_format, source, options.quality))}
    elif codec == "dnxhd":
        encoder_options = {"profile": _select_dnxhr_profile(pixel_format, frame, source, options.quality)}
    elif codec == "ffv1":
        # Archives use level 3, but its slices lose the last chroma samples if those cover only part of a block.
        step_x, step_y = get_subsampling(frame.format)
        encoder_options = {"level": "1" if frame.width % step_x or frame.height % step_y else "3", "g": "1"}
    return EncoderSettings(encoder, pixel_format, encoder_options)


def _select_codec(pixel_format: av.VideoFormat, source_codec: str, container: ContainerFormat) -> str:
    if source_codec in _EDITING_CODECS and source_codec in container.video_codecs:
        return source_codec
    descriptor = av.Codec(source_codec)
    if descriptor.intra_only or not descriptor.lossy:
        preferred: tuple[str, ...] = ("ffv1", "prores")
    elif get_bit_depth(pixel_format) > 8 or has_alpha(pixel_format):
        preferred = (source_codec, "hevc")  # Few devices decode 10-bit H.264.
    else:
        preferred = ()
    codecs = [codec for codec in (*preferred, *container.video_codecs) if codec in container.video_codecs]
    return min(codecs, key=lambda codec: _match_pixel_format(codec, pixel_format)[2].bit_count())


def _match_pixel_format(codec: str, pixel_format: av.VideoFormat) -> tuple[str, str, PixFmtLoss]:
    """Return the encoder for `codec`, its pixel format that is closest to `pixel_format`, and what that loses."""
    encoder = "libx264rgb" if codec == "h264" and pixel_format.is_rgb else _ENCODERS.get(codec, codec)
    supported: Any = av.Codec(encoder, "w").video_formats
    if codec == "vp9" and has_alpha(pixel_format):
        supported = ["yuva420p"]  # Players accept alpha only in 4:2:0.
    elif codec == "hevc":
        supported = [option for option in supported if not has_alpha(option)]  # Listed, but not built into x265.
    closest, loss = find_best_pix_fmt_of_list(supported, pixel_format, has_alpha=True)
    return encoder, closest.name, loss & _FORMAT_LOSSES  # type: ignore[union-attr]


def _interpolate_quality(quality: int, worst: int, best: int) -> int:
    return round(np.interp(quality, (1, 100), (worst, best)))


def _compute_bits_per_pixel(frame: av.VideoFrame, source: StreamParameters) -> float:
    return source.bit_rate / (source.frame_rate * frame.width * frame.height)


def open_encoder(context: av.CodecContext) -> None:
    """Open `context` on a temporary thread: run as root, SVT-AV1 gives the opening thread real-time priority."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(context.open).result()


def _get_crf_options(codec: str, frame: av.VideoFrame, source: StreamParameters, quality: int | None) -> dict[str, str]:
    worst, default, best = _CRF_VALUES[codec]
    if quality is None:
        bits_per_pixel = _compute_bits_per_pixel(frame, source)
        crf = str(round(np.interp(bits_per_pixel, _HIGH_QUALITY_BITS_PER_PIXEL, (default, best))))
    else:
        crf = str(_interpolate_quality(quality, worst, best))
    if codec == "vp9":
        return {"crf": crf, "b": "0", "deadline": "realtime", "cpu-used": "8", "row-mt": "1"}
    hdr_params = _get_hdr_params(frame, codec)
    if codec == "av1":
        os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 has no other control of what it prints.
        return {"crf": crf, "preset": "10", "svtav1-params": ":".join(hdr_params)}
    # Without B-frames, each frame is stored with its own duration, which a variable frame rate needs.
    options = {"crf": crf, "preset": "superfast", "bf": "0"}
    if "Intra" in source.profile:
        options["g"] = "1"
    elif source.profile == "High 4:4:4 Predictive" and frame.format.name == "yuv420p" and quality is None:
        options["crf"] = "0"  # H.264 uses this profile for 4:2:0 only if it is lossless.
    elif source.bit_rate and quality is None:
        # Far more bits than the source has would only reproduce its artefacts.
        max_rate = min(round(source.bit_rate * _MAX_BIT_RATE_RATIO), _MAX_BIT_RATE)
        options |= {"maxrate": str(max_rate), "bufsize": str(max_rate * _RATE_BUFFER_SECONDS)}
    if codec == "h264":
        # The preset disables the look-ahead, which nearly halves the size.
        return options | {"x264-params": ":".join(["mbtree=1:rc-lookahead=5:weightp=0", *hdr_params])}
    return options | {"x265-params": ":".join(["log-level=none", *hdr_params]), "dolbyvision": "0"}


def _get_hdr_params(frame: av.VideoFrame, codec: str) -> list[str]:
    """Return the HDR10 static metadata of `frame` as parameters for the encoder of `codec`."""
    params = []
    display_key, light_key, chromaticity_scale, luminance_scale = _HDR_SYNTAX[codec]
    if display := frame.side_data.get("MASTERING_DISPLAY_METADATA"):
        # AVMasteringDisplayMetadata: x and y of red, green, blue and white, then minimum and maximum luminance.
        rationals = np.frombuffer(bytes(display), np.int32, 20).reshape(10, 2)
        values = rationals[:, 0] / rationals[:, 1].clip(1) * ([chromaticity_scale] * 8 + [luminance_scale] * 2)
        numbers = [f"{value:.{5 if codec == 'av1' else 0}f}" for value in values]
        params.append(display_key + "=G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*numbers))
    if light := frame.side_data.get("CONTENT_LIGHT_LEVEL"):
        params.append(light_key + "={},{}".format(*struct.unpack_from("2I", bytes(light))))
    return params


def _select_prores_profile(pixel_format: str, source: StreamParameters, quality: int | None) -> int:
    lowest, highest = (4, 5) if "444" in pixel_format else (0, 3)
    if quality is not None:
        return _interpolate_quality(quality, lowest, highest)
    profile = source.profile if source.codec == "prores" and source.profile in _PRORES_PROFILES else "HQ"
    return min(max(_PRORES_PROFILES.index(profile), lowest), highest)


def _select_dnxhr_profile(
    pixel_format: str, frame: av.VideoFrame, source: StreamParameters, quality: int | None
) -> str:
    if pixel_format != "yuv422p":
        return "dnxhr_hqx" if pixel_format == "yuv422p10le" else "dnxhr_444"
    rates = _DNXHR_BITS_PER_PIXEL
    if quality is not None:
        target = quality / 100 * rates["dnxhr_hq"]
    elif source.codec == "dnxhd" and source.bit_rate:  # The profile of a DNxHD stream does not give its rate.
        target = _compute_bits_per_pixel(frame, source)
    else:
        return "dnxhr_hq"
    return min(rates, key=lambda profile: abs(rates[profile] - target))
