"""From what the user asked for to what will be trained: every default is settled here."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from oodguard.errors import UsageError
from oodguard_training.attacks.adversary import TrainingAttack
from oodguard_training.data.named_sets import is_named
from oodguard_training.models.trainable import BUILT_IN, is_transformer, require_known
from oodguard_training.objectives import OBJECTIVES
from oodguard_training.train.config import TrainConfig
from oodguard_training.train.recipe import (
    Mining,
    Recipe,
    default_recipe,
    paper_recipe,
    sentinel_recipe,
)

DEFAULT_NETWORK = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
DEFAULT_PATCH = 16
SCRATCH_NETWORK = "mobilenetv3_large_100"  # A transformer needs its pretraining.
PAPER_NETWORKS = {"rotation": "wrn-40-2"}
SENTINEL_NETWORK = "small"
SMALL_SIZE = 32
PHOTO_SIZE = 128
PRETRAINED_SIZE = 112  # ImageNet backbones shrink their input 16 or 32 times, and need this much.


@dataclass(frozen=True)
class NetworkPlan:
    """Photos are decoded to `input_size`, and the graph resizes them to `network_size`."""

    name: str
    pretrained: bool
    input_size: int
    network_size: int
    has_sentinel: bool


def plan_network(config: TrainConfig) -> NetworkPlan:
    """Settle and check all that needs no data, so that a mistake shows before the long work."""
    paper = PAPER_NETWORKS.get(config.method, "densenet-bc-100")
    ours = SCRATCH_NETWORK if config.pretrained is False else DEFAULT_NETWORK
    name = config.network or (paper if config.recipe == "paper" else ours)
    built_in = name in BUILT_IN
    require_known(name)
    pretrained = not built_in if config.pretrained is None else config.pretrained
    if pretrained and built_in:
        raise UsageError(f"{name} has no pretrained weights; timm models do.")

    size = config.size or (SMALL_SIZE if built_in or is_named(config.data) else PHOTO_SIZE)
    side = size if built_in else max(size, PRETRAINED_SIZE)
    if name == DEFAULT_NETWORK:
        side += -side % DEFAULT_PATCH  # It would ignore a last, partial row of patches.

    has_sentinel = config.method == "atom" and config.recipe == "default" and pretrained
    if config.sentinel_epochs is not None:
        has_sentinel = config.sentinel_epochs != 0
    needs = "required" if has_sentinel else OBJECTIVES[config.method].outliers
    if needs == "required" and not config.outliers:
        raise UsageError(
            f"{'A sentinel' if config.sentinel_epochs else config.method} trains on outliers: pass "
            "--outliers with a folder of photos that show none of your classes."
        )
    if needs == "unused" and config.outliers:
        raise UsageError(f"{config.method} uses no outliers: leave out --outliers.")
    return NetworkPlan(name, pretrained, size, config.network_size or side, has_sentinel)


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

    def record(self) -> dict[str, Any]:
        """As manifests store it, which call the batch size `inliers`."""
        record = asdict(self)
        record["recipe"]["inliers"] = record["recipe"].pop("batch_size")
        return record


def plan_stages(config: TrainConfig, *, classes: int, photos: int) -> list[Stage]:
    """The classifier, and the sentinel if there is one."""
    if classes < 2:
        raise UsageError(f"Training needs at least two classes, and {config.data} has one.")
    digits = is_named(config.data) and config.data.name == "svhn"
    recipe = paper_recipe(config.method, classes=classes, photos=photos, digits=digits)
    network = plan_network(config)
    name, pretrained = network.name, network.pretrained
    if config.recipe == "default":
        transformer = is_transformer(name)
        recipe = default_recipe(
            recipe, photos=photos, pretrained=pretrained, transformer=transformer
        )
    recipe = _overridden(recipe, config)
    classifier = Stage("classifier", config.method, name, network.network_size, pretrained, recipe)
    if not network.has_sentinel:
        return [classifier]
    guarding = replace(sentinel_recipe(photos=photos, side=SMALL_SIZE), mirror=recipe.mirror)
    if config.sentinel_epochs is not None:
        guarding = guarding.with_epochs(config.sentinel_epochs)
    return [
        # Attacks are the sentinel's job: on the large network they cost much and achieve little.
        replace(classifier, recipe=replace(recipe, attack=TrainingAttack())),
        Stage("sentinel", "atom", SENTINEL_NETWORK, SMALL_SIZE, False, guarding),
    ]


def _overridden(recipe: Recipe, config: TrainConfig) -> Recipe:
    if config.epochs is not None:
        recipe = recipe.with_epochs(config.epochs)
    if config.batch_size is not None:
        recipe = recipe.with_batch(config.batch_size)
    if config.learning_rate is not None:
        recipe = replace(recipe, learning_rate=config.learning_rate)
    if config.mirror is not None:
        recipe = replace(recipe, mirror=config.mirror)
    if config.candidates is None and config.quantile is None:
        return recipe
    if recipe.mining.candidates == 1:
        raise UsageError(f"{config.method} does not mine: leave out --candidates and --quantile.")
    candidates = config.candidates or recipe.mining.candidates
    usual = 0.0 if candidates == 1 else recipe.mining.quantile
    quantile = usual if config.quantile is None else config.quantile
    return replace(recipe, mining=Mining(candidates, quantile))
