"""Writing a video's audio and subtitle streams to a copy."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import av

from unitbox.errors import UnitBoxError
from unitbox.media.video_codecs import ContainerFormat
from unitbox.media.video_demuxing import AuxiliaryPacket

_FALLBACK_SAMPLE_RATE = 48_000
_BIT_RATE_PER_CHANNEL = 96_000
_MIN_PACKET_STEP_SECONDS = 0.001
# Drones and dashcams record their position as subtitles: a pair of decimal degrees, a GPS field or an NMEA sentence.
_GPS_CUE = re.compile(rb"\d\.\d{4}.{1,80}\d\.\d{4}|GPS ?[(:]|G[A-Z](RMC|GGA),", re.DOTALL)
_TEXT_SUBTITLE_CODECS = ("mov_text", "subrip", "ass", "webvtt")


class StreamWriter(ABC):
    @abstractmethod
    def add_packet(self, auxiliary: AuxiliaryPacket) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Write what is still buffered."""


def create_stream_writers(
    container: Any, container_format: ContainerFormat, sources: Iterable[Any], start_time: float
) -> dict[int, StreamWriter]:
    """Return a writer for each stream in `sources`, by its index. `start_time` becomes time 0 in `container`."""
    writers: dict[int, StreamWriter] = {}
    for source in sources:
        codec = source.codec_context.codec.canonical_name if source.codec_context else source.name
        shift = round(start_time / source.time_base)
        if is_decodable_audio(source):
            if codec in container_format.copied_codecs:
                writers[source.index] = _AudioCopier(container, source, shift)
            else:
                writers[source.index] = _AudioTranscoder(container, container_format, source, shift)
        elif source.type == "subtitle" and codec in container_format.copied_codecs:
            writers[source.index] = _SubtitleCopier(container, source, shift, codec in _TEXT_SUBTITLE_CODECS)
        elif codec != "apple_apac":  # An iPhone's spatial audio is a second rendition of its AAC stream.
            writers[source.index] = _UnsupportedStream(source, codec, container_format.muxer)
    return writers


def is_decodable_audio(stream: Any) -> bool:
    return stream.type == "audio" and bool(stream.codec_context and stream.codec_context.sample_rate)


class _UnsupportedStream(StreamWriter):
    """Fails only when a packet arrives, because MPEG-TS files declare streams that have none."""

    def __init__(self, source: Any, codec: str | None, muxer: str) -> None:
        self._message = (
            f"{source.type} stream {source.index} (codec {codec or 'unknown'}) cannot be written to {muxer}; "
            f"pass --mute, or remove it with `ffmpeg -i INPUT -map 0 -map -0:{source.index} -c copy OUTPUT`"
        )

    def add_packet(self, auxiliary: AuxiliaryPacket) -> None:
        raise UnitBoxError(self._message)


