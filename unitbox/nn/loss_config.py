"""The options of the detection targets and losses, shared by recipes and `DetectionModel`."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from unitbox.losses import check_box_loss

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


class LossConfig(BaseModel):
    """docs/training.md explains each field. Stored recipes rely on these defaults, so they must not change."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    center_sampling_ratio: Annotated[float, Field(gt=0, le=1)] = 0.6
    ignore_ratio: Annotated[float, Field(gt=0, le=2)] = 1.0
    min_radius: Annotated[float, Field(ge=0.71)] = 0.71
    min_face: NonNegative = 0.0
    face_balance: Fraction = 1.0
    box_loss: str = "log_iou"
    focaler: tuple[float, float] | None = None
    box_weight: Positive = 1.0
    confidence_loss: Literal["cross_entropy", "quality_focal"] = "cross_entropy"
    confidence_weight: Positive = 10.0
    focus_weight: NonNegative = 0.4

    @model_validator(mode="after")
    def _check_box_loss(self) -> Self:
        check_box_loss(self.box_loss, self.focaler)
        return self


def format_validation_error(error: ValidationError, field_names: Iterable[str]) -> str:
    """Format the first of pydantic's errors as one line. An unknown key is matched against `field_names`."""
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"]))
    if details["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        matches = difflib.get_close_matches(key, field_names, n=1)
        return f"unknown key {key!r}" + (f"; did you mean {matches[0]!r}?" if matches else "")
    message = details["msg"].removeprefix("Value error, ")
    if key and details["type"] != "value_error":
        return f"{key}: {message}, got {repr(details['input'])[:80]}"
    return message
