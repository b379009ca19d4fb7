"""A user's saved weights, read without ever running code from the file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from oodguard.errors import UsageError, listing

CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a state dict, bare or in a checkpoint, whatever wrapper's prefix its names carry."""
    weights, wanted = _read(path), model.state_dict()
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(first)]
    prefix = min(prefixes, key=len, default="")
    weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    problems = [
        f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
        if name in weights
        else f"{name} is missing"
        for name, tensor in wanted.items()
        if (weights[name].shape != tensor.shape if name in weights else "num_batches" not in name)
    ]
    problems += [f"{name} is unexpected" for name in weights if name not in wanted]
    if problems:
        raise UsageError(
            f"{path} does not fit the architecture, with one output for each class of the data: "
            f"{listing(problems, 5)}."
        )
    model.load_state_dict(weights, strict=False)


def _read(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise UsageError(f"There is no weights file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # pickle, zip and safetensors each have their own errors
        raise UsageError(
            f"{path} is not a file of plain tensors, and code is never unpickled. Save the weights "
            "with torch.save(model.state_dict(), ...) or as safetensors."
        ) from error
    if isinstance(saved, Mapping):
        saved = next(
            (saved[k] for k in CHECKPOINT_KEYS if isinstance(saved.get(k), Mapping)), saved
        )
    if not isinstance(saved, Mapping) or not all(isinstance(v, Tensor) for v in saved.values()):
        raise UsageError(f"{path} holds no state dict, bare or under {listing(CHECKPOINT_KEYS)}.")
    return saved
