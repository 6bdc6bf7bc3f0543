"""A run's progress bar, messages, TensorBoard events and sample grid."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from unitbox.evaluation import format_metrics
from unitbox.faces import Faces
from unitbox.media.resizing import resize
from unitbox.media.saving import save_image
from unitbox.nn.criterion import Losses
from unitbox.outputs.drawing import draw
from unitbox.training.data.samples import Sample
from unitbox.training.schedule import TrainingState

GRID_SIDE = 4
_GRID_CELL_SIZE = 256


def log_message(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


@dataclass
class RunningMetrics:
    """Measurements of the steps since the last log entry. The losses stay on the device."""

    losses: list[Losses] = field(default_factory=list)
    data_seconds: float = 0.0
    start_time: float = field(default_factory=time.monotonic)

    def compute_speeds(self, batch_size: int) -> dict[str, float]:
        seconds = time.monotonic() - self.start_time
        return {
            "samples_per_second": len(self.losses) * batch_size / seconds,
            "waiting_for_data": self.data_seconds / seconds,
        }


class TrainingLogger:
    def __init__(self, event_directory: Path, state: TrainingState) -> None:
        self._state = state
        self._writer = SummaryWriter(str(event_directory), purge_step=state.step + 1 if state.step else None)
        self._progress_bar = tqdm(
            total=1.0,
            initial=state.progress,
            smoothing=0.02,
            mininterval=0.5 if sys.stderr.isatty() else 30,
            maxinterval=60,
            miniters=0,
            bar_format="{percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining{postfix}",
        )

    def update_progress(self) -> None:
        self._progress_bar.update(min(self._state.progress, 1 - 1e-9) - self._progress_bar.n)

    def log_training(self, losses: Mapping[str, float], speeds: Mapping[str, float], learning_rate: float) -> None:
        self._write_scalars("loss", losses)
        self._write_scalars("speed", speeds)
        self._writer.add_scalar("learning_rate", learning_rate, self._state.step)
        loss_text = ", ".join(f"{name} {value:.3f}" for name, value in losses.items())
        postfix = f"step {self._state.step}, {loss_text}, {speeds['samples_per_second']:.1f} samples/s"
        self._progress_bar.set_postfix_str(postfix, refresh=False)

    def log_validation(self, metrics: Mapping[str, float], previews: Iterable[np.ndarray]) -> None:
        self._write_scalars("validation", metrics)
        for index, preview in enumerate(previews):
            self._writer.add_image(f"heatmaps/{index}", preview, self._state.step, dataformats="HWC")
        log_message(f"step {self._state.step}: {format_metrics(metrics)} on {self._state.val_images} validation images")

    def close(self) -> None:
        self._progress_bar.close()
        self._writer.close()

    def _write_scalars(self, group: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, self._state.step)


def save_sample_grid(path: Path, samples: Sequence[Sample]) -> None:
    """Save `samples` as the network receives them, with faces in green and ignored boxes in grey."""
    grid = np.zeros((GRID_SIDE * _GRID_CELL_SIZE, GRID_SIDE * _GRID_CELL_SIZE, 3), np.uint8)
    for index, (pixels, labels) in enumerate(samples):
        scale = _GRID_CELL_SIZE / max(pixels.shape)
        width, height = (max(1, round(side * scale)) for side in pixels.shape[1::-1])
        scores = np.ones(len(labels.xyxy))
        faces = Faces(labels.xyxy, scores, pixels.shape[1], pixels.shape[0], labels.landmarks).rescale(width, height)
        cell = draw(resize(pixels, width, height), faces[labels.ignored], colour=(160, 160, 160), scores=False)
        top, left = (position * _GRID_CELL_SIZE for position in divmod(index, GRID_SIDE))
        grid[top : top + height, left : left + width] = draw(cell, faces[~labels.ignored], scores=False)
        cv2.rectangle(grid, (left, top), (left + _GRID_CELL_SIZE, top + _GRID_CELL_SIZE), (255, 255, 255))
    save_image(path, grid)
