"""The batch of each step, as a pure function of the seed and the step, which makes resuming exact."""

import itertools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from unitbox.errors import UnitBoxError
from unitbox.media.resizing import stack_padded
from unitbox.parallel import raise_if_error
from unitbox.training.data.samples import MicroBatch, Sample, Sampler
from unitbox.training.recipe import Recipe

# Forked workers share the image cache, import nothing again and need no `__main__` guard in the user's script.
# Only Linux forks safely.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class BatchDataset(Dataset):
    """Item `step` is this rank's part of that step's new samples, in micro-batches of at most `recipe.micro_batch`."""

    def __init__(
        self,
        sampler: Sampler,
        make_targets: Callable[[Sequence[Sample], Sequence[int]], Any],
        recipe: Recipe,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._sampler = sampler
        self._make_targets = make_targets
        self._recipe = recipe
        self._rank, self._world_size = rank, world_size

    def draw_sample(self, index: int) -> Sample:
        rng = np.random.default_rng([self._recipe.seed, 0, index])
        sample = self._sampler.draw_sample(index, rng)
        if not self._recipe.augment:
            return sample
        from unitbox.training.data.photometric import apply_flip_and_photometric

        return apply_flip_and_photometric(sample, rng)

    def __getitem__(self, step: int) -> list[MicroBatch] | UnitBoxError:
        count = self._recipe.new_sample_count
        indices = range(step * count + self._rank, (step + 1) * count, self._world_size)
        try:
            samples = [self.draw_sample(index) for index in indices]
        except UnitBoxError as error:
            return error  # Raised in a worker, it would arrive with a traceback in its message.
        samples.sort(key=lambda sample: sample.pixels.shape)  # Whole images of similar sizes need less padding.
        return [self._collate(chunk) for chunk in itertools.batched(samples, self._recipe.micro_batch or count)]

    def _collate(self, samples: Sequence[Sample]) -> MicroBatch:
        pixels = stack_padded([sample.pixels for sample in samples])
        return MicroBatch(torch.from_numpy(pixels), self._make_targets(samples, pixels.shape[1:3]))

    @contextmanager
    def open_loader(self, first_step: int, worker_count: int, pin_memory: bool) -> Iterator[Iterator[list[MicroBatch]]]:
        """Start the workers now, and yield the batches from `first_step` on."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=itertools.count(first_step),
            num_workers=worker_count,
            pin_memory=pin_memory,
            worker_init_fn=_initialise_worker,
            multiprocessing_context=WORKER_START_METHOD if worker_count else None,
        )
        with _prepare_for_workers():
            batches = (raise_if_error(batch) for batch in loader)
        try:
            yield batches
        finally:
            batches.close()


@contextmanager
def _prepare_for_workers() -> Iterator[None]:
    """Set the state that new workers inherit: one OpenCV thread, and SIGINT blocked until they can ignore it."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # A forked worker would deadlock on joining OpenCV threads that it does not have.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if os.name == "posix" else None
    try:
        with warnings.catch_warnings():
            # Workers only decode and augment, so they take no lock of the parent's CUDA or communication threads.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            yield
    finally:
        cv2.setNumThreads(thread_count)
        if signal_mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)


def _initialise_worker(worker_index: int) -> None:
    cv2.setNumThreads(1)
    # Signals to the process group are for the trainer, which needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        os.setpgrp()
    # The workers fill the cache while the trainer validates and compiles.
    worker: Any = torch.utils.data.get_worker_info()
    prefetch = worker.dataset._sampler.cache.prefetch
    threading.Thread(target=prefetch, args=(worker_index, worker.num_workers), daemon=True).start()
