"""Writing a video: upright, with the source's samples, timing, audio and subtitles, and without its metadata."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from unitbox.media.frames import AddFrame, EncodingOptions, Frame, compute_changed_mask
from unitbox.media.video_audio import create_stream_writers, is_decodable_audio
from unitbox.media.video_codecs import (
    CONTAINER_FORMATS,
    MOV_EDITING_CODECS,
    ContainerFormat,
    EncoderSettings,
    StreamParameters,
    open_encoder,
    resolve_codec,
    select_encoder,
)
from unitbox.media.video_demuxing import AuxiliaryPacket
from unitbox.media.video_errors import translate_av_errors
from unitbox.media.video_filters import FilterChain
from unitbox.media.video_pixels import (
    BT601_MATRIX,
    BT709_MATRIX,
    RGB_MATRIX,
    FramePainter,
    get_subsampling,
    has_alpha,
    infer_matrix,
    pad_frame,
)

_WHOLE_CHROMA_ENCODERS = ("libx264", "libx265", "libsvtav1")  # Each side must be a multiple of the subsampling.
_QUICKTIME_MUXERS = ("mp4", "mov")
_PREVIEW_CONTAINER = CONTAINER_FORMATS[".mp4"]._replace(copied_codecs=("aac",), lossless_audio_encoder="aac")
_PREVIEW_ENCODER = EncoderSettings("libx264", "yuv420p", {"preset": "superfast", "crf": "23", "bf": "0", "g": "25"})


@dataclass
class NativeFrame:
    """The `Frame.native` of a video: the upright frame in its own pixel format, and the packets demuxed with it."""

    decoded: av.VideoFrame
    source: StreamParameters
    packets: list[AuxiliaryPacket] = field(default_factory=list)


class _FrameFormat(NamedTuple):
    width: int
    height: int
    pixel_format: str
    matrix: int
    colour_range: int


class _OutputSettings(NamedTuple):
    source: StreamParameters
    encoder: EncoderSettings
    frame_format: _FrameFormat


def _get_frame_format(frame: av.VideoFrame) -> _FrameFormat:
    return _FrameFormat(frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range)


class _VideoWriter:
    def __init__(
        self, container: Any, container_format: ContainerFormat, first_frame: av.VideoFrame, settings: _OutputSettings
    ) -> None:
        self._container = container
        self._source = source = settings.source
        self._format = settings.frame_format
        self._aspect_ratio = first_frame.width / first_frame.height
        self._painter = FramePainter()
        self._side_data_chain = FilterChain()
        # Side data may include EXIF. The H.264 and HEVC encoders ignore that, and take closed captions from it.
        self._side_data_filter = "null" if settings.encoder.name in ("libx264", "libx265") else "sidedata=mode=delete"
        self._conversion_chain = FilterChain()
        self._durations: dict[int, int] = {}
        self._last_pts = -1
        self._stream = self._add_video_stream(settings.encoder, first_frame)
        self._stream_writers = create_stream_writers(
            container, container_format, source.auxiliary_streams, source.start_time
        )
        width, height, pixel_format = self._format[:3]
        with translate_av_errors(f"cannot encode {width}x{height} {pixel_format} with {settings.encoder.name}"):
            open_encoder(self._stream.codec_context)

    def _add_video_stream(self, settings: EncoderSettings, first_frame: av.VideoFrame) -> Any:
        source = self._source
        rate = Fraction(source.frame_rate).limit_denominator(1001)
        stream = self._container.add_stream(settings.name, rate=rate, options=settings.options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.colorspace, encoder.color_range = self._format
        if settings.name in _WHOLE_CHROMA_ENCODERS:
            step_x, step_y = get_subsampling(encoder.format)
            encoder.width += encoder.width % step_x
            encoder.height += encoder.height % step_y
        encoder.color_primaries = first_frame.color_primaries
        encoder.color_trc = first_frame.color_trc
        encoder.chroma_sample_location = first_frame.chroma_location
        encoder.sample_aspect_ratio = source.sample_aspect_ratio
        stream.time_base = encoder.time_base = source.time_base
        encoder.thread_type = "AUTO"
        if settings.name == "libx265" and self._container.format.name in _QUICKTIME_MUXERS:
            encoder.codec_tag = "hvc1"  # Apple's players reject FFmpeg's default, hev1.
        if source.timecode:
            stream.metadata["timecode"] = source.timecode
        return stream

    def add_frame(self, frame: Frame, pixels: np.ndarray, mask: np.ndarray | None) -> None:
        """Encode `frame`, with `pixels` where `mask` is true. A `mask` of None selects nothing."""
        for auxiliary in frame.native.packets:
            if writer := self._stream_writers.get(auxiliary.packet.stream_index):
                writer.add_packet(auxiliary)
        if frame.alpha is not None:
            pixels, mask = self._erase_invisible_pixels(pixels, frame.alpha, mask)
        # A filter returns a new reference, which can be modified without affecting other outputs.
        (output,) = self._side_data_chain.filter_frame(frame.native.decoded, [self._side_data_filter])
        if mask is not None:
            self._painter.paint_frame(output, pixels, mask)
        (output,) = self._conversion_chain.filter_frame(output, self._get_conversion_filters(output))
        output = pad_frame(output, self._stream.codec_context.width, self._stream.codec_context.height)
        source = self._source
        time = (frame.timestamp or 0) + source.first_frame_time - source.start_time
        output.time_base = source.time_base
        output.pts = self._last_pts = max(self._last_pts + 1, round(time / source.time_base))
        output.duration = self._durations[output.pts] = max(1, round(frame.duration / source.time_base))
        output.pict_type = PictureType.NONE  # Otherwise the encoder would be forced to use the source's frame types.
        self._encode_frame(output)

    def flush(self) -> None:
        self._encode_frame(None)
        for writer in self._stream_writers.values():
            writer.flush()

    def _erase_invisible_pixels(
        self, pixels: np.ndarray, alpha: np.ndarray, mask: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Extend `mask` to the transparent pixels, whose colours a player that ignores alpha would show."""
        mask = np.zeros(alpha.shape, bool) if mask is None else mask
        alpha = np.where(mask, np.uint8(255), alpha)
        if has_alpha(av.VideoFormat(self._format.pixel_format)):
            return np.dstack([pixels, alpha]), mask | (alpha == 0)
        over_black = cv2.multiply(pixels, cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB), scale=1 / 255)
        return over_black, mask | (alpha < 255)

    def _get_conversion_filters(self, frame: av.VideoFrame) -> list[str]:
        target = self._format
        if _get_frame_format(frame) == target:
            return []
        filters = []
        if frame.colorspace != target.matrix and not frame.format.is_rgb:
            filters.append(f"setparams=colorspace={infer_matrix(frame)}")
        # A frame of another shape than the first is fitted between black bars.
        ratio = frame.width / frame.height / self._aspect_ratio
        size = max(1, round(target.width * min(1, ratio))), max(1, round(target.height / max(1, ratio)))
        filters.append("scale={}:{}".format(*size))
        filters.append(f"format={target.pixel_format}:color_spaces={target.matrix}:color_ranges={target.colour_range}")
        if size != (target.width, target.height):
            filters.append(f"pad={target.width}:{target.height}:-1:-1")
        return filters

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, packet.duration)
            self._container.mux(packet)


