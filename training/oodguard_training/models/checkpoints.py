"""The state dicts in a checkpoint file, read without ever running code from it."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from oodguard.errors import UsageError, listing

StateDict = dict[str, Tensor]
DEEPEST_KEY = 3
MAPPINGS = re.compile("dict|munch|cfgnode", re.IGNORECASE)
NEVER_UNPICKLED = (
    "and code is never unpickled. Save the weights with torch.save(model.state_dict(), ...) or as "
    "safetensors."
)


class _Placeholder(list[object]):
    """Stands in for each class and function that a checkpoint names, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _MappingPlaceholder:
    """The same for a subclass of dict, such as Lightning's: torch sets items on few types."""

    def __new__(cls, *_: object) -> OrderedDict[object, object]:  # type: ignore[misc]
        return OrderedDict()


def read_state_dicts(path: Path) -> dict[str, StateDict]:
    """Each mapping of tensors in the file, by its dotted key. A bare one has the key ""."""
    if not path.is_file():
        raise UsageError(f"There is no weights file {path}.")
    foreign: list[str] = []
    try:
        if path.suffix.lower() == ".safetensors":
            return {"": load_file(path)}
        foreign = _foreign_names(path)
        # Settings and metrics beside the weights are not needed, so their classes are never
        # imported. torch's restricted unpickler still reads the file.
        with torch.serialization.safe_globals(
            [(_MappingPlaceholder if MAPPINGS.search(n) else _Placeholder, n) for n in foreign]
        ):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # pickle, zip and safetensors each have their own errors
        raise UsageError(f"{path} is not a file of plain tensors, {NEVER_UNPICKLED}") from error
    if found := dict(_state_dicts(saved, ())):
        return found
    held = f"objects ({listing(sorted(foreign), 3)}) but " if foreign else ""
    raise UsageError(f"{path} holds {held}no state dict, {NEVER_UNPICKLED}")


def _foreign_names(path: Path) -> list[str]:
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except ValueError:  # the format before torch 1.6, which cannot be listed
        return ["argparse.Namespace", "numpy.dtype", "numpy.core.multiarray.scalar"]


def _state_dicts(saved: object, keys: tuple[str, ...]) -> Iterator[tuple[str, StateDict]]:
    if not isinstance(saved, Mapping) or len(keys) > DEEPEST_KEY:
        return
    if own := {k: v for k, v in saved.items() if isinstance(k, str) and isinstance(v, Tensor)}:
        yield ".".join(keys), own
    for key, value in saved.items():
        yield from _state_dicts(value, (*keys, str(key)))
