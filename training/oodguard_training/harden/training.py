"""Training the certified network: inliers as they are, outliers by the worst of their box."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodguard_training.attacks.pgd import LEVELS
from oodguard_training.harden.config import HardenConfig
from oodguard_training.models.interval import Box, IntervalNetwork, Shape
from oodguard_training.objectives.base import Batch, Objective
from oodguard_training.tensors import torch_device
from oodguard_training.train.distributed import DistributedContext
from oodguard_training.train.feed import Feed, TrainingSet
from oodguard_training.train.loop import Learner, run_training
from oodguard_training.train.recipe import Recipe

SHAPES = (Shape(48, 4, 2, 1, 2, absolute=True), Shape(128, 3, 1, 1, 2), Shape(192, 4), Shape(1, 1))
BATCH = 64
RAMP = 0.15  # The share of the run over which the radius grows from 0.


class Certified(Objective):
    """The logistic loss of inliers against outliers, with a bound in place of ATOM's attack."""

    def __init__(self, radius: float) -> None:
        super().__init__(1)
        self.radius = radius

    def loss(self, network: nn.Module, batch: Batch, outlier_weight: float) -> Tensor:
        if not isinstance(network, IntervalNetwork):
            raise TypeError("Only an interval network gives a bound.")
        accepting = functional.softplus(-network(batch.inliers)).mean()
        box = Box.around(batch.outliers, self.radius * min(1, batch.progress / RAMP))
        return accepting + outlier_weight * functional.softplus(network.highest(box)).mean()

    def score(self, outputs: Tensor) -> Tensor:
        return -outputs


def hardening_recipe(config: HardenConfig, photos: int) -> Recipe:
    """It does not mine: against the hardest outliers alone, a constant has the least loss."""
    return Recipe(
        epochs=(config.steps - 0.5) * BATCH / photos,  # A recipe rounds its steps up.
        batch_size=BATCH,
        outliers=BATCH * 3 // 4,
        outlier_weight=0.5,
        optimizer="muon",
        learning_rate=0.04,
        weight_decay=0.02,
        schedule="linear",
        augmentation="light",
        mirror=config.mirror,
        round_steps=32,
        bf16_on_cpu=True,
    )


def train_certified(
    data: TrainingSet, recipe: Recipe, config: HardenConfig, checkpoint: Path
) -> IntervalNetwork:
    """Train, or go on from the checkpoint. The network comes back frozen, on the CPU."""
    torch.manual_seed(config.seed)
    network = IntervalNetwork(SHAPES)
    feed = Feed(data, recipe, DistributedContext(torch_device(config.device)), config.seed)
    learner = Learner(network, Certified(config.radius / LEVELS))
    run_training(learner, feed, checkpoint, "Training the certified detector")
    return network.cpu().requires_grad_(False)
