"""Lee et al.'s tables, on subsets, with a CIFAR-10 DenseNet-BC-100 that someone else trained.

    python -m benchmarks.papers --checkpoint FILE --cifar10 DIR --ood NAME=DIR...

The checkpoint is Sun and Li's, from the repository deeplearning-wisc/dice. The detectors are those
of `fit`, run in torch so that all share one pass over the training images. Any tuning is against
FGSM copies of held-out test images, never against the OOD sets.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from oodguard.folders import find_images
from oodguard.images import InputSpec, decode
from oodguard_training.detectors.base import FitInputs, TuningSet
from oodguard_training.evaluate import EvalConfig
from oodguard_training.evaluate.adversarial import adversarial
from oodguard_training.evaluate.sets import ImageSet
from oodguard_training.evaluate.tables import adversarial_table, print_table
from oodguard_training.fitting.learning import fgsm_copies, fit_head
from oodguard_training.guards.features import FeatureGuard
from oodguard_training.guards.scoring_head import ScoringHead
from oodguard_training.metrics import auroc, paper_threshold
from oodguard_training.models.cifar.densenet import DenseLayer, densenet
from oodguard_training.models.hooks import TappedNetwork
from oodguard_training.models.normalisation import Normalisation
from oodguard_training.tensors import map_images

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
    for layer in model.eval().modules():  # The same function, in two thirds of the time.
        if isinstance(layer, DenseLayer):
            layer.bottleneck[2] = fuse_conv_bn_eval(layer.bottleneck[2], layer.grow[0])
            layer.grow[0] = nn.Identity()
        elif isinstance(layer, nn.ReLU):
            layer.inplace = True
    return TappedNetwork(model.to(memory_format=torch.channels_last), RULE, LAYERS, LAST, "stages")


def sample(folder: Path, count: int) -> tuple[np.ndarray, list[str]]:
    paths = random.Random(0).sample(find_images(folder), count)
    return np.stack([decode(path, SPEC) for path in paths]), [path.parent.name for path in paths]


def natural(network: TappedNetwork, widths: list[int], classes: list[str], given) -> None:
    train, names = sample(given.cifar10 / "train", given.train)
    labels = torch.tensor([classes.index(name) for name in names])
    rows, plain = map_images(network, train), FeatureGuard(network, ScoringHead("msp", widths))
    test, names = sample(given.cifar10 / "test", given.tuning + given.test)
    inliers, test = test[: given.tuning], test[given.tuning :]
    pixels = np.concatenate([inliers, fgsm_copies(inliers, plain.features)])
    is_negative = (torch.arange(len(pixels)) >= len(inliers)).float()
    tuning = TuningSet(pixels, is_negative, plain.scoring_head.read(map_images(network, pixels)))
    predicted = [classes[label] for label in map_images(plain.logits, test).argmax(1)]
    print(f"Accuracy {np.mean(np.array(predicted) == names[given.tuning :]):.1%}")

    ood = {name: sample(Path(folder), given.test)[0] for name, folder in given.ood}
    print(f"| TNR at 95% TPR / AUROC | {' | '.join(ood)} |")
    for name in DETECTORS:
        inputs = FitInputs(tuning=None if name == "odin" else tuning, feature_fn=plain.features)
        guard = FeatureGuard(network, fit_head(ScoringHead(name, widths), rows, labels, inputs))
        inside, *outsides = (
            map_images(lambda images, guard=guard: guard(images)[1], pixels).double().numpy()
            for pixels in (test, *ood.values())
        )
        threshold = paper_threshold(inside)
        figures = [(np.mean(each >= threshold), auroc(inside, each)) for each in outsides]
        cells = [f"{100 * caught:.1f} / {100 * area:.1f}" for caught, area in figures]
        step = getattr(guard.scoring_head.detector, "step", None)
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
            FeatureGuard(network, ScoringHead("msp", widths)),
            EvalConfig(attack_limit=given.attacked),
        )
        sets = (ImageSet.draw(name, given.cifar10 / name, effort) for name in ("test", "train"))
        rows = adversarial(guard, SPEC, classes, *sets, effort, torch.device("cpu"))
        print_table(adversarial_table(rows), Console(width=120))


if __name__ == "__main__":
    main()
