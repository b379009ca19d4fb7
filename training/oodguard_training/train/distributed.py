"""The processes that train together under `torchrun`; without it, one process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn

from oodguard.options import Device
from oodguard_training.tensors import torch_device

PATIENCE = timedelta(hours=2)  # One machine may have to decode a pool that another has cached.


@dataclass(frozen=True)
class DistributedContext:
    """This process's place among those that share each batch."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> int:
        """Each process's part of `count` images, rounded up so that all parts are equal."""
        return -(-count // self.size)

    def gather(self, values: Tensor) -> Tensor:
        """Every process's `values`, of equal length, joined in rank order."""
        if self.size == 1:
            return values
        parts = [torch.empty_like(values) for _ in range(self.size)]
        distributed.all_gather(parts, values.contiguous())
        return torch.cat(parts)

    def from_main[T](self, value: T) -> T:
        """The main process's `value`: only its machine has the checkpoints."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def synchronise(self, module: nn.Module) -> nn.Module:
        """The module, with its gradients averaged over the processes."""
        return module if self.size == 1 else nn.parallel.DistributedDataParallel(module)


ALONE = DistributedContext(torch.device("cpu"))


@contextmanager
def distributed_context(device: Device) -> Iterator[DistributedContext]:
    """Take this process's device, and meet the other processes if there are any."""
    chosen = torch_device(device)
    if chosen.type == "cuda":
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(chosen)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield DistributedContext(chosen)
        return
    distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield DistributedContext(chosen, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
