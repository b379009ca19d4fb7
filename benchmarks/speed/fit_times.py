"""The time of `fit` and `add-class` from start to end, and beside it another checkout's.

    python -m benchmarks.speed.fit_times DATA [--against CHECKOUT] [--only fast classes head]

Every run is a fresh process, with the backbone already downloaded and no features cached.
`classes` and `head` are the large cases, which the other checkout is spared.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

from benchmarks.speed import inputs
from benchmarks.speed.figures import note, number, table
from benchmarks.speed.fitting import MODEL_CACHE
from benchmarks.speed.processes import OODGUARD, ROOT, run_timed
from oodguard.folders import find_images
from oodguard_training.fitting.config import PRESETS

PRESET_PARTS = ("fast", "best")
PARTS = (*PRESET_PARTS, "classes", "head")
TINY = Path("tiny/tiny-imagenet-200/train")
PHOTOS, ADDED_PHOTOS, PHOTOS_PER_CLASS = 300, 30, 10

Job = tuple[str, tuple[object, ...]]


def command(*words: object) -> tuple[object, ...]:
    return (*OODGUARD, *words, "--device=cpu")


def usual_jobs(data: Path, scratch: Path, preset: str) -> Iterator[Job]:
    photos = inputs.link_into(scratch / "photos", inputs.sample(data / inputs.CLOTHING, PHOTOS))
    daisies = inputs.sample(data / inputs.FLOWERS / "daisy", ADDED_PHOTOS)
    words = command("fit", photos, f"--preset={preset}", "-o", scratch / "first")
    yield f"`fit --preset {preset}`, {PHOTOS} photos", words
    new = inputs.link_into(scratch / "new", daisies)
    words = command("add-class", scratch / "first", new, "-o", scratch / "added")
    yield f"`add-class` on `{preset}`, {ADDED_PHOTOS} photos", words


def write_many_classes(data: Path, folder: Path, count: int) -> Path:
    """Each class is one of Tiny ImageNet's 200, in one of 24 turns and orders of its colours."""
    sources = [find_images(each) for each in sorted((data / TINY).iterdir())]
    for label, (variant, paths) in zip(range(count), product(range(24), sources), strict=False):
        (folder / str(label)).mkdir(parents=True)
        colours = np.roll([0, 1, 2] if variant < 12 else [2, 1, 0], variant // 4)
        for path in paths[variant * PHOTOS_PER_CLASS :][:PHOTOS_PER_CLASS]:
            with Image.open(path) as photo:
                pixels = np.rot90(np.asarray(photo.convert("RGB")), variant)[..., colours]
            Image.fromarray(pixels).save(folder / str(label) / f"{path.stem}.jpg", quality=90)
    return folder


def many_classes(data: Path, scratch: Path, count: int) -> Iterator[Job]:
    photos = write_many_classes(data, scratch / "photos", count)
    # So few small photos a class let blank frames in, which is beside the point here.
    words = command("fit", photos, "--preset=fast", "--size=64", "--force", "-o", scratch / "out")
    yield f"`fit --preset fast --size 64`, {count:,} classes of {PHOTOS_PER_CLASS} photos", words


def large_head() -> Iterator[Job]:
    words = (sys.executable, "-m", "benchmarks.fit_scale", "--classes=1000", "--images=100000")
    yield "The head and `auto`, 1,000 classes, 100,000 synthetic features", words


def processor_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def main() -> None:
    parser = inputs.argument_parser(__doc__, rounds=1)
    parser.add_argument("--against", type=inputs.absolute, help="another checkout, to time too")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--classes", type=int, default=2000, help="at most 4,800")
    given = parser.parse_args()
    for preset in PRESET_PARTS:
        hf_hub_download(f"timm/{PRESETS[preset].backbone}", "model.safetensors")

    rows = []
    checkouts = filter(None, (given.against, ROOT))
    for _, part, checkout in product(range(given.rounds), given.only, checkouts):
        if part not in PRESET_PARTS and checkout != ROOT:
            continue
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            variables = MODEL_CACHE | {
                "XDG_CACHE_HOME": str(scratch / "cache"),
                "PYTHONPATH": f"{checkout / 'service'}:{checkout / 'training'}",
            }
            large = {
                "classes": many_classes(given.data, scratch, given.classes),
                "head": large_head(),
            }
            for title, words in large.get(part) or usual_jobs(given.data, scratch, part):
                before = processor_seconds()
                run = run_timed(*words, **variables)
                note(f"{title}, in {checkout}: {run.seconds:.1f} s")
                rows.append(
                    {
                        "Command": title,
                        "Checkout": "this" if checkout == ROOT else "the other",
                        "Seconds": number(run.seconds),
                        "Processor seconds": number(processor_seconds() - before),
                        "Peak memory, MB": number(run.peak_mb),
                    }
                )
    print(table(sorted(rows, key=lambda row: row["Command"])))


if __name__ == "__main__":
    main()