class _OutputStream(StreamWriter):
    def __init__(self, stream: Any, source: Any, shift: int) -> None:
        self._stream = stream
        self._shift = shift
        self._last_dts: int | None = None
        self._last_duration = 0
        stream.disposition = source.disposition
        stream.metadata.clear()
        if source.language:
            stream.metadata["language"] = source.language

    def _mux_audio(self, packet: Any) -> None:
        """A packet whose timestamp is missing or does not increase follows the previous one, so no audio is lost."""
        # A smaller step could round to zero in the output's time base.
        min_step = min(self._last_duration // 2, math.ceil(_MIN_PACKET_STEP_SECONDS / packet.time_base))
        if self._last_dts is not None and (packet.dts is None or packet.dts < self._last_dts + min_step):
            packet.dts = self._last_dts + self._last_duration
        packet.pts = packet.dts = self._last_dts = packet.dts or 0
        self._last_duration = packet.duration or 0
        self._stream.container.mux(packet)

    def _copy_packet(self, source: Any) -> Any:
        """Muxing modifies a packet, and other outputs may still need `source`."""
        packet = av.Packet(bytes(source))
        ticks = source.dts if source.pts is None else source.pts
        packet.pts = packet.dts = None if ticks is None else ticks - self._shift
        packet.duration = source.duration
        packet.time_base = source.time_base
        packet.is_keyframe = source.is_keyframe
        packet.stream = self._stream
        return packet


class _AudioCopier(_OutputStream):
    def __init__(self, container: Any, source: Any, shift: int) -> None:
        super().__init__(container.add_stream_from_template(source, opaque=True), source, shift)
        self._is_adts = source.codec_context.name == "aac" and source.container.format.name == "mpegts"
        self._adts_configuration: tuple[int, int] | None = None

    def add_packet(self, auxiliary: AuxiliaryPacket) -> None:
        packet = self._copy_packet(auxiliary.packet)
        if self._is_adts and (header := bytes(packet)[:4])[:1] == b"\xff" and len(header) == 4:
            # The copy stores the sample rate and the channel layout only once.
            configuration = header[2] & 0x3D, header[3] & 0xC0
            if self._adts_configuration not in (None, configuration):
                raise UnitBoxError(
                    f"audio stream {auxiliary.packet.stream_index} changes its sample rate or channels in mid-file; "
                    "pass --mute, or convert it with `ffmpeg -i INPUT -c:v copy -c:a aac OUTPUT.mkv`"
                )
            self._adts_configuration = configuration
        self._mux_audio(packet)


class _SubtitleCopier(_OutputStream):
    def __init__(self, container: Any, source: Any, shift: int, is_text: bool) -> None:
        super().__init__(container.add_stream_from_template(source, opaque=True), source, shift)
        self._is_text = is_text

    def add_packet(self, auxiliary: AuxiliaryPacket) -> None:
        packet = self._copy_packet(auxiliary.packet)
        if packet.pts is None or (self._is_text and _GPS_CUE.search(bytes(packet))):
            return
        packet.pts = packet.dts = self._last_dts = max(packet.pts, self._last_dts or 0)
        self._stream.container.mux(packet)


class _AudioTranscoder(_OutputStream):
    def __init__(self, container: Any, container_format: ContainerFormat, source: Any, shift: int) -> None:
        decoder = source.codec_context
        is_lossy = decoder.codec.lossy
        encoder = container_format.lossy_audio_encoder if is_lossy else container_format.lossless_audio_encoder
        rates = av.Codec(encoder, "w").audio_rates
        rate = decoder.sample_rate if not rates or decoder.sample_rate in rates else _FALLBACK_SAMPLE_RATE
        channel_count = decoder.layout.nb_channels
        stream = container.add_stream(encoder, rate=rate, layout=f"{channel_count}c")
        if encoder == "flac":
            stream.codec_context.format = "s16" if decoder.format.bits <= 16 else "s32"
        stream.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * channel_count
        super().__init__(stream, source, shift)
        self._resampler: av.AudioResampler | None = None
        self._input_format: tuple[object, ...] = ()

    def add_packet(self, auxiliary: AuxiliaryPacket) -> None:
        for pts, frame in auxiliary.decoded:
            frame.pts = None if pts is None else pts - self._shift
            if (input_format := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._input_format:
                self._resample_frame(None)
                encoder = self._stream.codec_context
                self._resampler = av.AudioResampler(encoder.format, encoder.layout, encoder.sample_rate)
                self._input_format = input_format
            self._resample_frame(frame)

    def flush(self) -> None:
        self._resample_frame(None)
        self._encode_frame(None)

    def _resample_frame(self, frame: av.AudioFrame | None) -> None:
        if self._resampler is not None:
            for resampled in self._resampler.resample(frame):
                self._encode_frame(resampled)

    def _encode_frame(self, frame: av.AudioFrame | None) -> None:
        for packet in self._stream.encode(frame):
            self._mux_audio(packet)
