"""Device selection, mixed precision and input conversion."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from unitbox.errors import UnitBoxError


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise UnitBoxError(f"device must be cpu, cuda or cuda:N, got {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UnitBoxError(f"device {name}: PyTorch finds {torch.cuda.device_count() or 'no'} CUDA GPUs")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, mixed: bool) -> torch.autocast:
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, mixed and has_bfloat16(device))


@contextmanager
def use_cudnn(*, tuned: bool) -> Iterator[None]:
    """Set `cudnn.benchmark` to `tuned`. PyTorch's `cudnn.flags` would reset the other settings too."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, tuned
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def as_input(pixels: Tensor, device: torch.device) -> Tensor:
    """Convert uint8 `pixels` (n, h, w, 3) to a channels-last float input (n, 3, h, w) on `device`."""
    return pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).float()
