"""Anonymisation: a feathered superellipse over each head, filled from so few colours that it cannot be deblurred."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from unitbox import boxes
from unitbox.detection.detector import Detector
from unitbox.errors import UnitBoxError
from unitbox.faces import Faces
from unitbox.media.images import ImageSource, read_frame
from unitbox.outputs.canvas import open_canvas

# A box spans hairline to chin and cheek to cheek. A superellipse with these semi-axes, as fractions of the box's width
# and height, contains its corners, the hair and the ears. It is opaque; the feathered edge lies outside it.
_SEMI_AXIS_RATIOS = np.array([0.72, 0.78])
_UPWARD_SHIFT_RATIO = 0.07
_EXPONENT = 2.6
_FEATHER_RATIO = 1.14
_MIN_ASPECT_RATIO = 0.8  # The box of a face in profile is narrower than the head.
_BORDER_DISTANCE_RATIO = 0.08
_BORDER_EXTENSION_RATIO = 0.3
_MARGIN_PIXELS = 3  # The box of a tiny face has a larger relative error.
_SOLID_COLOUR = (40, 40, 40)
_BLUR_CELL_COUNT = 2
_PIXELS_CELL_COUNT = 5
_STRIP_PIXELS = 50_000  # Blending is three times as fast on strips that fit the CPU cache.

Fill = Callable[[np.ndarray], np.ndarray]


def _resample_through_grid(window: np.ndarray, cell_count: int, interpolation: int) -> np.ndarray:
    height, width = window.shape[:2]
    step = max(1, min(height, width) // 32)
    colours = cv2.resize(window[::step, ::step], (cell_count, cell_count), interpolation=cv2.INTER_AREA)
    return cv2.resize(colours, (width, height), interpolation=interpolation)


STYLES: dict[str, Fill] = {
    "blur": lambda window: _resample_through_grid(window, _BLUR_CELL_COUNT, cv2.INTER_LINEAR),
    "pixels": lambda window: _resample_through_grid(window, _PIXELS_CELL_COUNT, cv2.INTER_NEAREST),
    "solid": lambda window: np.full_like(window, _SOLID_COLOUR),
}


def blur(image: ImageSource, faces: Faces, *, style: str = "blur", in_place: bool = False) -> np.ndarray:
    """Return `image` with each head masked, except those for which `faces.hidden` is false.

    The box of such a kept face is masked only where the box of a hidden face overlaps it.
    """
    check_style(style)
    with open_canvas(image, faces, in_place) as pixels:
        _paint_masks(pixels, faces, STYLES[style])
    return pixels


def anonymise(image: ImageSource, detector: Detector, *, style: str = "blur", bgr: bool = False) -> np.ndarray:
    """Detect and mask faces as `unitbox detect --blur` does, including low-scoring and rotated ones.

    If `bgr` is true, an array or tensor is in BGR order, and so is the result. A file with several pages is an error.
    """
    check_style(style)
    frame = read_frame(image, bgr=bgr, single_page=True)
    pixels = blur(frame.pixels, detector.detect_batch([frame], for_anonymisation=True)[0].faces, style=style)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR, dst=pixels) if bgr else pixels


def mask_faces(pixels: np.ndarray, faces: Faces, style: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the result of `blur` and the boolean mask of the painted pixels, or `(pixels, None)` if none is hidden."""
    if not len(_get_hidden_boxes(faces)):
        return pixels, None
    with open_canvas(pixels, faces, in_place=False) as painted:
        return painted, _paint_masks(painted, faces, STYLES[style])


def check_style(style: str) -> None:
    if style not in STYLES:
        raise UnitBoxError(f"style must be one of {', '.join(STYLES)}, not {style!r}")


def get_mask_parameters() -> dict[str, Any]:
    """Return the constants with which review/page/masks.js previews the masks."""
    return {
        "semiAxisRatios": _SEMI_AXIS_RATIOS.tolist(),
        "upwardShiftRatio": _UPWARD_SHIFT_RATIO,
        "exponent": _EXPONENT,
        "featherRatio": _FEATHER_RATIO,
        "minAspectRatio": _MIN_ASPECT_RATIO,
        "borderDistanceRatio": _BORDER_DISTANCE_RATIO,
        "borderExtensionRatio": _BORDER_EXTENSION_RATIO,
        "marginPixels": _MARGIN_PIXELS,
        "styles": {
            "blur": {"cellCount": _BLUR_CELL_COUNT, "isSmooth": True},
            "pixels": {"cellCount": _PIXELS_CELL_COUNT, "isSmooth": False},
            "solid": {"colour": _SOLID_COLOUR},
        },
    }


