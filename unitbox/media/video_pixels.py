"""Converting decoded frames to RGB, and writing painted RGB pixels back into the decoded samples."""

from functools import cache

import av
import cv2
import numpy as np
from av.codec.codec import find_best_pix_fmt_of_list
from av.video.reformatter import Colorspace, VideoReformatter

# Matrix coefficients, numbered as in ITU-T H.273.
RGB_MATRIX = 0
BT709_MATRIX = 1
BT601_MATRIX = 5
_CONVERTIBLE_MATRICES = {
    BT709_MATRIX: Colorspace.ITU709,
    4: Colorspace.FCC,
    BT601_MATRIX: Colorspace.ITU601,
    6: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    9: Colorspace.BT2020,
}
_UNSUPPORTED_MATRICES = {
    8: "YCgCo",
    10: "BT.2020c (constant luminance)",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived",
    13: "chromaticity-derived (constant luminance)",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_PLANAR_FORMATS = [
    f"{layout}{depth}"
    for depth in ("", "10le", "12le", "16le")
    for layout in ("gray", "yuv420p", "yuv422p", "yuv444p", "gbrp", "yuva444p", "gbrap")
]
_REGION_ALIGNMENT = 32  # A multiple of every chroma subsampling factor, and coarse enough to reuse the converter.
_MAX_SUBSAMPLING = 4


def get_bit_depth(pixel_format: av.VideoFormat) -> int:
    return pixel_format.components[0].bits


def has_alpha(pixel_format: av.VideoFormat) -> bool:
    return pixel_format.components[-1].is_alpha


def get_subsampling(pixel_format: av.VideoFormat) -> tuple[int, int]:
    """Return the width and the height, in pixels, of one chroma sample."""
    size = _MAX_SUBSAMPLING
    return size // pixel_format.chroma_width(size), size // pixel_format.chroma_height(size)


@cache
def select_planar_format(name: str) -> str:
    """Return `name` if it has one plane of little-endian integers per component, else the closest such format."""
    pixel_format = av.VideoFormat(name)
    components = pixel_format.components
    is_planar = len({component.plane for component in components}) == len(components)
    if is_planar and name.startswith(("yuv", "gbr", "gray")) and "f" not in name and not pixel_format.is_big_endian:
        return name
    return find_best_pix_fmt_of_list(_PLANAR_FORMATS, name, has_alpha=True)[0].name  # type: ignore[union-attr]


def infer_matrix(frame: av.VideoFrame) -> int:
    """Return the frame's colour matrix. If it is untagged, assume BT.709 for HD and BT.601 for SD, as players do."""
    if frame.colorspace in _UNSUPPORTED_MATRICES:
        raise ValueError(
            f"the colour matrix {_UNSUPPORTED_MATRICES[frame.colorspace]} is not supported; convert the video to BT.709"
        )
    if frame.colorspace in _CONVERTIBLE_MATRICES:
        return frame.colorspace
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    return BT709_MATRIX if is_hd else BT601_MATRIX


def _get_samples(frame: av.VideoFrame, plane_index: int) -> np.ndarray:
    """Return a view of one plane, of shape (height, width)."""
    plane = frame.planes[plane_index]
    dtype = np.uint8 if get_bit_depth(frame.format) <= 8 else np.uint16
    samples = np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]
    return samples[::-1] if plane.line_size < 0 else samples


def sample_luma_columns(frame: av.VideoFrame, column_count: int) -> np.ndarray:
    """Return evenly spaced columns of the first plane, as uint8 of shape (height, column_count)."""
    samples = cv2.resize(_get_samples(frame, 0), (column_count, frame.height), interpolation=cv2.INTER_NEAREST)
    return _to_8_bits(samples, frame.format)


def _to_8_bits(samples: np.ndarray, pixel_format: av.VideoFormat) -> np.ndarray:
    return samples if samples.dtype == np.uint8 else (samples >> get_bit_depth(pixel_format) - 8).astype(np.uint8)


