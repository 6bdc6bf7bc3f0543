"""Optical flow and the detection of scene cuts and dissolves, on downscaled frames."""

from collections import deque

import cv2
import numpy as np

from unitbox import boxes
from unitbox.media.frames import Frame
from unitbox.media.resizing import resize
from unitbox.tracking.appearance import TEMPLATE_SIDE, compute_tangent_distances, normalise_templates

MAX_DOWNSCALED_SIDE = 480
THUMBNAIL_SIZE = (24, 16)
# A scene cut changes the thumbnail by at least this many grey levels, and this multiple of the recent changes.
MIN_CUT_DIFFERENCE, MIN_CUT_DIFFERENCE_RATIO = 6.0, 2.5
MAX_CUT_CORRELATION = 0.6
# In a dissolve, two frames exceed this tangent distance, and the frame midway is their mean within this error ratio.
MIN_DISSOLVE_DISTANCE, MAX_DISSOLVE_ERROR = 0.3, 0.22
DISSOLVE_LAGS_FRAMES = (3, 6, 12)
DISSOLVE_THUMBNAIL_SIZE = (96, 54)
FLOW_GRID = np.stack(np.meshgrid(*[np.linspace(0.2, 0.8, 4)] * 2), axis=-1).reshape(-1, 2)
FLOW_OPTIONS = {
    "winSize": (11, 11),
    "maxLevel": 2,
    "criteria": (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.05),
}
MAX_FORWARD_BACKWARD_ERROR = 1.5  # In downscaled pixels.
MIN_FLOW_POINT_COUNT = 4
VELOCITY_DECAY = 0.9


class DownscaledFrame:
    """A greyscale copy of a frame at low resolution, and a colour thumbnail."""

    def __init__(self, frame: Frame) -> None:
        self.source_size = frame.width, frame.height
        self._scale = min(1.0, MAX_DOWNSCALED_SIDE / max(self.source_size))
        colour = resize(frame.pixels, *(max(1, round(side * self._scale)) for side in self.source_size))
        self.grey = cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY)
        self.thumbnail = resize(colour, *THUMBNAIL_SIZE).astype(np.float32)

    def estimate_velocities(self, xyxy: np.ndarray, target: "DownscaledFrame", previous: np.ndarray) -> np.ndarray:
        """Return the shift (n, 2) of each box's content from this frame to `target`, by Lucas-Kanade optical flow.

        A box with too few consistent points gets its `previous` (n, 2) velocity, decayed.
        """
        points = (xyxy[:, None, :2] + FLOW_GRID * boxes.get_box_sizes(xyxy)[:, None]) * self._scale
        starts = points.astype(np.float32).reshape(-1, 1, 2)
        ends, forward_status, _ = cv2.calcOpticalFlowPyrLK(self.grey, target.grey, starts, None, **FLOW_OPTIONS)  # type: ignore[call-overload]
        returns, backward_status, _ = cv2.calcOpticalFlowPyrLK(target.grey, self.grey, ends, None, **FLOW_OPTIONS)  # type: ignore[call-overload]
        is_consistent = abs(returns - starts).max(axis=2) < MAX_FORWARD_BACKWARD_ERROR
        valid_mask = (is_consistent & (forward_status & backward_status > 0)).reshape(len(xyxy), -1)
        shifts = (ends - starts).reshape(points.shape) / self._scale
        velocities = previous * VELOCITY_DECAY
        for index in np.flatnonzero(valid_mask.sum(axis=1) >= MIN_FLOW_POINT_COUNT):
            velocities[index] = np.median(shifts[index, valid_mask[index]], axis=0)
        return velocities


class SceneCutDetector:
    """Reports a cut where a frame has a new layout, and a far larger difference than the recent frames had."""

    def __init__(self) -> None:
        self._mean_difference = 0.0

    def is_scene_cut(self, previous: DownscaledFrame | None, current: DownscaledFrame) -> bool:
        if previous is None or previous.source_size != current.source_size:
            return True
        difference = float(abs(current.thumbnail - previous.thumbnail).mean())
        is_sudden = difference > max(MIN_CUT_DIFFERENCE, MIN_CUT_DIFFERENCE_RATIO * self._mean_difference)
        self._mean_difference = (self._mean_difference + difference) / 2
        if not is_sudden:
            return False
        # Normalised correlation is invariant to a change of exposure.
        correlation = cv2.matchTemplate(current.thumbnail, previous.thumbnail, cv2.TM_CCOEFF_NORMED)[0, 0]
        return bool(correlation < MAX_CUT_CORRELATION)


class DissolveDetector:
    """Reports a cross-fade, in which one face can turn into another without any jump between consecutive frames."""

    def __init__(self) -> None:
        self._history: deque[np.ndarray] = deque(maxlen=2 * max(DISSOLVE_LAGS_FRAMES) + 1)  # Newest first.

    def is_dissolve(self, current: DownscaledFrame) -> bool:
        last = resize(current.grey, *DISSOLVE_THUMBNAIL_SIZE).astype(np.float32)
        self._history.appendleft(last)
        for lag in DISSOLVE_LAGS_FRAMES:
            if 2 * lag >= len(self._history):
                break
            first, middle = self._history[2 * lag], self._history[lag]
            if cv2.norm(middle, (first + last) / 2) < MAX_DISSOLVE_ERROR * cv2.norm(first, last):
                # A slow pan, zoom or change of exposure is linear too, but has a small tangent distance.
                size = TEMPLATE_SIDE, TEMPLATE_SIDE
                images = [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in (first, last)]
                templates = normalise_templates(np.array(images))
                if compute_tangent_distances(templates[:1], templates[1:])[0][0] > MIN_DISSOLVE_DISTANCE:
                    return True
        return False
