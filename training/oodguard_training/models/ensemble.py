"""Several pretrained transformers as one backbone, with their features side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import timm
import torch
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn
from torch.nn import functional

from oodguard.errors import UsageError
from oodguard_training.models.loader import create_model, published_preprocessing
from oodguard_training.models.normalisation import Normalisation, Normalise


@dataclass(frozen=True)
class Readout:
    """One run of features: the first `width` channels of a pooling, less those `dropped`."""

    pooling: Literal["own", "mean"]
    """The network's own pooling, or the mean of its tokens if it has no class token."""
    width: int
    dropped: Sequence[int] = ()

    def channels(self) -> list[int]:
        return [channel for channel in range(self.width) if channel not in self.dropped]


@dataclass(frozen=True)
class Member:
    name: str
    patch: int
    scale: float
    """Its input's side, as a share of the ensemble's."""
    readouts: Sequence[Readout]
    open_clip: str | None = None
    """The hub repository whose image tower has its weights; else timm's own has them."""


# SigLIP's dropped channels are large and nearly the same for every photo. With them, unrelated
# photos have a cosine of 0.5, and the audit and `add-class` take it to be near 0.
# `auto` weighs all channels alike, so keeping half of DINOv2's gives it a fifth of the say.
ENSEMBLES = {
    "siglip2-dinov2": (
        Member(
            "vit_base_patch16_siglip_224.v2_webli",
            patch=16,
            scale=1,
            readouts=(
                Readout("own", 768, dropped=(215, 242)),
                Readout("mean", 768, dropped=(34, 67, 301, 650, 720, 750)),
            ),
            open_clip="timm/ViT-B-16-SigLIP2",
        ),
        Member("vit_base_patch14_dinov2.lvd142m", 14, 0.75, (Readout("own", 384),)),
    )
}


class Branch(nn.Module):
    """One transformer, behind its own resizing and normalisation."""

    rows: Tensor | None
    columns: Tensor | None

    def __init__(
        self, model: Any, rule: Normalisation, readouts: Sequence[Readout], size: Sequence[int]
    ) -> None:
        """`size` is the height and width of the images that it will be given."""
        super().__init__()
        self.normalise, self.model, self.readouts = Normalise(rule), model, readouts
        sides = zip(("rows", "columns"), size, model.patch_embed.img_size, strict=True)
        for name, given, wanted in sides:
            matrix = None if given == wanted else _resizing(given, wanted)
            self.register_buffer(name, matrix, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images if self.columns is None else images @ self.columns
        images = images if self.rows is None else self.rows.T @ images
        tokens = self.model.forward_features(self.normalise(images))
        pool = {"own": self.model.forward_head, "mean": self.mean}
        parts = [pool[each.pooling](tokens)[:, each.channels()] for each in self.readouts]
        return torch.cat([functional.layer_norm(part, part.shape[1:]) for part in parts], dim=1)

    def mean(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


class Ensemble(nn.Module):
    """Maps images in [0, 1] to each branch's features in turn."""

    is_ensemble = True

    def __init__(self, branches: Sequence[Branch]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([branch(images) for branch in self.branches], dim=1)


def create_ensemble(
    members: Sequence[dict[str, Any]], size: Sequence[int], *, pretrained: bool = False
) -> Ensemble:
    """`members` are as a manifest stores them, so a bundle outlives any change to ENSEMBLES."""
    branches = []
    for fields in members:
        member = replace(Member(**fields), readouts=[Readout(**r) for r in fields["readouts"]])
        patches = (max(1, round(side * member.scale / member.patch)) for side in size)
        own_size: Any = tuple(member.patch * count for count in patches)
        from_timm = pretrained and not member.open_clip
        model = create_model("timm", member.name, own_size, 0, pretrained=from_timm)
        if pretrained and member.open_clip:
            _load_image_tower(model, member.open_clip)
        rule = published_preprocessing("timm", member.name).rule
        branches.append(Branch(model, rule, member.readouts, size))
    return Ensemble(branches)


def _load_image_tower(model: nn.Module, repository: str) -> None:
    where = {"hf_hub_id": repository, "hf_hub_filename": "open_clip_model.safetensors"}
    try:
        timm.models.load_pretrained(model, where, num_classes=0, filter_fn=checkpoint_filter_fn)
    except Exception as error:  # the hub, the cache and timm each have their own errors
        raise UsageError(
            f"{repository} cannot be loaded (its first use downloads it from huggingface.co): "
            f"{error}"
        ) from error


def _resizing(given: int, wanted: int) -> Tensor:
    """Bicubic resizing along one axis, as a [given, wanted] matrix: any runtime has a product."""
    identity = torch.eye(given)[None, None]
    return functional.interpolate(identity, (given, wanted), mode="bicubic", antialias=True)[0, 0]
