"""`oodguard train`: photos and outliers in, a calibrated bundle out."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from oodguard.bundle import files
from oodguard.bundle.writing import check_destination
from oodguard.calibration.outliers import OUTLIERS
from oodguard.images import InputSpec
from oodguard_training.attacks.adversary import TrainingAttack
from oodguard_training.bundling.draft import SAMPLES, Draft, export_whole
from oodguard_training.bundling.run import finish, held_out
from oodguard_training.bundling.summary import Summary
from oodguard_training.data.audit import audit
from oodguard_training.data.audit.embedding import general_features
from oodguard_training.data.dataset import Dataset, read_dataset
from oodguard_training.data.feature_cache import default_cache
from oodguard_training.data.named_sets import locate
from oodguard_training.data.photos import Photo, labels_of, pixels_of
from oodguard_training.data.pixel_cache import cached_pixels, content_key
from oodguard_training.data.pools import list_pool, read_outliers
from oodguard_training.data.splits import split
from oodguard_training.data.white_level import with_white_level
from oodguard_training.guards.trained import JoinedGuard, TrainedGuard
from oodguard_training.guards.weights import weights_file
from oodguard_training.objectives import OBJECTIVES
from oodguard_training.objectives.sentinel import Sentinel
from oodguard_training.objectives.standard import Standard
from oodguard_training.progress import say
from oodguard_training.train.checkpoint import checkpoint_path, digest_of, remove_checkpoints
from oodguard_training.train.config import TrainConfig
from oodguard_training.train.distributed import ALONE, DistributedContext, distributed_context
from oodguard_training.train.feed import Feed, TrainingSet, sample
from oodguard_training.train.loop import SCORING_BATCH, Learner, run_training
from oodguard_training.train.plan import Stage, plan_network, plan_stages
from oodguard_training.train.recipe import Mining

BALANCING_PHOTOS = 4000


@dataclass(frozen=True)
class TrainingData:
    """Everything that is read from disk. `identity` changes whenever what is trained on does."""

    dataset: Dataset
    spec: InputSpec
    training: TrainingSet
    reference_outliers: list[Photo]
    identity: str


def train(config: TrainConfig) -> Summary | None:
    """Train, and write the bundle. Under `torchrun`, all processes but the first get None."""
    check_destination(config.output, overwrite=config.overwrite)
    with distributed_context(config.device) as context:
        data = read_data(config, context)
        stages = plan(config, data)
        guards = [train_stage(stage, config, data, context) for stage in stages]
    if not context.is_main:
        return None
    summary = write_guards(guards, stages, config, data)
    if config.checkpoints is None:
        remove_checkpoints([path for each in stages for path in _checkpoints(each, config, data)])
    return summary


def read_data(config: TrainConfig, context: DistributedContext = ALONE) -> TrainingData:
    """Audit and split the photos, and decode both them and the outliers into the cache."""
    cache, size = config.cache or default_cache(), plan_network(config).input_size
    root = locate(config.data, cache)
    pool = list_pool(config.outliers, config.skip_outliers, config.adopt_outliers, cache, root)
    spec = with_white_level(InputSpec(height=size, width=size), root, config.white_level)
    dataset = read_dataset(
        root,
        spec,
        calibration=config.calibration,
        adopted=pool.adopted,
        case_sensitive=config.case_sensitive,
    )
    outliers = read_outliers(pool.outliers, spec, dataset)
    embed = partial(general_features, spec=spec, device=config.device, cache=cache)
    # Machines may differ in a last digit, and all must train on the same photos.
    dataset = split(context.from_main(audit(dataset, embed, config)).apply(dataset, config), config)

    pixels, labels = cached_pixels(dataset.train, spec, cache, "photos"), labels_of(dataset.train)
    foreign = cached_pixels(outliers.fitted, spec, cache, "outliers") if outliers.fitted else None
    identity = digest_of(
        [content_key(dataset.train), labels.tolist(), content_key(outliers.fitted)]
    )
    training = TrainingSet(pixels, labels, foreign)
    return TrainingData(dataset, spec, training, outliers.reference, identity)


def plan(config: TrainConfig, data: TrainingData) -> list[Stage]:
    dataset = data.dataset
    return plan_stages(config, classes=len(dataset.classes), photos=len(dataset.train))


def train_stage(
    stage: Stage, config: TrainConfig, data: TrainingData, context: DistributedContext
) -> TrainedGuard:
    """Train one network, or pick it up from its checkpoint."""
    classes, recipe = len(data.dataset.classes), stage.recipe
    torch.manual_seed(config.seed)
    guard = TrainedGuard(**stage.arguments(classes), pretrained=stage.pretrained)
    feed = Feed(data.training, recipe, context, config.seed)
    checkpoint, plain_checkpoint = _checkpoints(stage, config, data)
    if recipe.plain_epochs:
        plain = replace(
            recipe, epochs=recipe.plain_epochs, outliers=0, mining=Mining(), attack=TrainingAttack()
        )
        learner = Learner(guard.network, Standard(classes))
        run_training(learner, replace(feed, recipe=plain), plain_checkpoint, "Plain training")
    objective = Sentinel if stage.role == "sentinel" else OBJECTIVES[stage.method]
    learner = Learner(guard.network, objective(classes))
    run_training(learner, feed, checkpoint, f"Training the {stage.role}")
    return guard.eval()


def write_guards(
    guards: list[TrainedGuard], stages: list[Stage], config: TrainConfig, data: TrainingData
) -> Summary:
    """Join the networks if there are two, calibrate the served graph, and write the bundle."""
    dataset, outliers = data.dataset, data.training.outliers
    guard: nn.Module = guards[0] if len(guards) == 1 else _join(guards, config, data)
    say("Exporting to ONNX and checking the graph against torch")
    samples = pixels_of(dataset.calibration[:SAMPLES], data.spec)
    graphs = export_whole(guard, data.spec, samples, config.device, half=config.half)
    contents, references = dict(graphs.files), {}
    if not config.serving_only:
        contents[files.WEIGHTS] = weights_file(guard.state_dict(), half=config.half)
    if data.reference_outliers:
        references[OUTLIERS] = graphs.score(data.reference_outliers, "Scoring outliers")["score"]
    arguments = {stage.role: stage.arguments(len(dataset.classes)) for stage in stages}
    draft = Draft(
        contents,
        dataset.classes,
        data.spec,
        config.method,
        architecture={"builder": "trained", "arguments": arguments},
        provenance={
            "command": "train",
            "recipe": config.recipe,
            "training_photos": len(dataset.train),
            "outliers": 0 if outliers is None else len(outliers),
            "stages": [stage.record() for stage in stages],
        },
        fitted=dataset.fitted,
        samples=samples,
        outlier_scores=references,
        # A network rejects what it was trained to, and that need not cover blank frames.
        rejects_far_outliers=False,
    )
    held = held_out(dataset.calibration, graphs.score(dataset.calibration, "Calibrating"))
    return finish(draft, dataset, held, graphs.score, config.output, config)


@torch.no_grad()
def _join(guards: list[TrainedGuard], config: TrainConfig, data: TrainingData) -> JoinedGuard:
    """Balance the two scores on training photos: the calibration photos must set γ alone."""
    joined = JoinedGuard(*guards).eval()
    device = next(joined.parameters()).device
    photos = sample(data.training.pixels, BALANCING_PHOTOS, config.seed)
    parts = photos.split(SCORING_BATCH[device.type])
    scores = [joined.separate(part.to(device) / 255)[1] for part in parts]
    joined.balance(torch.cat(scores), config.reject_rate)
    return joined


def _checkpoints(stage: Stage, config: TrainConfig, data: TrainingData) -> tuple[Path, Path]:
    identity = [stage.record(), config.seed, data.identity]
    path = checkpoint_path(config.output, config.checkpoints, stage.role, identity)
    return path, path.with_stem(f"{path.stem}-plain")
