"""The photos and outliers of `harden`. Those that set γ must be new to both detectors."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from oodguard.bundle import Bundle
from oodguard.calibration import images_needed
from oodguard.errors import UsageError, listing
from oodguard.images import InputSpec, Pixels
from oodguard_training.data.audit import audit
from oodguard_training.data.audit.embedding import general_features
from oodguard_training.data.dataset import Dataset, read_dataset
from oodguard_training.data.feature_cache import default_cache
from oodguard_training.data.named_sets import locate
from oodguard_training.data.photos import Photo, labels_of, pixel_batches, read_photos
from oodguard_training.data.pixel_cache import cached_pixels, content_key
from oodguard_training.data.pools import list_pool, read_outliers
from oodguard_training.data.splits import split
from oodguard_training.harden.config import HardenConfig
from oodguard_training.models.interval import SIDE, shrink
from oodguard_training.options import BundleConfig
from oodguard_training.tensors import to_images, to_pixels
from oodguard_training.train.feed import TrainingSet

FEWEST_OUTLIERS = 25  # So that some can be held back.
LARGEST_POOL_SIDE = 64


@dataclass(frozen=True)
class HardeningData:
    """`training` is at the small network's side. `identity` changes whenever it does."""

    dataset: Dataset
    training: TrainingSet
    reference_outliers: list[Photo]
    identity: list[object]


def read_data(
    old: Bundle, data: Path, config: HardenConfig, promise: BundleConfig
) -> HardeningData:
    cache, spec = config.cache or default_cache(), old.manifest.input
    root = locate(data, cache)
    pool = list_pool(config.outliers, config.skip_outliers, config.adopt_outliers, cache, root)
    dataset = read_dataset(
        root,
        spec,
        adopted=pool.adopted,
        calibration=config.calibration,
        case_sensitive=config.case_sensitive,
    )
    _check_classes(dataset, old)
    # Outliers take the photos' own way to the small side, unless that would cost too much.
    direct = InputSpec(height=SIDE, width=SIDE, white_level=spec.white_level)
    small = spec if max(spec.height, spec.width) <= LARGEST_POOL_SIDE else direct
    outliers = read_outliers(pool.outliers, small, dataset, FEWEST_OUTLIERS)
    embed = partial(general_features, spec=spec, device=config.device, cache=cache)
    dataset = _split(audit(dataset, embed, config).apply(dataset, config), old, promise)
    dataset = dataset.in_order(old.manifest.classes)

    pixels = _shrunk(pixel_batches(dataset.train, spec, "Shrinking photos"))
    foreign = cached_pixels(outliers.fitted, small, cache, "outliers")
    if foreign.shape[1:3] != (SIDE, SIDE):
        foreign = _shrunk(map(np.array, np.array_split(foreign, 1 + len(foreign) // 256)))
    reference = read_photos(
        [photo.entry for photo in outliers.reference], spec, "Held-back outliers"
    )
    return HardeningData(
        dataset,
        TrainingSet(pixels, labels_of(dataset.train), foreign),
        reference[0],
        [content_key(dataset.train), content_key(outliers.fitted)],
    )


def _shrunk(batches: Iterable[Pixels]) -> Pixels:
    return np.concatenate([to_pixels(shrink(to_images(torch.from_numpy(b)))) for b in batches])


def _check_classes(dataset: Dataset, old: Bundle) -> None:
    """One folder of photos needs no labels. Class folders must be the bundle's, and all of them."""
    known, name = set(old.manifest.classes), old.manifest.name
    if len(dataset.classes) == 1 and known.isdisjoint(dataset.classes):
        return
    if unknown := sorted(set(dataset.classes) - known):
        raise UsageError(
            f"{dataset.root} has classes that {name} does not know: {listing(unknown)}."
        )
    if missing := sorted(known - set(dataset.classes)):
        raise UsageError(
            f"{dataset.root} has no photos of {listing(missing)}, so the certified detector would "
            "reject them. Give photos of every class."
        )


def _split(dataset: Dataset, old: Bundle, promise: BundleConfig) -> Dataset:
    """Adopted photos, those that the old guard was fitted on, and their groups never set γ."""

    def is_fitted(photo: Photo) -> bool:
        return not old.fitted.isdisjoint((photo.digest, *photo.copies))

    photos = dataset.train + dataset.calibration
    groups = {photo.group for photo in photos if is_fitted(photo) or photo.entry.split == "adopted"}
    seen = [photo for photo in photos if photo.group in groups]
    train, val = (
        [photo for photo in side if photo.group not in groups]
        for side in (dataset.train, dataset.calibration)
    )
    dataset = replace(dataset, test=[photo for photo in dataset.test if not is_fitted(photo)])
    if (fresh := len(train) + len(val)) < (
        fewest := images_needed(promise.reject_rate, promise.confidence)
    ):
        raise UsageError(
            f"γ must come from at least {fewest} photos that {old.manifest.name} was not fitted "
            f"on, and {dataset.root} has {fresh} outside any test split: pass --calibration DIR."
        )
    if len(seen) < fresh:
        dataset = split(replace(dataset, train=train, calibration=val), promise)
        return replace(dataset, train=dataset.train + seen)
    if dataset.is_presplit:
        return split(replace(dataset, train=seen + train, calibration=val), promise)
    # These are the photos that set the old γ, and there are none to spare.
    return split(replace(dataset, train=seen, calibration=val + train, is_presplit=True), promise)
