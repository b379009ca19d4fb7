"""ATOM's own claims, with one network at 32 px and the paper's objective and attacks.

`long` is the reproduction. The other runs take equal steps, and differ only in the mining. They
write no bundle, and attack the torch network. A finished row is kept in the work folder, and
several runs can share a machine as processes of their own (`--only`). The sizes are meant for a
GPU; `--small` has sizes that a CPU can train.
"""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.atom_common import (
    TINY_IMAGENET,
    argument_parser,
    paper_objective,
    print_table,
    tiny_overlap,
)
from benchmarks.atom_scoring import accepted_by, decoded, in_batches, ood_samples
from oodguard.folders import find_images
from oodguard.images import InputSpec
from oodguard_training.data.pools import list_pool
from oodguard_training.evaluate.config import ROBUSTNESS_FAMILIES, Family
from oodguard_training.guards.trained import TrainedGuard
from oodguard_training.objectives.atom import Atom
from oodguard_training.train.distributed import distributed_context
from oodguard_training.train.feed import Feed, TrainingSet
from oodguard_training.train.loop import Learner, run_training
from oodguard_training.train.recipe import Mining, default_recipe, paper_recipe

SPEC = InputSpec(height=32, width=32)
CLASSES = 10


@dataclass(frozen=True)
class Run:
    network: str
    epochs: float
    mining: Mining
    seed: int = 0
    batch: int = 256
    families: tuple[Family, ...] = (Family.CORRUPTION, Family.LINF, Family.COMPOSITIONAL)


MININGS = {"random": Mining(), **{f"q{q}": Mining(4, q) for q in (0, 0.125, 0.5)}}
RUNS = {
    "long": Run("wrn-16-4", 20, MININGS["q0.125"], families=ROBUSTNESS_FAMILIES),
    **{
        f"{name}-seed{seed}": Run("wrn-16-2", 4, mining, seed)
        for name, mining in MININGS.items()
        for seed in (0, 1)
    },
}
SMALL_RUNS = {
    name: replace(run, network="small", epochs=1.28, batch=64, families=(Family.LINF,))
    for name, run in RUNS.items()
} | {"long": replace(RUNS["long"], network="small", epochs=12.8, batch=64)}


def decoded_sets(data: Path, work: Path) -> dict[str, np.ndarray]:
    """Every set as pixels, decoded on the first call."""
    if not (file := work / "sets.npz").exists():
        paths = {split: find_images(data / "cifar10" / split) for split in ("train", "test")}
        labels = {
            f"{split}_labels": np.unique([path.parent.name for path in own], return_inverse=True)[1]
            for split, own in paths.items()
        }
        paths["pool"] = list_pool([data / TINY_IMAGENET], tiny_overlap(work), None, work).outliers
        np.savez(file, **decoded(paths | ood_samples(data), SPEC), **labels)
    return dict(np.load(file))


def train(run: Run, sets: dict[str, np.ndarray], checkpoint: Path) -> TrainedGuard:
    photos = len(sets["train"])
    recipe = default_recipe(paper_recipe("atom", classes=CLASSES, photos=photos), photos=photos)
    recipe = replace(paper_objective(recipe).with_batch(run.batch), mining=run.mining)
    torch.manual_seed(run.seed)
    guard = TrainedGuard("atom", CLASSES, run.network, SPEC.height)
    data = TrainingSet(sets["train"], sets["train_labels"], sets["pool"])
    with distributed_context("auto") as context:
        feed = Feed(data, recipe.with_epochs(run.epochs), context, run.seed)
        run_training(Learner(guard.network, Atom(CLASSES)), feed, checkpoint, checkpoint.stem)
    return guard.eval().requires_grad_(False)


def measure(
    guard: TrainedGuard, sets: dict[str, np.ndarray], families: Iterable[Family]
) -> dict[str, dict[str, float]]:
    device = next(guard.parameters()).device
    rows = accepted_by(lambda images: guard(images)[1], device, sets, families)
    labels = in_batches(guard.logits, sets["test"], device).argmax(1)
    rows["Mean"]["Accuracy"] = 100 * float(np.mean(labels == sets["test_labels"]))
    return rows


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("work", type=Path, help="for decoded sets, checkpoints and finished rows")
    parser.add_argument("--only", nargs="+", choices=RUNS)
    parser.add_argument("--small", action="store_true", help="`small`: 10,000 steps, or 1,000")
    arguments = parser.parse_args()
    runs, prefix = (SMALL_RUNS, "small-") if arguments.small else (RUNS, "")
    arguments.work.mkdir(parents=True, exist_ok=True)
    sets = decoded_sets(arguments.data, arguments.work)
    for name in arguments.only or runs:
        if not (file := arguments.work / f"{prefix}{name}.json").exists():
            started = time.monotonic()
            guard = train(runs[name], sets, file.with_suffix(".safetensors"))
            print(f"{name} trained for {time.monotonic() - started:.0f} s")
            file.write_text(json.dumps(measure(guard, sets, runs[name].families)))
        print_table([{name: key, **row} for key, row in json.loads(file.read_text()).items()])


if __name__ == "__main__":
    main()
