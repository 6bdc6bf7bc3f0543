"""FFmpeg filter graphs, and the filters that turn decoded frames into those that a player shows."""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import av
import av.filter
import numpy as np

from unitbox.media.video_pixels import sample_luma_columns, select_planar_format

_FIELD_ORDERS = ("tff", "bff")
_IDET_COLUMN_COUNT = 120  # Combing is a vertical pattern, so a sample of the columns reveals it.
_IDET_PROGRESSIVE_TEST = "intl_thres=1e9:prog_thres=2"
_FIELD_ORDER_HISTORY = 3


class FilterChain:
    """A linear filter graph, which is rebuilt when the filters or the frames' format change."""

    def __init__(self) -> None:
        self._graph: av.filter.Graph | None = None
        self._configuration: tuple[object, ...] = ()

    def filter_frame(self, frame: av.VideoFrame, filters: Sequence[str]) -> list[Any]:
        """Pass `frame` through `filters`, each of the form "name=arguments", and return the frames that are ready."""
        if not filters and self._graph is None:
            return [frame]
        buffer_arguments = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:pixel_aspect=1"
            f":time_base={frame.time_base.numerator}/{frame.time_base.denominator}"
            f":colorspace={frame.colorspace}:range={frame.color_range}"
        )
        frames = []
        if (buffer_arguments, *filters) != self._configuration:
            frames = self.flush()
            self._configuration = (buffer_arguments, *filters)
            if filters:
                graph = self._graph = av.filter.Graph()
                graph.threads = 1  # The cores are busy with detection.
                nodes = [graph.add(*node.split("=", 1)) for node in (f"buffer={buffer_arguments}", *filters)]
                graph.link_nodes(*nodes, graph.add("buffersink")).configure()
        return frames + (self._push_frame(frame) if filters else [frame])

    def flush(self) -> list[Any]:
        frames = self._push_frame(None)
        self._graph = None
        return frames

    def _push_frame(self, frame: av.VideoFrame | None) -> list[Any]:
        frames = []
        if self._graph is not None:
            self._graph.vpush(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    frames.append(self._graph.vpull())
        return frames


def _apply_filters(frames: Iterable[Any], get_filters: Callable[[Any], Sequence[str]]) -> Iterator[Any]:
    chain = FilterChain()
    for frame in frames:
        yield from chain.filter_frame(frame, get_filters(frame))
    yield from chain.flush()


def _get_planar_filters(frame: av.VideoFrame) -> list[str]:
    name = frame.format.name
    return [] if select_planar_format(name) == name else [f"format={select_planar_format(name)}"]


def _run_idet(columns: Iterable[np.ndarray], arguments: str) -> Iterator[str]:
    """Yield "tff", "bff", "progressive" or "undetermined" for each 8-bit image, once the next one is read."""

    def create_frame(samples: np.ndarray) -> av.VideoFrame:
        frame = av.VideoFrame.from_numpy_buffer(samples, "gray")
        frame.time_base = 1
        return frame

    for frame in _apply_filters(map(create_frame, columns), lambda _: [f"idet={arguments}"]):
        yield frame.metadata["lavfi.idet.single.current_frame"]


def _detect_field_orders(frames: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Yield each frame with its result from `_run_idet`."""
    pending: deque[Any] = deque()
    recent_columns: deque[np.ndarray] = deque(maxlen=3)

    def sample_frames() -> Iterator[np.ndarray]:
        for frame in frames:
            pending.append(frame)
            recent_columns.append(sample_luma_columns(frame, _IDET_COLUMN_COUNT))
            yield recent_columns[-1]

    for result in _run_idet(sample_frames(), "intl_thres=1.04"):
        if result in _FIELD_ORDERS and not pending[0].interlaced_frame:
            # idet also reports a field order for moving graphics, because it skips its test for progressive frames
            # once it has one. Run that test alone. It assumes tff, so bff is shifted by one row.
            rows = slice(_FIELD_ORDERS.index(result), None)
            results = list(_run_idet([columns[rows] for columns in recent_columns], _IDET_PROGRESSIVE_TEST))
            result = "progressive" if results[-len(pending)] == "progressive" else result
        yield pending.popleft(), result


def _flag_interlaced_frames(frames: Iterable[Any]) -> Iterator[Any]:
    """Set each frame's interlacing flag from its content, or else keep its flag or follow the preceding frames."""
    chain = FilterChain()
    history: deque[str] = deque(maxlen=_FIELD_ORDER_HISTORY)
    established = "progressive"
    for frame, result in _detect_field_orders(frames):
        history.append(result)
        if result == "undetermined":
            result = result if frame.interlaced_frame else established
        elif history.count(result) == _FIELD_ORDER_HISTORY:
            established = result
        filters = []
        if result in _FIELD_ORDERS and not frame.interlaced_frame:
            filters = [f"setfield={result}"]
        elif result == "progressive" and frame.interlaced_frame:
            filters = ["setfield=prog"]
        yield from chain.filter_frame(frame, filters)


class DisplayFilter:
    """Deinterlaces, crops and orients the frames of `stream`, and converts packed formats to planar ones."""

    def __init__(self, stream: Any) -> None:
        self._crop = stream.codec_context.coded_side_data.get("frame_cropping")
        self._has_interlacing = False
        self._rotation: int | None = None
        self._orientation_filters: list[str] = []
        self.is_transposed = False

    def filter_frames(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        frames = _apply_filters(frames, _get_planar_filters)
        return _apply_filters(_flag_interlaced_frames(frames), self._get_filters)

    def _get_filters(self, frame: Any) -> list[str]:
        # Reading side data puts the frame in a reference cycle, so it is not read for every frame.
        if frame.rotation != self._rotation:
            self._rotation = frame.rotation
            self._read_display_matrix(frame)
        self._has_interlacing = self._has_interlacing or frame.interlaced_frame
        filters = []
        if self._has_interlacing:
            # The second field has each face in another position, which no mask would cover.
            filters.append("bwdif=mode=send_frame:deint=interlaced")
        if self._crop:
            top, bottom, left, right = struct.unpack_from("<4I", self._crop)
            filters.append(f"crop=iw-{left + right}:ih-{top + bottom}:{left}:{top}:exact=1")
        filters += self._orientation_filters
        if filters:  # FFmpeg converts the format for a filter that does not support it.
            filters.append(f"format={frame.format.name}")
        return filters

    def _read_display_matrix(self, frame: Any) -> None:
        """The matrix is needed because `frame.rotation` does not reveal a reflection."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        self.is_transposed = abs(a) < abs(b)
        if self.is_transposed:
            direction = ("clock" if c < 0 else "cclock") + ("_flip" if (c < 0) == (b < 0) else "")
            self._orientation_filters = [f"transpose={direction}"]
        else:
            self._orientation_filters = [name for name, scale in (("hflip", a), ("vflip", d)) if scale < 0]
