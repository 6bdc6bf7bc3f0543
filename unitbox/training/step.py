"""One optimisation step: gradient accumulation, the optimiser and the exponential moving average (EMA)."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from unitbox.networks import Network
from unitbox.networks.devices import as_input, autocast, use_cudnn
from unitbox.networks.layers import freeze_batch_norm_statistics
from unitbox.nn.criterion import Losses
from unitbox.training.data.replay import ReplayBuffer
from unitbox.training.data.samples import MicroBatch
from unitbox.training.distillation import Stride8Adapter, Teacher
from unitbox.training.optimizers import Optimizer
from unitbox.training.ranks import Ranks
from unitbox.training.tasks import Task


class TrainStep:
    """Trains `network` on `task`. `ema_model` has the weights that are validated and saved."""

    def __init__(self, network: Network, task: Task, ranks: Ranks) -> None:
        recipe = task.recipe
        self._task, self._recipe, self._ranks = task, recipe, ranks
        if ranks.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = recipe.mixed_precision  # For Muon and the feature loss.
        self.network = network.to(ranks.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_model = copy.deepcopy(self.network).eval().requires_grad_(False)
        for stage in network.get_early_stages(recipe.frozen_stages):
            stage.requires_grad_(False).eval()
        if recipe.freeze_batch_norm:
            freeze_batch_norm_statistics(network)
        self._optimizer = Optimizer(network, recipe)
        self._weights, self._ema_weights = (
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in (network, self.ema_model)
        )
        self._loss_weights = task.get_loss_weights()
        self._teacher = Teacher(recipe.teacher, recipe, ranks.device) if recipe.teacher else None
        self._replay_buffer = None
        if recipe.echo_factor > 1:
            self._replay_buffer = ReplayBuffer(recipe.echo_factor, recipe.echo_buffer_steps, recipe.seed)
        module = Stride8Adapter(network) if self._teacher else network
        self._distributed = DistributedDataParallel(module) if ranks.world_size > 1 else None
        self._forward: Any = self._distributed or module
        if recipe.should_compile(ranks.device.type):
            self._forward = torch.compile(self._forward, dynamic=False)

    def run(self, batch: Sequence[MicroBatch], learning_rate: float, step: int) -> Losses:
        """Update the weights and their EMA, as step number `step`. Return this rank's part of each unweighted loss."""
        # Only crops have few enough shapes to benchmark kernels for each.
        with use_cudnn(tuned=self._recipe.crop_size is not None):
            losses = self.accumulate_gradients(batch)
        self._optimizer.step(learning_rate)
        decay = min(self._recipe.ema_decay, step / (step + 10))
        torch._foreach_lerp_(self._ema_weights, self._weights, 1 - decay)
        return losses

    def accumulate_gradients(self, batch: Sequence[MicroBatch]) -> Losses:
        """Leave the gradients of the whole batch on `network`. Return this rank's part of each unweighted loss."""
        batch = [self._prepare_micro_batch(part) for part in batch]
        normalisers = self._ranks.all_reduce_sum(sum_losses([self._task.compute_normalisers(part) for part in batch]))
        all_losses = []
        for part in batch:
            with self._distributed.no_sync() if self._distributed and part is not batch[-1] else nullcontext():
                with autocast(self._ranks.device, self._recipe.mixed_precision):
                    outputs = self._forward(as_input(part.pixels, self._ranks.device))
                sums = self._task.compute_loss_sums(outputs, part)
                losses = {name: value / normalisers[name].clamp(min=1) for name, value in sums.items()}
                total = torch.stack([losses[name] * weight for name, weight in self._loss_weights.items()]).sum()
                # DistributedDataParallel averages over ranks, which the normalisers have done already.
                (total * self._ranks.world_size).backward()
            all_losses.append({name: loss.detach() for name, loss in losses.items()})
        return sum_losses(all_losses)

    def _prepare_micro_batch(self, batch: MicroBatch) -> MicroBatch:
        pixels = batch.pixels.to(self._ranks.device, non_blocking=True)
        teacher_outputs = self._teacher.compute_outputs(pixels) if self._teacher else None
        batch = MicroBatch(pixels, batch.targets.to(self._ranks.device), teacher_outputs)
        return self._replay_buffer.extend_batch(batch) if self._replay_buffer else batch

    def has_finite_weights(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self._weights]).all())

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{prefix}/{key}": value
            for prefix, component in self._get_components().items()
            for key, value in component.state_dict().items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for prefix, component in self._get_components().items():
            component.load_state_dict(select_prefix(tensors, f"{prefix}/"))

    def _get_components(self) -> dict[str, Any]:
        return {"network": self.network, "averaged": self.ema_model, "optimizer": self._optimizer}


def sum_losses(all_losses: Sequence[Losses]) -> Losses:
    return {name: sum((losses[name] for losses in all_losses[1:]), first) for name, first in all_losses[0].items()}


def select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
