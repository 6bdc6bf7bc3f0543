"""Writes a review directory: the page, and for each source its faces, its preview and its thumbnails."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unitbox.media.frames import MediaReader
from unitbox.media.sources import is_video, make_absolute
from unitbox.output_writer import FrameResult, JobSummary, SourceOutputs, WriteFrame, copy_file
from unitbox.outputs.anonymisation import get_mask_parameters
from unitbox.review.command import format_source_arguments
from unitbox.review.previews import ThumbnailWriter, open_preview_writer

PAGE_DIRECTORY = Path(__file__).with_name("page")
RECORD_NAME = "faces.jsonl"


@dataclass(frozen=True)
class ReviewWriter:
    """`style` is the page's initial mask style. `threshold` applies to opened faces that lack "confident".

    Each source's record is a file of its own, which `resume` can reuse: a line for each frame, then a line with the
    source's properties. `finish` joins the records into data.js, because a page on file:// can load only
    scripts, and loading one for each source takes too long.
    """

    style: str
    threshold: float

    @contextmanager
    def open(self, reader: MediaReader, outputs: SourceOutputs) -> Iterator[WriteFrame]:
        directory = get_source_directory(outputs.name)
        thumbnails = ThumbnailWriter(outputs, directory)
        digest = hashlib.sha256()
        with (
            outputs.write_atomically("review", f"{directory}/{RECORD_NAME}") as (_, temporary_path),
            temporary_path.open("wb") as file,
            open_preview_writer(outputs, directory, is_video(reader.path)) as add_to_preview,
        ):

            def write_frame(result: FrameResult) -> None:
                add_to_preview(result)
                thumbnails.add(result)
                line = _format_json(_create_line(result)).encode() + b"\n"
                digest.update(line)
                file.write(line)

            yield write_frame
            thumbnails.flush()
            properties = {
                "path": str(make_absolute(reader.path)),
                "fingerprint": outputs.fingerprint,
                "digest": digest.hexdigest()[:16],
                "isVideo": is_video(reader.path),
                "thumbnailFaces": thumbnails.written_faces,
            }
            file.write(_format_json(properties).encode())

    def finish(self, outputs: SourceOutputs, summary: JobSummary) -> None:
        failures = [{"source": str(error.source), "reason": error.reason} for error in summary.errors]
        paths_by_name = {}
        with (
            outputs.write_atomically("review", "data.js") as (data_path, temporary_path),
            temporary_path.open("w", encoding="ascii") as file,
        ):
            file.write("globalThis.REVIEW_DATA = {sources: [\n")
            for name in summary.completed_names:
                try:
                    source = _read_record(data_path.parent, name)
                except FileNotFoundError:
                    reason = "an earlier release wrote its review files; run the command again without --resume"
                    failures.append({"source": name, "reason": reason})
                    continue
                paths_by_name[name] = source["path"]
                file.write(f"{_format_json(source)},\n")
            settings = {
                "failures": failures,
                "style": self.style,
                "threshold": self.threshold,
                "maskParameters": get_mask_parameters(),
                "sourceArguments": format_source_arguments(summary, paths_by_name, data_path.parent),
            }
            file.write(f"], ...{_format_json(settings)}}};\n")
        for path in sorted(PAGE_DIRECTORY.iterdir()):
            copy_file(outputs, "review", path.name, path)


def get_source_directory(name: str) -> str:
    """Return the directory of the source `name`, relative to the page. It needs no escaping in a URL."""
    return f"sources/{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"


def _create_line(result: FrameResult) -> dict[str, Any]:
    """Return a `--json` line with only the keys that the page reads, and without default values."""
    frame = result.frame
    line = replace(result.detection.faces, landmarks=None, ellipses=None).to_dict()
    for face, is_confident in zip(line["faces"], result.confident, strict=True):
        if face.get("hidden"):
            del face["hidden"]
        if not is_confident:
            face["confident"] = False
    if frame.frame_index is not None:
        line["frame"] = frame.frame_index
    if frame.timestamp is not None:
        line["time"] = round(frame.timestamp, 4)
    return line


def _read_record(review_directory: Path, name: str) -> dict[str, Any]:
    """The frames stay JSON text, which a browser parses several times as fast as a script's literals."""
    directory = get_source_directory(name)
    *lines, properties = (review_directory / directory / RECORD_NAME).read_text("ascii").splitlines()
    return {**json.loads(properties), "name": name, "directory": directory, "linesJson": f"[{','.join(lines)}]"}


def _format_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
