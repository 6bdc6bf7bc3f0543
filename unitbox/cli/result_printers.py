"""The output formats of `unitbox detect`. Each printer receives the outcomes of a job in order."""

import csv
import json
import sys
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from unitbox.cli.printing import escape_unprintable
from unitbox.errors import FileError
from unitbox.faces import FACE_FIELDS
from unitbox.jobs.job import Outcome
from unitbox.jobs.options import COPY_KINDS
from unitbox.jobs.results import CROP_KEYS, Result

_MAX_LISTED_IDS = 20


def print_json(outcome: Outcome) -> None:
    sys.stdout.write(json.dumps(_convert_to_dict(outcome)) + "\n")


class CsvPrinter:
    """Prints a row for each face, and one row for a source that has no faces or has failed."""

    def __init__(self, has_landmarks: bool, kinds: Collection[str]) -> None:
        self._fields = [
            field for field in FACE_FIELDS if field.csv_columns and (has_landmarks or field.key != "landmarks")
        ]
        trailing_columns = [*CROP_KEYS.values(), "error", *(kind for kind in (*COPY_KINDS, "labels") if kind in kinds)]
        self._text_columns = ["source", *trailing_columns]
        face_columns = [column for field in self._fields for column in field.csv_columns]
        columns = ["source", "frame", "time", "width", "height", *face_columns, *trailing_columns]
        self._writer = csv.DictWriter(
            sys.stdout, columns, extrasaction="ignore", lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
        )
        self._writer.writeheader()
        self._source_has_rows = False

    def __call__(self, outcome: Outcome) -> None:
        line = _convert_to_dict(outcome)
        if isinstance(outcome, FileError):
            self._write_row(line)
            self._source_has_rows = False
            return
        line |= outcome.copies
        for face in line["faces"]:
            row = line | face
            for field in self._fields:
                if field.key in face:
                    row |= zip(field.csv_columns, np.ravel(face[field.key]).tolist(), strict=True)
            self._write_row(row)
        if outcome.is_last:
            if not self._source_has_rows:
                self._write_row(line | {"frame": None, "time": None})
            self._source_has_rows = False

    def _write_row(self, row: dict[str, Any]) -> None:
        for column in self._text_columns:
            # A spreadsheet would evaluate "=x.jpg" and convert "1-2". With the prefix "./", a path stays text.
            if (text := row.get(column)) and not (text[0].isalpha() or text.startswith(("/", "./", "../", "\\"))):
                row[column] = f"./{text}"
        self._writer.writerow(row)
        self._source_has_rows = True


class TextPrinter:
    """Prints the boxes of each still image, and one summary line for each source that has several frames."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._track_ids: set[int] = set()
        self._kept_ids: set[int] = set()

    def __call__(self, outcome: Outcome) -> None:
        if isinstance(outcome, Result):
            faces = outcome.faces
            self._counts.update(frames=1, faces=len(faces))
            if faces.hidden is not None and len(faces):
                self._counts["hidden"] += int(faces.hidden.sum())
            if faces.ids is not None:
                is_tracked = faces.ids > 0
                self._track_ids.update(faces.ids[is_tracked].tolist())
                if faces.hidden is not None:
                    self._kept_ids.update(faces.ids[is_tracked & ~faces.hidden].tolist())
            if not outcome.is_last:
                return
            print(f"{escape_unprintable(outcome.source)}: {self._format_summary(outcome)}")
        self._counts.clear()
        self._track_ids.clear()
        self._kept_ids.clear()

    def _format_summary(self, result: Result) -> str:
        hidden_count = self._counts.get("hidden")
        if self._track_ids and result.frame is not None:
            text = f"{_format_count(len(self._track_ids), 'track')} ({_format_ids(self._track_ids)})"
            if hidden_count is not None:
                hidden_count = len(self._track_ids - self._kept_ids)
        else:
            text = _format_count(self._counts["faces"], "face")
        if hidden_count is not None:
            text += f", {hidden_count} hidden"
        if result.frame is not None:
            return f"{_format_count(self._counts['frames'], 'frame')}, {text}"
        for (left, top, right, bottom), score in result.faces:
            text += f"\n  {score:.2f} at x {left:.0f}..{right:.0f}, y {top:.0f}..{bottom:.0f}"
        return text


def _convert_to_dict(outcome: Outcome) -> dict[str, Any]:
    return {"source": outcome.source, "error": outcome.reason} if isinstance(outcome, FileError) else outcome.to_dict()


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count or 'no'} {noun}s"


def _format_ids(track_ids: set[int]) -> str:
    words = [str(track_id) for track_id in sorted(track_ids)]
    if len(words) > _MAX_LISTED_IDS:
        words[_MAX_LISTED_IDS - 1 : -1] = ["..."]
    return ("id " if len(words) == 1 else "ids ") + ", ".join(words)
