"""Every number that shapes a training run: the published recipes, and our defaults."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from oodguard.errors import UsageError
from oodguard_training.attacks.adversary import TrainingAttack

VARIED_ATTACK = TrainingAttack(share=0.5, steps=2, varied=True, visits=4)
REDRAWN = 0.45


@dataclass(frozen=True)
class Mining:
    """Score `candidates` times as many outliers as are needed; keep those from `quantile` up."""

    candidates: int = 1
    quantile: float = 0.0


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are what all methods share in ATOM's paper."""

    epochs: float = 100
    plain_epochs: float = 0  # Of cross-entropy alone, with a schedule of their own, first.
    batch_size: int = 64  # Inliers in a batch, over all processes.
    outliers: int = 128
    outlier_weight: float = 1.0
    outlier_pool: int | None = None  # Use a fixed sample of this many.
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    learning_rate: float = 0.1
    layer_decay: float | None = None  # AdamW's rate in each layer, as a share of the next one's.
    weight_decay: float = 1e-4
    schedule: Literal["steps", "linear"] = "steps"
    augmentation: Literal["crop", "light", "varied"] = "crop"
    redrawn: float = 0.0  # About this share of the outliers become patterns and drawings.
    corrupted: float = 0.3  # The share of the outliers, under the varied augmentation.
    side: int | None = None  # Larger photos are shrunk to this before anything else.
    mirror: bool = True
    round_steps: int | None = None  # Between two minings; None is an epoch.
    preparation_images: int = 0  # Shown to the objective before training.
    bf16_on_cpu: bool = False  # Where the processor has it. A GPU that has it always uses it.
    mining: Mining = Mining()
    attack: TrainingAttack = TrainingAttack()

    def __post_init__(self) -> None:
        if not 0 < self.epochs < math.inf:
            raise UsageError(f"The number of epochs must be above 0, not {self.epochs}.")
        if not 0 < self.learning_rate < math.inf:
            raise UsageError(f"The learning rate must be above 0, not {self.learning_rate}.")
        if self.batch_size < 2:
            raise UsageError(f"A batch needs at least 2 photos, not {self.batch_size}.")
        highest = 1 - 1 / self.mining.candidates
        if not 0 <= self.mining.quantile <= highest:
            raise UsageError(
                f"With {self.mining.candidates} candidates for each outlier kept, the quantile "
                f"must be from 0 to {highest:g}, not {self.mining.quantile}."
            )

    def steps(self, photos: int) -> int:
        return math.ceil(self.epochs * photos / self.batch_size)

    def with_batch(self, batch_size: int) -> Recipe:
        """Another batch size, with the same ratio of outliers to inliers."""
        outliers = math.ceil(self.outliers * batch_size / self.batch_size)
        return replace(self, batch_size=batch_size, outliers=outliers)

    def with_epochs(self, epochs: float) -> Recipe:
        """Another length, with the same ratio of plain epochs to the others."""
        return replace(self, epochs=epochs, plain_epochs=self.plain_epochs * epochs / self.epochs)


def paper_recipe(method: str, *, classes: int, photos: int, digits: bool = False) -> Recipe:
    """The recipe behind the method's published figures; `digits` selects the one for SVHN."""
    mining = Mining(candidates=4, quantile=0.0 if digits else 0.5 if classes >= 100 else 0.125)
    average_class = max(1, photos // classes)
    reject_share = max(1, round(128 / (classes + 1)))
    recipe = {
        "atom": Recipe(mining=mining, attack=TrainingAttack(share=0.5)),
        "ntom": Recipe(mining=mining),
        "oe": Recipe(outlier_weight=0.5),
        "sofl": Recipe(plain_epochs=100, outliers=320, outlier_weight=5),
        "ceda": Recipe(batch_size=128, weight_decay=5e-4),
        "acet": Recipe(batch_size=128, attack=TrainingAttack(share=0.5)),
        "ccu": Recipe(outliers=50, preparation_images=50_000),
        "rowl": Recipe(
            batch_size=128 - reject_share, outliers=reject_share, outlier_pool=average_class
        ),
        "rotation": Recipe(epochs=200, batch_size=128, outliers=0, weight_decay=5e-4),
        "standard": Recipe(outliers=0),
    }[method]
    return replace(recipe.with_epochs(recipe.epochs / 5), mirror=False) if digits else recipe


def default_recipe(
    paper: Recipe, *, photos: int, pretrained: bool = False, transformer: bool = False
) -> Recipe:
    """A method's published loss, with an optimiser, augmentation and attack of our choosing."""
    recipe = replace(
        paper,
        plain_epochs=0,
        outliers=min(paper.outliers, paper.batch_size),
        optimizer="muon",
        learning_rate=0.02,
        weight_decay=0.02,
        schedule="linear",
        augmentation="varied",
        round_steps=128,
        preparation_images=min(paper.preparation_images, 10_000),
        mining=Mining(2, 0.125) if paper.mining.candidates > 1 else Mining(),
        attack=VARIED_ATTACK if paper.attack.share else TrainingAttack(),
    ).with_batch(64)
    if not pretrained:
        epochs = _long_enough(10, 1000 * recipe.batch_size, photos)
        return replace(recipe, epochs=epochs, redrawn=REDRAWN if paper.attack.share else 0.0)
    return replace(
        recipe,
        epochs=_long_enough(2.5, 300 * 40, photos),
        batch_size=40,
        outliers=math.ceil(recipe.outliers * 24 / 64),
        optimizer="adamw",
        # A transformer forgets its pretraining at the rate that suits a convolutional network.
        learning_rate=3e-4 if transformer else 1e-3,
        layer_decay=0.85 if transformer else None,
    )


def sentinel_recipe(*, photos: int, side: int) -> Recipe:
    """ATOM for a small network whose only job is to go on rejecting outliers under attack."""
    recipe = default_recipe(Recipe(), photos=photos)
    attack = replace(VARIED_ATTACK, share=1)
    return replace(
        recipe, outlier_weight=0.3, redrawn=REDRAWN, corrupted=0.5, side=side, attack=attack
    )


def _long_enough(epochs: float, fewest_images: int, photos: int) -> float:
    """More epochs on a small set, where the usual number would be only a few steps."""
    return max(epochs, round(fewest_images / photos, 1))
