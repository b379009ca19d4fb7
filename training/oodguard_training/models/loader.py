"""Networks by name, from timm or torchvision, with their published preprocessing."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard_training.models.normalisation import Normalisation
from oodguard_training.models.preprocessing import Preprocessing, Size, crop_share, size_of

# With their published weights, these turn ImageNet's normalisation into one from -1 to 1
# (`transform_input`). Normalising so at once is the same function.
INCEPTIONS = ("inception_v3", "googlenet")


def published_preprocessing(library: str, name: str) -> Preprocessing:
    if library == "timm":
        return timm_preprocessing(timm_config(name).to_dict())
    architecture, _, tag = name.partition(".")
    if architecture not in (known := torchvision.models.list_models(torchvision.models)):
        raise _unknown(library, architecture, known)
    releases = torchvision.models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in releases:
        raise UsageError(f"{architecture} has no weights {tag}, only {', '.join(releases)}.")
    steps = releases[tag].transforms()
    rule = Normalisation(tuple(steps.mean), tuple(steps.std))
    if architecture in INCEPTIONS:
        rule = Normalisation((0.5,), (0.5,))
    size = steps.crop_size[0]
    crop = crop_share(size, steps.resize_size[0])
    return Preprocessing(rule, size, crop, steps.interpolation.value)


def timm_preprocessing(pretrained_cfg: Mapping[str, Any]) -> Preprocessing:
    config = timm.data.resolve_data_config(pretrained_cfg=pretrained_cfg)
    return Preprocessing(
        Normalisation(tuple(config["mean"]), tuple(config["std"])),
        size_of(*config["input_size"][-2:]),
        config["crop_pct"],
        config["interpolation"],
        config["crop_mode"],
    )


def create_model(
    library: str,
    name: str,
    size: Size,
    class_count: int,
    *,
    pretrained: bool = False,
    binary: bool = False,
    grey: bool = False,
) -> nn.Module:
    """With no classes, a timm model is a backbone, whose output is its pooled features.

    A `binary` classifier has one output for two classes.
    """
    published_preprocessing(library, name)
    options: dict[str, Any] = {"num_classes": class_count}
    model: nn.Module
    if library == "torchvision":
        architecture = name.partition(".")[0]
        if architecture in INCEPTIONS:
            options["init_weights"] = False
        model = torchvision.models.get_model(architecture, **options)
        if grey:
            first = first_convolution(model)
            first.in_channels, first.weight = 1, nn.Parameter(first.weight[:, :1].clone())
    else:
        # Only transformers take a size, for their position embeddings.
        if timm_config(name).fixed_input_size:
            options["img_size"] = size if isinstance(size, int) else tuple(size)
        if grey:
            options["in_chans"] = 1
        try:
            model = timm.create_model(name, pretrained, **options)
        except Exception as error:  # the hub, the cache and timm each have their own errors
            source = " (its first use downloads it from huggingface.co)" if pretrained else ""
            raise UsageError(f"{name} cannot be loaded{source}: {error}") from error
    if binary:
        give_two_logits(model)
    return model


def first_convolution(model: nn.Module) -> nn.Conv2d:
    return next(each for each in model.modules() if isinstance(each, nn.Conv2d))


def give_two_logits(model: nn.Module) -> None:
    """Turn a single logit z into (0, z), whose softmax is (1 - sigmoid(z), sigmoid(z))."""
    model.register_forward_hook(lambda _, __, output: nn.functional.pad(logits_of(output), (1, 0)))


def logits_of(output: Any) -> Tensor:
    """Take the logits from a tensor, a tuple that starts with them, or a Hugging Face output."""
    logits = getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    if isinstance(logits, Tensor) and logits.ndim == 1:  # one output, squeezed
        return logits[:, None]
    if not isinstance(logits, Tensor) or logits.ndim < 2 or math.prod(logits.shape[2:]) != 1:
        raise UsageError("The network must give one row of numbers for each image.")
    return logits.flatten(1)


@torch.no_grad()
def trial_run(
    model: nn.Module, height: int, width: int, count: int = 2, channels: int = 3
) -> Tensor:
    try:
        return logits_of(model(torch.zeros(count, channels, height, width)))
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
