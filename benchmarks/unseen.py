"""Classes left out of training: each preset's `auto`, and pytorch-ood on the same features.

    python -m benchmarks.unseen --clothing DIR --cifar100 DIR --flowers DIR --eth80 DIR \\
        --far DIR DIR --save results

Each folder is class/image, but for ETH-80's class/object/view and the far ones. The best peer is
chosen afterwards, for each row, on the test photos themselves, which favours it.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import torch
from pytorch_ood import detector as peer
from sklearn.linear_model import LogisticRegressionCV
from torch import Tensor, nn

from benchmarks.unseen_sets import Features, PhotoSet, far_photos, photo_sets
from oodguard_training.detectors.base import FitInputs
from oodguard_training.fitting.config import PRESETS
from oodguard_training.fitting.learning import fit_head
from oodguard_training.guards.scoring_head import ScoringHead
from oodguard_training.metrics import auroc, paper_threshold

OURS, SERVED_PEER = "auto", "KNN k=1"

Figures = dict[str, list[float]]
"""For each detector, in percent: unseen accepted, far accepted, unseen AUROC and accuracy."""


def in_span(train: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Fewer coordinates with the same norms and products with `train`, to speed the peers up."""
    if len(train) >= train.shape[1]:
        return train, queries
    basis = torch.linalg.qr(train.T).Q
    inside = queries @ basis
    rest = (queries - inside @ basis.T).norm(dim=1, keepdim=True)
    return nn.functional.pad(train @ basis, (0, 1)), torch.cat([inside, rest], dim=1)


def peer_scores(train: Tensor, labels: Tensor, queries: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Return each peer's scores, and the logits of a cross-validated logistic head."""
    train, queries = in_span(train, queries)
    regression = LogisticRegressionCV(alphas=[100, 10, 1, 0.1], cv=3, max_iter=300).fit(
        train, labels
    )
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


def run_split(
    features: Features, photos: PhotoSet, far: list[Path], split: int, per_class: int | None
) -> Figures:
    seen = photos.seen_classes(split)
    fitted = [photos.train[name][:per_class] for name in seen]
    train, labels = features.labelled(fitted)
    inside, truth = features.labelled([photos.test[name] for name in seen])
    left_out = [photos.train[name] + photos.test[name] for name in photos.train if name not in seen]
    tests = [inside, features.labelled(left_out)[0], features.labelled([far])[0]]

    groups = [str(path.parent if photos.has_objects else path) for own in fitted for path in own]
    inputs = FitInputs(torch.from_numpy(np.unique(groups, return_inverse=True)[1]))
    head = fit_head(ScoringHead(OURS, features.widths), train, labels, inputs)
    our_logits, our_scores, _ = head(torch.cat(tests))
    final = slice(-features.widths[-1], None)
    theirs, their_logits = peer_scores(train[:, final], labels, torch.cat(tests)[:, final])

    def figures(scores: Tensor, logits: Tensor) -> list[float]:
        own, near, distant = scores.double().split([len(part) for part in tests])
        accepted = (float((part < paper_threshold(own)).float().mean()) for part in (near, distant))
        accuracy = float((logits[: len(truth)].argmax(1) == truth).float().mean())
        return [100 * share for share in (*accepted, auroc(own, near), accuracy)]

    results = {name: figures(scores, their_logits) for name, scores in theirs.items()}
    return results | {OURS: figures(our_scores, our_logits)}


def mean_of(runs: list[Figures]) -> Figures:
    return {name: np.mean([run[name] for run in runs], axis=0).tolist() for name in runs[0]}


def best_peer(means: Figures) -> str:
    return min(sorted(means.keys() - {OURS}), key=lambda name: means[name][0])


def print_row(title: str, runs: list[Figures]) -> None:
    means = mean_of(runs)
    best = best_peer(means)
    pairs = [f"{a:.1f} / {b:.1f}" for a, b in zip(means[OURS], means[best], strict=True)]
    print(f"| {' | '.join([title, best, *pairs])} | {means[SERVED_PEER][0]:.1f} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("clothing", "cifar100", "flowers", "eth80"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--far", type=Path, nargs="+", required=True)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--splits", type=int, default=8)
    parser.add_argument("--per-class", type=int, help="Training photos a class; else all drawn.")
    parser.add_argument("--small", action="store_true", help="1,670 photos in place of 3,730.")
    parser.add_argument("--save", type=Path, help="A folder for each preset's figures, by split.")
    given = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    print(f"Means over {given.splits} splits, in percent, as auto / best peer")
    print(
        "| Preset | Set | Best peer | Unseen accepted | Far accepted | AUROC "
        f"| Accuracy | Unseen accepted by {SERVED_PEER} |"
    )
    sets = photo_sets(given.clothing, given.cifar100, given.flowers, given.eth80, small=given.small)
    far = far_photos(given.far)
    for preset in given.presets:
        # One graph serves every set, so its int8 scales suit the first alone.
        features, splits = Features(preset, sets[0]), range(given.splits)
        print(f"{preset} takes these shortcuts: {', '.join(features.shortcuts) or 'none'}")
        all_runs: list[Figures] = []
        for photos in sets:
            runs = [run_split(features, photos, far, split, given.per_class) for split in splits]
            print_row(f"{preset} | {photos.name}", runs)
            all_runs += runs
        print_row(f"{preset} | all", all_runs)
        if given.save:
            given.save.mkdir(parents=True, exist_ok=True)
            (given.save / f"{preset}.json").write_text(json.dumps(all_runs))


if __name__ == "__main__":
    main()
