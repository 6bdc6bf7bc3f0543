"""A run's progress, by steps or by time, and its learning rate schedule."""

import math
import time
from dataclasses import dataclass
from typing import Any

from unitbox.training.recipe import Recipe

# Reserved for the work after the last validation.
_EXIT_SECONDS = 5.0
_EXPORT_SECONDS = 30.0


@dataclass
class TrainingState:
    """What a run stores besides its tensors. `progress` goes from 0 to 1."""

    step: int = 0
    progress: float = 0.0
    validation_count: int = 1  # Including the one before the first step.
    validation_seconds: float = 0.0
    val_images: int | None = None
    initial_metrics: dict[str, float] | None = None
    best_metrics: dict[str, float] | None = None
    comparison: dict[str, Any] | None = None
    dataset_fingerprint: str | None = None
    finished: bool = False


def compute_learning_rate(recipe: Recipe, state: TrainingState) -> float:
    """Linear warm-up over `warmup`, then constant, then linear decay to zero over the last `lr_decay_fraction`."""
    position = state.progress + state.progress / max(state.step, 1) / 2  # The middle of the next step.
    warmup_factor = max(position, 1e-6) / recipe.warmup if recipe.warmup else 1.0
    decay_factor = max(1 - position, 0.0) / recipe.lr_decay_fraction if recipe.lr_decay_fraction else 1.0
    return recipe.learning_rate * min(1.0, warmup_factor, decay_factor)


class TimeBudget:
    """Fits the remaining schedule to the remaining `recipe.minutes`, counted from `start_time`, or to `max_steps`."""

    def __init__(self, recipe: Recipe, start_time: float, max_steps: float = math.inf) -> None:
        self._max_steps = max_steps
        reserved_seconds = _EXIT_SECONDS + (_EXPORT_SECONDS if recipe.export else 0)
        self._deadline = start_time + (recipe.minutes or math.inf) * 60 - reserved_seconds
        # The last validation with a margin, and after fine-tuning the two passes of the comparison.
        self._reserved_validations = 3.5 if recipe.is_finetuning else 1.5

    def compute_progress(self, state: TrainingState, step_seconds: float) -> float:
        """Return the progress after one more step, which took `step_seconds`."""
        remaining_seconds = self._deadline - self._reserved_validations * state.validation_seconds - time.monotonic()
        if remaining_seconds < step_seconds:
            return 1.0
        time_progress = state.progress + (1 - state.progress) * step_seconds / (step_seconds + remaining_seconds)
        return min(1.0, max(time_progress, (state.step + 1) / self._max_steps))
