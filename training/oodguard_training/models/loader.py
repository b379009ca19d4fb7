"""Networks by name, from timm or torchvision, with their published preprocessing."""

import math
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard_training.models.normalisation import Normalisation


@dataclass(frozen=True)
class Preprocessing:
    rule: Normalisation
    size: int
    crop: float
    interpolation: str


def published_preprocessing(library: str, name: str) -> Preprocessing:
    if library == "torchvision":
        if name not in torchvision.models.list_models(torchvision.models):
            raise _unknown(library, name, torchvision.models.list_models(torchvision.models))
        weights = next(iter(torchvision.models.get_model_weights(name))).transforms()
        size, rule = weights.crop_size[0], Normalisation(tuple(weights.mean), tuple(weights.std))
        return Preprocessing(rule, size, size / weights.resize_size[0], weights.interpolation.value)
    config = timm_config(name)
    rule = Normalisation(tuple(config.mean), tuple(config.std))
    return Preprocessing(rule, config.input_size[-1], config.crop_pct, config.interpolation)


def create_model(
    library: str, name: str, size: int, class_count: int, *, pretrained: bool = False
) -> nn.Module:
    """With no classes, a timm model is a backbone, whose output is its pooled features."""
    published_preprocessing(library, name)
    if library == "torchvision":
        model: nn.Module = torchvision.models.get_model(name, num_classes=class_count)
        return model
    # Only transformers take a size, for their position embeddings.
    sized: dict[str, Any] = {"img_size": size} if timm_config(name).fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained, num_classes=class_count, **sized)
    except Exception as error:  # the hub, the cache and timm each have their own errors
        source = " (its first use downloads it from huggingface.co)" if pretrained else ""
        raise UsageError(f"{name} cannot be loaded{source}: {error}") from error


def logits_of(output: Any) -> Tensor:
    """Take the logits from a tensor, a tuple that starts with them, or a Hugging Face output."""
    logits = getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    if not isinstance(logits, Tensor) or logits.ndim < 2 or math.prod(logits.shape[2:]) != 1:
        raise UsageError("The network must give one row of numbers for each image.")
    return logits.flatten(1)


@torch.no_grad()
def trial_run(model: nn.Module, height: int, width: int, count: int = 2) -> Tensor:
    try:
        return logits_of(model(torch.zeros(count, 3, height, width)))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UsageError(
            f"The network does not run at {height} x {width} pixels (--size): {error}"
        ) from error


def timm_config(name: str) -> timm.models.PretrainedCfg:
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known network with an unknown tag
        config = None
    if config is None:
        raise _unknown("timm", name, timm.list_pretrained())
    return config


def _unknown(library: str, name: str, known: list[str]) -> UsageError:
    similar = get_close_matches(name, known, n=3)
    hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
    return UsageError(f"{library} has no model named {name}.{hint}")