def compute_mask_ellipses(faces: Faces) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres (n, 2) and semi-axes (n, 2) of the superellipses that cover the hidden `faces`."""
    xyxy = _get_hidden_boxes(faces)
    max_sides = boxes.get_max_sides(xyxy)[:, None]
    # A box that the image border truncates is part of a larger one, whose mask must not curve away from the border.
    is_at_border = abs(xyxy - (0, 0, faces.width, faces.height)) < _BORDER_DISTANCE_RATIO * max_sides
    xyxy = xyxy + is_at_border * max_sides * _BORDER_EXTENSION_RATIO * (-1, -1, 1, 1)
    min_sides = boxes.get_max_sides(xyxy)[:, None] * _MIN_ASPECT_RATIO
    sizes = np.maximum(boxes.get_box_sizes(xyxy), min_sides)
    return boxes.get_box_centres(xyxy) - sizes * (0, _UPWARD_SHIFT_RATIO), sizes * _SEMI_AXIS_RATIOS + _MARGIN_PIXELS


def _get_hidden_boxes(faces: Faces) -> np.ndarray:
    return faces.xyxy if faces.hidden is None else faces.xyxy[faces.hidden]


def _get_region(xyxy: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns of every pixel that the box `xyxy` touches."""
    left, top, right, bottom = boxes.round_outwards(xyxy[None])[0].clip(0).tolist()
    return slice(top, bottom), slice(left, right)


def _paint_masks(pixels: np.ndarray, faces: Faces, fill: Fill) -> np.ndarray:
    """Paint the hidden `faces` in `pixels`, and return the boolean mask of the painted pixels."""
    kept_regions = [] if faces.hidden is None else [_get_region(box) for box in faces.xyxy[~faces.hidden]]
    kept_pixels = [pixels[region].copy() for region in kept_regions]
    mask = np.zeros(pixels.shape[:2], bool)
    for centre, semi_axes in zip(*compute_mask_ellipses(faces), strict=True):
        _blend_mask(pixels, mask, centre, semi_axes, fill)
    if kept_regions:
        in_hidden_box = np.zeros_like(mask)
        for box in _get_hidden_boxes(faces):
            in_hidden_box[_get_region(box)] = True
        for region, original in zip(kept_regions, kept_pixels, strict=True):
            np.copyto(pixels[region], original, where=~in_hidden_box[region][..., None])
            mask[region] &= in_hidden_box[region]
    return mask


def _blend_mask(pixels: np.ndarray, mask: np.ndarray, centre: np.ndarray, semi_axes: np.ndarray, fill: Fill) -> None:
    """Blend one superellipse into `pixels`, and set its pixels in `mask`."""
    region = _get_region(np.concatenate([centre - semi_axes * _FEATHER_RATIO, centre + semi_axes * _FEATHER_RATIO]))
    window = pixels[region]
    if not window.size:
        return
    y_terms, x_terms = (
        abs((np.arange(length, dtype=np.float32) + float(span.start + 0.5 - middle)) / float(semi_axis)) ** _EXPONENT
        for length, span, middle, semi_axis in zip(window.shape[:2], region, centre[::-1], semi_axes[::-1], strict=True)
    )
    # After this scaling, x_term + y_term is the weight of the source pixel, out of 255.
    gain = 255 / (_FEATHER_RATIO**_EXPONENT - 1)
    x_terms = (x_terms * gain).astype(np.int16)
    y_terms = ((y_terms - 1) * gain).astype(np.int16)
    fill_pixels = fill(window)
    strip_height = max(1, _STRIP_PIXELS // len(x_terms))
    for top in range(0, len(y_terms), strip_height):
        rows = slice(top, top + strip_height)
        weights = (x_terms + y_terms[rows, None]).clip(0, 255).astype(np.uint8)
        mask[region][rows] |= weights < 255
        weights = cv2.cvtColor(weights, cv2.COLOR_GRAY2RGB)
        window[rows] = cv2.add(
            cv2.multiply(window[rows], weights, scale=1 / 255), cv2.multiply(fill_pixels[rows], ~weights, scale=1 / 255)
        )
