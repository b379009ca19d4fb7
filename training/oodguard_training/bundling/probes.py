"""What a bundle needs to check itself on another machine: probes, and how far a score may move."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from oodguard.bundle.manifest import Probe
from oodguard.images import InputSpec, Pixels
from oodguard.runtime.engine import Engine, Floats
from oodguard_training.data.loading import run_spread

PROBE_COUNT, JITTERED_PHOTOS, JITTERS = 4, 16, 3
# A shift of this many deviations moves a reject rate of 5% by about 0.2 points.
HARMLESS_SHIFT = 0.02
NOISE_MULTIPLE, LOGIT_NOISE = 4, 6
PROBED_CLASSES = 16
JITTERED_SHARE = 1 / 256


@dataclass(frozen=True, eq=False)
class Consistency:
    tolerance: float
    pixels: Pixels
    probes: list[Probe]


def measure_consistency(
    engine: Engine, spec: InputSpec, scores: NDArray[np.floating], photos: Pixels
) -> Consistency:
    """`scores` are the calibration scores, and `photos` any few in-distribution photos.

    Integer rounding and token merging magnify the last-digit differences between machines. Moving
    a few pixels by one level sets off the same flips, so it shows how large they become.
    """
    photos, pixels = photos[:JITTERED_PHOTOS], synthetic_probes(spec)
    photo_logits, photo_scores = _run(engine, photos)
    photo_noise = root_mean_square(_run(engine, jittered(photos, 0))[1] - photo_scores)
    tolerance = float(max(_harmless(scores), NOISE_MULTIPLE * photo_noise))
    return Consistency(
        tolerance, pixels, probes_of(engine, pixels, scores, tolerance, photo_logits)
    )


def probes_of(
    engine: Engine,
    pixels: Pixels,
    scores: NDArray[np.floating],
    tolerance: float,
    photo_logits: Floats,
) -> list[Probe]:
    """What the engine makes of the probes, given the `tolerance` on a photo's score."""
    logits, expected = _run(engine, pixels)
    runs = (_run(engine, jittered(pixels, seed)) for seed in range(JITTERS))
    moved_logits, moved = zip(*runs, strict=True)
    # A probe scores far above the photos, and errors grow with the score.
    distance = np.abs(expected - np.median(scores)) / (3 * scores.std() + tolerance)
    probe_noise = root_mean_square(np.array(moved) - expected)
    allowed = np.maximum(tolerance * distance.clip(1), NOISE_MULTIPLE * probe_noise)
    logit_noise = root_mean_square(np.array(moved_logits) - logits)
    all_logits = np.concatenate([photo_logits[:, :PROBED_CLASSES], logits])
    for_logits = max(_harmless(all_logits), LOGIT_NOISE * logit_noise)
    return [
        Probe(score=score, tolerance=limit, logits=row, logit_tolerance=for_logits)
        for score, limit, row in zip(
            expected.tolist(), allowed.tolist(), logits.tolist(), strict=True
        )
    ]


def _run(engine: Engine, pixels: Pixels) -> tuple[Floats, Floats]:
    outputs = run_spread(engine, pixels)
    return outputs["logits"][:, :PROBED_CLASSES], outputs["score"]


def rounding_error(scores: NDArray[np.floating]) -> float:
    """A thousandth of the scores' spread, plus what single precision loses at their size."""
    return float(1e-3 * scores.std() + 1e-4 * np.abs(scores).max() + 1e-9)


def _harmless(values: NDArray[np.floating]) -> float:
    return rounding_error(values) + HARMLESS_SHIFT * float(values.std())


def synthetic_probes(spec: InputSpec) -> Pixels:
    """Coloured clouds with detail at every scale, as photos have."""
    generator = np.random.default_rng(0)
    probes = np.full((PROBE_COUNT, spec.height, spec.width, 3), 128.0)
    for probe in probes:
        for cells in (2, 4, 8, 16, 32, 64):
            noise = Image.fromarray(generator.integers(0, 256, (cells, cells, 3), np.uint8))
            layer = noise.resize((spec.width, spec.height), Image.Resampling.BICUBIC)
            probe += (np.asarray(layer) - 127.5) * 0.7 / np.sqrt(cells)
    return probes.clip(0, 255).astype(np.uint8)


def jittered(pixels: Pixels, seed: int) -> Pixels:
    moved: Pixels = pixels ^ (np.random.default_rng(seed).random(pixels.shape) < JITTERED_SHARE)
    return moved


def root_mean_square(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
