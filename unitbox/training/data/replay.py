"""Data echoing (Choi et al., 2019): a GPU trains `lite` far faster than its machine's cores produce crops."""

from collections import deque

import numpy as np
import torch

from unitbox.nn.targets import Targets
from unitbox.training.data.samples import MicroBatch, TeacherOutputs


class ReplayBuffer:
    """Extends each step's new crops with those of `echo_factor` - 1 recent steps, which stay on the device."""

    def __init__(self, echo_factor: int, capacity_steps: int, seed: int) -> None:
        self._echo_factor = echo_factor
        self._rng = np.random.default_rng([seed, 2])
        self._batches: deque[MicroBatch] = deque(maxlen=capacity_steps)

    def extend_batch(self, batch: MicroBatch) -> MicroBatch:
        self._batches.append(_concatenate([batch]))  # A copy: each tensor from a worker holds a file descriptor.
        indices = self._rng.integers(len(self._batches), size=self._echo_factor - 1)
        return _concatenate([batch, *(self._batches[index] for index in indices)])


def _concatenate(batches: list[MicroBatch]) -> MicroBatch:
    pixels, targets, teacher_outputs = zip(*batches, strict=True)
    cell_count = targets[0].valid_mask.numel()
    shifted = [
        part._replace(positive_indices=part.positive_indices + index * cell_count) for index, part in enumerate(targets)
    ]
    return MicroBatch(
        torch.cat(pixels),
        Targets(*map(torch.cat, zip(*shifted, strict=True))),
        None if teacher_outputs[0] is None else TeacherOutputs(*map(torch.cat, zip(*teacher_outputs, strict=True))),
    )
