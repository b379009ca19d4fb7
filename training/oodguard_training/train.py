"""`oodguard train`: photos and outliers in, a calibrated bundle out."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from oodguard.bundle.writing import check_destination
from oodguard.errors import UsageError
from oodguard.images import InputSpec
from oodguard_training.architectures.guards import JoinedGuard, TrainedGuard
from oodguard_training.caching import default_cache
from oodguard_training.data import Dataset, read_dataset
from oodguard_training.loading import pixel_batches
from oodguard_training.objectives import OBJECTIVES
from oodguard_training.objectives.sentinel import Sentinel
from oodguard_training.objectives.standard import Standard
from oodguard_training.progress import say
from oodguard_training.publish import Published, publish
from oodguard_training.trainer.cache import cache_key, cached_pixels
from oodguard_training.trainer.feed import Feed, TrainingSet, sample
from oodguard_training.trainer.loop import SCORING_BATCH, Learner, run_training
from oodguard_training.trainer.plan import Request, Stage, plan_stages
from oodguard_training.trainer.recipe import Attack, Mining
from oodguard_training.trainer.sources import locate, read_pool
from oodguard_training.trainer.team import Team, join_team

BALANCING_PHOTOS = 4000


@dataclass(frozen=True)
class Material:
    """Everything that is read from disk. `identity` changes whenever what is trained on does."""

    dataset: Dataset
    spec: InputSpec
    training: TrainingSet
    identity: str


def train(request: Request) -> Published | None:
    """Train and publish. Under `torchrun`, only the first process publishes; the rest get None."""
    check_destination(request.output, overwrite=request.overwrite)
    material = read_material(request)
    stages = plan(request, material)
    with join_team(request.device) as team:
        guards = [train_stage(stage, request, material, team) for stage in stages]
    if not team.leads:
        return None
    published = publish_guards(guards, stages, request, material)
    if request.checkpoints is None:
        _remove_checkpoints(stages, request, material)
    return published


def read_material(request: Request) -> Material:
    """Split the photos, and decode both them and the outliers into the cache."""
    cache = request.cache or default_cache()
    spec = InputSpec(height=request.input_size, width=request.input_size)
    pool = read_pool(request.outliers, request.skip_outliers, request.adopt_outliers, cache)
    root = locate(request.data, cache)
    for source in request.outliers:
        if root.resolve().is_relative_to(source.resolve()):
            raise UsageError(f"The outliers in {source} include the training photos in {root}.")
    dataset = read_dataset(
        root, spec, reject_rate=request.reject_rate, seed=request.seed, adopted=pool.adopted
    )
    pixels = cached_pixels([photo.path for photo in dataset.train], spec, cache, "photos")
    if len(pixels) != len(dataset.train):
        raise UsageError(f"Photos in {root} changed while they were being read; run it again.")
    labels = np.array([photo.label for photo in dataset.train], np.int64)
    outliers = cached_pixels(pool.outliers, spec, cache, "outliers") if pool.outliers else None
    photos = [(photo.digest, photo.label) for photo in dataset.train]
    identity = _digest([photos, cache_key(pool.outliers, spec)])
    return Material(dataset, spec, TrainingSet(pixels, labels, outliers), identity)


def plan(request: Request, material: Material) -> list[Stage]:
    dataset = material.dataset
    return plan_stages(request, classes=len(dataset.classes), photos=len(dataset.train))


def train_stage(stage: Stage, request: Request, material: Material, team: Team) -> TrainedGuard:
    """Train one network, or pick it up from its checkpoint."""
    classes, recipe = len(material.dataset.classes), stage.recipe
    torch.manual_seed(request.seed)
    guard = TrainedGuard(**stage.arguments(classes), pretrained=stage.pretrained)
    feed = Feed(material.training, recipe, team, request.seed)
    checkpoint, plain_checkpoint = _checkpoints(stage, request, material)
    if recipe.plain_epochs:
        plain = replace(
            recipe, epochs=recipe.plain_epochs, outliers=0, mining=Mining(), attack=Attack()
        )
        learner = Learner(guard.network, Standard(classes))
        run_training(learner, replace(feed, recipe=plain), plain_checkpoint, "Plain training")
    objective = Sentinel if stage.role == "sentinel" else OBJECTIVES[stage.method]
    learner = Learner(guard.network, objective(classes))
    run_training(learner, feed, checkpoint, f"Training the {stage.role}")
    return guard.eval()


def publish_guards(
    guards: list[TrainedGuard], stages: list[Stage], request: Request, material: Material
) -> Published:
    """Join the networks if there are two, calibrate the served graph, and write the bundle."""
    dataset, outliers = material.dataset, material.training.outliers
    guard: nn.Module = guards[0] if len(guards) == 1 else _join(guards, request, material)
    paths = [photo.path for photo in dataset.calibration]
    arguments = {stage.role: stage.arguments(len(dataset.classes)) for stage in stages}
    published = publish(
        guard,
        request.output,
        classes=dataset.classes,
        spec=material.spec,
        method=request.method,
        calibration=pixel_batches(paths, material.spec, "Calibrating"),
        fitted=dataset.fitted,
        architecture={"builder": "trained", "arguments": arguments},
        provenance={
            "command": "train",
            "recipe": request.recipe,
            "seed": request.seed,
            "training_photos": len(dataset.train),
            "outliers": 0 if outliers is None else len(outliers),
            "stages": [asdict(stage) for stage in stages],
        },
        reject_rate=request.reject_rate,
        device=request.device,
        half=request.half,
        overwrite=request.overwrite,
    )
    right = published.logits.argmax(axis=1) == [photo.label for photo in dataset.calibration]
    say(f"Wrote {request.output}: {right.mean():.1%} right on {len(paths)} calibration photos")
    return published


@torch.no_grad()
def _join(guards: list[TrainedGuard], request: Request, material: Material) -> JoinedGuard:
    """Balance the two scores on training photos: the calibration photos must set γ alone."""
    joined = JoinedGuard(*guards).eval()
    device = next(joined.parameters()).device
    photos = sample(material.training.pixels, BALANCING_PHOTOS, request.seed)
    scores = [joined.separate(part.to(device) / 255)[1] for part in photos.split(SCORING_BATCH)]
    joined.balance(torch.cat(scores), request.reject_rate)
    return joined


def _checkpoints(stage: Stage, request: Request, material: Material) -> tuple[Path, Path]:
    """Named by all that decides the weights, so that a run only ever resumes its own."""
    output = request.output.resolve()
    folder = request.checkpoints or output.with_name(f"{output.name}.checkpoints")
    stem = f"{stage.role}-{_digest([asdict(stage), request.seed, material.identity])}"
    return folder / f"{stem}.safetensors", folder / f"{stem}-plain.safetensors"


def _remove_checkpoints(stages: list[Stage], request: Request, material: Material) -> None:
    files = [file for stage in stages for file in _checkpoints(stage, request, material)]
    for file in files:
        file.unlink(missing_ok=True)
    with suppress(OSError):  # Another run's checkpoints stay.
        files[0].parent.rmdir()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
