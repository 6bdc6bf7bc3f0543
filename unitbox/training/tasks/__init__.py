"""What differs between training a detector and training the landmark network."""

from unitbox.training.recipe import Recipe
from unitbox.training.tasks.base import Task
from unitbox.training.tasks.detection import DetectionTask
from unitbox.training.tasks.landmarks import LandmarkTask

__all__ = ["DetectionTask", "LandmarkTask", "Task", "get_task_class"]


def get_task_class(recipe: Recipe) -> type[Task]:
    return LandmarkTask if recipe.network == "landmarks" else DetectionTask
