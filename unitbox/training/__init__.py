"""Training: a recipe and a dataset in, a run directory out."""

from unitbox.errors import require_extra

with require_extra("train", "training"):
    from unitbox.training.trainer import TrainingResult, train

__all__ = ["TrainingResult", "train"]
