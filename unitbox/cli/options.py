"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import cv2

from unitbox.detection.decoding import DECODERS
from unitbox.detection.detector import Detector

PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a summary.")
classes_option = click.option("--classes", metavar="A,B", help="Which classes are faces, if the labels have several.")


def comma_separated(text: str | None) -> list[str]:
    return [word.strip() for word in text.split(",")] if text else []


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the keyword arguments that `make_detector` takes."""
    options = [
        click.option("--model", metavar="NAME", help="lite, paper, a checkpoint or an ONNX file.  [default: lite]"),
        click.option("--min-face", type=float, metavar="PX", help="The smallest face to detect: larger is faster."),
        click.option(
            "--max-size", type=int, metavar="PX", help="Cap the longer side: faster, but small faces are lost."
        ),
        click.option("--decoder", type=click.Choice(list(DECODERS)), help="[default: the model's own]"),
        click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: cpu]"),
        click.option("--threads", type=int, metavar="N", help="[default: the cores, up to 8]"),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def make_detector(**settings: Any) -> Detector:
    detector = Detector(**settings)
    cv2.setNumThreads(detector.threads)
    return detector
