"""The recipe's optimiser, with a flat state dict of tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from unitbox.networks import Network
from unitbox.training.muon import Muon
from unitbox.training.recipe import Recipe

_MIN_MUON_SIDE = 16


class Optimizer:
    """SGD, AdamW, or Muon for the dense convolutions with AdamW for the rest. The network must be channels-last."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        self._recipe = recipe
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        learning_rate, weight_decay = recipe.learning_rate, recipe.weight_decay
        if recipe.optimizer == "sgd":
            self._optimizers: list[torch.optim.Optimizer] = [
                torch.optim.SGD(self._parameters, learning_rate, recipe.momentum, weight_decay=weight_decay)
            ]
            return
        matrices, kernels, vectors, heads = [], [], [], []
        head_weights = {network.get_submodule(name).weight for name in network.heads}
        for parameter in self._parameters:
            if parameter.ndim <= 1:
                vectors.append(parameter)
            elif recipe.optimizer == "muon" and min(len(parameter), parameter[0].numel()) >= _MIN_MUON_SIDE:
                matrices.append(parameter)
            elif parameter in head_weights and recipe.head_lr_multiplier != 1:
                heads.append(parameter)
            else:
                kernels.append(parameter)
        groups = [{"params": kernels, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        if heads:
            groups.append({"params": heads, "weight_decay": weight_decay, "lr_multiplier": recipe.head_lr_multiplier})
        self._optimizers = [torch.optim.AdamW(groups, learning_rate, (recipe.momentum, 0.99), foreach=True)]
        if matrices:
            self._optimizers.append(Muon(matrices, learning_rate, weight_decay))

    def step(self, learning_rate: float) -> None:
        """Apply the gradients, then clear them."""
        if self._recipe.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._recipe.clip_norm, foreach=True)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_multiplier", 1)
            optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{optimizer_index}.{index}.{name}": value
            for optimizer_index, optimizer in enumerate(self._optimizers)
            for index, state in optimizer.state_dict()["state"].items()
            for name, value in state.items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        for key, value in tensors.items():
            optimizer_index, index, name = key.split(".")
            value = value.contiguous(memory_format=torch.channels_last) if value.ndim == 4 else value
            states[int(optimizer_index)]["state"].setdefault(int(index), {})[name] = value
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
