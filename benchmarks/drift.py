"""False alarms on long clean streams, and the delay until real changes are seen.

    python -m benchmarks.drift clean
    python -m benchmarks.drift changes --id DIR --ood DIR [--bundle clothing]

Clean streams are simulated, each with a calibration set of its own. Their scores are continuous,
which ties could only make easier, and their classes unequal.

For changes, `--id` holds in-distribution photos that the bundle has never seen. They stand for the
world: each run draws from them, with replacement, a calibration set of the bundle's size, a calm
stretch, and then the changed stream.
"""

import argparse
import random
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from oodguard import Guard
from oodguard.drift import BLOCK, DEFAULT_BUDGET, Alarm, class_mix_alarm, score_alarm
from oodguard.folders import find_images
from oodguard.images import ImageSource, decode
from tests.support.streams import images_until_alarm

MOST_PHOTOS, CALM, CHANGED, LOOK_EVERY = 400, 2000, 5000, 25
BLUR_PIXELS = 2
CLEAN_CALIBRATION, CLEAN_CLASSES = 700, 10

# One row for each image: its score, and the index of its predicted class.
Judged = NDArray[Any]


def judge(guard: Guard, images: Iterable[ImageSource]) -> Judged:
    results = (future.result() for future in guard.batcher.stream(images))
    return np.array([(each.score, each.predicted) for each in results])


def alarms_for(calibration: Judged, class_count: int) -> list[Alarm]:
    counts = np.bincount(calibration[:, 1].astype(int), minlength=class_count)
    return [score_alarm(np.sort(calibration[:, 0])), class_mix_alarm(counts.tolist())]


def delays(alarms: list[Alarm], stream: Judged, step: int) -> list[int | None]:
    return [images_until_alarm(alarm, stream[:, at], step) for at, alarm in enumerate(alarms)]


def summary(found: list[int | None]) -> str:
    rang = [delay for delay in found if delay]
    if len(rang) <= len(found) / 2:
        return f"{len(rang)}/{len(found)} rang"
    median = statistics.median(delay or np.inf for delay in found)
    return f"{len(rang)}/{len(found)} rang, median {median:.0f}"


def report(name: str, runs: list[list[int | None]]) -> None:
    scores, classes = (summary(list(signal)) for signal in zip(*runs, strict=True))
    print(f"{name:34} scores: {scores:28} class mix: {classes}", flush=True)


def measure_clean(arguments: argparse.Namespace) -> None:
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, CLEAN_CLASSES + 1)

    def clean(count: int) -> Judged:
        classes = rng.choice(CLEAN_CLASSES, count, p=shares / shares.sum())
        return np.column_stack([rng.random(count), classes])

    fresh = (alarms_for(clean(CLEAN_CALIBRATION), CLEAN_CLASSES) for _ in range(arguments.runs))
    found = [delays(alarms, clean(DEFAULT_BUDGET.images), BLOCK) for alarms in fresh]
    report(f"Clean, {DEFAULT_BUDGET.images:,} images each", found)


def measure_changes(arguments: argparse.Namespace) -> None:
    guard, rng = Guard.load(arguments.bundle, "cpu"), np.random.default_rng(0)
    record, class_count = guard.manifest.calibration, len(guard.manifest.classes)
    runs = range(arguments.runs)

    def photos(folder: Path) -> list[Image.Image]:
        paths = find_images(folder)
        chosen = random.Random(0).sample(paths, min(len(paths), MOST_PHOTOS))
        return [Image.fromarray(decode(path, guard.manifest.input)) for path in chosen]

    own = photos(arguments.id)
    world, foreign = judge(guard, own), judge(guard, photos(arguments.ood))

    print(f"{len(own)} photos; {record.n} for calibration; method {guard.manifest.method}")
    blur = ImageFilter.GaussianBlur(BLUR_PIXELS)
    changes = {
        "10% OOD": np.vstack([world] * 9 + [rng.choice(foreign, len(world))]),
        "Sideways": judge(guard, (each.transpose(Image.Transpose.ROTATE_90) for each in own)),
        f"Gaussian blur of {BLUR_PIXELS} px": judge(guard, (each.filter(blur) for each in own)),
    }
    for name, changed in changes.items():
        found = []
        for _ in runs:
            alarms = alarms_for(rng.choice(world, record.n), class_count)
            delays(alarms, rng.choice(world, CALM), BLOCK)
            found.append(delays(alarms, rng.choice(changed, CHANGED), LOOK_EVERY))
        report(name, found)

    if counts := record.class_counts:
        shipped = np.column_stack([guard.calibration.scores, np.repeat(range(class_count), counts)])
        streams = (rng.choice(world, CHANGED) for _ in runs)
        found = [delays(alarms_for(shipped, class_count), each, LOOK_EVERY) for each in streams]
        report("Unchanged, on the bundle's own set", found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parts = parser.add_subparsers(required=True)
    parts.add_parser("clean").set_defaults(measure=measure_clean)
    changes = parts.add_parser("changes")
    changes.add_argument("--id", type=Path, required=True)
    changes.add_argument("--ood", type=Path, required=True)
    changes.add_argument("--bundle", default="clothing")
    changes.set_defaults(measure=measure_changes)
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