def pad_frame(frame: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
    """Extend `frame` by repeating its last column and row. FFmpeg's pad filter would drop an odd last column."""
    if (frame.width, frame.height) == (width, height):
        return frame
    padded = av.VideoFrame(width, height, frame.format.name)
    padded.colorspace = frame.colorspace
    padded.color_range = frame.color_range
    for index in range(len(frame.planes)):
        source, target = _get_samples(frame, index), _get_samples(padded, index)
        target[:] = np.pad(source, [(0, extra) for extra in np.subtract(target.shape, source.shape)], "edge")
    return padded


class RgbConverter:
    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def convert_frame(self, frame: av.VideoFrame) -> tuple[np.ndarray, np.ndarray | None]:
        """Return RGB uint8 pixels, black where they are invisible, and the alpha channel if the frame has one."""
        matrix = _CONVERTIBLE_MATRICES[infer_matrix(frame)]
        converted = self._reformatter.reformat(
            frame, format="rgb24", src_colorspace=matrix, interpolation="POINT", threads=1
        )
        pixels = np.ascontiguousarray(converted.to_ndarray())
        if not has_alpha(frame.format):
            return pixels, None
        alpha = np.ascontiguousarray(_to_8_bits(_get_samples(frame, -1), frame.format))
        return cv2.copyTo(pixels, alpha), alpha


class FramePainter:
    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def paint_frame(self, frame: av.VideoFrame, pixels: np.ndarray, mask: np.ndarray) -> None:
        """Replace the samples of `frame` under the boolean `mask` with `pixels`, which is RGBA or opaque RGB uint8."""
        is_masked_row = mask.any(axis=1)
        if not is_masked_row.any():
            return
        rows = _get_aligned_range(is_masked_row)
        columns = _get_aligned_range(mask[rows].any(axis=0))
        patch = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(
                np.ascontiguousarray(pixels[rows, columns]), "rgba" if pixels.shape[2] == 4 else "rgb24"
            ),
            format=frame.format.name,
            dst_colorspace=_CONVERTIBLE_MATRICES[infer_matrix(frame)],
            dst_color_range=frame.color_range,
            threads=1,
        )
        frame.make_writable()  # The decoder and the other outputs share its buffers.
        region_mask = mask[rows, columns].view(np.uint8)
        chroma_steps = get_subsampling(frame.format)
        chroma_mask = _subsample_mask(region_mask, *chroma_steps)
        for index in range(len(frame.planes)):
            plane_mask, (step_x, step_y) = (chroma_mask, chroma_steps) if index in (1, 2) else (region_mask, (1, 1))
            target = _get_samples(frame, index)[rows.start // step_y :, columns.start // step_x :]
            cv2.copyTo(_get_samples(patch, index), plane_mask, target[: len(plane_mask), : plane_mask.shape[1]])


def _get_aligned_range(is_masked: np.ndarray) -> slice:
    """Return an aligned range that includes the true indices of `is_masked`, and the chroma samples next to them."""
    indices = np.flatnonzero(is_masked)
    first = max(0, int(indices[0]) - _MAX_SUBSAMPLING) // _REGION_ALIGNMENT
    last = (int(indices[-1]) + _MAX_SUBSAMPLING) // _REGION_ALIGNMENT
    return slice(first * _REGION_ALIGNMENT, (last + 1) * _REGION_ALIGNMENT)


def _subsample_mask(mask: np.ndarray, step_x: int, step_y: int) -> np.ndarray:
    """Select the samples that overlap `mask` and their neighbours, which depend on it at some chroma siting."""
    if step_x == step_y == 1:
        return mask
    kernel = np.ones((3 * step_y, 3 * step_x), np.uint8)
    return np.ascontiguousarray(cv2.dilate(mask, kernel, anchor=(step_x, step_y))[::step_y, ::step_x])
