"""The processes of one run: a single process, or those that torchrun started."""

import os
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import distributed

from dbdn_cli.utils.devices import resolve_device
from dbdn_cli.utils.errors import UsageError


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls, device_name: str) -> DistributedContext:
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        device = resolve_device(device_name)
        if world_size > 1 and device.startswith("cuda"):
            device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        return cls(torch.device(device), rank, world_size)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_sample_indices(self, batch_size: int) -> range:
        """Return this process's shard of each batch."""
        if batch_size % self.world_size:
            raise UsageError(
                f"`batch_size` {batch_size} is not divisible by the {self.world_size} processes."
            )
        return range(self.rank, batch_size, self.world_size)

    def init_process_group(self, stack: ExitStack) -> None:
        """Join the other processes until `stack` closes."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.world_size > 1:
            distributed.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            stack.callback(distributed.destroy_process_group)

    def all_reduce_mean(self, *values: float) -> list[float]:
        if self.world_size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(total)
        return (total / self.world_size).tolist()
