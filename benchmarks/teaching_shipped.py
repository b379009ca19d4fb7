"""Teaching a bundle the kinds of clothes that its data lacks, and what lessons cost.

    python -m benchmarks.teaching_shipped clothing clothing-dataset clothing-dataset-small/test

Times are processor time. Run it on one core.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np

from oodguard import Guard
from oodguard.errors import KnownClassError
from oodguard.folders import find_images
from oodguard.images import decode
from oodguard.runtime.batcher import Scored
from oodguard.teaching.sources import read_examples, teacher_for
from oodguard.teaching.teacher import MOST_EXAMPLES

KINDS, EXAMPLES, TIMED_EXAMPLES = ("Blazer", "Body", "Hoodie", "Polo", "Undershirt"), 5, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path, help="With images.csv and images/.")
    parser.add_argument("familiar", type=Path)
    given = parser.parse_args()
    guard = Guard.load(given.bundle, "cpu")
    with (given.data / "images.csv").open() as file:
        rows = list(csv.DictReader(file))
    paths = {
        kind: [
            given.data / "images" / f"{row['image']}.jpg" for row in rows if row["label"] == kind
        ]
        for kind in KINDS
    }

    def scored(photos: list[Path]) -> list[Scored]:
        return [future.result() for future in guard.batcher.stream(photos)]

    def taught(photos: list[Path], *, force: bool):
        examples = read_examples(guard, [(path.name, path) for path in photos])[0]
        return teacher_for(guard, guard.calibration).teach(examples, force=force)

    familiar = scored(find_images(given.familiar))
    print("| Kind | Other photos | Examples taken | Accepted | Test photos rejected |")
    for kind, own in paths.items():
        try:
            outcome = taught(own[:EXAMPLES], force=False)
            taken = str(len(outcome.taught))
        except KnownClassError:
            outcome, taken = taught(own[:EXAMPLES], force=True), f"{EXAMPLES}, with --force"
        (was, now), (rate, new_rate) = (
            [
                np.mean([guard.verdict(each, calibration).rejected for each in photos])
                for calibration in (guard.calibration, outcome.calibration)
            ]
            for photos in (scored(own[EXAMPLES:]), familiar)
        )
        figures = f"{1 - was:.0%} → {1 - now:.0%} | {rate:.1%} → {new_rate:.1%}"
        print(f"| {kind} | {len(own) - EXAMPLES} | {taken} | {figures} |")

    pool, started = [path for own in paths.values() for path in own], time.process_time()
    taught(pool[:TIMED_EXAMPLES], force=True)
    print(f"Teaching {TIMED_EXAMPLES} examples: {time.process_time() - started:.2f} s")

    full, times = taught(pool[:MOST_EXAMPLES], force=True).calibration, []
    for path in pool[-150:]:  # In turn, so that the graph evicts the lessons from the cache.
        started = time.process_time()
        pixels = decode(path, guard.manifest.input)
        outputs = {name: each[0] for name, each in guard.engine.outputs(pixels[None]).items()}
        one = Scored(pixels, outputs["logits"], float(outputs["score"]), outputs["embedding"])
        guard.verdict(one)
        between = time.process_time()
        full.taught.judge(one.embedding, one.score, full.threshold)
        times.append((between - started, time.process_time() - between))
    image, lessons = 1000 * np.median(times, axis=0)
    print(f"An image: {image:.2f} ms, and {lessons:.3f} ms more with {MOST_EXAMPLES} examples")


if __name__ == "__main__":
    main()
