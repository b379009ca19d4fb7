"""Fitting a judge on a trunk's features."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from oodguard.errors import UsageError
from oodguard.images import Pixels
from oodguard_training.attacks.classifier import fgsm
from oodguard_training.attacks.worst_case import to_levels
from oodguard_training.data import Photo
from oodguard_training.detectors.auto import Auto, with_mined_outliers
from oodguard_training.detectors.base import TORCH_BATCH, Contrast, Material, See, SteppingDetector
from oodguard_training.detectors.mahalanobis import Generative
from oodguard_training.detectors.summary import Summary
from oodguard_training.fitting.guard import FeatureGuard, Judge, detector_class
from oodguard_training.fitting.head import LinearHead
from oodguard_training.fitting.offsets import ClassLevels
from oodguard_training.fitting.options import FitOptions
from oodguard_training.loading import pixel_batches
from oodguard_training.networks.extraction import Extractor
from oodguard_training.networks.trunk import Trunk
from oodguard_training.progress import say
from oodguard_training.tensors import to_images

MOST_CONTRAST_PHOTOS = 250


def wants_contrast(options: FitOptions) -> bool:
    kind = detector_class(options.detector)
    return kind.needs_contrast or (options.outliers is not None and kind is not Auto)


def judge_with_head(
    detector: str, widths: list[int], rows: Tensor, labels: Tensor, pool: Tensor | None = None
) -> tuple[Judge, Material]:
    """Fit what comes before the detector. Rows that end in logits need no head."""
    judge = Judge(detector, widths)
    summary = Summary.of(judge.layers(rows), labels)
    if pool is not None:
        summary = with_mined_outliers(summary, pool[:, : sum(widths)])
    if isinstance(judge.detector, Generative):
        judge.head = LinearHead().fit_generative(summary)
    elif rows.shape[1] == sum(widths):
        judge.head = LinearHead().fit(judge.layers(rows)[-1], labels)
    linear = None if judge.head is None else (judge.head.weight, judge.head.bias)
    return judge, Material(summary, judge.read(rows), labels, linear)


@torch.no_grad()
def learn(
    extract: Extractor,
    train: Sequence[Photo],
    tuning: Sequence[Photo],
    outliers: Sequence[Photo],
    options: FitOptions,
) -> tuple[Judge, Summary]:
    """`tuning` photos are neither fitted on nor calibrated on."""
    trunk = extract.trunk
    rows = extract.photos(train, "Extracting features")
    mines = bool(outliers) and not wants_contrast(options)
    pool = extract.photos(outliers, "Extracting the outliers' features") if mines else None
    say(f"Fitting the detector {options.detector}")
    labels = torch.tensor([photo.label for photo in train])
    judge, material = judge_with_head(options.detector, trunk.widths, rows, labels, pool)
    guard = FeatureGuard(trunk.network, judge) if trunk.network else None
    material = replace(
        material, last_linear=material.last_linear or trunk.last_linear, see=guard and guard.see
    )
    if wants_contrast(options):
        contrast = _contrast(trunk, tuning, outliers, material.see)
        both = np.concatenate([contrast.inliers, contrast.negatives])
        features = judge.read(extract(np.array_split(both, extract.engine.streams)))
        material = replace(material, contrast=contrast, contrast_features=features)
    judge.detector.fit(material)

    if options.per_class:
        paths, description = [photo.path for photo in tuning], "Levelling the classes"
        if guard and isinstance(judge.detector, SteppingDetector):
            batches = pixel_batches(paths, trunk.spec, description)
            outputs = [guard(to_images(torch.from_numpy(batch))) for batch in batches]
            logits, scores = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        else:
            logits, scores, _ = judge(extract.as_shipped().photos(tuning, description))
        judge.levels = ClassLevels()
        judge.levels.fit(scores, logits, options.reject_rate)
    return judge, material.summary


def _contrast(
    trunk: Trunk, tuning: Sequence[Photo], outliers: Sequence[Photo], see: See | None
) -> Contrast:
    def sample(photos: Sequence[Photo], description: str) -> Pixels:
        paths = [photo.path for photo in photos]
        chosen = random.Random(0).sample(paths, min(len(paths), MOST_CONTRAST_PHOTOS))
        return np.concatenate(list(pixel_batches(chosen, trunk.spec, description)))

    inliers = sample(tuning, "Reading the tuning photos")
    if outliers:
        return Contrast(inliers, sample(outliers, "Reading outliers"))
    if see is None:
        raise UsageError("An ONNX classifier gives no gradients for FGSM copies; pass --outliers.")
    return Contrast(inliers, fgsm_copies(inliers, see))


def fgsm_copies(pixels: Pixels, see: See) -> Pixels:
    def attack(images: Tensor) -> Tensor:
        return fgsm(lambda points: see(points).logits, images, see(images).logits.argmax(1))

    attacked = [attack(to_images(part)) for part in torch.from_numpy(pixels).split(TORCH_BATCH)]
    return to_levels(torch.cat(attacked)).permute(0, 2, 3, 1).contiguous().numpy()
