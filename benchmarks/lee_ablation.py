"""Which difference from Lee et al.'s setting moves the detection of DeepFool and CW, and how far.

    python -m benchmarks.lee_ablation --checkpoint FILE --cifar10 DIR --cache DIR

The checkpoint is that of `benchmarks.papers`. What is slow is kept in the cache, so a run can be
resumed or extended. Empty the cache when the checkpoint or an attack changes.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.lee_measurements import MOST_REFERENCE_PHOTOS, Measurements
from oodguard_training.detectors.layer_ensemble import LayerEnsemble
from oodguard_training.detectors.lid import NEIGHBOUR_GRID, NEIGHBOURS, LocalIntrinsicDimensionality
from oodguard_training.detectors.mahalanobis_preprocessed import STEPS
from oodguard_training.evaluate.adversarial import REFERENCE_PHOTOS, tuned_scores

SPLITS = 10
LEE_BATCH = 100


@dataclass(frozen=True)
class Figure:
    """An AUROC as each triple's share in it, from which DeLong's method gives the interval."""

    placements: np.ndarray
    """[2, triples]: how its attacked image ranks among the others, and they among the attacked."""

    def __str__(self) -> str:
        error = self.placements.sum(0).std(ddof=1) / np.sqrt(self.placements.shape[1])
        return f"{100 * self.placements.mean():.1f} ± {196 * error:.1f}"

    def __sub__(self, other: Figure) -> Figure:
        return Figure(self.placements - other.placements)


def held_out(scores: Tensor, tuning: int | None = None) -> Figure:
    """Tune on half of scores [3, triples, candidates, layers], or on `tuning` triples of that half.

    The other half is tested. Each of SPLITS random splits is used both ways round.
    """
    placements = np.zeros((2, scores.shape[1]))
    for seed in range(SPLITS):
        order = torch.randperm(scores.shape[1], generator=torch.Generator().manual_seed(seed))
        for tuned, tested in ((order[::2], order[1::2]), (order[1::2], order[::2])):
            joined = tuned_scores(scores[:, tuned[:tuning]], scores[:, tested])
            wins = ((joined[2, :, None, None] - joined[:2]).sign() + 1) / 2
            placements[:, tested] += np.stack([wins.mean((1, 2)), wins.mean((0, 1))]) / SPLITS
    return Figure(placements)


def lid_within_batches(layer: Tensor) -> Tensor:
    """[3, triples, k] from [3, triples, width], against the clean images of the same batch.

    The nearest is dropped, as in the paper. It is meant to be the image's own clean twin.
    """
    found = []
    for batch in layer.double().tensor_split(max(1, round(layer.shape[1] / LEE_BATCH)), dim=1):
        distances = torch.cdist(batch, batch[:1]).sort().values[..., 1:]
        nearest = (distances[..., :k] for k in NEIGHBOUR_GRID)
        found.append(torch.stack([-1 / (r / r[..., -1:]).log().mean(2) for r in nearest], dim=2))
    return torch.cat(found, dim=1).float()


class Triples:
    """The clean, noisy and attacked images of the photos of which only the last is misjudged."""

    def __init__(self, measured: Measurements, attack: str, noise: str, photos: int) -> None:
        self.measured, self.photos = measured, photos
        self.sets = ("clean", f"{noise}/{attack}", attack)
        by_set = [measured.features(name, photos) for name in self.sets]
        *layers, logits = (torch.stack(parts) for parts in zip(*by_set, strict=True))
        clean, noisy, resisted = logits.argmax(2) == measured.labels[:photos]
        self.kept = clean & noisy & ~resisted
        self.layers, self.logits = [each[:, self.kept] for each in layers], logits[:, self.kept]

    def scores(self, detector: LayerEnsemble) -> Tensor:
        layers = [layer.flatten(0, 1) for layer in self.layers]
        return detector.candidate_scores(layers).unflatten(0, (3, -1))

    def stepped(self) -> Tensor:
        scores = [self.measured.stepped(name, self.photos) for name in self.sets]
        return torch.stack(scores)[:, self.kept]

    def median_change(self) -> float:
        """Root mean square, in levels of 255."""
        first = slice(0, self.photos)
        change = (
            self.measured.images(self.sets[2], first)[: self.photos] - self.measured.clean[first]
        )
        return 255 * float(change[self.kept].square().mean((1, 2, 3)).sqrt().median())


def column(measured: Measurements, attack: str, photos: int, stepped: int) -> Iterator[tuple]:
    ours, theirs = (Triples(measured, attack, noise, photos) for noise in ("noise", "lee-noise"))
    yield "Triples", int(ours.kept.sum())
    yield "Median change, RMS in 1/255", f"{ours.median_change():.1f}"
    yield "Median confidence, %", f"{100 * ours.logits[2].softmax(1).amax(1).median():.2f}"

    scores = ours.scores(measured.mahalanobis)
    yield "Mahalanobis", (base := held_out(scores))
    yield "... regression on 20 triples, change", held_out(scores, 20) - base
    yield "... regression on 40 triples, change", held_out(scores, 40) - base
    yield "Mahalanobis, Lee's noise", (base := held_out(theirs.scores(measured.mahalanobis)))
    for count in (REFERENCE_PHOTOS, MOST_REFERENCE_PHOTOS):
        unshrunk = held_out(theirs.scores(measured.unshrunk(count)))
        yield f"... no shrinkage and {count} reference photos, change", unshrunk - base
    yield "Mahalanobis, Lee's noise and the last of these", unshrunk

    scores = Triples(measured, attack, "lee-noise", min(photos, stepped)).stepped()
    yield "Triples given a gradient step", scores.shape[1]
    yield "Mahalanobis on those, Lee's noise", (base := held_out(scores[:, :, :1]))
    for index, step in enumerate(STEPS[1:], start=1):
        yield f"... step of {step}, change", held_out(scores[:, :, [index]]) - base
    yield "... tuned step, change", held_out(scores) - base

    lid = LocalIntrinsicDimensionality(len(measured.reference))
    lid.fit_layers(measured.reference, measured.train_labels[:REFERENCE_PHOTOS])
    scores = ours.scores(lid)
    fixed = held_out(scores[:, :, [NEIGHBOUR_GRID.index(NEIGHBOURS)]])
    yield f"LID, k = {NEIGHBOURS}", fixed
    yield "... tuned k, change", (tuned := held_out(scores)) - fixed
    yield "LID, tuned k", tuned
    yield "LID, tuned k and Lee's noise", (base := held_out(theirs.scores(lid)))
    in_batch = held_out(torch.stack([*map(lid_within_batches, theirs.layers)], dim=3))
    yield "... within the batch, change", in_batch - base


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--cifar10", type=Path, required=True, help="With train/ and test/.")
    parser.add_argument("--cache", type=Path, required=True)
    for name, default in [("boundary", 100), ("overshot", 400), ("stepped", 100)]:
        parser.add_argument(f"--{name}", type=int, default=default, help="How many photos.")
    given = parser.parse_args()
    measured = Measurements(given.checkpoint, given.cifar10, given.cache)
    photos = {"DeepFool": given.boundary, "CW": given.boundary}
    photos |= {f"{attack}, overshot": given.overshot for attack in photos}
    columns = [dict(column(measured, *each, given.stepped)) for each in photos.items()]
    print(f"| AUROC, % | {' | '.join(photos)} |\n{'|---' * (1 + len(photos))}|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(str(each[row]) for each in columns)} |")


if __name__ == "__main__":
    main()
