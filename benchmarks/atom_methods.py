"""Train every method on the same small budget, and measure each in the same way.

A finished row is kept in the work folder, so the benchmark can be stopped and run again.
"""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks.atom_common import (
    TINY_IMAGENET,
    accepted,
    argument_parser,
    ood_folders,
    paper_objective,
    print_table,
    tiny_overlap,
)
from oodguard_training.evaluate import EvalConfig, evaluate
from oodguard_training.objectives import OBJECTIVES
from oodguard_training.train.config import TrainConfig
from oodguard_training.train.distributed import distributed_context
from oodguard_training.train.recipe import Mining, Recipe
from oodguard_training.train.run import TrainingData, plan, read_data, train_stage, write_guards

# Budgets count passes of one image through the network, which no machine's load can change.
FORWARD, ATTACK_STEP, TRAINING_STEP = 1, 2, 3
SCORED_IMAGES = 500
NOISE_IMAGES = 100


@dataclass(frozen=True)
class Run:
    method: str
    adjust: Callable[[Recipe], Recipe] = lambda recipe: recipe
    data: str = "cifar10"
    passes: int = 250_000
    attacked_images: int = 50


def mined(quantile: float, recipe: Recipe) -> Recipe:
    return replace(recipe, mining=Mining(recipe.mining.candidates, quantile))


RUNS = {
    **{method: Run(method) for method in OBJECTIVES},
    "ntom-random": Run("ntom", lambda recipe: replace(recipe, mining=Mining())),
    **{f"ntom-q{q}": Run("ntom", partial(mined, q)) for q in (0, 0.5)},
    "atom-cifar100": Run("atom", data="cifar100"),
    "long-default": Run("atom", passes=1_200_000, attacked_images=200),
    # More passes, to make up for the CPU time of the default's augmentation.
    "long-paper": Run("atom", paper_objective, passes=1_800_000, attacked_images=200),
}


def passes_per_step(method: str, recipe: Recipe) -> float:
    images, attack = recipe.batch_size + recipe.outliers, recipe.attack
    if method == "rotation":
        return 4 * images * TRAINING_STEP
    if method == "rowl":
        return images * (2 * TRAINING_STEP + attack.steps * ATTACK_STEP)
    attacking = attack.share * recipe.outliers * (attack.steps * ATTACK_STEP + 2 * FORWARD)
    candidates = recipe.mining.candidates * recipe.outliers / attack.visits
    return images * TRAINING_STEP + attacking + (recipe.mining.candidates > 1) * candidates


def noise_folders(work: Path) -> dict[str, Path]:
    """The three synthetic sets of the Outlier Exposure paper."""
    rng, shape = np.random.default_rng(0), (NOISE_IMAGES, 32, 32, 3)
    blobs = gaussian_filter(rng.binomial(1, 0.7, shape).astype(float), (0, 1.5, 1.5, 0))
    sets = {
        "Gaussian": rng.normal(0.5, 0.25, shape).clip(0, 1),
        "Rademacher": rng.integers(0, 2, shape),
        "Blob": np.where(blobs < 0.75, 0, blobs),
    }
    for name, images in sets.items():
        (work / name).mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(images):
            Image.fromarray((255 * image).astype(np.uint8)).save(work / name / f"{number}.png")
    return {name: work / name for name in sets}


def config_for(method: str, id_set: str, data: Path, work: Path) -> TrainConfig:
    pool = (data / TINY_IMAGENET,) if OBJECTIVES[method].outliers != "unused" else ()
    overlap = tiny_overlap(work.parent)
    return TrainConfig(method, data / id_set, work, pool, overlap, network="tiny", overwrite=True)


@cache
def loaded_for(id_set: str, data: Path, work: Path) -> TrainingData:
    return read_data(config_for("atom", id_set, data, work))


def measure(name: str, run: Run, data: Path, work: Path) -> dict[str, object]:
    config = config_for(run.method, run.data, data, work / name)
    loaded = loaded_for(run.data, data, work)
    if run.method == "ceda":  # As published: on noise, with no pool.
        loaded = replace(loaded, training=replace(loaded.training, outliers=None))
    (stage,) = plan(config, loaded)
    recipe = run.adjust(stage.recipe)
    steps = round(run.passes / passes_per_step(run.method, recipe))
    epochs = steps * recipe.batch_size / len(loaded.dataset.train)
    stage = replace(stage, recipe=recipe.with_epochs(epochs))
    # A row's CPU time is that of a whole run, so an unfinished row starts again.
    shutil.rmtree(work / f"{name}.checkpoints", ignore_errors=True)
    started = time.process_time()
    with distributed_context("auto") as context:
        guard = train_stage(stage, config, loaded, context)
    seconds = time.process_time() - started
    write_guards([guard], [stage], config, loaded)

    measure_on = partial(evaluate, config.output, data / run.data / "test", skip_unusable=True)
    effort = EvalConfig(limit=SCORED_IMAGES, attack_limit=run.attacked_images)
    result = measure_on(ood_folders(data), ["all"], effort)
    (work / f"{name}-evaluation.json").write_text(result.to_json())
    noise = measure_on(noise_folders(work), effort=effort)
    shares = (noise.figures("natural", kind).accepted_at_5.value for kind in noise.sets_in_mean)
    assert result.id.accuracy is not None
    return {
        "Run": name,
        "Steps": steps,
        "CPU s": round(seconds),
        "Accuracy": 100 * result.id.accuracy.value,
        **accepted(result),
        " / ".join(noise.sets_in_mean): " / ".join(f"{100 * share:.0f}" for share in shares),
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("work", type=Path, help="for bundles and finished rows")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # So that CPU seconds hold no waiting for other threads.
    rows = []
    for name in arguments.only:
        file = arguments.work / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(name, RUNS[name], arguments.data, arguments.work)))
        rows.append(json.loads(file.read_text()))
    print_table(rows)


if __name__ == "__main__":
    main()
