"""The PyTorch interface: detection models with torchvision's contract, their losses and their checkpoints."""

from unitbox.nn.model import DetectionModel, create_model, load_model

__all__ = ["DetectionModel", "create_model", "load_model"]
