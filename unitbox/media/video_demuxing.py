"""Demuxing and decoding a video file, with continuous timestamps and checks for damage and for skipped streams."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import av
from av.format import Flags
from av.stream import Disposition

from unitbox.errors import UnitBoxError
from unitbox.media.pixels import check_size

MAX_FRAME_PIXELS = 40_000_000
_DEMUXER_OPTIONS = {
    # A playlist could name other files or hosts, so only real containers are opened.
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf",
    "fflags": "-genpts",  # Generated timestamps are wrong in AVI and across a discontinuity.
}
_DECODER_OPTIONS: dict[str, Any] = {"max_pixels": str(MAX_FRAME_PIXELS)}  # Opening a file already decodes a frame.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders ignore the alpha channel.
_MAX_SINGLE_THREAD_PIXELS = 640 * 360  # Up to this size, decoder threads add a fifth to the CPU time.
_THUMBNAIL = Disposition.attached_pic | Disposition.timed_thumbnails
_DURATION_TOLERANCE_FRAMES = 2.5
_DURATION_TOLERANCE_SECONDS = 0.5  # FLV and ASF include buffering and start offsets in their duration.
_MAX_MATROSKA_HEADER_BYTES = 256
_MAX_FORWARD_JUMP_SECONDS = 10  # Both limits are those of the ffmpeg command.
_MAX_BACKWARD_JUMP_SECONDS = 0.1


@dataclass
class AuxiliaryPacket:
    """An audio or subtitle packet. Several outputs may transcode it, but its decoder must receive it only once."""

    packet: Any

    @cached_property
    def decoded(self) -> list[tuple[int | None, av.AudioFrame]]:
        """The audio frames, each with its original pts, which the outputs overwrite."""
        try:
            return [(frame.pts, frame) for frame in self.packet.decode()]
        except av.InvalidDataError as error:
            if self.packet.stream.codec_context.frame_num:
                raise UnitBoxError(f"audio stream {self.packet.stream_index} is damaged; pass --mute") from error
            return []  # A broadcast may start before the first packet that configures the decoder.


class _DiscontinuityCorrector:
    """Shifts timestamps that restart or jump, as in concatenated MPEG files, so that they continue."""

    def __init__(self) -> None:
        self._latest_offset = 0.0
        # By stream index, because the streams reach a discontinuity at different positions in the file.
        self._offsets: dict[int, float] = {}
        self._expected_times: dict[int, float] = {}

    def correct_packet(self, packet: Any) -> None:
        index, time_base = packet.stream_index, float(packet.time_base)
        offset = self._offsets.get(index, self._latest_offset)
        if packet.dts is not None and packet.stream.type != "subtitle":
            time = packet.dts * time_base
            if not self._is_continuous(index, time + offset):
                offset = self._latest_offset
            if not self._is_continuous(index, time + offset):
                presentation_time = time if packet.pts is None else packet.pts * time_base
                offset = max(self._expected_times.values()) - presentation_time
                offset = self._latest_offset = max(offset, self._expected_times.get(index, -math.inf) - time)
            self._offsets[index] = offset
            self._expected_times[index] = time + offset + (packet.duration or 0) * time_base
        if shift := round(offset / time_base):
            packet.pts, packet.dts = (None if ticks is None else ticks + shift for ticks in (packet.pts, packet.dts))

    def _is_continuous(self, index: int, time: float) -> bool:
        earliest = self._expected_times.get(index, -math.inf) - _MAX_BACKWARD_JUMP_SECONDS
        return earliest <= time <= max(self._expected_times.values(), default=time) + _MAX_FORWARD_JUMP_SECONDS


def open_container(path: Path) -> Any:
    # With merge_pmt_versions, an MPEG-TS stream whose PID changes remains one stream.
    options = _DECODER_OPTIONS | {"merge_pmt_versions": "1"}
    return av.open(path.absolute(), options=options, container_options=_DEMUXER_OPTIONS)


def get_tag(stream_or_container: Any, name: str) -> str | None:
    """Return the metadata value for the lower-case `name`. Matroska stores names in upper case."""
    return stream_or_container.metadata.get(name) or stream_or_container.metadata.get(name.upper())


class Demuxer:
    """Decodes the video stream of `container`, and collects its audio and subtitle packets."""

    def __init__(self, path: Path, container: Any) -> None:
        streams = [stream for stream in container.streams.video if not stream.disposition & _THUMBNAIL]
        if not streams:
            raise UnitBoxError(f"{path}: the file has no video stream")
        self._path = path
        self._container = container
        self._format_name = container.format.name.split(",")[0]
        self.allows_discontinuities = bool(container.format.flags & Flags.ts_discont.value)
        # An MPEG-TS file may declare streams that it has no packets for.
        streams = [stream for stream in streams if stream.codec_context and stream.codec_context.width]
        if not streams:
            raise UnitBoxError(
                f"{path}: the video stream cannot be decoded, or is over the limit of 40 megapixels per frame"
            )
        self.stream = streams[0]
        check_size(str(path), self.stream.codec_context.width, self.stream.codec_context.height, MAX_FRAME_PIXELS)
        self.frame_rate = float(self.stream.guessed_rate or 25)
        self._pending_packets: list[AuxiliaryPacket] = []
        self._priming_packets: dict[int, Any] = {}
        self._frame_count = 0
        self._end_time = 0.0
        self._end_position = 0
        self._last_video_time = math.inf
        self._max_frame_interval = 0.0

    def decode_frames(self) -> Iterator[av.VideoFrame]:
        decoder = self._create_decoder()
        has_keyframe = False
        for packet in self._demux_packets():
            if packet.stream_index == self.stream.index:
                has_keyframe = has_keyframe or packet.is_keyframe
                yield from self._decode_packet(decoder, packet, has_keyframe)
            elif packet.stream.type in ("audio", "subtitle"):
                self._add_pending_packet(packet)
            elif packet.stream.type == "video" and not packet.stream.disposition & _THUMBNAIL:
                raise self._create_stream_error(f"stream {packet.stream_index} is a second video stream")
        yield from self._decode_packet(decoder, None, has_keyframe)
        self._check_late_streams()
        if not self._frame_count or self._is_before_declared_end():
            raise self._create_damage_error()

    def pop_pending_packets(self) -> list[AuxiliaryPacket]:
        """Return the audio and subtitle packets that were demuxed since the last call."""
        packets, self._pending_packets = self._pending_packets, []
        return packets

    def get_video_end_time(self) -> float:
        """Return the time at which the last frame ends, where its own duration does not tell, else -inf."""
        if self._format_name == "mov" and self.stream.duration:
            return self._get_track_end_time()
        return self._last_video_time + 1 / self.frame_rate if self._format_name == "ogg" else -math.inf

    def _create_decoder(self) -> Any:
        decoder = self.stream.codec_context
        if get_tag(self.stream, "alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
            source, decoder = decoder, av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
            for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
                setattr(decoder, tag, getattr(source, tag))
        decoder.thread_type = "AUTO"
        if self.stream.codec_context.width * self.stream.codec_context.height <= _MAX_SINGLE_THREAD_PIXELS:
            decoder.thread_count = 1
        decoder.options = dict(_DECODER_OPTIONS)
        return decoder

    def _decode_packet(self, decoder: Any, packet: Any, has_keyframe: bool) -> Iterator[av.VideoFrame]:
        # The MPEG demuxers also mark the intact packets at a discontinuity as corrupt.
        if packet is not None and packet.is_corrupt and has_keyframe and not self.allows_discontinuities:
            raise self._create_damage_error()
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError as error:
            if has_keyframe:
                raise self._create_damage_error() from error
            return  # A broadcast may start in the middle of a group of pictures.
        for frame in frames:
            if frame.is_corrupt:
                raise self._create_damage_error()
            frame.pts = frame.best_effort_timestamp
            frame.time_base = self.stream.time_base
            self._frame_count += 1
            yield frame

    def _add_pending_packet(self, packet: Any) -> None:
        if not packet.is_discard:
            priming_packet = self._priming_packets.pop(packet.stream_index, None)
            if priming_packet is not None and priming_packet.pts < packet.pts:
                self._pending_packets.append(AuxiliaryPacket(priming_packet))
            self._pending_packets.append(AuxiliaryPacket(packet))
        elif packet.stream.type == "audio":
            # Of the audio that an edit list trims, a decoder needs only the last packet.
            self._priming_packets[packet.stream_index] = packet

    def _demux_packets(self) -> Iterator[Any]:
        corrector = _DiscontinuityCorrector()
        for packet in self._container.demux():
            if self.allows_discontinuities and packet.stream.type in ("video", "audio", "subtitle"):
                corrector.correct_packet(packet)
            if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                time_base = float(packet.time_base)
                time = ticks * time_base
                if self._format_name == "matroska":
                    self._check_skipped_data(packet, time)
                self._end_time = max(self._end_time, time + (packet.duration or 0) * time_base)
                if packet.stream_index == self.stream.index:
                    self._max_frame_interval = max(self._max_frame_interval, time - self._last_video_time)
                    self._last_video_time = time
            if packet.size:  # Theora repeats a frame with an empty packet, which would drain the decoder.
                yield packet

    def _check_skipped_data(self, packet: Any, time: float) -> None:
        """The Matroska demuxer skips damaged data without an error, which leaves a gap in both position and time."""
        position = packet.pos or 0
        if (
            position > self._end_position + _MAX_MATROSKA_HEADER_BYTES
            and time > self._last_video_time + _DURATION_TOLERANCE_FRAMES / self.frame_rate
            and self._is_before_declared_end()
        ):
            raise self._create_damage_error()
        # Laced packets share a position, and side data holds the alpha channel.
        size = packet.size + sum(side_data.data_size for side_data in packet.iter_sidedata())
        self._end_position = max(position, self._end_position) + size

    def _check_late_streams(self) -> None:
        """PyAV skips the streams that first occur after the file was opened. Only the format dump lists them."""
        if self.allows_discontinuities or self._format_name == "flv":
            log_level = av.logging.get_level()
            av.logging.set_level(av.logging.INFO)  # Only while the decoder is idle: logging from its threads can crash.
            dump = self._container.dumps_format()
            av.logging.set_level(log_level)
            for index, media_type in re.findall(r"^ *Stream #0:(\d+)\S*: (Video|Audio)", dump, re.MULTILINE):
                if int(index) >= len(self._container.streams):
                    raise self._create_stream_error(f"{media_type.lower()} stream {index} starts in mid-file")

    def _get_track_end_time(self) -> float:
        return float(((self.stream.start_time or 0) + (self.stream.duration or 0)) * self.stream.time_base)

    def _is_before_declared_end(self) -> bool:
        if self._format_name == "avi":
            declared_end = float(self.stream.frames * self.stream.time_base)
        elif self._format_name == "mov":
            declared_end = self._get_track_end_time()
        elif self.allows_discontinuities or not self._container.duration:
            return False  # The duration is only an estimate, or this is a live recording.
        else:
            declared_end = self._container.duration / av.time_base
            if self._format_name != "matroska":
                declared_end -= _DURATION_TOLERANCE_SECONDS
        tolerance = max(_DURATION_TOLERANCE_FRAMES / self.frame_rate, self._max_frame_interval)
        return self._end_time < declared_end - tolerance

    def _create_damage_error(self) -> UnitBoxError:
        return UnitBoxError(f"{self._path}: the video is damaged or truncated after {self._frame_count} frames")

    def _create_stream_error(self, reason: str) -> UnitBoxError:
        return UnitBoxError(
            f"{self._path}: {reason}, which is not supported; extract each video stream N into its own file with "
            "`ffmpeg -probesize 2G -analyzeduration 1000G -i INPUT -map 0:v:N -map 0:a? -c copy OUTPUT.mkv`"
        )
