"""The loop of a job: read each source, detect its faces, and pass them to the output writers."""

import functools
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from unitbox.detection.detector import Detector
from unitbox.errors import FileError, UnitBoxError
from unitbox.jobs.detection_file import DetectionFile
from unitbox.jobs.detection_source import DetectionSource
from unitbox.jobs.identity import check_source_unchanged, compute_hash
from unitbox.jobs.options import COPY_KINDS, JobOptions
from unitbox.jobs.output_paths import OutputPaths
from unitbox.jobs.results import Result
from unitbox.jobs.source_outputs import JobOutputs, RecordedOutputs
from unitbox.jobs.writers import create_writer
from unitbox.media.files import PathLike
from unitbox.media.frames import Frame, MediaReader
from unitbox.media.sources import is_video, make_absolute, open_media
from unitbox.output_writer import FrameResult, JobSummary, copy_file
from unitbox.outputs.anonymisation import check_style
from unitbox.parallel import batched_map, batches, ordered_map, raise_if_error

Outcome = Result | FileError
_StillImage = tuple[MediaReader, RecordedOutputs, Frame]


class Job:
    """Iterate over a job to run it. It yields a `Result` for each image or frame, and a `FileError` for each failure.

    `files_done` counts the files of `sources.files` that have succeeded or failed.
    """

    def __init__(
        self, detector: Detector, sources: Iterable[PathLike], directories: Mapping[str, Path], options: JobOptions
    ) -> None:
        options.check_kinds(directories)
        check_style(options.style)
        if "align" in directories and not detector.landmarks:
            raise UnitBoxError("align requires Detector(landmarks=True)")
        self._detector = detector
        self._kinds = list(directories)
        self._options = options
        self._detection_file = None if options.faces is None else DetectionFile(Path(options.faces))
        self._source_arguments = list(sources) or (self._detection_file.sources if self._detection_file else [])
        self._output_paths = OutputPaths(directories, self._source_arguments, options, detector)
        self.sources = self._output_paths.sources
        self.files_done = 0
        if options.keep and len(self.sources.files) > 1:
            raise UnitBoxError(
                f"keep requires one video, as track ids are per video; got {len(self.sources.files)} files"
            )
        for_anonymisation = "blur" in directories or "review" in directories
        self._detection_source = DetectionSource(
            detector, self._detection_file, for_anonymisation, options.keep, "heatmap" in directories
        )
        names = [self._output_paths.names[path] for path in self.sources.files] if directories else []
        self.writers = {kind: create_writer(kind, detector, options, names) for kind in directories}
        self._settings_hash = self._compute_settings_hash() if directories else ""

    def __iter__(self) -> Generator[Outcome, None, None]:
        self.files_done = 0
        errors = list(self.sources.errors)
        yield from errors
        if not self.sources.files and not self._output_paths.other_files:
            return
        with self._output_paths.open_directories(), closing(self._process_sources()) as outcomes:
            for outcome in itertools.chain(outcomes, self._copy_other_files()):
                if isinstance(outcome, FileError):
                    errors.append(outcome)
                yield outcome
            if self.writers:
                self._finish_writers(errors)

    def _process_sources(self) -> Generator[Outcome, None, None]:
        """Images run in batches on a thread pool. Videos run one at a time, and use the pool for their frames."""
        for is_video_group, paths in itertools.groupby(self.sources.files, is_video):
            results: Any
            if is_video_group:
                results = (self._process_batch([path]) for path in paths)
            else:
                path_batches = batches(paths, self._detector.batch_size)
                results = ordered_map(
                    lambda batch: list(self._process_batch(batch)), path_batches, self._detector.threads
                )
            with closing(results):
                for outcome in itertools.chain.from_iterable(results):
                    self.files_done += isinstance(outcome, FileError) or outcome.is_last
                    yield outcome

    def _process_batch(self, paths: list[Path]) -> Iterator[Outcome]:
        """The still images among `paths` share one call to the detector. Any other file is streamed by itself."""
        with ExitStack() as stack:
            still_images: list[_StillImage] = []
            outcomes = {path: self._open_source(path, stack, still_images) for path in paths}
            frames = [frame for _, _, frame in still_images]
            frame_results = batched_map(self._detection_source.detect_images, frames, len(paths), 1)
            for (reader, outputs, _), frame_result in zip(still_images, frame_results, strict=True):
                outcomes[reader.path] = self._write_outputs(reader, outputs, map(raise_if_error, [frame_result]))
            for source_outcomes in outcomes.values():
                yield from source_outcomes

    def _open_source(self, path: Path, stack: ExitStack, still_images: list[_StillImage]) -> Iterable[Outcome]:
        """Return the lazy outcomes of `path`. A still image has none yet, and is appended to `still_images`."""
        try:
            outputs = RecordedOutputs(self._output_paths, path, self._kinds, self._settings_hash)
            if self._options.resume and outputs.is_complete():
                return outputs.read_cached_results()
            if self._detection_file:
                self._detection_file.match_source(path, outputs.fingerprint)
            reader = stack.enter_context(open_media(path, None if self.writers else self._detector.compute_max_scale))
            first_frame = next(frames := reader.frames())
            if first_frame.frame_index is not None or self._detection_file:
                frame_results = self._detection_source.detect_frames(reader, itertools.chain([first_frame], frames))
                if self._detection_file:
                    mark_faces = functools.partial(
                        self._detection_file.mark_confident_faces, path, self._detector.threshold
                    )
                    frame_results = map(mark_faces, frame_results)
                return self._write_outputs(reader, outputs, frame_results)
        except UnitBoxError as error:
            return [FileError.of(path, error)]
        still_images.append((reader, outputs, first_frame))
        return []

    def _write_outputs(
        self, reader: MediaReader, outputs: RecordedOutputs, frame_results: Iterator[FrameResult]
    ) -> Iterator[Outcome]:
        """Pass one source's frames to the writers. Its last result is yielded only once its outputs are complete."""
        result = None
        missing_ids = set(self._options.keep)
        try:
            outputs.begin_run()
            with ExitStack() as stack:
                write_functions = [
                    stack.enter_context(writer.open(reader, outputs)) for writer in self.writers.values()
                ]
                for frame_result in frame_results:
                    for write_frame in write_functions:
                        write_frame(frame_result)
                    if result:
                        yield replace(result, is_last=False)
                    result = Result.from_frame_result(frame_result, reader.path, outputs.fingerprint)
                    outputs.record_result(result)
                    if missing_ids and result.faces.ids is not None:
                        missing_ids.difference_update(result.faces.ids.tolist())
                # An error inside this block discards the copies, which are still temporary files.
                check_source_unchanged(reader.path, outputs.identity)
                if missing_ids:
                    raise UnitBoxError(f"keep: no track has the id {', '.join(map(str, sorted(missing_ids)))}")
            outputs.finish_run()
        except (UnitBoxError, OSError) as error:
            yield FileError.of(reader.path, error)
        else:
            if result:
                yield result

    def _copy_other_files(self) -> Iterator[FileError]:
        kinds = [kind for kind in self._kinds if kind in COPY_KINDS]
        for path in self._output_paths.other_files:
            try:
                outputs = RecordedOutputs(self._output_paths, path, kinds, settings_hash="")
                if not (self._options.resume and outputs.is_complete()):
                    outputs.begin_run()
                    for kind in kinds:
                        copy_file(outputs, kind, outputs.name, path)
                    check_source_unchanged(path, outputs.identity)
                    outputs.finish_run()
            except UnitBoxError as error:
                yield FileError.of(path, error)

    def _finish_writers(self, errors: list[FileError]) -> None:
        failed_sources = {error.source for error in errors}
        summary = JobSummary(
            source_arguments=[str(make_absolute(argument)) for argument in self._source_arguments],
            root=self._output_paths.root,
            completed_names=[
                self._output_paths.names[path] for path in self.sources.files if str(path) not in failed_sources
            ],
            errors=errors,
        )
        for writer in self.writers.values():
            writer.finish(JobOutputs(self._output_paths), summary)

    def _compute_settings_hash(self) -> str:
        """Hash everything other than a source's content that its outputs depend on."""
        options = self._options
        faces_hash = self._detection_file and self._detection_file.content_hash
        model = self._detector.get_fingerprint()
        return compute_hash([model, self._kinds, options.style, sorted(options.keep), options.encoding, faces_hash])


def detect_files(
    detector: Detector,
    sources: PathLike | Iterable[PathLike],
    *,
    draw: PathLike | None = None,
    blur: PathLike | None = None,
    crop: PathLike | None = None,
    align: PathLike | None = None,
    heatmap: PathLike | None = None,
    labels: PathLike | None = None,
    review: PathLike | None = None,
    **options: Any,
) -> Job:
    """Detect faces in files, directories and patterns, and write each kind of output to the directory given for it.

    `options` are the fields of `JobOptions`: `style`, `keep`, `faces`, `root`, `resume`, `overwrite`,
    `copy_other_files`, `codec`, `quality` and `mute`, as on the command line.
    """
    paths = dict(crop=crop, align=align, labels=labels, review=review, heatmap=heatmap, draw=draw, blur=blur)  # noqa: C408
    directories = {kind: Path(path) for kind, path in paths.items() if path is not None}
    arguments = [sources] if isinstance(sources, str | os.PathLike) else sources
    return Job(detector, arguments, directories, JobOptions(**options))
