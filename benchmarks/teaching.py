"""Teaching with a few examples of each class that was left out, beside a logistic K+1 head.

    python -m benchmarks.teaching --clothing DIR --cifar100 DIR --flowers DIR --far DIR DIR

The known classes' test photos are halved: one half sets γ through the serving code, and the other
shows the reject rate. Examples that teaching refuses are not replaced.
"""

import argparse
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from benchmarks.unseen_sets import Features, PhotoSet, draw, far_photos
from oodguard.calibration import Calibration
from oodguard.calibration.embeddings import NO_FOLD, Bank
from oodguard.calibration.held_out import HeldOut
from oodguard.calibration.outliers import ReferenceOutliers
from oodguard.calibration.packed import Packed
from oodguard.calibration.taught import Taught
from oodguard.errors import KnownClassError
from oodguard.teaching.teacher import Example, Teacher
from oodguard_training.fitting.learning import fit_head
from oodguard_training.guards.scoring_head import ScoringHead

RATE, DRAWS, LOGISTIC_C = 0.05, 3, 100
SPLITS = range(5, 10)  # The constants of the taught score were chosen on others.
METHODS = ("untaught", "taught", "K+1 head", "K+1 head with a share")
FIGURES = ("Taught kinds accepted", "Other kinds accepted", "Far accepted", "Familiar rejected")


@dataclass(frozen=True)
class Scored:
    points: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Scored:
        return Scored(self.points[rows], self.scores[rows], self.labels[rows])

    def examples(self) -> list[Example]:
        rows = enumerate(zip(self.points, self.scores, strict=True))
        return [Example(str(at), str(at), point, score, "") for at, (point, score) in rows]


def rejecters(teacher: Teacher, held: Scored, examples: Scored) -> dict:
    """For each method, a function from photos to whether each is rejected."""
    untaught = taught = teacher.calibration
    with suppress(KnownClassError):
        taught = teacher.teach(examples.examples()).calibration
    bank, extra = teacher.bank, teacher.bank.labels.max() + 1
    head = LogisticRegression(
        alpha=1 / LOGISTIC_C, class_weight="balanced", tol=1e-3, max_iter=300
    ).fit(
        np.concatenate([bank.points, examples.points]),
        np.append(bank.labels, np.full(len(examples.points), extra)),
    )

    def pairs(photos: Scored) -> np.ndarray:
        return np.array([photos.scores, head.predict_log_proba(photos.points)[:, -1]])

    alone = Calibration.at_rate(pairs(held)[1], RATE)
    by_score = pairs(held[held.scores.argsort()])
    shared = untaught.with_taught(Taught((), Packed.of(b""), by_score, by_score[:, :0], {}))

    def served(x: Scored) -> np.ndarray:
        return taught.taught.applied(x.points, x.scores) if taught.taught else x.scores

    functions = (
        lambda x: x.scores >= untaught.threshold,
        lambda x: served(x) >= taught.threshold,
        lambda x: pairs(x)[1] >= alone.threshold,
        lambda x: shared.taught.combined(pairs(x)) >= shared.threshold,
    )
    return dict(zip(METHODS, functions, strict=True))


def refused_share(teacher: Teacher, photos: Scored) -> float:
    try:
        return len(teacher.teach(photos.examples()).refused) / len(photos.scores)
    except KnownClassError:
        return 1.0


def run_split(
    features: Features, photos: PhotoSet, far: list[Path], split: int, shots: int, found: dict
) -> None:
    seen = photos.seen_classes(split)
    rows, labels = features.labelled([photos.train[name] for name in seen])
    head = fit_head(ScoringHead("auto", features.widths), rows, labels)

    def scored(paths: list[list[Path]]) -> Scored:
        own, own_labels = features.labelled(paths)
        _, scores, points = head(own)
        return Scored(points.numpy(), scores.double().numpy(), own_labels.numpy())

    bank = Bank(head(rows)[2].numpy(), labels.numpy(), np.full(len(rows), NO_FOLD))
    known, distant = scored([photos.test[name] for name in seen]), scored([far])
    unseen = scored([photos.train[n] + photos.test[n] for n in photos.train if n not in seen])
    kinds, generator = unseen.labels.max() + 1, np.random.default_rng(split)
    for turn in range(DRAWS):
        held, tested = map(known.__getitem__, np.split(generator.permutation(len(known.scores)), 2))
        count = len(held.scores)
        embedded = HeldOut([], None, held.scores, np.full(count, -1), np.arange(count), held.points)
        untaught = Calibration.at_rate(held.scores, RATE)
        teacher = Teacher(
            untaught, bank, embedded.embeddings(RATE, None), ReferenceOutliers({}), {}
        )
        drawn = np.zeros(len(unseen.labels), bool)
        for kind in range(kinds):
            drawn[generator.choice(np.flatnonzero(unseen.labels == kind), shots, False)] = True

        for name, rejects in rejecters(teacher, held, unseen[drawn]).items():
            found[FIGURES[0], name].append(1 - rejects(unseen[~drawn]).mean())
            found[FIGURES[2], name].append(1 - rejects(distant).mean())
            found[FIGURES[3], name].append(rejects(tested).mean())
        other = unseen.labels % min(kinds, DRAWS) == turn % min(kinds, DRAWS)
        for name, rejects in rejecters(teacher, held, unseen[drawn & ~other]).items():
            found[FIGURES[1], name].append(1 - rejects(unseen[other]).mean())
        found["Refused", "unseen"].append(refused_share(teacher, unseen[drawn]))
        one_class = np.flatnonzero(tested.labels == tested.labels[0])[:shots]
        found["Refused", "known"].append(refused_share(teacher, tested[one_class]))


def print_row(title: str, found: dict) -> None:
    mean = {key: 100 * np.mean(values) for key, values in found.items()}
    cells = [" / ".join(f"{mean[figure, name]:.1f}" for name in METHODS) for figure in FIGURES]
    ratio = mean[FIGURES[0], "taught"] / mean[FIGURES[0], "untaught"]
    refused = f"{mean['Refused', 'unseen']:.0f} / {mean['Refused', 'known']:.0f}"
    print(f"| {' | '.join([title, cells[0], f'{ratio:.2f}', *cells[1:], refused])} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("clothing", "cifar100", "flowers"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--far", type=Path, nargs="+", required=True)
    parser.add_argument("--presets", nargs="+", default=["fast", "best"])
    parser.add_argument("--examples", type=int, default=5, help="Of each left-out class.")
    given = parser.parse_args()
    sets = [
        draw("clothing", given.clothing, classes=10, train=58, test=52),
        draw("CIFAR-100", given.cifar100, classes=20, train=45, test=30),
        draw("flowers", given.flowers, classes=5, train=70, test=100),
    ]
    print(f"In percent, as {' / '.join(METHODS)}; refused examples as unseen / known")
    print(f"| Preset | Set | {FIGURES[0]} | Ratio | {' | '.join(FIGURES[1:])} | Refused |")
    far, totals = far_photos(given.far), defaultdict(lambda: defaultdict(list))
    for preset, photos in product(given.presets, sets):
        features, found = Features(preset, photos, ours=True), defaultdict(list)
        for split in SPLITS:
            run_split(features, photos, far, split, given.examples, found)
        print_row(f"{preset} | {photos.name}", found)
        for key, values in found.items():
            totals[preset][key] += values
    for preset, found in totals.items():
        print_row(f"{preset} | mean", found)


if __name__ == "__main__":
    main()
