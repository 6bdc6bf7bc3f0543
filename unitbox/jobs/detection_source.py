"""The source of a job's detections: the detector, with tracking for a video, or a detection file."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from unitbox.detection.detector import Detection, Detector
from unitbox.detection.video import UNTRACKED_ID, add_rotated_faces, track_frames
from unitbox.errors import UnitBoxError
from unitbox.faces import Faces
from unitbox.jobs.detection_file import DetectionFile
from unitbox.media.frames import Frame, MediaReader
from unitbox.output_writer import FrameResult
from unitbox.parallel import batched_map, raise_if_error
from unitbox.tracking import interpolate_tracks


class DetectionSource:
    """With `for_anonymisation`, adds weak, rotated and interpolated boxes, and marks each box as hidden or kept.

    A video's track ids do not depend on `for_anonymisation`, so an id from `--draw` is valid in `keep_ids`.
    """

    def __init__(
        self,
        detector: Detector,
        detection_file: DetectionFile | None,
        for_anonymisation: bool,
        keep_ids: Collection[int],
        needs_confidence_maps: bool,
    ) -> None:
        if UNTRACKED_ID in keep_ids:
            raise UnitBoxError(f"keep takes track ids from 1, got {UNTRACKED_ID}, which marks faces without a track")
        if for_anonymisation and not detection_file:
            unlimited = detector.without_size_limits()
            if keep_ids and unlimited.get_fingerprint() != detector.get_fingerprint():
                raise UnitBoxError(
                    f"keep cannot be used with min_face={detector.min_face}, max_size={detector.max_size}: they change "
                    "track ids, and anonymisation ignores them; take the ids from a run without them"
                )
            detector = unlimited
        self._detector = detector
        self._detection_file = detection_file
        self._for_anonymisation = for_anonymisation
        self._keep_ids = list(keep_ids)
        self._needs_confidence_maps = needs_confidence_maps

    def detect_images(self, frames: Sequence[Frame]) -> list[FrameResult]:
        """Detect in one batch of photos or pages."""
        detections = self._detector.detect_batch(frames, for_anonymisation=self._for_anonymisation)
        return list(map(self._create_result, frames, detections))

    def detect_frames(self, reader: MediaReader, frames: Iterator[Frame]) -> Iterator[FrameResult]:
        """Return the result for each of `frames`, which are all the frames or pages of `reader`."""
        if self._detection_file:
            saved = self._detection_file.read_detections(reader.path, frames)
            return (self._create_result(frame, Detection(self._add_landmarks(frame, faces))) for frame, faces in saved)
        first_frame = next(frames)
        frames = itertools.chain([first_frame], frames)
        if first_frame.timestamp is not None:
            return self._track_video(frames)
        return map(
            raise_if_error, batched_map(self.detect_images, frames, self._detector.batch_size, self._detector.threads)
        )

    def _track_video(self, frames: Iterable[Frame]) -> Iterator[FrameResult]:
        detector = self._detector
        tracked_frames = track_frames(
            detector.detect_boxes, detector.threshold, frames, detector.batch_size, detector.threads
        )
        if self._for_anonymisation:
            if not self._needs_confidence_maps:  # Interpolation would buffer a second of them.
                tracked_frames = (replace(tracked, confidence_maps=()) for tracked in tracked_frames)
            tracked_frames = add_rotated_faces(
                detector.detect_boxes, detector.threshold, interpolate_tracks(tracked_frames)
            )
        for tracked in tracked_frames:
            faces = tracked.faces
            if not self._for_anonymisation:
                faces = faces[faces.scores >= detector.threshold]
            detection = Detection(self._add_landmarks(tracked.frame, faces), tracked.confidence_maps)
            yield self._create_result(tracked.frame, detection)

    def _add_landmarks(self, frame: Frame, faces: Faces) -> Faces:
        return faces if faces.landmarks is not None else self._detector.add_landmarks([frame], [faces])[0]

    def _create_result(self, frame: Frame, detection: Detection) -> FrameResult:
        faces = detection.faces
        hidden = select_hidden_faces(faces, self._keep_ids) if self._for_anonymisation else None
        confident = faces.scores >= (0 if self._detection_file else self._detector.threshold)
        return FrameResult(frame, detection._replace(faces=replace(faces, hidden=hidden)), confident)


def select_hidden_faces(faces: Faces, keep_ids: Sequence[int]) -> np.ndarray:
    """Return the mask of `faces` to hide: all except `keep_ids` and those that `faces.hidden` marks as False."""
    hidden = np.ones(len(faces), bool) if faces.hidden is None else faces.hidden
    if faces.ids is None:
        return hidden
    # A track's box of score 0 is not a detection, so another person may be under it.
    return (hidden & ~np.isin(faces.ids, keep_ids)) | (faces.scores == 0)
