"""A few steps of each command that uses torch on the device. Their results mean nothing."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

SYNTHETIC_OUTLIERS, SIDE = 200, 64
LINES_SHOWN, LINES_ON_FAILURE, WIDEST_LINE = 6, 25, 160


def train(given: argparse.Namespace) -> None:
    with _scratch(given) as (folder, outliers):
        recipe = ("--network=small", "--epochs=2", "--batch-size=32", "--force")
        places = ("--outliers", outliers, "--cache", folder / "cache", "-o", folder / "trained")
        _run(given, "train", "atom", given.photos, *recipe, *places)


def harden(given: argparse.Namespace) -> None:
    with _scratch(given) as (folder, outliers):
        places = ("--outliers", outliers, "-o", folder / "hardened")
        _run(given, "harden", given.bundle, given.photos, *places, "--steps=20", "--force")


def evaluate(given: argparse.Namespace) -> None:
    with _scratch(given) as (folder, outliers):
        sets = ("--id", given.photos, "--ood", outliers, "--skip-unusable")
        effort = ("--limit=32", "--attack-limit=4", "--radii=8", "--steps=3", "--queries=5")
        families = ("--family", "natural", "strong", "--report", folder / "report.html")
        _run(given, "evaluate", given.bundle, *sets, *effort, *families)


@contextmanager
def _scratch(given: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """A folder that is removed afterwards, and a folder of outliers."""
    with tempfile.TemporaryDirectory() as name:
        folder, generator = Path(name), np.random.default_rng(0)
        (clouds := folder / "clouds").mkdir()
        for number in range(0 if given.outliers else SYNTHETIC_OUTLIERS):
            cells = generator.integers(0, 256, (*generator.integers(2, 16, 2), 3), np.uint8)
            Image.fromarray(cells).resize((SIDE, SIDE)).save(clouds / f"{number}.png")
        yield folder, given.outliers or clouds


def _run(given: argparse.Namespace, *arguments: object) -> None:
    command = [sys.executable, "-m", "oodguard", *map(str, arguments), f"--device={given.device}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        shown = (done.stdout + done.stderr).splitlines()[-LINES_ON_FAILURE:]
    else:
        shown = list(filter(str.strip, done.stdout.splitlines()))[:LINES_SHOWN]
    print(*(f"  {line[:WIDEST_LINE].rstrip()}" for line in shown), sep="\n")
    raise SystemExit(done.returncode)
