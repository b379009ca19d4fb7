"""A pretrained timm network as a frozen feature extractor."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from oodguard.engine import MAX_BATCH
from oodguard.errors import UsageError
from oodguard.images import InputSpec, Pixels
from oodguard.machine import usable_cores
from oodguard_training.loading import parallel_map, pixel_batches
from oodguard_training.presets import PRESETS
from oodguard_training.tensors import to_images, torch_threads


class Backbone(nn.Module):
    """Maps images in [0, 1] to pooled features. `size` defaults to what suits the network."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int | None = None, *, pretrained: bool = True) -> None:
        super().__init__()
        published = _published_config(name)
        preset_sizes = [preset.size for preset in PRESETS.values() if preset.backbone == name]
        self.name = name
        self.size: int = size or max(preset_sizes, default=published.input_size[-1])
        # Only transformers take a size, for their position embeddings.
        sized = {"img_size": self.size} if published.fixed_input_size else {}
        try:
            self.network = timm.create_model(name, pretrained, num_classes=0, **sized)  # type: ignore[arg-type]
        except Exception as error:  # the hub, the cache and timm each have their own errors
            raise UsageError(
                f"The backbone {name} cannot be loaded (its first use downloads it from "
                f"huggingface.co): {error}"
            ) from error
        self.register_buffer("mean", torch.tensor(published.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(published.std).view(1, -1, 1, 1))
        self.eval().requires_grad_(False)
        try:
            self.width: int = self(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"{name} does not run at {self.size} pixels: {error}") from error

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.network((images - self.mean) / self.std)
        return features


def extract_features(
    backbone: Backbone, paths: Sequence[Path], spec: InputSpec, device: torch.device
) -> Tensor:
    """Return the photos' features, on `device`. The pixels are not kept."""
    backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def run(batch: Pixels) -> Tensor:
        # A pooled token may be a view, which would keep all the other tokens alive.
        return backbone(to_images(torch.from_numpy(batch).to(device))).clone()  # type: ignore[no-any-return]

    batches = pixel_batches(paths, spec, "Extracting features", MAX_BATCH[device.type])
    if device.type == "cuda":
        # TF32 would fit the score to features that the served graph does not give.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return torch.cat([run(batch) for batch in batches])
    # A small batch on each core stays in its cache, and no core waits for another.
    with torch_threads(1):
        return torch.cat(list(parallel_map(run, batches, 2 * usable_cores())))


def _published_config(name: str) -> timm.models.PretrainedCfg:
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # a known network with an unknown tag
        config = None
    if config is None:
        similar = get_close_matches(name, timm.list_pretrained(), n=3)
        hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
        raise UsageError(f"timm has no pretrained model named {name}.{hint}")
    return config
