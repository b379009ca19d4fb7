"""`oodguard harden`: a bundle, its photos and outliers in; a bundle with a proof out."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from oodguard.bundle import Bundle, files
from oodguard.bundle.writing import check_destination
from oodguard.calibration import Calibration
from oodguard.calibration.held_out import HeldOut
from oodguard.calibration.outliers import (
    BLANK,
    LEFT_OUT,
    MOST_BLANK_ACCEPTED,
    OUTLIERS,
    stop_change,
)
from oodguard.calibration.sharing import sharing_offset
from oodguard.errors import UsageError
from oodguard.guard import Guard
from oodguard.images import Pixels
from oodguard.runtime.engine import Engine
from oodguard.teaching.teacher import example_embeddings
from oodguard_training.bundling.draft import SAMPLES, Draft, Outputs
from oodguard_training.bundling.run import finish, held_out
from oodguard_training.bundling.summary import Summary
from oodguard_training.data.loading import run_graph
from oodguard_training.data.photos import Photo, pixel_batches, pixels_of
from oodguard_training.export.editing import raise_score
from oodguard_training.export.guard import EXACT, FromPixels, check_graph, checking_batch
from oodguard_training.export.tracing import trace
from oodguard_training.fitting.incremental import IncrementalState
from oodguard_training.fitting.lessons import keep_lessons
from oodguard_training.guards.hardened import CertifiedScore
from oodguard_training.harden.config import HardenConfig
from oodguard_training.harden.data import HardeningData, read_data
from oodguard_training.harden.training import hardening_recipe, train_certified
from oodguard_training.models.interval import SIDE
from oodguard_training.options import BundleConfig, Folder, JobConfig
from oodguard_training.progress import say
from oodguard_training.tensors import map_images
from oodguard_training.train.checkpoint import checkpoint_path, remove_checkpoints

LEAST_PROVEN = 0.05


def harden(bundle: Folder, data: Folder, output: Folder, config: HardenConfig) -> Summary:
    """Write a copy of `bundle` whose score is never below a certified detector's."""
    output = Path(output)
    check_destination(output, overwrite=config.overwrite)
    guard = Guard.load(bundle, "cpu")
    if files.CERTIFIED in guard.manifest.checksums:
        raise UsageError(
            f"The bundle {guard.manifest.name} is hardened already. Start from the bundle that it "
            "was made from."
        )
    promise = _promise_of(guard.bundle, config)
    loaded = read_data(guard.bundle, Path(data), config, promise)
    recipe = hardening_recipe(config, len(loaded.training.pixels))
    identity = [asdict(recipe), config.radius, config.seed, loaded.identity]
    checkpoint = checkpoint_path(output, config.checkpoints, "certified", identity)
    score = CertifiedScore(train_certified(loaded.training, recipe, config, checkpoint))
    with torch.no_grad():
        summary = _write(guard, score, loaded, output, config, promise)
    if config.checkpoints is None:
        remove_checkpoints([checkpoint])
    return summary


def _promise_of(old: Bundle, config: HardenConfig) -> BundleConfig:
    """The old bundle's rate, confidence and bound on errors, unless others are asked for."""
    standing = old.calibration
    shared = {each.name: getattr(config, each.name) for each in fields(JobConfig)}
    if config.max_error is None:
        shared["max_error"] = standing.errors.max_error
    rate = standing.reject_rate if config.reject_rate is None else config.reject_rate
    return BundleConfig(**shared, reject_rate=rate, confidence=standing.confidence)


