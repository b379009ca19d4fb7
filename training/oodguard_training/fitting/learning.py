"""Fitting a scoring head on an extractor's features."""

import copy
import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from oodguard.images import Pixels
from oodguard_training.attacks.classifier import fgsm
from oodguard_training.bundling.draft import Outputs
from oodguard_training.data.dataset import Dataset
from oodguard_training.data.photos import Photo, groups_of, labels_of, pixels_of
from oodguard_training.data.splits import CALIBRATION_FOLDS, group_folds
from oodguard_training.detectors.base import NO_INPUTS, FeatureFn, FitInputs, TuningSet
from oodguard_training.export.guard import as_outputs
from oodguard_training.fitting.config import FitConfig
from oodguard_training.fitting.extraction import FeatureRunner
from oodguard_training.guards.features import FeatureGuard
from oodguard_training.guards.linear_head import LinearHead
from oodguard_training.guards.offsets import ClassOffsets
from oodguard_training.guards.scoring_head import ScoringHead
from oodguard_training.progress import say, track
from oodguard_training.tensors import map_images, to_pixels

MOST_TUNING_PHOTOS = 250


def fit_labels(head: ScoringHead, rows: Tensor, labels: Tensor, groups: Tensor) -> None:
    """Fit what gives the logits. Rows that end in a classifier's need nothing."""
    final = head.layers(rows)[-1]
    if head.detector.needs.nearest_mean_labels:
        head.head = LinearHead().fit_generative(final, labels, groups)
    elif rows.shape[1] == sum(head.widths):
        head.head = LinearHead().fit(final, labels, groups)


def fit_detector(head: ScoringHead, rows: Tensor, labels: Tensor, inputs: FitInputs) -> None:
    if head.head is not None:
        inputs = replace(inputs, last_linear=(head.head.weight, head.head.bias))
    head.detector.fit(head.read(rows), labels, inputs)


def fit_head(
    head: ScoringHead, rows: Tensor, labels: Tensor, inputs: FitInputs = NO_INPUTS
) -> ScoringHead:
    groups = torch.arange(len(labels)) if inputs.groups is None else inputs.groups
    fit_labels(head, rows, labels, groups)
    fit_detector(head, rows, labels, inputs)
    return head


@torch.no_grad()
def learn(
    runner: FeatureRunner,
    dataset: Dataset,
    tuning: Sequence[Photo],
    outliers: Sequence[Photo],
    config: FitConfig,
) -> tuple[ScoringHead, Outputs | None]:
    """Also return the calibration photos' outputs, if they have to be cross-validated.

    `tuning` photos are neither fitted on nor calibrated on.
    """
    extractor = runner.extractor
    head = ScoringHead(config.detector, extractor.widths)
    needs, guard = head.detector.needs, extractor.network and FeatureGuard(extractor.network, head)
    rows, labels, groups = _arrays(runner, dataset.train)
    say(f"Fitting the detector {config.detector}")
    fit_labels(head, rows, labels, groups)
    inputs = FitInputs(groups, last_linear=extractor.last_linear)
    if guard:
        inputs = replace(inputs, feature_fn=guard.features)
    if outliers and needs.outliers == "features":
        inputs = replace(inputs, outliers=head.read(runner.photos(outliers, "Reading outliers")))
    elif outliers or needs.tuning:
        inputs = replace(
            inputs, tuning=_tuning_set(runner, head, tuning, outliers, inputs.feature_fn)
        )
    fit_detector(head, rows, labels, inputs)

    if config.per_class:
        if guard and needs.gradients:
            pixels = pixels_of(tuning, extractor.spec)
            logits, scores = (
                map_images(guard.logits, pixels),
                map_images(lambda x: guard(x)[1], pixels),
            )
        else:
            logits, scores, _ = head(runner.as_shipped().photos(tuning, "Evening out the classes"))
        head.class_offsets = ClassOffsets()
        head.class_offsets.fit(scores, logits, config.reject_rate)
    cross_validated = dataset.is_cross_validated
    return head, _cross_validate(head, runner, dataset, inputs) if cross_validated else None


def fgsm_copies(pixels: Pixels, feature_fn: FeatureFn) -> Pixels:
    def attack(images: Tensor) -> Tensor:
        return fgsm(lambda x: feature_fn(x).logits, images, feature_fn(images).logits.argmax(1))

    return to_pixels(map_images(attack, pixels))


def _arrays(runner: FeatureRunner, photos: Sequence[Photo]) -> tuple[Tensor, Tensor, Tensor]:
    labels, groups = map(torch.from_numpy, (labels_of(photos), groups_of(photos)))
    return runner.photos(photos, "Extracting features"), labels, groups


def _tuning_set(
    runner: FeatureRunner,
    head: ScoringHead,
    tuning: Sequence[Photo],
    outliers: Sequence[Photo],
    feature_fn: FeatureFn,
) -> TuningSet:
    def sample(photos: Sequence[Photo]) -> Pixels:
        chosen = random.Random(0).sample(photos, min(len(photos), MOST_TUNING_PHOTOS))
        return pixels_of(chosen, runner.extractor.spec)

    inliers = sample(tuning)
    pixels = np.concatenate(
        [inliers, sample(outliers) if outliers else fgsm_copies(inliers, feature_fn)]
    )
    features = head.read(runner(np.array_split(pixels, runner.engine.streams)))
    return TuningSet(pixels, (torch.arange(len(pixels)) >= len(inliers)).float(), features)


def _cross_validate(
    head: ScoringHead, runner: FeatureRunner, dataset: Dataset, inputs: FitInputs
) -> Outputs:
    """Score each calibration photo with a copy of `head` that is fitted without its group."""
    photos = dataset.calibration
    folds = group_folds(labels_of(photos), groups_of(photos), CALIBRATION_FOLDS)
    fold_of = {photo.group: fold for photo, fold in zip(photos, folds, strict=True)}
    shipped = runner.as_shipped().photos(photos, "Calibrating")
    outputs = as_outputs(head(shipped))
    for fold in track(
        range(CALIBRATION_FOLDS), "Cross-validating over the groups", CALIBRATION_FOLDS
    ):
        rest = [photo for photo in dataset.train if fold_of.get(photo.group) != fold]
        rows, labels, groups = _arrays(runner, rest)
        refitted = fit_head(copy.deepcopy(head), rows, labels, replace(inputs, groups=groups))
        for name, values in as_outputs(refitted(shipped[folds == fold])).items():
            outputs[name][folds == fold] = values
    return outputs
