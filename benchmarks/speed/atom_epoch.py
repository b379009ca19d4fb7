"""A short epoch of ATOM's published recipe, mining included, in our loop and in a plain one.

    python -m benchmarks.speed.atom_epoch DATA [--network densenet-bc-100] [--steps N]

Both get the same network, arrays and threads, each in a process of its own. "Training step" is all
that the other stages leave: the forward and backward pass, the optimiser, and the checkpoint.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.atom_common import TINY_IMAGENET
from benchmarks.speed import ENVIRONMENT, inputs
from benchmarks.speed.atom_plain import ATTACK, DATA, MINING, STAGES, STEP, plain_epoch
from benchmarks.speed.figures import note, ratios, spread, table
from benchmarks.speed.stopwatch import Stopwatch
from oodguard.folders import find_images
from oodguard.images import InputSpec, Pixels, decode
from oodguard.runtime.machine import usable_cores
from oodguard_training.attacks.adversary import Adversary
from oodguard_training.models.trainable import Network
from oodguard_training.objectives.atom import Atom
from oodguard_training.train import loop
from oodguard_training.train.distributed import DistributedContext
from oodguard_training.train.feed import Feed, TrainingSet
from oodguard_training.train.recipe import Recipe, paper_recipe

Epoch = Callable[[nn.Module, TrainingSet, Recipe, Path, Stopwatch], None]

SIZE, CLASSES, CIFAR_PHOTOS, POOL = 32, 10, 50_000, 5000
DEFAULT_STEPS = {"small": 20, "densenet-bc-100": 1}
TARGET = 1.5
RECIPE = paper_recipe("atom", classes=CLASSES, photos=CIFAR_PHOTOS).with_epochs(1)


def our_epoch(
    network: nn.Module, data: TrainingSet, recipe: Recipe, checkpoint: Path, watch: Stopwatch
) -> None:
    draw_outliers = Feed.outliers

    def timed_outliers(*arguments: Any, **options: Any) -> Iterator[Tensor]:
        return watch.drawing(DATA, draw_outliers(*arguments, **options))

    with (
        patch.object(Feed, "outliers", timed_outliers),
        patch.object(Feed, "inliers", watch.stage(DATA)(Feed.inliers)),
        patch.object(loop, "mine", watch.stage(MINING)(vars(loop)["mine"])),
        patch.object(Adversary, "next_batch", watch.stage(ATTACK)(Adversary.next_batch)),
    ):
        feed = Feed(data, recipe, DistributedContext(torch.device("cpu")), seed=0)
        loop.run_training(loop.Learner(network, Atom(CLASSES)), feed, checkpoint, "ATOM")


def decoded(paths: Sequence[Path]) -> Pixels:
    return np.stack([decode(path, InputSpec(height=SIZE, width=SIZE)) for path in paths])


def training_set(data: Path, steps: int) -> TrainingSet:
    paths = inputs.sample(data / inputs.CIFAR, steps * RECIPE.batch_size)
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    pool = chain.from_iterable(map(find_images, sorted((data / TINY_IMAGENET).iterdir())))
    return TrainingSet(decoded(paths), labels, decoded(list(islice(pool, POOL))))


def time_epoch(epoch: Epoch, network_name: str, data: TrainingSet) -> dict[str, float]:
    torch.manual_seed(0)
    network, watch = Network(network_name, Atom(CLASSES).outputs, SIZE), Stopwatch()
    with tempfile.TemporaryDirectory() as scratch, watch.stage(STEP):
        epoch(network, data, RECIPE, Path(scratch, "checkpoint"), watch)
    if untimed := set(STAGES) - watch.seconds.keys():
        raise SystemExit(f"The loop no longer calls what is wrapped for {', '.join(untimed)}.")
    return watch.seconds


def started(variables: dict[str, str], threads: int) -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with patch.dict(os.environ, variables, clear=True):
        process.submit(use_threads, threads).result()
    return process


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


def main() -> None:
    parser = inputs.argument_parser(__doc__, rounds=3)
    parser.add_argument("--network", choices=DEFAULT_STEPS, default="small")
    parser.add_argument("--steps", type=int, help=f"by default {DEFAULT_STEPS}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--loader-workers", type=int, default=0, help="for the plain loop")
    arguments = parser.parse_args()
    steps = arguments.steps or DEFAULT_STEPS[arguments.network]
    data = training_set(arguments.data, steps)
    # The plain loop imports our network, and with it our defaults for torch, unless told otherwise.
    plain = started(ENVIRONMENT | {"THP_MEM_ALLOC_ENABLE": "0"}, arguments.threads)
    epochs: dict[str, tuple[ProcessPoolExecutor, Epoch]] = {
        "Plain PyTorch": (plain, partial(plain_epoch, workers=arguments.loader_workers)),
        "oodguard": (started(dict(os.environ), arguments.threads), our_epoch),
    }

    def run_each(network: str, photos: TrainingSet) -> dict[str, dict[str, float]]:
        return {
            name: process.submit(time_epoch, epoch, network, photos).result()
            for name, (process, epoch) in epochs.items()
        }

    note("Warming up")
    batch = slice(RECIPE.batch_size)
    run_each("small", TrainingSet(data.pixels[batch], data.labels[batch], data.outliers))
    rounds = [run_each(arguments.network, data) for _ in range(arguments.rounds)]

    rows = []
    titled: dict[str, Sequence[str]] = {stage: [stage] for stage in STAGES}
    for title, stages in (titled | {f"**All** (target {TARGET})": STAGES}).items():
        times = {
            f"{name}, ms a step": [
                1000 * sum(turn[name][stage] for stage in stages) / steps for turn in rounds
            ]
            for name in epochs
        }
        cells = {heading: spread(values) for heading, values in times.items()}
        rows.append({"Stage": title, **cells, "Speed-up": spread(ratios(*times.values()))})
    print(f"{arguments.network}, {steps} steps, {arguments.threads} threads.\n")
    print(table(rows))


if __name__ == "__main__":
    main()
