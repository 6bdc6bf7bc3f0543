"""Face detection with UnitBox."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unitbox.detection.detector import Detector
    from unitbox.errors import UnitBoxError
    from unitbox.faces import Face, Faces
    from unitbox.media.images import read_image

__all__ = ["Detector", "Face", "Faces", "UnitBoxError", "read_image"]
_MODULES = {
    "Detector": "detection.detector",
    "Face": "faces",
    "Faces": "faces",
    "UnitBoxError": "errors",
    "read_image": "media.images",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `__main__` can configure NumPy before it loads."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
