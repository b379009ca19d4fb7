"""An epoch of ATOM as an ordinary PyTorch script would have it."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, RandomSampler, TensorDataset
from torchvision import transforms

from benchmarks.speed.stopwatch import Stopwatch
from oodguard.images import Pixels
from oodguard_training.attacks.adversary import TrainingAttack
from oodguard_training.train.feed import TrainingSet
from oodguard_training.train.recipe import Recipe

DATA, MINING, ATTACK, STEP = STAGES = ("Data", "Mining", "TrainingAttack", "Training step")
REJECT_CLASS = -1


class Augmented(Dataset[tuple[Tensor, int]]):
    def __init__(self, pixels: Pixels, labels: list[int]) -> None:
        self.pixels, self.labels = pixels, labels
        crop = transforms.RandomCrop(pixels.shape[1], padding=4)
        self.transform = transforms.Compose(
            [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def reject_loss(outputs: Tensor) -> Tensor:
    return -outputs.log_softmax(dim=1)[:, REJECT_CLASS].mean()


def pgd(network: nn.Module, images: Tensor, attack: TrainingAttack) -> Tensor:
    noise = torch.empty_like(images).uniform_(-attack.radius, attack.radius)
    points = (images + noise).clamp(0, 1)
    for _ in range(attack.steps):
        points.requires_grad_()
        reject_loss(network(points)).backward()
        assert points.grad is not None
        moved = points.detach() + attack.step * points.grad.sign()
        points = (images + (moved - images).clamp(-attack.radius, attack.radius)).clamp(0, 1)
    return points


@torch.no_grad()
def mine(
    network: nn.Module, pool: Pixels, keep: int, recipe: Recipe, workers: int, watch: Stopwatch
) -> Tensor:
    outliers = Augmented(pool, [REJECT_CLASS] * len(pool))
    sampler = RandomSampler(outliers, num_samples=recipe.mining.candidates * keep)
    loader = DataLoader(outliers, recipe.outliers, sampler=sampler, num_workers=workers)
    candidates, scores = [], []
    for images, _ in watch.drawing(DATA, loader):
        candidates.append(images)
        scores.append(network(images).softmax(dim=1)[:, REJECT_CLASS])
    first = int(recipe.mining.quantile * len(sampler))
    return torch.cat(candidates)[torch.cat(scores).argsort()[first : first + keep]]


def plain_epoch(
    network: nn.Module,
    data: TrainingSet,
    recipe: Recipe,
    checkpoint: Path,
    watch: Stopwatch,
    workers: int = 0,
) -> None:
    assert data.outliers is not None
    photos = Augmented(data.pixels, data.labels.tolist())
    inliers = DataLoader(photos, recipe.batch_size, shuffle=True, num_workers=workers)
    optimizer = torch.optim.SGD(
        network.parameters(),
        recipe.learning_rate,
        momentum=0.9,
        weight_decay=recipe.weight_decay,
        nesterov=True,
    )
    with watch.stage(MINING):
        keep = len(inliers) * recipe.outliers
        mined = mine(network.eval(), data.outliers, keep, recipe, workers, watch)
    batches = zip(
        watch.drawing(DATA, inliers),
        watch.drawing(DATA, DataLoader(TensorDataset(mined), recipe.outliers, shuffle=True)),
        strict=True,
    )
    attacked = round(recipe.attack.share * recipe.outliers)
    for (images, labels), (outliers,) in batches:
        with watch.stage(ATTACK):
            outliers[:attacked] = pgd(network.eval(), outliers[:attacked], recipe.attack)
        outputs = network.train()(torch.cat([images, outliers]))
        loss = functional.cross_entropy(outputs[: len(images)], labels)
        loss = loss + recipe.outlier_weight * reject_loss(outputs[len(images) :])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
