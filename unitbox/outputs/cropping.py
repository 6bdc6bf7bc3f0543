"""Face crops."""

import numpy as np

from unitbox import boxes
from unitbox.faces import Faces
from unitbox.media.images import ImageSource
from unitbox.outputs.canvas import read_matching_pixels


def crop(image: ImageSource, faces: Faces, margin: float = 0.25) -> list[np.ndarray]:
    """Return the pixels of each box, expanded on every side by `margin` times its size and clipped to the image."""
    pixels = read_matching_pixels(image, faces)
    xyxy = boxes.cxcywh_to_xyxy(boxes.get_box_centres(faces.xyxy), faces.xywh[:, 2:] * (1 + 2 * margin))
    xyxy = boxes.clip(xyxy, faces.width, faces.height)
    corners = boxes.round_outwards(xyxy)
    return [pixels[top:bottom, left:right].copy() for left, top, right, bottom in corners]
