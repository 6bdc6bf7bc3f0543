"""Drawing boxes and heatmaps."""

import math

import cv2
import numpy as np

from unitbox.faces import Faces
from unitbox.media.images import ImageSource, read_image
from unitbox.outputs.canvas import open_canvas

_GREEN, _YELLOW = (0, 255, 80), (255, 220, 0)
_POINT_COLOURS = ((255, 60, 60), (60, 140, 255), _YELLOW, (255, 60, 60), (60, 140, 255))
_MIN_LABELLED_WIDTH = 24


def draw(
    image: ImageSource,
    faces: Faces,
    *,
    colour: tuple[int, int, int] = _GREEN,
    scores: bool = True,
    in_place: bool = False,
) -> np.ndarray:
    """Return `image` with each face's box, its score if the box is wide enough, and any id, ellipse and landmarks."""
    with open_canvas(image, faces, in_place) as pixels:
        max_thickness = max(1, round(max(pixels.shape) / 500))
        for index, (box, score) in enumerate(faces):
            left, top, right, bottom = map(round, box)
            thickness = min(max_thickness, 1 + (right - left) // 20)
            cv2.rectangle(pixels, (left, top), (right, bottom), colour, thickness)
            labels = [] if faces.ids is None else [f"#{faces.ids[index]}"]
            if scores and right - left >= _MIN_LABELLED_WIDTH:
                labels.append(f"{score:.2f}")
            if labels:
                font_scale = max(0.34, min(0.3 + 0.2 * max_thickness, (right - left) / 70))
                origin = left, max(top - 2 * max_thickness, round(24 * font_scale))
                font_thickness = max(1, round(font_scale * 2))
                cv2.putText(
                    pixels,
                    " ".join(labels),
                    origin,
                    cv2.FONT_HERSHEY_SIMPLEX,
                    font_scale,
                    colour,
                    font_thickness,
                    cv2.LINE_AA,
                )
            if faces.ellipses is not None:
                a, b, angle, x, y = faces.ellipses[index].tolist()
                cv2.ellipse(pixels, ((x, y), (2 * a, 2 * b), math.degrees(angle)), _YELLOW, thickness, cv2.LINE_AA)
            if faces.landmarks is not None:
                for point, point_colour in zip(
                    faces.landmarks[index].astype(int).tolist(), _POINT_COLOURS, strict=True
                ):
                    cv2.circle(pixels, point, max(thickness, (right - left) // 40), point_colour, -1, cv2.LINE_AA)
    return pixels


def draw_heatmap(image: ImageSource, heatmap: np.ndarray) -> np.ndarray:
    """Return `image` blended with `heatmap`, a confidence map in [0, 1] that is coloured from dark blue to red."""
    pixels = read_image(image)
    colours = cv2.applyColorMap(cv2.convertScaleAbs(heatmap, alpha=255), cv2.COLORMAP_TURBO)
    overlay = cv2.resize(cv2.cvtColor(colours, cv2.COLOR_BGR2RGB), (pixels.shape[1], pixels.shape[0]))
    return cv2.addWeighted(pixels, 0.45, overlay, 0.55, 0, dst=overlay)
