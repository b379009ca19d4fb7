"""Lee et al.'s tables, on subsets, with a CIFAR-10 DenseNet-BC-100 that someone else trained.

    python -m benchmarks.papers --checkpoint FILE --cifar10 DIR --ood NAME=DIR...

The checkpoint is Sun and Li's, from the repository deeplearning-wisc/dice. The detectors are those
of `fit`, run in torch so that all share one pass over the training images. Any tuning is against
FGSM copies of held-out test images, never against the OOD sets.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from torch import Tensor, nn

from oodguard.folders import find_images
from oodguard.images import InputSpec, decode
from oodguard_training.architectures.densenet import densenet
from oodguard_training.detectors.base import TORCH_BATCH, Contrast
from oodguard_training.evaluation.adversarial import adversarial_table, evaluate_adversarial
from oodguard_training.evaluation.effort import Effort
from oodguard_training.evaluation.tables import print_table
from oodguard_training.fitting.guard import FeatureGuard, Judge
from oodguard_training.fitting.learning import fgsm_copies, judge_with_head
from oodguard_training.metrics import auroc, paper_threshold
from oodguard_training.networks.preprocessing import Normalisation
from oodguard_training.networks.tapped import TappedNetwork
from oodguard_training.tensors import to_images

SPEC = InputSpec(height=32, width=32, decoding="stretch-bilinear-1")
RULE = Normalisation((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
# The paper's layers: the first convolution and the two transitions, then the final features.
LAYERS, LAST = ["0.0", "0.18", "0.36"], "1"
DETECTORS = ("msp", "odin", "mahalanobis-plain", "mahalanobis-ensemble", "mahalanobis-full")


def load_network(checkpoint: Path) -> TappedNetwork:
    backbone, width = densenet()
    model = nn.Sequential(backbone, nn.Linear(width, 10))
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True)["state_dict"]
    model.load_state_dict(dict(zip(model.state_dict(), saved.values(), strict=True)))
    return TappedNetwork(model.to(memory_format=torch.channels_last), RULE, LAYERS, LAST, "stages")


def sample(folder: Path, count: int) -> tuple[np.ndarray, list[str]]:
    paths = random.Random(0).sample(find_images(folder), count)
    return np.stack([decode(path, SPEC) for path in paths]), [path.parent.name for path in paths]


def in_batches(function, pixels: np.ndarray) -> Tensor:
    parts = torch.from_numpy(pixels).split(TORCH_BATCH)
    return torch.cat([function(to_images(part)) for part in parts])


def natural(network: TappedNetwork, widths: list[int], classes: list[str], given) -> None:
    train, names = sample(given.cifar10 / "train", given.train)
    labels = torch.tensor([classes.index(name) for name in names])
    judge, material = judge_with_head("msp", widths, in_batches(network, train), labels)
    test, names = sample(given.cifar10 / "test", given.tuning + given.test)
    tuning, test, see = test[: given.tuning], test[given.tuning :], FeatureGuard(network, judge).see
    contrast = Contrast(tuning, fgsm_copies(tuning, see))
    tuned = replace(
        material, contrast=contrast, contrast_features=judge.read(contrast.map(network)), see=see
    )
    predicted = [classes[label] for label in judge.read(in_batches(network, test)).logits.argmax(1)]
    print(f"Accuracy {np.mean(np.array(predicted) == names[given.tuning :]):.1%}")

    ood = {name: sample(Path(folder), given.test)[0] for name, folder in given.ood}
    print(f"| TNR at 95% TPR / AUROC | {' | '.join(ood)} |")
    for name in DETECTORS:
        guard = FeatureGuard(network, Judge(name, widths))
        guard.judge.detector.fit(material if name == "odin" else tuned)
        inside, *outsides = (
            in_batches(lambda images, guard=guard: guard(images)[1], pixels).double().numpy()
            for pixels in (test, *ood.values())
        )
        threshold = paper_threshold(inside)
        figures = [(np.mean(each >= threshold), auroc(inside, each)) for each in outsides]
        cells = [f"{100 * caught:.1f} / {100 * area:.1f}" for caught, area in figures]
        step = getattr(guard.judge.detector, "step", None)
        title = name if step is None else f"{name}, step {float(step):.2g}"
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--cifar10", type=Path, required=True, help="With train/ and test/.")
    parser.add_argument("--ood", nargs="*", type=lambda text: text.split("=", 1), default=[])
    for name, default in [("train", 2000), ("tuning", 100), ("test", 250), ("attacked", 80)]:
        parser.add_argument(f"--{name}", type=int, default=default, help="How many images.")
    given = parser.parse_args()
    network = load_network(given.checkpoint)
    widths = [part.shape[1] for part in network.parts(torch.zeros(1, 3, 32, 32))[:-1]]
    classes = sorted(folder.name for folder in (given.cifar10 / "train").iterdir())
    if given.ood:
        natural(network, widths, classes, given)
    if given.attacked:
        guard, effort = (
            FeatureGuard(network, Judge("msp", widths)),
            Effort(attack_limit=given.attacked),
        )
        folders = (given.cifar10 / "test", given.cifar10 / "train")
        rows = evaluate_adversarial(guard, SPEC, classes, *folders, effort, "cpu")
        print_table(adversarial_table(rows), Console(width=120))


if __name__ == "__main__":
    main()
