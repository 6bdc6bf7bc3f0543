"""The training loop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from unitbox.datasets import Split, read_negatives
from unitbox.detection.backends.pytorch import TorchBackend
from unitbox.errors import UnitBoxError
from unitbox.evaluation import get_selection_metric
from unitbox.media.files import PathLike
from unitbox.metadata import ModelMetadata
from unitbox.networks import Network
from unitbox.nn.checkpoints import load_checkpoint, restore_network, save_checkpoint
from unitbox.parallel import get_cpu_count
from unitbox.training.data.batches import WORKER_START_METHOD, BatchDataset
from unitbox.training.data.samples import MicroBatch
from unitbox.training.initialisation import create_initial_model, resolve_initial_checkpoint
from unitbox.training.logger import GRID_SIDE, RunningMetrics, TrainingLogger, log_message, save_sample_grid
from unitbox.training.ranks import Ranks, join_process_group
from unitbox.training.recipe import Recipe, load_recipe
from unitbox.training.run_directory import RunDirectory, SavedRun, compute_dataset_fingerprint
from unitbox.training.schedule import TimeBudget, TrainingState, compute_learning_rate
from unitbox.training.step import TrainStep, select_prefix, sum_losses
from unitbox.training.tasks import get_task_class
from unitbox.training.validation import Validator

_LOG_INTERVAL_STEPS = 20
_VALIDATION_TIME_FRACTION = 0.15
_MAX_WORKERS = 16


@dataclass(frozen=True)
class TrainingResult:
    """`model_path` is the best model. `finished` is false if a signal stopped the run, which `resume` continues.

    After fine-tuning a detector, `comparison` is the result of `compare_detectors` against the initial model.
    """

    model_path: Path
    finished: bool
    step: int
    initial_metrics: dict[str, float] | None
    best_metrics: dict[str, float] | None
    comparison: dict[str, Any] | None


def train(recipe: PathLike, *, data: PathLike, out: PathLike, resume: bool = False, **overrides: Any) -> TrainingResult:
    """Train `recipe`, a bundled name or a YAML file, on the dataset at `data`, into the run directory `out`.

    `overrides` replace fields of the recipe, as in `minutes=10`. SIGINT and SIGTERM save the run and return.
    """
    return run_recipe(load_recipe(recipe, overrides), Path(data), Path(out), resume, time.monotonic())


def run_recipe(
    recipe: Recipe, dataset_root: Path, output_directory: Path, resume: bool, start_time: float
) -> TrainingResult:
    """Run `recipe`, whose `minutes` count from `start_time` on the monotonic clock."""
    directory = RunDirectory(output_directory)
    with (
        join_process_group(recipe.device) as ranks,
        directory.acquire_lock() if ranks.is_main_process else nullcontext(),
    ):
        recipe = ranks.broadcast_object(directory.resolve_recipe(recipe, resume) if ranks.is_main_process else recipe)
        if recipe.new_sample_count < ranks.world_size:
            raise UnitBoxError(
                f"batch_size / echo_factor must be at least the {ranks.world_size} processes, "
                f"got {recipe.new_sample_count}"
            )
        state = Trainer(recipe, dataset_root, directory, ranks, start_time).run()
    model_path = directory.onnx_path if directory.onnx_path.exists() else directory.best_path
    return TrainingResult(
        model_path, state.finished, state.step, state.initial_metrics, state.best_metrics, state.comparison
    )


class Trainer:
    """Starts a run in `directory`, or continues the one saved there."""

    def __init__(
        self, recipe: Recipe, dataset_root: Path, directory: RunDirectory, ranks: Ranks, start_time: float
    ) -> None:
        self.directory, self.ranks = directory, ranks
        self.logger: TrainingLogger | None = None
        task_class = get_task_class(recipe)
        training, validation, validation_image_hashes = task_class.read_splits(dataset_root, recipe)
        negatives = read_negatives(Path(recipe.negatives)) if recipe.negatives else Split()
        for name, split in (("training", training), ("validation", validation), ("negatives", negatives)):
            if ranks.is_main_process and split.records:
                log_message(f"{name}: {split.format_summary()}")

        cpu_count = max(1, get_cpu_count() // ranks.local_world_size)
        torch.set_num_threads(recipe.threads or cpu_count)
        default_workers = (
            min(_MAX_WORKERS, max(1, cpu_count - 1)) if ranks.device.type == "cuda" else 1 + cpu_count // 8
        )
        self.worker_count = default_workers if recipe.workers is None else recipe.workers

        fingerprint = compute_dataset_fingerprint(training.records, validation.records)
        saved = ranks.broadcast_object(directory.load_run() if ranks.is_main_process else None)
        if saved:
            self.state, self.metadata = saved.state, saved.metadata
            if self.state.dataset_fingerprint not in (None, fingerprint):
                raise UnitBoxError(
                    f"{dataset_root}: --data has other images or labels than the run in {directory.root} was started "
                    f"with; pass the same --data, or start a new run with --init {directory.last_path}"
                )
            network = restore_network(select_prefix(saved.tensors, "network/"), self.metadata, directory.state_path)
        else:
            network, metadata = create_initial_model(recipe)
            self.state = TrainingState()
            self.metadata = replace(metadata, validation_image_hashes=validation_image_hashes)
            recipe = recipe.apply_vgg_defaults(metadata.network)
        self.state.dataset_fingerprint = fingerprint
        self.recipe = recipe
        self.task = task_class(recipe, self.metadata)
        self.train_step = TrainStep(network, self.task, ranks)
        if saved:
            self.train_step.load_state_dict(saved.tensors)

        cache_count = ranks.local_world_size * (1 if WORKER_START_METHOD == "fork" else max(1, self.worker_count))
        sampler = self.task.create_sampler(training.records, negatives.records, recipe.cache_gb * 1e9 / cache_count)
        self.dataset = BatchDataset(sampler, self.task.make_targets, recipe, ranks.rank, ranks.world_size)
        self.validator = Validator(self.task, validation.records, self.state.val_images or recipe.val_images)
        self.budget = TimeBudget(recipe, start_time, recipe.compute_max_steps(len(training.records)))

    def run(self) -> TrainingState:
        state, directory = self.state, self.directory
        if state.finished:
            log_message(
                f"{directory.root} has finished; to train further, start a run with --init {directory.last_path}"
            )
            return state
        with _handle_stop_signals() as stop_event, ExitStack() as stack:
            if self.ranks.is_main_process:
                directory.initialise(self.recipe)
                if state.initial_metrics is None:
                    # Before the workers fork, so that they inherit the imports of the first sample.
                    save_sample_grid(directory.samples_path, list(map(self.dataset.draw_sample, range(GRID_SIDE**2))))
            with self.dataset.open_loader(state.step, self.worker_count, self.ranks.device.type == "cuda") as batches:
                if self.ranks.is_main_process:
                    self.logger = stack.enter_context(closing(TrainingLogger(directory.event_directory, state)))
                    if state.initial_metrics is None:
                        self._validate()
                        self._save()
                self._run_steps(batches, stop_event)
            state.finished = state.progress >= 1
            if self.ranks.is_main_process and state.finished:
                self._finish()
        return state

    def _run_steps(self, batches: Iterator[list[MicroBatch]], stop_event: threading.Event) -> None:
        recipe, state = self.recipe, self.state
        first_step = state.step
        running = RunningMetrics()
        save_time = time.monotonic()
        should_stop = 0.0
        while state.progress < 1 and not should_stop:
            start_time = time.monotonic()
            batch = next(batches)
            running.data_seconds += time.monotonic() - start_time
            learning_rate = compute_learning_rate(recipe, state)
            running.losses.append(self.train_step.run(batch, learning_rate, state.step))
            # The first step includes compilation, so it does not predict the others' duration.
            step_seconds = 0.0 if state.step == first_step else time.monotonic() - start_time
            progress = self.budget.compute_progress(state, step_seconds)
            state.progress, should_stop = self.ranks.all_reduce_max(progress, stop_event.is_set())
            state.step += 1
            if self.logger:
                self.logger.update_progress()

            should_validate = state.progress * recipe.validations >= state.validation_count
            state.validation_count = math.floor(state.progress * recipe.validations) + 1
            if len(running.losses) == _LOG_INTERVAL_STEPS or should_validate or should_stop:
                self._log_losses(running, learning_rate)
                running = RunningMetrics()
            if self.ranks.is_main_process:
                if should_validate:
                    self._validate()
                if should_validate or should_stop or time.monotonic() - save_time >= recipe.save_seconds:
                    self._save()
                    save_time = time.monotonic()

    def _log_losses(self, running: RunningMetrics, learning_rate: float) -> None:
        """This is the only point at which the host waits for the losses."""
        totals = self.ranks.all_reduce_sum(sum_losses(running.losses))
        losses = {name: total.item() / len(running.losses) for name, total in totals.items()}
        self._check_finite(math.isfinite(sum(losses.values())))
        if self.logger:
            self.logger.log_training(losses, running.compute_speeds(self.recipe.batch_size), learning_rate)

    def _validate(self) -> None:
        assert self.logger
        state, start_time = self.state, time.monotonic()
        self._check_finite(self.train_step.has_finite_weights())
        backend = self._create_backend(self.train_step.ema_model, self.metadata)
        timeout = math.inf
        if state.initial_metrics is None and self.recipe.minutes:
            timeout = self.recipe.minutes * 60 * _VALIDATION_TIME_FRACTION / (self.recipe.validations + 1)
        metrics = self.validator.compute_metrics(backend, timeout)
        state.val_images = len(self.validator.records)
        state.initial_metrics = state.initial_metrics or metrics
        self.logger.log_validation(metrics, self.task.draw_previews(backend, self.validator.records))
        if (
            state.best_metrics is None
            or not self.validator.has_enough_images
            or get_selection_metric(metrics) >= get_selection_metric(state.best_metrics)
        ):
            save_checkpoint(self.directory.best_path, self.train_step.ema_model, self.metadata)
            state.best_metrics = metrics
        state.validation_seconds = time.monotonic() - start_time

    def _create_backend(self, network: Network, metadata: ModelMetadata) -> TorchBackend:
        network = network.to(self.ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return TorchBackend(network, metadata, self.ranks.device, self.recipe.mixed_precision)

    def _save(self) -> None:
        self._check_finite(self.train_step.has_finite_weights())
        save_checkpoint(self.directory.last_path, self.train_step.ema_model, self.metadata)
        self.directory.save_run(SavedRun(self.train_step.state_dict(), self.state, self.metadata))

    def _check_finite(self, is_finite: bool) -> None:
        if not is_finite:
            raise UnitBoxError(
                f"the loss is not finite at step {self.state.step}; {self.directory.last_path} is the last finite "
                "model. Start a run from it with --init and a lower --learning-rate"
            )

    def _finish(self) -> None:
        image_count = len(self.validator.records)
        if self.validator.has_enough_images:
            log_message(f"the best model was selected on {image_count} validation images")
        else:
            log_message(f"the last model is kept, because {image_count} validation images are too few to select on")
        if self.recipe.is_finetuning:
            self._compare_with_initial_model()
        if self.recipe.export:
            from unitbox.export.graph import export_onnx

            export_onnx(self.directory.best_path, self.directory.onnx_path)
        self._save()

    def _compare_with_initial_model(self) -> None:
        try:
            baseline = self._create_backend(*load_checkpoint(resolve_initial_checkpoint(self.recipe)))
        except UnitBoxError as error:  # A resumed run needs the file for nothing else.
            log_message(f"skipping the comparison with the initial model: {error}")
            return
        best = self._create_backend(*load_checkpoint(self.directory.best_path))
        self.state.comparison = self.task.compare(best, baseline, self.validator.records)


@contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set, so that the current step is completed and saved."""
    stop_event = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop_event.set()) for number in signals}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
