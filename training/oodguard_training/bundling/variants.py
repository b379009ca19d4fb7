"""Lossy variants of a graph: each is measured against it, and offered only if verdicts hold."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import bdtrc

from oodguard.bundle.files import CERTIFIED, CUDA_HALF, MODEL
from oodguard.bundle.manifest import Probe
from oodguard.calibration import Calibration
from oodguard.calibration.frames import synthetic_frames
from oodguard.errors import BundleError, DeviceError
from oodguard.images import Pixels
from oodguard.runtime import bf16
from oodguard.runtime.engine import Engine, Floats, is_int8, open_engine
from oodguard_training.bundling.draft import Draft, Outputs
from oodguard_training.bundling.probes import (
    NOISE_MULTIPLE,
    probes_of,
    root_mean_square,
    synthetic_probes,
)
from oodguard_training.data.loading import run_spread
from oodguard_training.data.photos import Photo, pixels_of
from oodguard_training.options import JobConfig
from oodguard_training.progress import say

# A CPU runs the fp16 graph five times slower than the int8 one.
COMPARED_PHOTOS, EMULATED_PHOTOS, FRAMES_OF_EACH_KIND = 64, 24, 3
# In deviations of the calibration scores. At a reject rate of 5%, this shift moves the rate by half
# a point, and this noise changes 1.6% of verdicts, as many each way.
MOST_SHIFT, MOST_NOISE = 0.05, 0.2
MOST_OTHER_VERDICTS, MOST_OTHER_LABELS, SIGNIFICANCE = 0.02, 0.03, 0.01
FEWEST_BF16_PIXELS = 128 * 128  # Smaller images cost less in the graph than around it.
TIMED_RUNS = 3


@dataclass(frozen=True)
class Agreement:
    """A variant against the main graph. `shift` and `noise` are in deviations of the scores."""

    photos: int
    shift: float
    noise: float
    now_rejected: int
    now_accepted: int
    other_labels: int

    @classmethod
    def of(cls, main: Outputs, variant: Outputs, calibration: Calibration) -> Agreement:
        wanted, got = (_served_scores(outputs, calibration) for outputs in (main, variant))
        gaps = (got - wanted) / max(float(calibration.scores.std()), 1e-12)
        rejected, was = (scores >= calibration.threshold for scores in (got, wanted))
        labels = variant["logits"].argmax(1) != main["logits"].argmax(1)
        counts = (int(each.sum()) for each in (rejected & ~was, was & ~rejected, labels))
        return cls(len(gaps), float(gaps.mean()), root_mean_square(gaps), *counts)

    def holds(self, among: int) -> bool:
        """The photos are those nearest γ `among` so many, so theirs are the verdicts at risk."""
        other_verdicts = self.now_rejected + self.now_accepted
        return (
            self.noise <= MOST_NOISE
            and abs(self.shift) <= MOST_SHIFT + 2 * self.noise / math.sqrt(self.photos)
            and _is_plausible(other_verdicts, max(among, self.photos), MOST_OTHER_VERDICTS)
            and _is_plausible(self.other_labels, self.photos, MOST_OTHER_LABELS)
        )

    def __str__(self) -> str:
        return (
            f"on {self.photos} photos, scores moved {self.shift:+.2f} ± {self.noise:.2f} "
            f"deviations; now rejected: {self.now_rejected}, now accepted: {self.now_accepted}, "
            f"other labels: {self.other_labels}"
        )


def outliers_lost(main: Outputs, variant: Outputs, calibration: Calibration) -> int:
    """Count those that the main graph rejects by more than any noise, and the variant does not.

    Photos cannot show this: foreign images have other activations, which may overflow.
    """
    wanted, got = (_served_scores(outputs, calibration) for outputs in (main, variant))
    margin = NOISE_MULTIPLE * MOST_NOISE * calibration.scores.std()
    is_rejected = np.isfinite(got) & (got >= calibration.threshold)
    return int(np.sum((wanted >= calibration.threshold + margin) & ~is_rejected))


@dataclass
class Offer:
    """`tolerances` has each variant that passed. `refused` names files to leave out."""

    tolerances: dict[str, float] = field(default_factory=dict)
    cpu_variants: dict[str, list[Probe]] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)


def nearest_threshold(
    photos: Sequence[Photo], scores: Floats, calibration: Calibration
) -> list[Photo]:
    order = np.argsort(np.abs(scores - calibration.threshold), kind="stable")
    return [photos[at] for at in order[:COMPARED_PHOTOS]]


def offer_variants(
    draft: Draft,
    engine: Engine,
    calibration: Calibration,
    photos: Sequence[Photo],
    config: JobConfig,
) -> Offer:
    """`engine` runs the main graph. A job with no calibration `photos` extends a bundle: it keeps
    that one's fp16 graph, and tries bf16 again on its samples if that one had it.
    """
    offer, engines = Offer(), dict[str, Engine]()
    earlier: Mapping[str, Any] = draft.provenance.get("variant_tolerances", {})
    has_half = CUDA_HALF in draft.files and CUDA_HALF not in draft.left_out
    if has_half and not photos and CUDA_HALF in earlier:
        offer.tolerances[CUDA_HALF] = earlier[CUDA_HALF]
    if has_half and photos and (half := _half_engine(draft, config)):
        engines[CUDA_HALF] = half
    may_round = _may_round(draft, config) and (photos or bf16.NAME in earlier)
    if may_round and (rounded := _bf16_engine(draft, engine)):
        engines[bf16.NAME] = rounded
    if not engines:
        return offer

    pixels = _unseen_pixels(draft, photos)
    main, scores = run_spread(engine, pixels), calibration.untaught_scores
    frames = _some_frames(draft)
    on_frames = run_spread(engine, frames)
    for name, variant in engines.items():
        count = EMULATED_PHOTOS if (name, variant.device) == (CUDA_HALF, "cpu") else len(pixels)
        wanted = {key: rows[:count] for key, rows in main.items()}
        got = run_spread(variant, pixels[:count])
        agreement = Agreement.of(wanted, got, calibration)
        lost = outliers_lost(on_frames, run_spread(variant, frames), calibration)
        holds = agreement.holds(len(calibration.scores)) and not lost
        outcome = "Offering" if holds else "Leaving out"
        say(f"{outcome} {name}: {agreement}; outliers let in: {lost} of {len(frames)}")
        if not holds:
            offer.refused.add(name)
            continue
        tolerance = NOISE_MULTIPLE * root_mean_square(got["score"] - wanted["score"])
        offer.tolerances[name] = tolerance
        if name == bf16.NAME:
            probes = synthetic_probes(draft.spec)
            offer.cpu_variants[name] = probes_of(variant, probes, scores, tolerance, got["logits"])
    return offer


def _half_engine(draft: Draft, config: JobConfig) -> Engine | None:
    """A CPU computes the fp16 graph in single precision. That shows only what sets it apart from
    an int8 main graph, which is far more than fp16's rounding.
    """
    model = draft.files[CUDA_HALF]
    if config.device != "cpu":
        with suppress(DeviceError):
            return open_engine({CUDA_HALF: lambda: model}, draft.spec, "cuda")[0]
    return Engine(model, draft.spec, "cpu", spread=False) if is_int8(draft.files[MODEL]) else None


def _may_round(draft: Draft, config: JobConfig) -> bool:
    """Only a frozen backbone may. A user's classifier keeps its predictions, and a trained network
    its robustness. A proof holds in single precision alone.
    """
    if CERTIFIED in draft.files or draft.architecture is None:
        return False
    is_backbone = draft.architecture["builder"] == "features"
    is_backbone &= draft.provenance.get("preprocessing") is None
    is_large = draft.spec.height * draft.spec.width >= FEWEST_BF16_PIXELS
    return is_backbone and is_large and not getattr(config, "exact", False)


def _bf16_engine(draft: Draft, main: Engine) -> Engine | None:
    """None, unless this machine runs the graph faster that way."""
    if reason := bf16.unavailable():
        say(f"Not trying {bf16.NAME}: {reason}")
        return None
    try:
        engine = Engine(draft.files[MODEL], draft.spec, "cpu", bf16=True, spread=False)
    except BundleError:
        say(f"Leaving out {bf16.NAME}: OpenVINO cannot run this graph")
        return None
    batch = draft.samples[: min(engine.max_batch, main.max_batch)]
    seconds = [[_seconds(each, batch) for each in (engine, main)] for _ in range(TIMED_RUNS)]
    own, usual = np.min(seconds, axis=0)
    if own >= usual:
        say(f"Leaving out {bf16.NAME}: it is no faster on this graph")
        return None
    return engine


def _seconds(engine: Engine, pixels: Pixels) -> float:
    started = time.process_time()
    engine.outputs(pixels)
    return time.process_time() - started


def _unseen_pixels(draft: Draft, photos: Sequence[Photo]) -> Pixels:
    """A photo that the score was fitted on lies at its minimum, where no error shows. Where γ is
    cross-validated all were, as are the samples, so they are turned upside down.
    """
    if not photos:
        return np.ascontiguousarray(draft.samples[:, ::-1])
    pixels = pixels_of(photos, draft.spec)
    seen = np.array([photo.digest in draft.fitted for photo in photos])
    pixels[seen] = pixels[seen, ::-1]
    return pixels


def _some_frames(draft: Draft) -> Pixels:
    kinds = synthetic_frames(draft.spec).values()
    return np.concatenate(
        [each[np.linspace(0, len(each) - 1, FRAMES_OF_EACH_KIND, dtype=int)] for each in kinds]
    )


def _served_scores(outputs: Outputs, calibration: Calibration) -> Floats:
    if calibration.taught is None:
        return outputs["score"]
    return np.asarray(calibration.taught.applied(outputs["embedding"], outputs["score"]))


def _is_plausible(count: int, trials: int, share: float) -> bool:
    """Whether a binomial test leaves room for a true share no larger than `share`."""
    return count == 0 or bool(bdtrc(count - 1, trials, share) >= SIGNIFICANCE)
