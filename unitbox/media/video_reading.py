"""Reading a video file, through PyAV, as the frames that a player shows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from unitbox.media.frames import DEFAULT_ENCODING, AddFrame, EncodingOptions, Frame
from unitbox.media.video_codecs import CONTAINER_FORMATS, MOV_EDITING_CODECS, StreamParameters
from unitbox.media.video_demuxing import Demuxer, get_tag, open_container
from unitbox.media.video_errors import translate_av_errors
from unitbox.media.video_filters import DisplayFilter
from unitbox.media.video_pixels import RgbConverter
from unitbox.media.video_writing import NativeFrame, open_copy


class VideoReader:
    def __init__(self, path: Path, container: Any) -> None:
        self.path = path
        self._container = container
        self._demuxer = Demuxer(path, container)
        self._stream = self._demuxer.stream
        self._codec = self._stream.codec_context.codec.canonical_name
        self._display_filter = DisplayFilter(self._stream)
        self._converter = RgbConverter()

    def frames(self) -> Iterator[Frame]:
        """Each frame is yielded once the next one is decoded, whose timestamp gives its duration."""
        previous: Any = None
        with translate_av_errors(self.path):
            for decoded in self._display_filter.filter_frames(self._demuxer.decode_frames()):
                frame = self._create_frame(decoded, previous)
                if previous is not None:
                    previous.duration = frame.timestamp - previous.timestamp
                    previous.native.packets = self._demuxer.pop_pending_packets()
                    yield previous
                previous = frame
        remaining = self._demuxer.get_video_end_time() - previous.native.source.first_frame_time - previous.timestamp
        if remaining > 0:
            previous.duration = remaining
        previous.native.packets = self._demuxer.pop_pending_packets()
        yield previous

    def added_suffix(self) -> str:
        if self.path.suffix.lower() in CONTAINER_FORMATS:
            return ""
        return ".mov" if self._codec in MOV_EDITING_CODECS else ".mkv"  # Video editors do not open Matroska.

    def copy(
        self, path: Path, suffix: str, options: EncodingOptions = DEFAULT_ENCODING
    ) -> AbstractContextManager[AddFrame]:
        return open_copy(path, suffix, options)

    def _create_frame(self, decoded: av.VideoFrame, previous: Any) -> Frame:
        time = decoded.time
        if previous is None:
            source = self._get_stream_parameters(time or 0.0)
            frame_index = 0
            timestamp = 0.0
        else:
            source = previous.native.source
            frame_index = previous.frame_index + 1
            if time is None or (timestamp := time - source.first_frame_time) <= previous.timestamp:
                timestamp = previous.timestamp + previous.duration
        duration = decoded.duration * float(decoded.time_base) or 1 / source.frame_rate
        pixels, alpha = self._converter.convert_frame(decoded)
        return Frame(
            str(self.path),
            decoded.width,
            decoded.height,
            pixels,
            frame_index,
            timestamp,
            duration,
            alpha=alpha,
            native=NativeFrame(decoded, source),
        )

    def _get_stream_parameters(self, first_frame_time: float) -> StreamParameters:
        container, stream = self._container, self._stream
        ratio = stream.sample_aspect_ratio
        sample_aspect_ratio = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
        start_time = first_frame_time
        if container.streams.audio:
            start_time = min(start_time, max(0, container.start_time or 0) / av.time_base)
        return StreamParameters(
            codec=self._codec,
            profile=stream.profile or "",
            bit_rate=self._estimate_bit_rate(),
            frame_rate=self._demuxer.frame_rate,
            time_base=stream.time_base,
            sample_aspect_ratio=1 / sample_aspect_ratio if self._display_filter.is_transposed else sample_aspect_ratio,
            timecode=get_tag(stream, "timecode") or get_tag(container, "timecode"),
            start_time=start_time,
            first_frame_time=first_frame_time,
            auxiliary_streams=(*container.streams.audio, *container.streams.subtitles),
        )

    def _estimate_bit_rate(self) -> int:
        if self._demuxer.allows_discontinuities:
            return 0  # The container's rate is derived from its timestamps.
        decoders = [stream.codec_context for stream in self._container.streams.audio if stream.codec_context]
        audio_rate = sum(decoder.bit_rate or 0 for decoder in decoders)
        return self._stream.codec_context.bit_rate or max(0, (self._container.bit_rate or 0) - audio_rate)


@contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    with translate_av_errors(path):
        container = open_container(path)
    with container:
        yield VideoReader(path, container)
