"""What a model file says about itself: all that is needed to run it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unitbox.errors import UnitBoxError
from unitbox.media.files import PathLike
from unitbox.pyramid import PyramidConfig

FORMAT_VERSION = 3
WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
BUNDLED_ONNX = WEIGHTS_DIRECTORY / "lite.onnx"
BUNDLED_CHECKPOINT = BUNDLED_ONNX.with_suffix(".safetensors")
LANDMARKS_ONNX = BUNDLED_ONNX.with_stem("landmarks")
LANDMARKS_CHECKPOINT = BUNDLED_CHECKPOINT.with_stem("landmarks")
_KEY = "unitbox"
_STRIDES = {"lite": 8, "timm": 8, "convnext": 8, "vgg16": 1, "landmarks": 0}
_BUNDLED_NAMES = {"lite": "lite", "bundled": "lite", "paper": "paper", "landmarks": "landmarks"}
_RENAMED_VIEWS_KEYS = {
    "max_pixels": "max_pixels",
    "min_scale": "min_scale",
    "zoom": "max_scale",
    "smallest_face": "min_face_size",
    "largest_face": "max_face_size",
    "faint_score": "proposal_threshold",
}
_DROPPED_VIEWS_KEYS = {
    *("min_pixels", "max_scale", "step", "least_side", "zooms", "sole_zoom", "sure_score", "hint_share"),
    *("margin_pixels", "margin_sizes", "clear_score", "upright_score", "trusted_shares", "least_trust"),
    *("vote_power", "fragment_score"),
}


@dataclass(frozen=True)
class ModelMetadata:
    """`validation_image_hashes` identifies the images that training held out, if there was no validation split."""

    network: str
    stride: int
    decoder: str
    threshold: float
    pyramid: PyramidConfig
    options: dict[str, Any] = field(default_factory=dict)
    validation_image_hashes: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if type(self.stride) is not int or _STRIDES.get(self.network) != self.stride:
            raise ValueError(f"there is no network {self.network!r} of stride {self.stride}")
        if self.decoder not in ("ellipse", "nms"):
            raise ValueError(f"there is no decoder {self.decoder!r}")
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"threshold must be in [0, 1], got {self.threshold!r}")
        if not isinstance(self.options, dict):
            raise ValueError(f"options must be a mapping, got {type(self.options).__name__}")
        if not isinstance(self.validation_image_hashes, str):
            type_name = type(self.validation_image_hashes).__name__
            raise ValueError(f"validation_image_hashes must be a string, got {type_name}")

    def to_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, path: PathLike) -> "ModelMetadata":
        if _KEY not in (metadata or {}):
            raise UnitBoxError(f"{path}: not a unitbox model (it has no unitbox metadata)")
        try:
            fields = json.loads((metadata or {})[_KEY])
            version = fields.pop("format_version")
            if version <= FORMAT_VERSION:
                if "held_out" in fields:  # Its name in formats 1 and 2.
                    fields["validation_image_hashes"] = fields.pop("held_out")
                pyramid = fields.pop("pyramid") if version == 3 else migrate_views(fields.pop("views"))
                return cls(**fields, pyramid=PyramidConfig(**pyramid))
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise UnitBoxError(f"{path}: not a unitbox model (its metadata is not valid: {error})") from error
        raise UnitBoxError(f"{path}: model format {version} is newer than this unitbox reads; upgrade unitbox")


def migrate_views(views: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `views` of model formats 1 and 2, and of recipe format 1, to `PyramidConfig`'s arguments."""
    if unknown := views.keys() - _RENAMED_VIEWS_KEYS.keys() - _DROPPED_VIEWS_KEYS:
        raise ValueError(f"views: unknown key {min(map(str, unknown))!r}")
    arguments = {new: views[old] for old, new in _RENAMED_VIEWS_KEYS.items() if old in views}
    if arguments.get("max_scale") == 1:  # A `zoom` of 1 meant no finer level.
        del arguments["max_scale"]
    return arguments


def resolve_model_path(model: PathLike, checkpoint: bool = False) -> Path:
    """Return the file of a bundled model's name (its checkpoint or its ONNX file), or else `model` as a path."""
    name = _BUNDLED_NAMES.get(model) if isinstance(model, str) else None
    return WEIGHTS_DIRECTORY / f"{name}.{'safetensors' if checkpoint else 'onnx'}" if name else Path(model)
