"""Checkpoints as safetensors, written whole or not at all."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer

from oodguard.atomic import write_whole
from oodguard.errors import UsageError


def checkpoint_path(output: Path, folder: Path | None, role: str, identity: object) -> Path:
    """Named by all that decides the weights, so that a run only ever resumes its own."""
    output = output.resolve()
    folder = folder or output.with_name(f"{output.name}.checkpoints")
    return folder / f"{role}-{digest_of(identity)}.safetensors"


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def remove_checkpoints(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    with suppress(OSError):  # Another run's checkpoints stay.
        paths[0].parent.rmdir()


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