@contextmanager
def _open_writer(
    path: Path, container_format: ContainerFormat, get_settings: Callable[[NativeFrame], _OutputSettings]
) -> Iterator[AddFrame]:
    """`get_settings` is called with the first frame."""
    options = {"movflags": "+faststart"} if container_format.muxer in _QUICKTIME_MUXERS else {}
    writer: _VideoWriter | None = None

    def add_frame(frame: Frame, pixels: np.ndarray, mask: np.ndarray | None = None) -> None:
        nonlocal writer
        if writer is None:
            writer = _VideoWriter(container, container_format, frame.native.decoded, get_settings(frame.native))
        if mask is None and pixels is not frame.pixels:
            mask = compute_changed_mask(frame, pixels)
        writer.add_frame(frame, pixels, mask)

    with (
        translate_av_errors("the output video cannot be written"),
        av.open(path.absolute(), "w", container_format.muxer, container_options=options) as container,
    ):
        yield add_frame
        if writer is not None:
            writer.flush()


def open_copy(path: Path, suffix: str, options: EncodingOptions) -> AbstractContextManager[AddFrame]:
    """Write the added frames of one video to `path`, in the container format of `suffix`."""
    container_format = CONTAINER_FORMATS[suffix]
    if options.codec is not None:
        options = replace(options, codec=resolve_codec(options.codec, suffix))

    def get_settings(native: NativeFrame) -> _OutputSettings:
        source = native.source
        if options.mute:  # Subtitles transcribe the audio, so they are omitted with it.
            source = replace(source, auxiliary_streams=(), start_time=source.first_frame_time)
        encoder = select_encoder(native.decoded, source, container_format, options)
        return _OutputSettings(source, encoder, _select_frame_format(native.decoded, encoder))

    return _open_writer(path, container_format, get_settings)


def _select_frame_format(frame: av.VideoFrame, encoder: EncoderSettings) -> _FrameFormat:
    """Keep the frame's colour matrix and range, unless the encoder cannot store them."""
    matrix, colour_range = frame.colorspace, frame.color_range
    if av.VideoFormat(encoder.pixel_format).is_rgb:
        matrix, colour_range = RGB_MATRIX, ColorRange.JPEG
    elif encoder.name == "mjpeg":
        matrix, colour_range = BT601_MATRIX, ColorRange.JPEG
    elif frame.format.is_rgb:
        matrix, colour_range = BT709_MATRIX, ColorRange.MPEG
    elif encoder.name == "libx264" and encoder.pixel_format.startswith("gray"):
        colour_range = ColorRange.JPEG  # Grey H.264 is decoded as YUV, whose default range is not the full one.
    elif encoder.name in MOV_EDITING_CODECS:
        colour_range = ColorRange.MPEG
    return _FrameFormat(frame.width, frame.height, encoder.pixel_format, matrix, int(colour_range))


@contextmanager
def open_preview(path: Path, max_side: int | None = None) -> Iterator[Callable[[Frame], None]]:
    """Write the added frames of one video to `path` as an MP4 file that browsers play, with its first audio stream.

    The preview is upright 8-bit H.264 with square pixels, and is downscaled so that no side exceeds `max_side`.
    Each frame is shown from `frame.timestamp` for `frame.duration` seconds.
    """

    def get_settings(native: NativeFrame) -> _OutputSettings:
        source = native.source
        size = float(native.decoded.width * source.sample_aspect_ratio), native.decoded.height
        scale = min(1.0, (max_side or math.inf) / max(size))
        width, height = (max(1, round(side * scale)) for side in size)
        source = replace(
            source,
            sample_aspect_ratio=Fraction(1),
            timecode=None,
            start_time=source.first_frame_time,
            auxiliary_streams=tuple(filter(is_decodable_audio, source.auxiliary_streams))[:1],
        )
        frame_format = _FrameFormat(width, height, _PREVIEW_ENCODER.pixel_format, BT709_MATRIX, int(ColorRange.MPEG))
        return _OutputSettings(source, _PREVIEW_ENCODER, frame_format)

    with _open_writer(path, _PREVIEW_CONTAINER, get_settings) as add_frame:
        yield lambda frame: add_frame(frame, frame.pixels)
