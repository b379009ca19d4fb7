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
from oodguard_training.fitting.add_class import balance, extend
from oodguard_training.fitting.learning import judge_with_head
from oodguard_training.fitting.memory import Memory

FIRST, AT_A_TIME, RATE = 10, 2, 0.05
OLD_FITTED, NEW_FITTED, NEW_PHOTOS = 35, 10, 20


def run(features: Features, photos: PhotoSet, seed: int) -> list[list[float]]:
    names = random.Random(seed).sample(sorted(photos.train), len(photos.train))
    fitted = [photos.train[name][:OLD_FITTED] for name in names[:FIRST]]
    judge, material = judge_with_head("auto", features.widths, *features.labelled(fitted))
    judge.detector.fit(material)
    held = features.labelled([photos.train[name][OLD_FITTED:] for name in names[:FIRST]])
    memory, rows = Memory.of(judge, material.summary, held[0], held[1].tolist()), []
    for count in range(FIRST + AT_A_TIME, len(names) + 1, AT_A_TIME):
        new = [photos.train[name] for name in names[count - AT_A_TIME : count]]
        fitted += [own[:NEW_FITTED] for own in new]
        parts = (
            features.labelled([own[:NEW_FITTED] for own in new]),
            features.labelled([own[NEW_FITTED:NEW_PHOTOS] for own in new]),
        )
        learnt, labels = (torch.cat(pair) for pair in zip(*parts, strict=True))
        memory = extend(judge, memory, learnt, labels, len(parts[0][0]))
        balance(judge, memory, RATE, None)
        threshold = Calibration.at_rate(judge(held[0])[1], RATE).threshold

        test, truth = features.labelled([photos.test[name] for name in names[:count]])
        logits, scores, _ = judge(test)
        refit = judge_with_head("msp", features.widths, *features.labelled(fitted))[0]
        right, rejected, is_new = logits.argmax(1) == truth, scores >= threshold, truth >= FIRST
        refit_right = refit.read(test).logits.argmax(1) == truth
        flags = (
            right,
            refit_right,
            right[~is_new],
            right[is_new],
            rejected[~is_new],
            rejected[is_new],
        )
        rows.append([count, *(100 * float(each.float().mean()) for each in flags)])
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar100", type=Path, required=True)
    parser.add_argument("--preset", default="best")
    given = parser.parse_args()
    photos = cifar_subset(given.cifar100)
    features = Features(given.preset, photos, ours=True)
    print("| Classes | Accuracy | Of a new fit | Old | Added | Old rejected | Added rejected |")
    for count, *figures in np.mean([run(features, photos, seed) for seed in range(3)], axis=0):
        print(f"| {count:.0f} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
