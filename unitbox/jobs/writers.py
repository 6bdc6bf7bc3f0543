"""The writers of copies and crops, and the choice of a writer for each kind of output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from unitbox.detection.detector import Detector
from unitbox.faces import Faces
from unitbox.jobs.labelling import YoloWriter
from unitbox.jobs.options import JobOptions
from unitbox.jobs.results import CROP_KEYS
from unitbox.media.frames import EncodingOptions, MediaReader
from unitbox.media.saving import STILL_SUFFIXES
from unitbox.output_writer import FrameResult, JobSummary, OutputWriter, SourceOutputs, WriteFrame, write_image
from unitbox.outputs import align, crop, draw, draw_heatmap
from unitbox.outputs.anonymisation import mask_faces

# Returns the `pixels` and `mask` arguments of `AddFrame`.
PaintFrame = Callable[[FrameResult], tuple[np.ndarray, np.ndarray | None]]


def create_writer(kind: str, detector: Detector, options: JobOptions, source_names: Sequence[str]) -> OutputWriter:
    if kind in CROP_KEYS:
        return FaceCropWriter(kind, crop if kind == "crop" else align)
    if kind == "labels":
        return YoloWriter(source_names, detector.landmarks)
    if kind == "review":
        from unitbox.review import ReviewWriter

        return ReviewWriter(options.style, float(detector.threshold))
    paint_functions: dict[str, PaintFrame] = {
        "heatmap": lambda result: (draw_heatmap(result.frame.pixels, result.detection.compute_heatmap()), None),
        "draw": lambda result: (draw(result.frame.pixels, result.detection.faces[result.get_drawn_indices()]), None),
        "blur": lambda result: mask_faces(result.frame.pixels, result.detection.faces, options.style),
    }
    return MediaWriter(kind, paint_functions[kind], options.encoding)


@dataclass
class MediaWriter:
    """Writes a copy of each source, with `paint_frame` applied to every frame."""

    kind: str
    paint_frame: PaintFrame
    encoding: EncodingOptions

    @contextmanager
    def open(self, reader: MediaReader, outputs: SourceOutputs) -> Iterator[WriteFrame]:
        name = outputs.get_output_name(reader.added_suffix())
        with (
            outputs.write_atomically(self.kind, name) as (path, temporary),
            reader.copy(temporary, name.suffix.lower(), self.encoding) as add_frame,
        ):

            def write_frame(result: FrameResult) -> None:
                add_frame(result.frame, *self.paint_frame(result))
                result.copies[self.kind] = str(path)

            yield write_frame

    def finish(self, outputs: SourceOutputs, summary: JobSummary) -> None:
        pass


@dataclass
class FaceCropWriter:
    """Writes an image of each face. A video gets a directory for each track."""

    kind: str
    crop_faces: Callable[[np.ndarray, Faces], Sequence[np.ndarray]]

    @contextmanager
    def open(self, reader: MediaReader, outputs: SourceOutputs) -> Iterator[WriteFrame]:
        base_name = outputs.get_output_name("" if reader.path.suffix.lower() in STILL_SUFFIXES else ".jpg")
        stem = base_name.with_suffix("")

        def write_frame(result: FrameResult) -> None:
            frame = result.frame
            rows = result.get_drawn_indices()
            faces = result.detection.faces[rows]
            paths = result.files[CROP_KEYS[self.kind]] = [None] * len(result.confident)
            for index, pixels in enumerate(self.crop_faces(frame.pixels, faces)):
                if frame.frame_index is None:
                    name = f"{stem}-face{index + 1}"
                elif faces.ids is None:
                    name = f"{stem}-frame{frame.frame_index:06}-face{index + 1}"
                else:
                    name = f"{stem}-face{faces.ids[index]}/frame{frame.frame_index:06}"
                path = write_image(outputs, self.kind, name + base_name.suffix, pixels, frame.colour_profile)
                paths[rows[index]] = str(path)

        yield write_frame

    def finish(self, outputs: SourceOutputs, summary: JobSummary) -> None:
        pass
