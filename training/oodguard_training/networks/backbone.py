"""Networks by name, from timm or torchvision, with their published preprocessing."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import timm
import torchvision
from torch import nn

from oodguard.errors import UsageError
from oodguard_training.networks.preprocessing import Normalisation
from oodguard_training.networks.tapped import TappedNetwork


@dataclass(frozen=True)
class Published:
    rule: Normalisation
    size: int
    crop: float
    interpolation: str


def published_with(library: str, name: str) -> Published:
    if library == "torchvision":
        if name not in torchvision.models.list_models(torchvision.models):
            raise _unknown(library, name, torchvision.models.list_models(torchvision.models))
        weights = next(iter(torchvision.models.get_model_weights(name))).transforms()
        size, rule = weights.crop_size[0], Normalisation(tuple(weights.mean), tuple(weights.std))
        return Published(rule, size, size / weights.resize_size[0], weights.interpolation.value)
    config = _timm_config(name)
    rule = Normalisation(tuple(config.mean), tuple(config.std))
    return Published(rule, config.input_size[-1], config.crop_pct, config.interpolation)


def create_model(
    library: str, name: str, size: int, class_count: int, *, pretrained: bool = False
) -> nn.Module:
    """With no classes, a timm model is a backbone, whose output is its pooled features."""
    published_with(library, name)
    if library == "torchvision":
        model: nn.Module = torchvision.models.get_model(name, num_classes=class_count)
        return model
    # Only transformers take a size, for their position embeddings.
    sized: dict[str, Any] = {"img_size": size} if _timm_config(name).fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained, num_classes=class_count, **sized)
    except Exception as error:  # the hub, the cache and timm each have their own errors
        source = " (its first use downloads it from huggingface.co)" if pretrained else ""
        raise UsageError(f"{name} cannot be loaded{source}: {error}") from error


def rebuild_network(model: dict[str, Any], rule: dict[str, Any], **taps: Any) -> TappedNetwork:
    """Make the empty network of a trunk's recipe, with no download."""
    arguments = (model[key] for key in ("library", "name", "size", "class_count"))
    return TappedNetwork(create_model(*arguments), Normalisation(**rule), **taps)


def _timm_config(name: str) -> timm.models.PretrainedCfg:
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
