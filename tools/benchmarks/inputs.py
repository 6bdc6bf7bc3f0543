"""Reading the benchmarks' inputs."""

from unitbox.media.sources import open_media


def read_frames(path):
    """Yield the RGB pixels of each frame of a video."""
    with open_media(path) as reader:
        yield from (frame.pixels for frame in reader.frames())
