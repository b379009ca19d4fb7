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
from oodguard_training.train.recipe import Mining, Recipe

HIDDEN = (Shape(32, 3, 1, 1, 2), Shape(64, 3, 1, 1, 2), Shape(128, 3, 1, 1, 2), Shape(256, 4))
BATCH = 64
RAMP = 0.3  # The share of the run over which the radius grows from 0.


class Certified(Objective):
    """ATOM's loss, with the reject class's logit fixed at 0 and a bound in place of the attack."""

    def __init__(self, classes: int, radius: float) -> None:
        super().__init__(classes)
        self.radius = radius

    def loss(self, network: nn.Module, batch: Batch, outlier_weight: float) -> Tensor:
        if not isinstance(network, IntervalNetwork):
            raise TypeError("Only an interval network gives a bound.")
        logits = functional.pad(network(batch.inliers), (0, 1))
        box = Box.around(batch.outliers, self.radius * min(1, batch.progress / RAMP))
        rejecting = functional.softplus(-self.score(network.highest(box))).mean()
        return functional.cross_entropy(logits, batch.labels) + outlier_weight * rejecting

    def score(self, outputs: Tensor) -> Tensor:
        return -outputs.logsumexp(1)


def hardening_recipe(config: HardenConfig, photos: int) -> Recipe:
    return Recipe(
        epochs=(config.steps - 0.5) * BATCH / photos,  # A recipe rounds its steps up.
        batch_size=BATCH,
        outliers=BATCH,
        optimizer="muon",
        learning_rate=0.02,
        weight_decay=0.02,
        schedule="linear",
        mirror=config.mirror,
        round_steps=32,
        mining=Mining(3, 0.0),
        bf16_on_cpu=True,
    )


def train_certified(
    data: TrainingSet, recipe: Recipe, config: HardenConfig, checkpoint: Path
) -> IntervalNetwork:
    """Train, or go on from the checkpoint. The network comes back frozen, on the CPU."""
    classes = int(data.labels.max()) + 1
    torch.manual_seed(config.seed)
    network = IntervalNetwork([*HIDDEN, Shape(classes, 1)])
    feed = Feed(data, recipe, DistributedContext(torch_device(config.device)), config.seed)
    learner = Learner(network, Certified(classes, config.radius / LEVELS))
    run_training(learner, feed, checkpoint, "Training the certified detector")
    return network.cpu().requires_grad_(False)
