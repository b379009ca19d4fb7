"""A user's saved weights, matched to an architecture."""

from pathlib import Path

from torch import nn

from oodguard.errors import UsageError, listing
from oodguard_training.models.checkpoints import StateDict, read_state_dicts
from oodguard_training.progress import say

USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
# Inception's side heads only help training, and fine-tuning often leaves them out or unchanged.
AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")


class SavedWeights:
    """A file's tensors under the names that `template` has, whatever its number of outputs."""

    def __init__(self, path: Path, template: nn.Module, key: str | None = None) -> None:
        self._path, wanted = path, _needed(template.state_dict())
        first = next(iter(wanted))
        saved = _choose(path, first, key)
        prefixes = [name.removesuffix(first) for name in saved if name.endswith(first)]
        prefix = min(prefixes, key=len, default="")
        tensors = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
        layers = [
            name
            for name, module in template.named_modules()
            if isinstance(module, nn.Linear | nn.Conv2d) and f"{name}.weight" in wanted
        ]
        stem, head = f"{layers[0]}.weight", f"{layers[-1]}.weight"
        self._tensors = _needed(tensors)
        if head not in self._tensors:
            outside = {k: v for k, v in saved.items() if not k.startswith(prefix)}
            self._find_head(layers[-1], wanted, outside)
        self.output_count = len(self._tensors.get(head, wanted[head]))
        self.is_grey = self._tensors.get(stem, wanted[stem]).shape[1:2] == (1,)

    def load_into(self, model: nn.Module) -> None:
        weights, wanted = self._tensors, _needed(model.state_dict())
        problems = [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            if name in weights
            else f"{name} is missing"
            for name, tensor in wanted.items()
            if name not in weights or weights[name].shape != tensor.shape
        ]
        problems += [f"{name} is unexpected" for name in weights if name not in wanted]
        if problems:
            raise UsageError(
                f"{self._path} does not fit the architecture: {listing(problems, 5)}. If you "
                "changed the network, as with a head of several layers, export it to ONNX or pass "
                "the module to oodguard_training.fit."
            )
        model.load_state_dict(weights, strict=False)

    def _find_head(self, head: str, wanted: StateDict, outside: StateDict) -> None:
        """Take a lone linear layer under another name, as after a Dropout, for the head."""
        spare = {name: t for name, t in self._tensors.items() if name not in wanted} or outside
        matrices = [name for name, t in spare.items() if name.endswith(".weight") and t.ndim > 1]
        if len(matrices) != 1:
            return
        layer = matrices[0].removesuffix(".weight")
        weight = spare[matrices[0]]
        parts = {
            "weight": weight,
            "bias": spare.get(f"{layer}.bias", weight.new_zeros(len(weight))),
        }
        for part, tensor in parts.items():
            self._tensors.pop(f"{layer}.{part}", None)
            self._tensors[f"{head}.{part}"] = tensor
        say(f"Taking the weights of {layer} as the last layer, {head}")


def _needed(tensors: StateDict) -> StateDict:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not name.startswith(AUXILIARY) and not name.endswith("num_batches_tracked")
    }


def _choose(path: Path, first_name: str, key: str | None) -> StateDict:
    found = read_state_dicts(path)
    fitting = [k for k, tensors in found.items() if any(n.endswith(first_name) for n in tensors)]
    keys = fitting or [max(found, key=lambda k: len(found[k]))]
    if key is not None and key not in found:
        known = listing(list(filter(None, keys))) or "no key"
        raise UsageError(f"{path} has no state dict under {key}; its weights are under {known}.")
    if key is None:
        key = next((usual for usual in USUAL_KEYS if usual in keys), keys[0])
        if others := [other for other in keys if other != key]:
            say(f"Taking the weights under {key}; --weights-key chooses {listing(others)}")
    return found[key]
