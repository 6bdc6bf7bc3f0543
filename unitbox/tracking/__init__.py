"""Multi-face tracking: ids over time, and boxes for the frames in which a face is not detected."""

from unitbox.tracking.interpolation import interpolate_tracks
from unitbox.tracking.tracker import Track, TrackedFrame, Tracker

__all__ = ["Track", "TrackedFrame", "Tracker", "interpolate_tracks"]
