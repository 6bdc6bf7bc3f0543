"""Creating and inspecting video files with PyAV alone, so that the tests do not rely on the code under test."""

from fractions import Fraction

import av
import numpy as np
from support import PORTRAIT

from unitbox.media.frames import EncodingOptions
from unitbox.media.sources import open_media
from unitbox.media.video_codecs import open_encoder

PICTURE = PORTRAIT[:240, :320]
PAN = [PORTRAIT[:240, 2 * step : 2 * step + 320] for step in range(48)]
MILLISECOND = Fraction(1, 1000)


def encode_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    *,
    options=None,
    tags=None,
    times=None,
    last_duration=40,
    audio=None,
    audio_rate=48000,
    audio_lead=0,
    metadata=None,
    muxer=None,
    muxer_options=None,
):
    """Write RGB or RGBA arrays, or `av.VideoFrame`s, at `times` in milliseconds, which default to 25 frames/s.

    `tags` are attributes of the video encoder. `audio` names an encoder, whose tone starts `audio_lead` ms early.
    """
    time_base = MILLISECOND if times else Fraction(1, 25)
    times = times or [40 * index for index in range(len(frames))]
    ticks = [round(time * MILLISECOND / time_base) for time in [*times, times[-1] + last_duration]]
    durations = dict(zip(ticks, np.diff(ticks).tolist(), strict=False))
    frames = [frame if isinstance(frame, av.VideoFrame) else to_av_frame(frame) for frame in frames]
    with av.open(path, "w", muxer, container_options=muxer_options or {}) as container:
        quiet = {"libx265": {"x265-params": "log-level=none"}, "libvpx-vp9": {"cpu-used": "8"}}.get(codec, {})
        video = container.add_stream(codec, rate=25, options=quiet | (options or {}))
        video.metadata.update(metadata or {})
        encoder = video.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frames[0].width, frames[0].height, pixel_format
        encoder.time_base = time_base
        encoder.max_b_frames = 0
        for name, value in (tags or {}).items():
            setattr(encoder, name, value)
        open_encoder(encoder)
        if audio:
            stream = container.add_stream(audio, rate=audio_rate, layout="mono")
            stream.codec_context.bit_rate = 64000
            stream.metadata.update({"language": "fra", "title": "Alice"})
            sample_count = audio_rate * (times[-1] + last_duration - times[0] + audio_lead) // 1000
            tone = np.sin(np.arange(sample_count) / 9, dtype=np.float32)[None] / 2
            samples = av.AudioFrame.from_ndarray(tone, format="fltp", layout="mono")
            samples.sample_rate, samples.pts = audio_rate, (times[0] - audio_lead) * audio_rate // 1000
            pending = stream.encode(samples) + stream.encode()
        else:
            pending = []
        for frame, pts in zip([*frames, None], ticks, strict=True):
            if frame is not None:
                frame = frame.reformat(format=pixel_format)
                frame.pts, frame.time_base = pts, time_base
                for name in (tags or {}).keys() & {"colorspace", "color_range", "color_primaries", "color_trc"}:
                    setattr(frame, name, tags[name])
            for packet in video.encode(frame):
                packet.duration = durations[packet.pts]
                pending.append(packet)
        container.mux(sorted(pending, key=lambda packet: packet.dts * packet.time_base))
    return path


def to_av_frame(pixels):
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgba" if pixels.shape[2] == 4 else "rgb24")


def remux(sources, path, shift=0.0, *, parallel=False):
    """Copy the packets of `sources`, `shift` seconds later, one file after another or as `parallel` streams."""
    with av.open(path, "w") as target:
        containers = [av.open(source) for source in sources]
        streams = [
            [target.add_stream_from_template(stream) for stream in container.streams]
            for container in (containers if parallel else containers[:1])
        ]
        for index, container in enumerate(containers):
            with container:
                for packet in (packet for packet in container.demux() if packet.size):
                    offset = round(shift / packet.time_base)
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = streams[index if parallel else 0][packet.stream_index]
                    target.mux(packet)
                if not parallel:
                    shift += container.duration / av.time_base
    return path


def copy_video(source, paint=lambda frame: (frame.pixels,), **options):
    """Copy `source` without detection. `paint` returns the pixels, and optionally the mask, for a frame."""
    with open_media(source) as reader:
        path = source.with_name(f"copy-{source.name}{reader.added_suffix()}")
        with reader.copy(path, path.suffix, EncodingOptions(**options)) as add_frame:
            for frame in reader.frames():
                add_frame(frame, *paint(frame))
    return path


def decode_video(path, decoder_name=None):
    with av.open(path) as container:
        if decoder_name is None:
            return list(container.decode(video=0))
        decoder = av.CodecContext.create(decoder_name, "r")
        return [frame for packet in container.demux(video=0) for frame in decoder.decode(packet)]


def get_planes(frame):
    """Return the samples of each plane of a planar frame, as integer arrays."""
    dtype = np.uint8 if frame.format.components[0].bits <= 8 else np.uint16
    return [np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width].astype(int) for p in frame.planes]


def get_codec(path):
    """Return the video's codec, profile and pixel format."""
    with av.open(path) as container:
        decoder = container.streams.video[0].codec_context
        return decoder.codec.canonical_name, decoder.profile, decoder.pix_fmt


def get_duration(path):
    with av.open(path) as container:
        return container.duration / av.time_base


def decode_audio(path):
    """Return the decoded frames of the first audio stream."""
    with av.open(path) as container:
        return list(container.decode(audio=0))


def measure_audio_duration(path):
    return sum(frame.samples / frame.sample_rate for frame in decode_audio(path))
