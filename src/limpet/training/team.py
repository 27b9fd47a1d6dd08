"""The processes that torchrun starts, or the one process without it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader reports and writes files."""
        return self.rank == 0

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the processes, with no gradient."""
        total = tensor.detach().clone()
        if self.size > 1:
            distributed.all_reduce(total)
        return total

    def agree(self, number: float) -> float:
        """The leader's number."""
        if self.size == 1:
            return number
        mine = torch.tensor(number if self.leads else 0.0, dtype=torch.float64, device=self.device)
        return float(self.total(mine))

    def my_rows(self, sizes: np.ndarray) -> np.ndarray:
        """This process's run of a batch's structures, by their numbers of atoms. May be empty."""
        ends = np.cumsum(sizes)
        return np.flatnonzero(((ends - sizes / 2) * self.size // ends[-1]) == self.rank)

    def synchronized(self, module: torch.nn.Module) -> torch.nn.Module:
        """The module, with its gradients averaged over the processes."""
        return torch.nn.parallel.DistributedDataParallel(module) if self.size > 1 else module


@contextmanager
def join_team(device: torch.device) -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Team(device)
        return
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()
