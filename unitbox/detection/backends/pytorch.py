"""PyTorch on the CPU, one image at a time."""

import copy
import threading
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unitbox.metadata import ModelMetadata
from unitbox.networks import Network
from unitbox.networks.base import to_export_outputs
from unitbox.networks.devices import as_input, autocast, find_device
from unitbox.nn.checkpoints import load_checkpoint

_thread_count_lock = threading.Lock()  # PyTorch's thread count is global.


class TorchBackend:
    """Runs `network`, which is in evaluation mode and on `device`; in bfloat16 if `mixed` is true."""

    batch_size = 1
    checksum = 0

    def __init__(
        self, network: Network, metadata: ModelMetadata, device: torch.device, mixed: bool = False, threads: int = 0
    ) -> None:
        self.metadata, self._network, self._device, self._mixed, self._threads = (
            metadata,
            network,
            device,
            mixed,
            threads,
        )

    def run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        with _thread_count_lock:
            previous_threads = torch.get_num_threads()
            torch.set_num_threads(self._threads or previous_threads)
            try:
                outputs = self._forward(torch.from_numpy(np.require(pixels, requirements="W")))
            finally:
                torch.set_num_threads(previous_threads)
        return {name: values.cpu().numpy() for name, values in outputs.items()}

    def _forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        with torch.inference_mode(), autocast(self._device, self._mixed):
            return to_export_outputs(self._network.forward_inference(as_input(pixels, self._device)))


def open_torch_backend(model: Path | Any, device_name: str, threads: int) -> TorchBackend:
    """Load a checkpoint, or copy the current weights of a `unitbox.nn` model."""
    device = find_device(device_name)
    network, metadata = (
        load_checkpoint(model) if isinstance(model, Path) else (copy.deepcopy(model.network), model.metadata)
    )
    checksum = 0
    for tensor in network.float().state_dict().values():
        checksum = zlib.crc32(tensor.cpu().contiguous().numpy().tobytes(), checksum)
    network = network.fuse_layers().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        backend = TorchBackend(network, metadata, device, threads=threads)
    else:
        from unitbox.detection.backends.cuda import CudaBackend

        backend = CudaBackend(network, metadata, device, mixed=True)
    backend.checksum = zlib.crc32(repr(metadata).encode(), checksum)
    return backend
