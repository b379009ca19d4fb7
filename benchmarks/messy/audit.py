"""The audit beside cleanlab's Datalab on the same features, and its time on a large set.

    pip install 'cleanlab[datalab]'
    python -m benchmarks.messy.audit --sets DIR... --junk DIR...

Each set is class/image. Both get the features of the shipped MobileNetV3, and Datalab runs its
checks for outliers and wrong labels with their default settings.
"""

import argparse
import os
import random
import time
from pathlib import Path

import numpy as np

from benchmarks.messy.folders import JUNK_SHARE, draw, with_junk, with_wrong_labels
from oodguard import Guard
from oodguard.calibration.groups import find_groups
from oodguard.calibration.neighbours import unit
from oodguard_training.data.audit.junk import find_foreign
from oodguard_training.data.audit.labels import find_disagreements

PHOTOS, SEEDS = 400, (0, 1, 2)


def ours(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    groups = find_groups(points, labels, [None] * len(labels))
    junk, wrong = find_foreign(points, labels, groups, np.zeros(len(labels), bool)), []
    rest = np.flatnonzero(~junk)
    for row, _, is_clear in find_disagreements(points[rest], labels[rest], groups[rest]):
        wrong += [rest[row]] * is_clear
    return junk, np.isin(np.arange(len(labels)), wrong)


def datalab(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    from cleanlab import Datalab

    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    lab.find_issues(features=points, issue_types={"outlier": {}, "label": {}})
    issues = lab.get_issues()
    return issues["is_outlier_issue"].to_numpy(), issues["is_label_issue"].to_numpy()


def compare(guard: Guard, folder: Path, junk_sets: list[Path], seed: int) -> dict[str, list[float]]:
    generator, count = random.Random(seed), round(JUNK_SHARE * PHOTOS)
    clean = draw(folder, PHOTOS, generator)
    mislabelled = with_wrong_labels(clean, generator)
    mixed = generator.sample(
        [p for each in junk_sets for _, p in draw(each, count, generator)], count
    )
    kinds = sorted(path for path in junk_sets[0].iterdir() if path.is_dir())
    one_kind = [path for _, path in draw(generator.choice(kinds), count, generator)]
    figures: dict[str, list[float]] = {"oodguard": [], "Datalab": []}
    for photos in (clean, *(with_junk(mislabelled, junk, generator) for junk in (mixed, one_kind))):
        points = np.stack(
            [f.result().embedding for f in guard.batcher.stream(p for _, p in photos)]
        )
        labels = np.unique([name for name, _ in photos], return_inverse=True)[1]
        for name, audit in (("oodguard", ours), ("Datalab", datalab)):
            junk, wrong = audit(points, labels)
            if photos is clean:
                figures[name] += [np.mean(junk | wrong)]
            else:
                figures[name] += [np.mean(junk[PHOTOS:]), np.mean((junk | wrong)[:count])]
    return figures


def time_at_scale(count: int, classes: int = 100, width: int = 384) -> float:
    generator, labels = np.random.default_rng(0), np.arange(count) % classes
    means = generator.standard_normal((classes, width), "f4")
    points = unit(means[labels] + generator.standard_normal((count, width), "f4"))
    started = time.process_time()
    ours(points, labels)
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=Path, nargs="+", required=True)
    parser.add_argument(
        "--junk", type=Path, nargs="+", required=True, help="The first has classes."
    )
    given = parser.parse_args()
    guard = Guard.load()
    print("| Set | Audit | Clean: set aside | Mixed junk found | Junk of one kind | Wrong labels |")
    for folder in given.sets:
        runs = [compare(guard, folder, given.junk, seed) for seed in SEEDS]
        for name in runs[0]:
            clean, mixed, wrong, one_kind, _ = 100 * np.mean([run[name] for run in runs], axis=0)
            print(
                f"| {folder} | {name} | {clean:.1f} | {mixed:.0f} | {one_kind:.0f} | {wrong:.0f} |"
            )
    for count in (10_000, 30_000, 100_000):
        print(f"{count} photos: {time_at_scale(count):.1f} s of processor time")


if __name__ == "__main__":
    main()
