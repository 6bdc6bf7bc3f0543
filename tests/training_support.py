"""Helpers of the training tests. They import PyTorch, which `support` does not."""

from dataclasses import replace

import torch
from support import LITE

from unitbox.datasets import Annotations, read_training_splits
from unitbox.nn.loss_config import LossConfig
from unitbox.nn.targets import make_targets
from unitbox.training.data.batches import BatchDataset
from unitbox.training.ranks import Ranks
from unitbox.training.step import TrainStep
from unitbox.training.tasks import DetectionTask

CPU = torch.device("cpu")
FAST_OPTIONS = "--batch-size 4 --crop-size 64 --validations 2 --threads 1 --device cpu --export false".split()  # noqa: SIM905


def build_train_arguments(data, output_directory, steps, *options, recipe="finetune"):
    arguments = ["train", recipe, "--data", data, "--out", output_directory, *FAST_OPTIONS, "--steps", steps, *options]
    return list(map(str, arguments))


def read_training_records(root):
    return read_training_splits(root, [], 0)[0].records


def create_dataset(records, recipe, metadata=LITE, **rank_options):
    task = DetectionTask(recipe, metadata)
    return BatchDataset(task.create_sampler(records, cache_bytes=1e8), task.make_targets, recipe, **rank_options)


def create_train_step(network, recipe, device=CPU):
    return TrainStep(network, DetectionTask(recipe, replace(LITE, options=network.options)), Ranks(device))


def create_targets(xyxy, ignored=None, shape=(64, 64), stride=1, focus=False, **options):
    return make_targets([Annotations.of(xyxy, ignored)], [shape], shape, stride, LossConfig(**options), focus=focus)
