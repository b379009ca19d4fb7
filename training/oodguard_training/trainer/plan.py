"""From what the user asked for to what will be trained: every default is settled here."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from oodguard.errors import UsageError
from oodguard.options import DEFAULT_REJECT_RATE, Device
from oodguard_training.architectures.network import BUILT_IN, is_transformer, require_known
from oodguard_training.objectives import OBJECTIVES
from oodguard_training.trainer.recipe import (
    Attack,
    Mining,
    Recipe,
    default_recipe,
    paper_recipe,
    sentinel_recipe,
)
from oodguard_training.trainer.sources import is_named

DEFAULT_NETWORK = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
DEFAULT_PATCH = 16
SCRATCH_NETWORK = "mobilenetv3_large_100"  # A transformer needs its pretraining.
PAPER_NETWORKS = {"rotation": "wrn-40-2"}
SENTINEL_NETWORK = "small"
SMALL_SIZE = 32
PHOTO_SIZE = 128
PRETRAINED_SIZE = 112  # ImageNet backbones shrink their input 16 or 32 times, and need this much.


@dataclass(frozen=True)
class Request:
    """The options of `oodguard train`. None leaves the choice to the recipe."""

    method: str
    data: Path
    output: Path
    outliers: tuple[Path, ...] = ()
    skip_outliers: Path | None = None
    adopt_outliers: Path | None = None
    recipe: Literal["default", "paper"] = "default"
    network: str | None = None
    pretrained: bool | None = None
    size: int | None = None
    network_size: int | None = None
    epochs: float | None = None
    sentinel_epochs: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    candidates: int | None = None
    quantile: float | None = None
    mirror: bool | None = None
    reject_rate: float = DEFAULT_REJECT_RATE
    seed: int = 0
    device: Device = "auto"
    cache: Path | None = None
    checkpoints: Path | None = None
    half: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.method not in OBJECTIVES:
            raise UsageError(f"There is no method {self.method!r}: choose {', '.join(OBJECTIVES)}.")
        require_known(self.network_name)
        if self.is_pretrained and self.network_name in BUILT_IN:
            raise UsageError(f"{self.network_name} has no pretrained weights; timm models do.")
        if min(self.input_size, self.seen_size) < 16:
            raise UsageError("Images must be at least 16 px a side.")
        needs = "required" if self.has_sentinel else OBJECTIVES[self.method].outliers
        if needs == "required" and not self.outliers:
            raise UsageError(
                f"{'A sentinel' if self.sentinel_epochs else self.method} trains on outliers: pass "
                "--outliers with a folder of photos that show none of your classes."
            )
        if needs == "unused" and self.outliers:
            raise UsageError(f"{self.method} uses no outliers: leave out --outliers.")

    @property
    def network_name(self) -> str:
        paper = PAPER_NETWORKS.get(self.method, "densenet-bc-100")
        ours = SCRATCH_NETWORK if self.pretrained is False else DEFAULT_NETWORK
        return self.network or (paper if self.recipe == "paper" else ours)

    @property
    def is_pretrained(self) -> bool:
        return self.network_name not in BUILT_IN if self.pretrained is None else self.pretrained

    @property
    def input_size(self) -> int:
        """The side to which photos are decoded, which is the served graph's input."""
        small = self.network_name in BUILT_IN or is_named(self.data)
        return self.size or (SMALL_SIZE if small else PHOTO_SIZE)

    @property
    def seen_size(self) -> int:
        """The side to which the graph resizes them for the network."""
        least = 0 if self.network_name in BUILT_IN else PRETRAINED_SIZE
        side = max(self.input_size, least)
        if self.network_name == DEFAULT_NETWORK:
            side += -side % DEFAULT_PATCH  # It would ignore a last, partial row of patches.
        return self.network_size or side

    @property
    def has_sentinel(self) -> bool:
        if self.sentinel_epochs is not None:
            return self.sentinel_epochs != 0
        return self.method == "atom" and self.recipe == "default" and self.is_pretrained


@dataclass(frozen=True)
class Stage:
    """One network to train."""

    role: Literal["classifier", "sentinel"]
    method: str
    network: str
    size: int
    pretrained: bool
    recipe: Recipe

    def arguments(self, classes: int) -> dict[str, Any]:
        """What builds this stage's `TrainedGuard`."""
        shape = {"network": self.network, "size": self.size, "soft": self.role == "sentinel"}
        return {"method": self.method, "classes": classes, **shape}


def plan_stages(request: Request, *, classes: int, photos: int) -> list[Stage]:
    """The classifier, and the sentinel if there is one."""
    if classes < 2:
        raise UsageError(f"Training needs at least two classes, and {request.data} has one.")
    digits = is_named(request.data) and request.data.name == "svhn"
    recipe = paper_recipe(request.method, classes=classes, photos=photos, digits=digits)
    name, pretrained = request.network_name, request.is_pretrained
    if request.recipe == "default":
        transformer = is_transformer(name)
        recipe = default_recipe(
            recipe, photos=photos, pretrained=pretrained, transformer=transformer
        )
    recipe = _overridden(recipe, request)
    classifier = Stage("classifier", request.method, name, request.seen_size, pretrained, recipe)
    if not request.has_sentinel:
        return [classifier]
    guarding = replace(sentinel_recipe(photos=photos, side=SMALL_SIZE), mirror=recipe.mirror)
    if request.sentinel_epochs is not None:
        guarding = guarding.with_epochs(request.sentinel_epochs)
    return [
        # Attacks are the sentinel's job: on the large network they cost much and achieve little.
        replace(classifier, recipe=replace(recipe, attack=Attack())),
        Stage("sentinel", "atom", SENTINEL_NETWORK, SMALL_SIZE, False, guarding),
    ]


def _overridden(recipe: Recipe, request: Request) -> Recipe:
    if request.epochs is not None:
        recipe = recipe.with_epochs(request.epochs)
    if request.batch_size is not None:
        recipe = recipe.with_batch(request.batch_size)
    if request.learning_rate is not None:
        recipe = replace(recipe, learning_rate=request.learning_rate)
    if request.mirror is not None:
        recipe = replace(recipe, mirror=request.mirror)
    if request.candidates is None and request.quantile is None:
        return recipe
    if recipe.mining.candidates == 1:
        raise UsageError(f"{request.method} does not mine: leave out --candidates and --quantile.")
    candidates = request.candidates or recipe.mining.candidates
    usual = 0.0 if candidates == 1 else recipe.mining.quantile
    quantile = usual if request.quantile is None else request.quantile
    return replace(recipe, mining=Mining(candidates, quantile))
