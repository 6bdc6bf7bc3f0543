"""The processes of a run: one, or as many as `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from unitbox.networks.devices import find_device


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process validates, logs and writes."""
        return self.rank == 0

    def all_reduce_sum(self, scalars: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.world_size == 1:
            return scalars
        stacked = torch.stack(list(scalars.values()))
        dist.all_reduce(stacked)
        return dict(zip(scalars, stacked, strict=True))

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return each value's maximum over the ranks. The reduction is on the CPU, so it does not wait for a GPU."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return the main process's `value` on every rank, so that the machines need not share a disk."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects, device=torch.device("cpu"))
        return objects[0]


@contextmanager
def join_process_group(device_name: str) -> Iterator[Ranks]:
    device = find_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    if device.type == "cuda":
        device = find_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    finally:
        dist.destroy_process_group()
