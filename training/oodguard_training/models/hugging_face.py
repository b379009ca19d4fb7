"""A transformers image classifier, with its own labels and preprocessing, and no remote code."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from oodguard.errors import UsageError, listing
from oodguard.images import decode
from oodguard_training.export.tracing import quietly
from oodguard_training.models.normalisation import Normalisation, Normalise
from oodguard_training.models.preprocessing import (
    FRAMINGS,
    KERNELS,
    Preprocessing,
    crop_share,
    size_of,
)
from oodguard_training.tensors import to_images

MOST_GREY_LEVELS_OFF = 3


def load_classifier(name: str) -> nn.Module:
    if (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
        raise UsageError(f"There is no folder {name}.")
    transformers = _transformers()
    try:
        with quietly():
            # Attention is named here, since a configuration may name a kernel to download.
            model, loading = transformers.AutoModelForImageClassification.from_pretrained(
                name,
                trust_remote_code=False,
                weights_only=True,
                attn_implementation="eager",
                dtype=torch.float32,
                output_loading_info=True,
            )
    except Exception as error:  # the hub, safetensors and transformers each have their own errors
        raise _unloadable(name, "an image classifier", error) from error
    if missing := sorted(loading["missing_keys"]):
        raise UsageError(
            f"{name} is not a trained classifier: it has no weights for {listing(missing, 4)}. "
            "To fit a head on your photos, leave out --classifier."
        )
    classifier: nn.Module = model
    return classifier


def processor_preprocessing(name: str) -> Preprocessing:
    """Measure what the image processor does: each has its own settings, and rules beyond them."""
    transformers = _transformers()
    try:
        with quietly():
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            rule = _measure_normalisation(processor)
            pictures = [_picture(size) for size in ((331, 250), (249, 334), (400, 271))]
            results = [_process(processor, picture) for picture in pictures]
    except Exception as error:  # as above
        raise _unloadable(name, "an image processor", error) from error

    def grey_levels_off(candidate: Preprocessing) -> float:
        pixels = np.stack([decode(picture, candidate.spec()) for picture in pictures])
        ours = Normalise(rule)(to_images(torch.from_numpy(pixels)))
        return float((ours - torch.cat(results)).abs().mean()) * 255 * max(rule.std)

    if len({result.shape for result in results}) == 1:
        best = min(_framings(processor, rule, *results[0].shape[2:]), key=grey_levels_off)
        best = min((replace(best, interpolation=each) for each in KERNELS), key=grey_levels_off)
        if grey_levels_off(best) <= MOST_GREY_LEVELS_OFF:
            return best
    raise UsageError(f"What {name}'s {type(processor).__name__} does cannot be reproduced.")


def _transformers() -> ModuleType:
    os.environ["USE_HUB_KERNELS"] = "0"
    try:
        import transformers
    except ImportError as error:
        raise UsageError(
            "Hugging Face models need the extra `hf`: run `make install EXTRAS=hf`."
        ) from error
    return transformers


def _unloadable(name: str, kind: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"{name} needs code of its own, which is never run. Export it to ONNX.")
    cause = str(error).strip().partition("\n")[0]
    return UsageError(f"{name} cannot be loaded as {kind}: {cause}")


def _process(processor: Any, picture: Image.Image) -> Tensor:
    values: Tensor = processor(picture, return_tensors="pt")["pixel_values"]
    return values.float()


def _picture(size: tuple[int, int]) -> Image.Image:
    """Blotches that are fine enough to show a shift of one pixel."""
    coarse = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def _measure_normalisation(processor: Any) -> Normalisation:
    def centre(colour: str) -> Tensor:
        values = _process(processor, Image.new("RGB", (256, 256), colour))[0]
        return values[:, values.shape[1] // 2, values.shape[2] // 2].double()

    black, white, red = map(centre, ("black", "white", "red"))
    span = white - black
    # Rounded, and with no minus zero, as they are shown to the user.
    mean, std = (tuple(float(f"{v:.6g}") + 0 for v in part / span) for part in (-black, 1))
    return Normalisation(mean, std, bgr=bool(red[-1] != black[-1]))


def _framings(
    processor: Any, rule: Normalisation, height: int, width: int
) -> Iterator[Preprocessing]:
    settings = {**processor.to_dict(), **getattr(processor, "data_config", {})}
    size = dict(settings.get("size") or {})
    resized = size.get("shortest_edge") or size.get("height") or height
    shares = {1, 0.875, crop_share(height, resized), settings.get("crop_pct") or 1}
    stretched = Preprocessing(rule, size_of(height, width), 0, "bilinear")
    yield stretched
    for mode in FRAMINGS:
        for share in sorted(share for share in shares if share <= 2):
            yield replace(stretched, crop=share, crop_mode=mode)
