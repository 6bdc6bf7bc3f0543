"""The detection loop: frames to faces, from coarse pyramid levels to the regions that they propose."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from unitbox import boxes
from unitbox.detection.backends import Backend
from unitbox.detection.batching import predict
from unitbox.detection.decoding import DECODERS
from unitbox.detection.prediction import DensePrediction
from unitbox.detection.regions import Canvas, pack_regions, propose_regions
from unitbox.errors import FileError, UnitBoxError
from unitbox.faces import Faces
from unitbox.media.frames import Frame
from unitbox.media.resizing import halve_towards, resize
from unitbox.pyramid import PyramidConfig, PyramidLevel, compute_scales, compute_score_weights, create_levels


class DetectionConfig(NamedTuple):
    pyramid: PyramidConfig
    decoder: str
    threshold: float
    max_size: int | None = None
    min_face: float | None = None

    def create_levels(self, width: int, height: int) -> tuple[list[PyramidLevel], list[PyramidLevel]]:
        scales = compute_scales(self.pyramid, width, height, self.max_size, self.min_face)
        return create_levels(self.pyramid, width, height, scales)


class Detection(NamedTuple):
    """A frame's faces, and the confidence maps of the levels that cover the whole frame."""

    faces: Faces
    confidence_maps: Sequence[np.ndarray] = ()

    def compute_heatmap(self) -> np.ndarray:
        """Return the maximum of the confidence maps, at the resolution of the first."""
        size = self.confidence_maps[0].shape[::-1]
        return np.max([cv2.resize(scores, size) for scores in self.confidence_maps], axis=0)


def detect_multiscale(backend: Backend, frames: Sequence[Frame], config: DetectionConfig) -> list[Detection]:
    """Detect faces in `frames`. Each iteration runs one step of every frame's pyramid as one batch."""
    pyramids = [_Pyramid(frame, config) for frame in frames]
    pending = pyramids
    while pending:
        predictions = iter(predict(backend, [canvas.pixels for pyramid in pending for canvas in pyramid.canvases]))
        for pyramid in pending:
            own_predictions = [next(predictions) for _ in pyramid.canvases]
            pyramid.decode(own_predictions)
            pyramid.advance(own_predictions)
        pending = [pyramid for pyramid in pending if pyramid.canvases]
    return [pyramid.suppress() for pyramid in pyramids]


class _Pyramid:
    """One frame's state in the loop: the `canvases` to run next, and the candidate boxes so far."""

    def __init__(self, frame: Frame, config: DetectionConfig) -> None:
        self._frame, self._config = frame, config
        whole_levels, finer_levels = config.create_levels(frame.width, frame.height)
        # The paper's method has one level and no NMS.
        self._is_paper = config.decoder == "ellipse" and len(whole_levels) + len(finer_levels) == 1
        pixels = frame.pixels
        self._finer_levels = []  # The next one is last. Each has the smallest halving of the frame that serves it.
        for level in reversed(finer_levels):
            pixels = halve_towards(pixels, level.width, level.height)
            self._finer_levels.append((pixels, level))
        self.canvases = []
        for level in whole_levels:
            pixels = resize(pixels, level.width, level.height)
            self.canvases.append(Canvas(pixels, level))
        self._candidates: list[np.ndarray] = []
        self._confidence_maps: list[np.ndarray] = []

    def decode(self, predictions: Sequence[DensePrediction]) -> None:
        """Add each canvas's boxes to the candidates, in frame coordinates and weighted by their size in its level."""
        config, frame = self._config, self._frame
        for canvas, prediction in zip(self.canvases, predictions, strict=True):
            if canvas.regions is None:
                self._confidence_maps.append(prediction.scores)
            rows = DECODERS[config.decoder](
                prediction, config.threshold * (1 if self._is_paper else boxes.AVERAGING_SCORE_RATIO)
            )
            if len(rows):
                rows[:, 4] *= compute_score_weights(boxes.get_max_sides(rows), canvas.level, config.pyramid)
                if canvas.regions is not None:
                    offsets, is_whole = canvas.map_to_level(rows[:, :4])
                    rows[:, 4] *= is_whole
                    rows[:, :4] += offsets
                    rows[:, 8:] += offsets[:, : rows[:, 8:].shape[1]]
                x, y = frame.width / canvas.level.width, frame.height / canvas.level.height
                rows *= np.array((x, y, x, y, 1, x, y, 1, x, y)[: rows.shape[1]], np.float32)
            self._candidates.append(rows)
        if (count := sum(map(len, self._candidates))) > boxes.MAX_CANDIDATES:
            raise FileError(
                frame.name, f"{count} candidate boxes exceed the limit of {boxes.MAX_CANDIDATES}; set max_size"
            )

    def advance(self, predictions: Sequence[DensePrediction]) -> None:
        """Replace `canvases` by the proposed regions of the next finer level, if there are any."""
        count = 1 if self.canvases[0].regions is None else len(self.canvases)  # Coarser levels propose nothing.
        canvases, self.canvases = self.canvases[:count], []
        if self._finer_levels and (regions := propose_regions(canvases, predictions[:count], self._config.pyramid)):
            self.canvases = pack_regions(*self._finer_levels.pop(), regions)

    def suppress(self) -> Detection:
        frame, rows = self._frame, np.concatenate(self._candidates)
        xyxy, scores = boxes.clip(rows[:, :4], frame.width, frame.height), rows[:, 4]
        try:
            if self._is_paper:
                indices = boxes.argsort_by_score(scores)
                indices = indices[boxes.is_valid_box(xyxy[indices])]
                xyxy = xyxy[indices]
            else:
                indices, xyxy = boxes.nms_with_averaging(xyxy, scores, self._config.threshold)
        except UnitBoxError as error:
            raise FileError.of(frame.name, error) from error
        ellipses = rows[indices, 5:] if rows.shape[1] > 5 else None
        faces = Faces(xyxy, scores[indices], frame.width, frame.height, ellipses=ellipses)
        return Detection(faces, self._confidence_maps)
