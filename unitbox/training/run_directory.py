"""The files of a run."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import filelock
from torch import Tensor

from unitbox.datasets import ImageRecord
from unitbox.errors import UnitBoxError
from unitbox.media.files import PARTIAL_FILES, write_file
from unitbox.metadata import ModelMetadata
from unitbox.nn.checkpoints import load_tensors, migrate_checkpoint, save_tensors
from unitbox.training.recipe import Recipe, load_recipe
from unitbox.training.schedule import TrainingState

_FORMAT_VERSION = 2
_STATE_KEY = "unitbox_run"
_RENAMED_STATE_FIELDS = {"validations": "validation_count", "first": "initial_metrics", "best": "best_metrics"}
# A resumed run takes these from the new recipe,
_RUNTIME_FIELDS = {
    *("steps", "epochs", "minutes", "save_seconds", "export", "micro_batch"),
    *("device", "mixed_precision", "compile", "threads", "workers", "cache_gb"),
}
# and these only if the new recipe sets them, since the files may have moved. Every other field must match.
_PATH_FIELDS = {"imagenet_file", "negatives", "teacher"}


class SavedRun(NamedTuple):
    tensors: dict[str, Tensor]
    state: TrainingState
    metadata: ModelMetadata


class RunDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.recipe_path = root / "recipe.yaml"
        self.best_path = root / "best.safetensors"
        self.last_path = root / "last.safetensors"
        self.onnx_path = root / "best.onnx"
        self.state_path = root / "state.safetensors"
        self.samples_path = root / "samples.jpg"
        self.event_directory = root / "tensorboard"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold a lock that the OS releases on any exit. A new directory in which no run started is removed."""
        if self.root.is_file():
            raise UnitBoxError(f"{self.root}: --out must be a directory, got a file")
        is_new = not self.root.exists()
        lock = filelock.FileLock(self.root / "run.lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UnitBoxError(f"{self.root}: locked by another run; pass a different --out") from error
        try:
            yield
        finally:
            lock.release()
            if is_new and not self.recipe_path.exists():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    self.root.rmdir()

    def resolve_recipe(self, recipe: Recipe, resume: bool) -> Recipe:
        """Return the recipe to run. Raise an error if that would overwrite a run, or resume it with other settings."""
        paths = (self.recipe_path, self.state_path, self.best_path, self.last_path, self.onnx_path)
        if not resume and any(path.exists() for path in paths):
            raise UnitBoxError(f"{self.root}: already contains a run; pass --resume or a different --out")
        if not (resume and self.state_path.exists()):
            return recipe
        stored = load_recipe(self.recipe_path)
        for name in sorted(recipe.model_fields_set - _RUNTIME_FIELDS - _PATH_FIELDS):
            if getattr(stored, name) != getattr(recipe, name):
                raise UnitBoxError(
                    f"{self.root}: the run was started with {name}={getattr(stored, name)}, got "
                    f"{getattr(recipe, name)}; to resume it, pass {self.recipe_path} as the recipe"
                )
        updated_names = _RUNTIME_FIELDS | (_PATH_FIELDS & recipe.model_fields_set)
        return stored.model_copy(update={name: getattr(recipe, name) for name in updated_names})

    def initialise(self, recipe: Recipe) -> None:
        """Remove the partial files of a killed run, and write `recipe`."""
        for path in self.root.glob(PARTIAL_FILES):
            path.unlink()
        write_file(self.recipe_path, recipe.to_yaml(), durable=True)

    def save_run(self, run: SavedRun) -> None:
        fields = json.dumps({"format_version": _FORMAT_VERSION, **asdict(run.state)})
        save_tensors(self.state_path, run.tensors, {**run.metadata.to_metadata(), _STATE_KEY: fields})

    def load_run(self) -> SavedRun | None:
        if not self.state_path.exists():
            return None
        tensors, header = load_tensors(self.state_path)
        fields = json.loads(header.get(_STATE_KEY, "{}"))
        if (version := fields.pop("format_version", None)) not in (1, _FORMAT_VERSION):
            raise UnitBoxError(
                f"{self.state_path}: training state format must be 1 or {_FORMAT_VERSION}, got {version}"
            )
        state = TrainingState(**{_RENAMED_STATE_FIELDS.get(name, name): value for name, value in fields.items()})
        tensors, metadata = migrate_checkpoint(tensors, ModelMetadata.from_metadata(header, self.state_path))
        return SavedRun(tensors, state, metadata)


def compute_dataset_fingerprint(*splits: Iterable[ImageRecord]) -> str:
    """Hash each split's file names, image sizes and boxes. Moving the dataset does not change the result."""
    digest = hashlib.sha256()
    for records in splits:
        entries = (
            os.fsencode(f"{unicodedata.normalize('NFC', record.path.name)} {record.width} {record.height} ")
            + record.labels.faces.round().astype("<i4").tobytes()
            for record in records
        )
        digest.update(hashlib.sha256(b"\n".join(sorted(entries))).digest())
    return digest.hexdigest()
