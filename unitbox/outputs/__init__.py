"""Pure functions of an image and its `Faces`. Images are upright RGB arrays, as `read_image` returns them."""

import importlib
from typing import Any

from unitbox.media.saving import save_image
from unitbox.outputs.aligning import align
from unitbox.outputs.anonymisation import anonymise, blur
from unitbox.outputs.cropping import crop
from unitbox.outputs.drawing import draw, draw_heatmap

__all__ = ["align", "anonymise", "blur", "crop", "draw", "draw_heatmap", "save_image"]


def __getattr__(name: str) -> Any:
    """`detect_files` and `Result` belong to `unitbox.jobs`, and are also public under this package's name."""
    if name in ("Result", "detect_files"):
        return getattr(importlib.import_module("unitbox.jobs"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
