"""Classes left out of training: `auto` against pytorch-ood, on the same backbone and photos.

    python -m benchmarks.unseen --clothing DIR --cifar100 DIR --flowers DIR --far DIR DIR

Each folder but the far ones is class/image. The best peer is chosen afterwards, for each row, on
the test photos themselves, which favours it.
"""

import argparse
import warnings
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
from pytorch_ood import detector as peer
from sklearn.linear_model import LogisticRegressionCV
from torch import Tensor, nn

from benchmarks.unseen_sets import Features, PhotoSet, far_photos, photo_sets
from oodguard_training.fitting.learning import fit_head
from oodguard_training.guards.scoring_head import ScoringHead
from oodguard_training.metrics import auroc, paper_threshold

SPLITS = (0, 1, 2)
OURS, SERVED_PEER = "auto", "KNN k=1"


def peer_scores(train: Tensor, labels: Tensor, queries: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Return each peer's scores, and the logits of a cross-validated logistic head."""
    regression = LogisticRegressionCV(Cs=[0.01, 0.1, 1, 10], cv=3, max_iter=300).fit(train, labels)
    head = nn.Linear(train.shape[1], len(regression.classes_)).requires_grad_(False)
    head.weight.copy_(torch.tensor(regression.coef_))
    head.bias.copy_(torch.tensor(regression.intercept_))
    on_logits = {
        "MSP": peer.MaxSoftmax,
        "MaxLogit": peer.MaxLogit,
        "Energy": peer.EnergyBased,
        "Entropy": peer.Entropy,
        "GEN": peer.GEN,
    }
    on_features = {
        "KNN k=1": peer.KNN(None, k=1),
        "KNN k=5": peer.KNN(None, k=5),
        "KNN k=50": peer.KNN(None, k=50),
        "Mahalanobis": peer.Mahalanobis(None),
        "RMD": peer.RMD(None),
        "ViM": peer.ViM(None, min(256, min(train.shape) // 2), head.weight, head.bias),
        "fDBD": peer.fDBD(nn.Identity(), head),
        "NNGuide": peer.NNGuide(nn.Identity(), head),
        "NCI": peer.NCI(nn.Identity(), head),
    }
    scores = {name: kind(None).predict_logits(head(queries)) for name, kind in on_logits.items()}
    for name, detector in on_features.items():
        detector.fit_features(train, labels)
        scores[name] = detector.predict_features(queries)
    return scores, head(queries)


def split_rows(
    features: Features, photos: PhotoSet, far: list[Path], split: int, per_class: int | None
) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    """Return training rows and labels, test rows (known, unseen, far), and the known's labels."""
    seen = photos.seen_classes(split)
    train, labels = features.labelled([photos.train[name][:per_class] for name in seen])
    inside, truth = features.labelled([photos.test[name] for name in seen])
    left_out = [name for name in photos.train if name not in seen]
    unseen = features.labelled([photos.train[name] + photos.test[name] for name in left_out])[0]
    return train, labels, [inside, unseen, features.labelled([far])[0]], truth


def run_split(
    ours: Features,
    exact: Features,
    photos: PhotoSet,
    far: list[Path],
    split: int,
    per_class: int | None,
) -> dict[str, tuple[float, ...]]:
    """Return, for each detector: unseen accepted, far accepted, unseen AUROC and accuracy."""
    train, labels, tests, truth = split_rows(ours, photos, far, split, per_class)
    head = fit_head(ScoringHead(OURS, ours.widths), train, labels)
    our_logits, our_scores, _ = head(torch.cat(tests))

    train, labels, tests, truth = split_rows(exact, photos, far, split, per_class)
    final = slice(-exact.widths[-1], None)
    theirs, their_logits = peer_scores(train[:, final], labels, torch.cat(tests)[:, final])

    def figures(scores: Tensor, logits: Tensor) -> tuple[float, ...]:
        own, near, distant = scores.double().split([len(part) for part in tests])
        accepted = (float((part < paper_threshold(own)).float().mean()) for part in (near, distant))
        accuracy = float((logits[: len(truth)].argmax(1) == truth).float().mean())
        return *accepted, auroc(own, near), accuracy

    results = {name: figures(scores, their_logits) for name, scores in theirs.items()}
    return results | {OURS: figures(our_scores, our_logits)}


def print_row(title: str, runs: list[dict[str, tuple[float, ...]]]) -> None:
    by_detector = defaultdict(list)
    for run in runs:
        for name, figures in run.items():
            by_detector[name].append(figures)
    means = {name: 100 * np.mean(figures, axis=0) for name, figures in by_detector.items()}
    ours = means.pop(OURS)
    best = min(means, key=lambda name: means[name][0])
    pairs = [f"{one:.1f} / {other:.1f}" for one, other in zip(ours, means[best], strict=True)]
    ratio = ours[0] / means[best][0]
    cells = (title, best, pairs[0], f"{ratio:.2f}", *pairs[1:], f"{means[SERVED_PEER][2]:.1f}")
    print(f"| {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("clothing", "cifar100", "flowers"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--far", type=Path, nargs="+", required=True)
    parser.add_argument("--presets", nargs="+", default=["fast", "balanced", "best"])
    parser.add_argument("--per-class", type=int, help="Training photos a class; else all drawn.")
    given = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    print("Means over three splits, in percent, as auto / best peer")
    print(
        "| Preset | Set | Shortcuts | Best peer | Unseen accepted | Ratio | Far accepted | AUROC "
        f"| Accuracy | AUROC of {SERVED_PEER} |"
    )
    sets, far = photo_sets(given.clothing, given.cifar100, given.flowers), far_photos(given.far)
    for preset, photos in product(given.presets, sets):
        ours, exact = (Features(preset, photos, ours=each) for each in (True, False))
        runs = [run_split(ours, exact, photos, far, split, given.per_class) for split in SPLITS]
        print_row(f"{preset} | {photos.name} | {', '.join(ours.shortcuts) or 'none'}", runs)


if __name__ == "__main__":
    main()
