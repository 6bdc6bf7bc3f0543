"""The result of a detection."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np

from unitbox import boxes

_LANDMARK_NAMES = ("left_eye", "right_eye", "nose", "left_mouth", "right_mouth")
_LANDMARK_COLUMNS = tuple(f"{name}_{axis}" for name in _LANDMARK_NAMES for axis in "xy")


class FaceField(NamedTuple):
    """One per-face value: the array `attribute` of `Faces`, which is named `key` on a `Face` and in JSON.

    `shape` and `dtype` describe one face's value. JSON rounds it to `decimals`, and CSV flattens it to `csv_columns`.
    """

    attribute: str
    key: str
    shape: tuple[int, ...]
    dtype: type[np.generic]
    decimals: int | None
    csv_columns: tuple[str, ...]


# The schema of JSON lines, CSV rows, saved faces and Ray's table.
FACE_FIELDS = (
    FaceField("xyxy", "box", (4,), np.float32, 2, ("left", "top", "right", "bottom")),
    FaceField("scores", "score", (), np.float32, 4, ("score",)),
    FaceField("ids", "id", (), np.int64, None, ("id",)),
    FaceField("hidden", "hidden", (), np.bool_, None, ("hidden",)),
    FaceField("landmarks", "landmarks", (5, 2), np.float32, 2, _LANDMARK_COLUMNS),
    FaceField("ellipses", "ellipse", (5,), np.float32, 3, ()),
)
_ARRAY_NAMES = tuple(field.attribute for field in FACE_FIELDS)


class _BoxAndScore(NamedTuple):
    box: tuple[float, float, float, float]
    score: float


class Face(_BoxAndScore):
    """One row of `Faces`. It unpacks as `(box, score)`; each other attribute is None if its array is None."""

    landmarks: np.ndarray | None = None
    ellipse: np.ndarray | None = None
    id: int | None = None
    hidden: bool | None = None


@dataclass(frozen=True, eq=False)
class Faces:
    """Boxes `xyxy` (n, 4) and `scores` (n,), by descending score, in an upright image of `width` by `height` pixels.

    The other arrays are optional: `landmarks` (n, 5, 2) are eyes, nose tip and mouth corners; `ellipses` (n, 5) are
    two semi-axes, the first one's angle in radians, and the centre; `ids` (n,) are track ids; and `hidden` (n,) is true
    for the faces that an anonymised copy masks.
    """

    xyxy: np.ndarray
    scores: np.ndarray
    width: int
    height: int
    landmarks: np.ndarray | None = None
    ellipses: np.ndarray | None = None
    ids: np.ndarray | None = None
    hidden: np.ndarray | None = None

    @classmethod
    def empty(cls, width: int, height: int) -> "Faces":
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), width, height)

    @classmethod
    def concatenate(cls, parts: Sequence["Faces"]) -> "Faces":
        """Concatenate `parts`, which must have the same optional arrays. The image size is that of `parts[0]`."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._get_arrays()
        }
        return replace(parts[0], **arrays)

    @property
    def xywh(self) -> np.ndarray:
        return boxes.to_xywh(self.xyxy)

    def sort_by_score(self) -> "Faces":
        return self[boxes.argsort_by_score(self.scores)]

    def rescale(self, width: int, height: int) -> "Faces":
        """Return the faces in the coordinates of the image resized to `width` by `height`."""
        factors = np.array([width / self.width, height / self.height] * 2, np.float32)
        landmarks = None if self.landmarks is None else self.landmarks * factors[:2]
        # Resizing preserves the aspect ratio to within a pixel, so an ellipse keeps its angle.
        ellipses = None if self.ellipses is None else self.ellipses * np.insert(factors, 2, 1)
        return Faces(self.xyxy * factors, self.scores, width, height, landmarks, ellipses, self.ids, self.hidden)

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, index: int | np.integer) -> Face: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Faces": ...

    def __getitem__(self, index: Any) -> "Face | Faces":
        """Return a `Face` for an integer `index`, and `Faces` for a slice, a boolean mask or a list of indices."""
        if isinstance(index, int | np.integer):
            face = Face(tuple(self.xyxy[index].tolist()), float(self.scores[index]))
            for field in FACE_FIELDS[len(face) :]:
                if (array := getattr(self, field.attribute)) is not None:
                    setattr(face, field.key, array[index] if field.shape else array[index].item())
            return face
        selected = {name: array[index] for name, array in self._get_arrays().items()}
        return Faces(width=self.width, height=self.height, **selected)

    def __iter__(self) -> Iterator[Face]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Faces)
            and (self.width, self.height) == (other.width, other.height)
            and all(np.array_equal(getattr(self, name), getattr(other, name)) for name in _ARRAY_NAMES)
        )

    def __repr__(self) -> str:
        summaries = [f"{[round(edge) for edge in face.box]} {face.score:.2f}" for face in self[:3]]
        if len(self) > len(summaries):
            summaries.append("...")
        listing = ": " + ", ".join(summaries) if summaries else ""
        return f"Faces({len(self)} in {self.width}x{self.height}{listing})"

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serialisable data, as `unitbox detect --json` prints it."""
        columns = {}
        for field in FACE_FIELDS:
            if (array := getattr(self, field.attribute)) is not None:
                rounded = array if field.decimals is None else array.astype(float).round(field.decimals)
                columns[field.key] = rounded.tolist()
        faces = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return {"width": self.width, "height": self.height, "faces": faces}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Faces":
        """Invert `to_dict`. An optional array is read only if every face has its key."""
        rows = content["faces"]
        arrays = {
            field.attribute: np.array([row[field.key] for row in rows], field.dtype)
            for field in FACE_FIELDS
            if rows and all(field.key in row for row in rows)
        }
        return replace(cls.empty(content["width"], content["height"]), **arrays)  # type: ignore[arg-type]

    def _get_arrays(self) -> dict[str, Any]:
        return {name: array for name in _ARRAY_NAMES if (array := getattr(self, name)) is not None}
