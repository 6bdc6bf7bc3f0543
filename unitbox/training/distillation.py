"""Knowledge distillation from a trained detector."""

import torch
from torch import Tensor, nn

from unitbox.errors import UnitBoxError
from unitbox.metadata import resolve_model_path
from unitbox.networks.base import Network, Outputs
from unitbox.networks.devices import as_input, autocast
from unitbox.nn.checkpoints import load_checkpoint
from unitbox.training.data.samples import TeacherOutputs
from unitbox.training.recipe import Recipe

DISTILLATION_STRIDE = 8
_RIDGE_PENALTY = 1e-3


class Stride8Adapter(nn.Module):
    """Exposes `network.forward_stride8` as `forward`, which `torch.compile` and `DistributedDataParallel` wrap."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Outputs:
        return self.network.forward_stride8(images)


class Teacher:
    def __init__(self, model: str, recipe: Recipe, device: torch.device) -> None:
        network, metadata = load_checkpoint(resolve_model_path(model, checkpoint=True))
        if not metadata.stride:
            raise UnitBoxError(f"{model}: teacher must be a detector, got a {metadata.network} model")
        adapter = Stride8Adapter(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network = torch.compile(adapter, dynamic=False) if recipe.should_compile(device.type) else adapter
        self._device = device
        self._mixed_precision = recipe.mixed_precision

    @torch.no_grad()
    def compute_outputs(self, pixels: Tensor) -> TeacherOutputs:
        with autocast(self._device, self._mixed_precision):
            outputs = self._network(as_input(pixels, self._device))
        return TeacherOutputs(outputs["logits"].sigmoid(), outputs["context"])


def compute_feature_loss(student_features: Tensor, teacher_features: Tensor) -> Tensor:
    """Return 1 - R² of a ridge regression from `student_features` (n, c1, h, w) to `teacher_features` (n, c2, h, w).

    Both are standardised per channel. Solving the regression for each batch leaves no extra layer to train or store.
    """
    # A network that pads its input to a multiple of 32 may have one more row or column.
    rows, columns = map(min, student_features.shape[2:], teacher_features.shape[2:])
    student, teacher = (
        _standardise(features[..., :rows, :columns]) for features in (student_features, teacher_features)
    )
    covariance, cross_covariance = student.T @ student / len(student), student.T @ teacher / len(student)
    ridge = _RIDGE_PENALTY * torch.eye(len(covariance), device=student.device)
    coefficients = torch.linalg.solve_ex(covariance.detach() + ridge, cross_covariance.detach()).result
    return 1 - (coefficients * (2 * cross_covariance - covariance @ coefficients)).sum() / teacher.shape[1]


def _standardise(features: Tensor) -> Tensor:
    cells = features.movedim(1, -1).flatten(0, 2).float()
    return torch.nn.functional.batch_norm(cells, None, None, training=True)