def _write(
    guard: Guard,
    score: CertifiedScore,
    data: HardeningData,
    output: Path,
    config: HardenConfig,
    promise: BundleConfig,
) -> Summary:
    old, manifest, dataset = guard.bundle, guard.manifest, data.dataset

    def run(engine: Engine, photos: Sequence[Photo], title: str) -> Outputs:
        return run_graph(engine, pixel_batches(photos, manifest.input, title))

    engine = Engine(old.read(files.MODEL), manifest.input, "cpu")
    before = held_out(dataset.calibration, run(engine, dataset.calibration, "Sharing the rate"))
    batches = pixel_batches(dataset.calibration, manifest.input, "Placing the certified score")
    own = torch.cat([map_images(score, batch) for batch in batches]).numpy()
    _place(score, before, own, config.share, promise)

    say("Joining the certified detector to the graph, and checking it against torch")
    samples = pixels_of(dataset.calibration[:SAMPLES], manifest.input)
    contents = _graphs(old, engine, score, checking_batch(samples))
    contents[files.CERTIFIED] = score.to_file()
    if old.has(files.WEIGHTS):
        contents[files.WEIGHTS] = old.read(files.WEIGHTS)
    joined = partial(run, Engine(contents[files.MODEL], manifest.input, "cpu"))
    held = held_out(dataset.calibration, joined(dataset.calibration, "Calibrating"))
    batches = pixel_batches(data.reference_outliers, manifest.input, "Proving")
    bounds = torch.cat([score.lower_bound(batch, config.radius) for batch in batches]).numpy()
    if not config.force:
        _check_proof(bounds, held.calibrate(promise.reject_rate, promise.confidence)[0], config)
    outliers = joined(data.reference_outliers, "Scoring outliers")
    if old.has(files.FEATURES) and held.points is not None:
        state = IncrementalState.from_file(old.read(files.FEATURES), held.points.shape[1])
        embeddings = held.embeddings(promise.reject_rate, promise.confidence)
        state = replace(state, held_out=embeddings, outliers=outliers["embedding"])
        contents[files.FEATURES] = state.to_file()

    # Their photos are gone. Scores can only have risen, so the old ones give an upper bound.
    left_out = guard.outliers.scores.get(LEFT_OUT, own[:0])
    examples = example_embeddings(old.calibration)
    if examples and files.FEATURES not in contents:
        raise UsageError(f"{manifest.name} has no {files.FEATURES}, so its lessons would be lost.")
    draft = Draft(
        contents,
        manifest.classes,
        manifest.input,
        manifest.method,
        architecture=manifest.architecture.model_dump() if manifest.architecture else None,
        provenance={
            **manifest.provenance,
            "command": "harden",
            "parent_digest": old.digest,
            "hardened": {name: getattr(config, name) for name in ("radius", "steps", "share")},
        },
        fitted={*old.fitted, *dataset.fitted},
        samples=samples,
        outlier_scores={LEFT_OUT: left_out, OUTLIERS: outliers["score"]},
        rejects_far_outliers=guard.outliers.accepted_by(old.calibration)[BLANK]
        <= MOST_BLANK_ACCEPTED,
        teach=partial(keep_lessons, old.calibration, examples) if examples else None,
    )
    summary = finish(draft, dataset, held, joined, output, promise)
    proven = float(np.mean(bounds >= summary.bundle.calibration.threshold))
    return replace(summary, proven=(config.radius, proven))


def _check_proof(bounds: np.ndarray, calibration: Calibration, config: HardenConfig) -> None:
    """A detector that proves nothing still takes its share of the rate, and so only weakens."""
    if (proven := np.mean(bounds >= calibration.threshold)) < LEAST_PROVEN:
        stop_change(
            f"Only {proven:.0%} of your outliers would be proven rejected within "
            f"{config.radius}/255, and more lookalikes would get in",
            f"at {SIDE} px the outliers look like your photos, or --radius is too large, or "
            "--steps too few",
            [],
        )


def _place(
    score: CertifiedScore, held: HeldOut, own: np.ndarray, share: float, promise: BundleConfig
) -> None:
    """Bring the certified score to the old one's scale, and give it its share of the rate."""
    rows = held.calibration_rows(promise.reject_rate, promise.confidence)
    pairs = np.array([held.scores[rows], own[rows]], np.float64)
    # By the upper halves, so that the share stays near this one at other reject rates.
    middle, high = np.quantile(pairs, [0.5, 0.95], axis=1)
    old_spread, own_spread = np.maximum(high - middle, 1e-6)
    pairs[1] = (pairs[1] - high[1]) * (old_spread / own_spread) + high[0]
    calibration = held.calibrate(promise.reject_rate, promise.confidence)[0]
    blocks = 1 + int(np.sum(calibration.scores >= calibration.threshold))
    score.slope.fill_(old_spread / own_spread)
    score.intercept.fill_(
        high[0] - high[1] * old_spread / own_spread + sharing_offset(pairs, blocks, share)
    )


def _graphs(
    old: Bundle, engine: Engine, score: CertifiedScore, samples: Pixels
) -> dict[str, bytes]:
    """The old graphs, whole, each with the certified detector beside it in single precision."""
    floor = trace(FromPixels(score), {"pixels": torch.from_numpy(samples[:2])}, ["floor"])
    expected = engine.outputs(samples)
    expected["score"] = np.maximum(expected["score"], map_images(score, samples).numpy())

    def raised(file: str) -> onnx.ModelProto:
        return raise_score(onnx.load_from_string(old.read(file)), floor)

    spec = old.manifest.input
    graphs = {files.MODEL: check_graph(raised(files.MODEL), spec, samples, expected, EXACT)}
    if old.has(files.CUDA_HALF):
        graphs[files.CUDA_HALF] = raised(files.CUDA_HALF).SerializeToString()
    return graphs
