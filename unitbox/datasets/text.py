"""Line-based parsing of numeric text files, with the file and line in every error."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unitbox.errors import UnitBoxError
from unitbox.media.files import read_text

_MAX_COUNT_DIGITS = 9
_MAX_MAGNITUDE = 1e30


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.number}"

    def create_error(self, expected: str) -> UnitBoxError:
        return UnitBoxError(f"{self.location}: expected {expected}, found {self.text[:80]!r}")

    def parse_numbers(self, value_counts: Collection[int], expected_format: str) -> list[float]:
        try:
            values = [float(word) for word in self.text.split()]
        except ValueError:
            raise self.create_error(expected_format) from None
        if len(values) not in value_counts or not all(map(math.isfinite, values)):
            raise self.create_error(expected_format)
        return [min(max(value, -_MAX_MAGNITUDE), _MAX_MAGNITUDE) for value in values]  # Within float32.


class Block(NamedTuple):
    name: Line
    rows: np.ndarray


def read_lines(path: Path) -> Iterator[Line]:
    """Yield the non-blank lines of `path`, stripped."""
    lines = enumerate(read_text(path).splitlines(), 1)
    return (Line(path, number, text.strip()) for number, text in lines if text.strip())


def read_blocks(path: Path, value_counts: Collection[int], expected_format: str) -> Iterator[Block]:
    """Parse blocks of a name, a count n and n rows. All rows have the same length, one of `value_counts`."""
    lines = read_lines(path)
    name = None
    for name in lines:
        if not name.text.strip("0 \t"):
            continue  # WIDER FACE puts a row of zeros after a count of 0.
        if _is_numeric_row(name.text):
            raise name.create_error("an image name (is the count above too low?)")
        count = next(lines, None)
        if count is None or not count.text.isdecimal() or len(count.text) > _MAX_COUNT_DIGITS:
            raise (count or name).create_error("an image name, then the number of its faces on the next line")
        rows: list[list[float]] = []
        for _ in range(int(count.text)):
            if (line := next(lines, None)) is None:
                raise UnitBoxError(
                    f"{count.location}: the count is {count.text}, but the file ends after {len(rows)} rows"
                )
            rows.append(line.parse_numbers(value_counts, expected_format))
            value_counts = [len(rows[-1])]
        yield Block(name, np.array(rows).reshape(len(rows), min(value_counts)))
    if name is None:
        raise UnitBoxError(f"{path}: the file is empty")


def _is_numeric_row(text: str) -> bool:
    words = text.split()
    return len(words) >= 4 and not text.strip("0123456789.-+e \t")
