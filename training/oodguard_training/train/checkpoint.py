"""Checkpoints as safetensors, written whole or not at all."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer

from oodguard.atomic import write_whole
from oodguard.errors import UsageError


def save_checkpoint(
    path: Path, step: int, model: nn.Module, optimizers: Sequence[Optimizer]
) -> None:
    """Replace the file at `path` with the state after `step` steps."""
    tensors = {"step": torch.tensor(step)}
    tensors |= {f"model/{name}": value for name, value in model.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{parameter}/{name}": value for name, value in state.items()}
    write_whole(path, save({name: value.cpu().contiguous() for name, value in tensors.items()}))


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The saved tensors; none if there is no checkpoint yet."""
    try:
        return load_file(path) if path.exists() else {}
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}); delete it to train afresh.") from error


def resume(tensors: dict[str, Tensor], model: nn.Module, optimizers: Sequence[Optimizer]) -> int:
    """Put a checkpoint's state in place, and return how many steps it had taken."""
    if not tensors:
        return 0

    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    model.load_state_dict(under("model/"))
    for number, optimizer in enumerate(optimizers):
        whole = optimizer.state_dict()
        for key, value in under(f"{number}/").items():
            parameter, name = key.split("/")
            whole["state"].setdefault(int(parameter), {})[name] = value
        optimizer.load_state_dict(whole)
    return int(tensors["step"])
