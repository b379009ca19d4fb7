"""The photos that the parts share, and the speed of a network with nothing around it."""

import random
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from benchmarks.speed.figures import number
from oodguard.folders import find_images
from oodguard.images import Pixels

BATCHES, WARM_UPS, SECONDS = (1, 32), 2, 0.5


def some_photos(folder: Path, limit: int) -> list[Path]:
    if not (paths := find_images(folder)):
        raise SystemExit(f"{folder} holds no images.")
    return random.Random(0).sample(paths, min(limit, len(paths)))


def describe_speed(run: Callable[[Pixels], object], pixels: Pixels) -> str:
    """From pixels in the host's memory to scores there, one batch at a time."""
    rates = []
    for batch in (pixels[:size] for size in BATCHES):
        for _ in range(WARM_UPS):
            run(batch)
        started, done = perf_counter(), 0
        while perf_counter() - started < SECONDS:
            run(batch)
            done += len(batch)
        rates.append(f"{number(done / (perf_counter() - started))} at batch {len(batch)}")
    return f"images a second: {', '.join(rates)}"
