"""Accuracy and reject rates as classes are added, beside a fit on all the photos at once.

    python -m benchmarks.add_class --cifar100 DIR

Ten of twenty CIFAR-100 classes are fitted, and the rest are added two at a time, from 20 photos
each. The figures are means over three orders of the classes.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch

from benchmarks.unseen_sets import Features, PhotoSet, cifar_subset
from oodguard.calibration import Calibration
from oodguard_training.fitting.learning import fit_head
from oodguard_training.fitting.new_classes import fit_new_classes
from oodguard_training.guards.scoring_head import ScoringHead

FIRST, AT_A_TIME, RATE = 10, 2, 0.05
OLD_FITTED, NEW_PHOTOS = 35, 20


def run(features: Features, photos: PhotoSet, seed: int) -> list[list[float]]:
    names = random.Random(seed).sample(sorted(photos.train), len(photos.train))
    fitted = [photos.train[name][:OLD_FITTED] for name in names[:FIRST]]
    head = fit_head(ScoringHead("auto", features.widths), *features.labelled(fitted))
    held = features.labelled([photos.train[name][OLD_FITTED:] for name in names[:FIRST]])[0]
    calibration, additions, rows = Calibration.at_rate(head(held)[1], RATE), [], []

    def guard(points):
        outputs = head(points)
        for addition in additions:
            outputs = addition(*outputs)
        return outputs

    for count in range(FIRST + AT_A_TIME, len(names) + 1, AT_A_TIME):
        new = [photos.train[name][:NEW_PHOTOS] for name in names[count - AT_A_TIME : count]]
        points, labels = features.labelled(new)
        bank, (_, scores, embeddings) = guard(features.labelled(fitted)[0])[2], guard(points)
        arrays = (embeddings.numpy(), labels.numpy(), np.arange(len(labels)))
        additions.append(fit_new_classes(bank, *arrays, scores, calibration).module)
        fitted += new

        test, truth = features.labelled([photos.test[name] for name in names[:count]])
        logits, scores, _ = guard(test)
        refit = fit_head(ScoringHead("msp", features.widths), *features.labelled(fitted))
        right, refit_right = logits.argmax(1) == truth, refit(test)[0].argmax(1) == truth
        rejected, is_new = scores >= calibration.threshold, truth >= FIRST
        flags = (right, refit_right, right[~is_new], right[is_new])
        flags += (rejected[~is_new], rejected[is_new])
        rows.append([count, *(100 * float(each.float().mean()) for each in flags)])
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar100", type=Path, required=True)
    parser.add_argument("--preset", default="best")
    given = parser.parse_args()
    photos = cifar_subset(given.cifar100)
    features = Features(given.preset, photos)
    print("| Classes | Accuracy | Of a new fit | Old | Added | Old rejected | Added rejected |")
    for count, *figures in np.mean([run(features, photos, seed) for seed in range(3)], axis=0):
        print(f"| {count:.0f} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
